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
from fedspan.protocol.transport import Message

Shapes = tuple[tuple[str, tuple[int, ...]], ...]


class ReplyChecker:
    """Checks that sites send arrays of the same shapes as each other, and as before."""

    def __init__(self) -> None:
        self._expected: dict[object, Shapes] = {}

    def answers(self, request: Request, replies: Mapping[str, Message]) -> list[Answer]:
        """Read the replies to a plain request, and raise for any site that is out of line."""
        answers = [_read_answer(site, reply, request.when) for site, reply in replies.items()]
        shapes = {site: _shapes(reply) for site, reply in replies.items()}
        asked = (request.stage, request.generation, request.label, _shapes_of(request))
        # Only the rounds of a sampled method are sure to be all alike.
        before = self._expected.get(asked) if len(shapes) > 1 or request.sample else None
        self._expected[asked] = _common_shapes(shapes, before, request.when)
        return answers

    def layout(self, replies: Mapping[str, Message], when: str) -> dict[str, Json]:
        """The type and shape of each array under the masks, which must be alike at all sites."""
        layouts = {site: _read_layout(site, reply, when) for site, reply in replies.items()}
        shapes = {
            site: tuple(sorted((key, shape) for key, (_, shape) in layout.items()))
            for site, layout in layouts.items()
        }
        agreed = _common_shapes(shapes, None, when)
        masked = {s: tuple((f"/{n}", shape) for n, shape in _shapes(r)) for s, r in replies.items()}
        _common_shapes(masked, None, when)
        return {
            key: (np.result_type(*(layout[key][0] for layout in layouts.values())), shape)
            for key, shape in agreed
        }


def read_census(site: str, reply: Message) -> Census:
    match read_facts(site, reply, "at the start").get(site):
        case {
            "rows": int(rows),
            "dropped": dict(dropped),
            "reasons": dict(reasons),
            "unusable": 0 | 1 as unusable,
            **others,
        } if all(isinstance(n, int) and n >= 0 for n in (rows, *(dropped | reasons).values())):
            named, by_site = {site: rows} if rows else {}, {site: reasons} if reasons else {}
            coding: Json = others.get("filter", {})
            if _is_tally(coding, depth=4):
                return Census(named, dropped, by_site, unusable=unusable, filter_tally=coding)
    raise SiteError(f"site {site!r} sent a count of its rows that cannot be read")


def read_fingerprint(site: str, reply: Message) -> str:
    digest = reply.details.get("fingerprint")
    if not (isinstance(digest, str) and re.fullmatch("[0-9a-f]{1,32}", digest)):
        raise _unreadable(site, "at the start")
    return digest


def read_floor(site: str, reply: Message) -> int:
    if not (isinstance(floor := reply.details.get("floor"), int) and floor > 0):
        raise _unreadable(site, "at the start")
    return floor


def read_facts(site: str, reply: Message, when: str) -> dict[str, Json]:
    facts = reply.details.get("facts")
    if not (isinstance(facts, dict) and facts.keys() <= {site}):
        raise _unreadable(site, when)
    return facts


def _is_tally(value: Json, depth: int) -> bool:
    """Whether this is whole numbers under that many levels of keys."""
    if not depth:
        return isinstance(value, int)
    return isinstance(value, dict) and all(_is_tally(own, depth - 1) for own in value.values())


def _common_shapes(shapes: Mapping[str, Shapes], before: Shapes | None, when: str) -> Shapes:
    """The shapes that all sites sent. If they differ, the commonest or the earlier are right."""
    (first, most), *others = Counter(shapes.values()).most_common()
    tied = [first, *(sent for sent, count in others if count == most)]
    expected = before if before is not None and (before in tied or len(shapes) == 1) else first
    if len(tied) > 1 and before not in tied:
        one, other = (next(s for s in shapes if shapes[s] == sent) for sent in tied[:2])
        raise SiteError(
            f"site {one!r} sent {_difference(tied[0], tied[1])} {when}, but site "
            f"{other!r} sent {_difference(tied[1], tied[0])}"
        )
    for site, sent in shapes.items():
        if sent != expected:
            raise SiteError(
                f"site {site!r} sent {_difference(sent, expected)} {when}, where "
                f"{_difference(expected, sent)} was expected"
            )
    return expected


def _read_layout(site: str, reply: Message, when: str) -> dict[str, Json]:
    try:
        layout = {
            key: (np.dtype(kind), tuple(map(int, shape)))
            for key, (kind, shape) in reply.details["layout"].items()
        }
    except (KeyError, TypeError, ValueError, AttributeError):
        raise _unreadable(site, when) from None
    masked = all(array.dtype == np.uint32 and array.ndim == 2 for array in reply.arrays.values())
    if not (
        masked and "header" in reply.arrays and all(t.kind in "fiub" for t, _ in layout.values())
    ):
        raise _unreadable(site, when)
    return layout


def _unreadable(site: str, when: str) -> SiteError:
    return SiteError(f"site {site!r} sent a reply that cannot be read {when}")


def _read_answer(site: str, reply: Message, when: str) -> Answer:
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
        raise _unreadable(site, when)
    if broken:
        raise NonFiniteError(f"site {site!r} sent a non-finite update ({', '.join(broken)}) {when}")
    return answer


def _finite(counts: Json) -> bool:
    return all(map(_finite, counts.values())) if isinstance(counts, dict) else math.isfinite(counts)


def _shapes(reply: Message) -> Shapes:
    return tuple(sorted((name, array.shape) for name, array in reply.arrays.items()))


def _shapes_of(request: Request) -> str:
    return json.dumps({name: array.shape for name, array in request.message.items()})


def _difference(these: Shapes, those: Shapes) -> str:
    """In words, how `these` arrays differ from `those`."""
    odd = [f"{key.partition('/')[2]} of shape {s}" for key, s in these if (key, s) not in those]
    missing = [f"no {key.partition('/')[2]}" for key, _ in those if key not in dict(these)]
    return ", ".join([*odd, *missing])
