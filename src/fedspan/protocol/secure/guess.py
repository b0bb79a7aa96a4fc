"""Saving an exchange: with its census, each site answers the request that it expects next.

That request depends only on which columns hold numbers, so sites whose files are written alike all
expect the same one. A site's masks for this answer depend on the request that it expected. They
cancel only if all sites expected the same, and otherwise nothing can be read.
"""

from collections.abc import Sequence

import numpy as np

from fedspan.core.aggregate import Answer
from fedspan.core.messages import Request
from fedspan.core.portable import class_id, to_json
from fedspan.core.storage import plain_json
from fedspan.core.types import Array
from fedspan.protocol.envelope import digest
from fedspan.protocol.secure import ring
from fedspan.protocol.secure.masks import Masks
from fedspan.protocol.secure.table import Table, tally_entries, tally_from
from fedspan.protocol.transport import Message

#: The array of a census's reply that holds the answer. It has one shape, whatever the site expects.
GUESS = "guess"
_TABLE = Table(512)


def identify(request: Request) -> str:
    described = to_json([request.algorithm, request.preparer], class_id)
    return digest(Message({request.step: described}, request.message))


def conceal_guess(guess: tuple[Request, Answer] | None, masks: Masks, census: str) -> Array:
    """The masked answer, or noise from a site that has none. `census` is that request's digest."""
    shape = _TABLE.digits, _TABLE.cells
    if guess is None:
        return masks.noise(shape, f"{census}/{GUESS}")
    expected, answer = identify(guess[0]), guess[1]
    sums = {name: {str(j): x for j, x in enumerate(own)} for name, own in answer.total.items()}
    tally = plain_json({"expected": {expected: 1}, "sums": sums, "tally": answer.tally})
    elements = _TABLE.encode(tally_entries(tally))
    return masks.hide(lambda block: elements[:, block], shape, f"{census}/{GUESS}/{expected}")


def read_guesses(terms: Sequence[Array]) -> dict[str, Answer]:
    """The sites' answer, under what identifies its request; or nothing, if they expected others."""
    if any(term.shape != (_TABLE.digits, _TABLE.cells) for term in terms):
        return {}
    if not (entries := _TABLE.decode(ring.add(terms))):
        return {}
    tally = tally_from(entries)
    sums = {
        name: np.array([values[str(place)] for place in range(len(values))], float)
        for name, values in tally["sums"].items()
    }
    return {expected: Answer(sums, tally=tally["tally"]) for expected in tally["expected"]}
