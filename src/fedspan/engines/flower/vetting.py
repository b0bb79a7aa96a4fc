"""The checks that a real site's reply passes before it is added to the others."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping

import numpy as np

from fedspan.core.aggregate import Answer
from fedspan.core.engine import Census
from fedspan.core.errors import NonFiniteError, SiteError
from fedspan.core.messages import Request
from fedspan.core.types import Json
from fedspan.engines.flower.letters import Letter

Shapes = tuple[tuple[str, tuple[int, ...]], ...]


class Vetter:
    """Steps declare no shapes, so replies are held against each other and against the past."""

    def __init__(self) -> None:
        self._expected: dict[object, Shapes] = {}

    def answers(self, request: Request, replies: Mapping[str, Letter]) -> list[Answer]:
        answers = [_read_answer(site, reply, request.when) for site, reply in replies.items()]
        shapes = {site: _shapes(reply) for site, reply in replies.items()}
        asked = (request.stage, request.generation, request.label, _shapes_of(request))
        expected = self._agree(shapes, self._expected.get(asked), request)
        for site, sent in shapes.items():
            if sent != expected:
                raise SiteError(
                    f"site {site!r} sent {_difference(sent, expected)} {request.when}, where "
                    f"{_difference(expected, sent)} was expected"
                )
        self._expected[asked] = expected
        return answers

    def _agree(self, shapes: dict[str, Shapes], before: Shapes | None, request: Request) -> Shapes:
        (first, most), *others = Counter(shapes.values()).most_common()
        if len(shapes) == 1:
            # Only the rounds of a sampled method are sure to be all alike.
            return before if before is not None and request.sample is not None else first
        tied = [first, *(sent for sent, count in others if count == most)]
        if before in tied:
            return before
        if len(tied) > 1:
            one, other = (next(s for s in shapes if shapes[s] == sent) for sent in tied[:2])
            raise SiteError(
                f"site {one!r} sent {_difference(tied[0], tied[1])} {request.when}, but site "
                f"{other!r} sent {_difference(tied[1], tied[0])}"
            )
        return first


def read_census(site: str, reply: Letter) -> tuple[Census, str]:
    """A site's counts, and the digest of its rows."""
    match reply.details:
        case {"rows": int(rows), "dropped": dict(dropped), "fingerprint": str(digest)} if (
            rows > 0
            and all(isinstance(count, int) and count >= 0 for count in dropped.values())
            and re.fullmatch("[0-9a-f]{1,32}", digest)
        ):
            return Census({site: rows}, dropped), digest
    raise SiteError(f"site {site!r} sent a count of its rows that cannot be read")


def _read_answer(site: str, reply: Letter, when: str) -> Answer:
    try:
        answer = Answer.unpack(reply.details | {"sites": 1}, reply.arrays)
        sound = isinstance(answer.tally, dict) and answer.facts.keys() <= {site}
        # A minimum over nothing is rightly infinite.
        broken = [name for name, array in answer.total.items() if not np.isfinite(array).all()]
        broken += [n for n, a in [*answer.low.items(), *answer.high.items()] if np.isnan(a).any()]
        broken += [name for name, counts in answer.tally.items() if not _finite(counts)]
    except (KeyError, TypeError, AttributeError):
        sound = False
    if not sound:
        raise SiteError(f"site {site!r} sent a reply that cannot be read {when}")
    if broken:
        raise NonFiniteError(f"site {site!r} sent a non-finite update ({', '.join(broken)}) {when}")
    return answer


def _finite(counts: Json) -> bool:
    return all(map(_finite, counts.values())) if isinstance(counts, dict) else math.isfinite(counts)


def _shapes(reply: Letter) -> Shapes:
    return tuple(sorted((name, array.shape) for name, array in reply.arrays.items()))


def _shapes_of(request: Request) -> str:
    return json.dumps({name: array.shape for name, array in request.message.items()})


def _difference(these: Shapes, those: Shapes) -> str:
    odd = [f"{key.partition('/')[2]} of shape {s}" for key, s in these if (key, s) not in those]
    missing = [f"no {key.partition('/')[2]}" for key, _ in those if key not in dict(these)]
    return ", ".join([*odd, *missing])
