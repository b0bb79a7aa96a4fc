"""Saving an exchange: with its census, each site answers the request that it expects next.

That request depends only on which columns hold numbers, so sites whose files are written alike all
expect the same one. A site's masks for this answer depend on the request that it expected. They
cancel only if all sites expected the same, and otherwise nothing can be read. Until the counts are
pooled, they also depend on the levels that the site holds, since those might name it.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from fedspan.core.aggregate import Answer
from fedspan.core.messages import Request
from fedspan.core.portable import class_id, to_json
from fedspan.core.storage import plain_json
from fedspan.core.types import Array
from fedspan.protocol.envelope import digest
from fedspan.protocol.secure import ring
from fedspan.protocol.secure.masks import Masks
from fedspan.protocol.secure.terms import USUAL_TALLY
from fedspan.protocol.secure.totals import TALLY_CELLS
from fedspan.protocol.transport import Message

#: The array of a census's reply that holds the answer. It has one shape, whatever the site expects.
GUESS = "guess"
_TABLE = USUAL_TALLY.table


def identify(request: Request) -> str:
    described = to_json([request.algorithm, request.preparer], class_id)
    return digest(Message({request.step: described}, request.message))


def conceal_guess(guess: tuple[Request, Answer] | None, masks: Masks, census: str) -> Array:
    """The masked answer, or noise from a site that has none. The masks follow from `census`."""
    shape, use = (_TABLE.digits, _TABLE.fields * TALLY_CELLS), f"{census}/{GUESS}"
    if guess is None:
        return masks.noise(shape, use)
    expected, answer = identify(guess[0]), guess[1]
    sums = {name: {str(j): x for j, x in enumerate(own)} for name, own in answer.total.items()}
    tally = plain_json({"expected": {expected: 1}, "sums": sums, "tally": answer.tally})
    if (entries := USUAL_TALLY.entries(tally, masks.secret)) is None:
        return masks.noise(shape, use)
    elements = _TABLE.encode(entries, TALLY_CELLS, partial(masks.noise, use=f"{use}/weights"))
    return masks.hide(lambda block: elements[:, block], shape, f"{use}/{expected}")


def read_guesses(terms: Sequence[Array]) -> dict[str, Answer]:
    """The sites' answer, under what identifies its request; or nothing, if they expected others."""
    if any(term.shape != terms[0].shape or len(term) != _TABLE.digits for term in terms):
        return {}
    entries, _ = _TABLE.decode(ring.add(terms))
    if not (entries and (tally := USUAL_TALLY.tally(entries))):
        return {}
    sums = {
        name: np.array([values[str(place)] for place in range(len(values))], float)
        for name, values in tally["sums"].items()
    }
    return {expected: Answer(sums, tally=tally["tally"]) for expected in tally["expected"]}
