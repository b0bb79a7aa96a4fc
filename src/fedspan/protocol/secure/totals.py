"""The coordinator's end of a secure sum: adding masked terms, and asking again for what is left."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedspan.core.aggregate import Answer
from fedspan.core.errors import NonFiniteError, Refusal, SiteError
from fedspan.core.types import Array, Arrays, Json
from fedspan.protocol.secure import extremes, ring
from fedspan.protocol.secure.terms import (
    ASYMMETRIC,
    COUNTS_SIZE,
    COUNTS_TABLE,
    FEW_VALUES,
    LARGE_SUMS,
    LARGE_TALLY,
    REFUSING,
    TALLY_SIZE,
    WAITING,
    TermRequest,
)
from fedspan.protocol.secure.triangles import Triangles

#: The cells with which a table starts, which hold about 400 and 800 keys.
TALLY_CELLS, COUNT_CELLS = 670, 1_400
#: Sites that keep to the protocol need far fewer exchanges for one answer.
MAX_TRIES = 100
#: The lowest digit of a window that holds every float32.
_FLOAT32_LOW = 27

#: By "total/NAME", "low/NAME" or "high/NAME": an array's type and shape.
Layout = Mapping[str, tuple[np.dtype[Any], Sequence[int]]]


class Totals:
    """Puts one answer together from the sites' masked terms.

    That takes one exchange, unless a part does not fit in the room that was asked for, or a small
    site must first learn that the counts of all sites pass its floors.
    """

    def __init__(self, wanted: TermRequest) -> None:
        #: What to ask for next, or None once the answer is whole.
        self.wanted: TermRequest | None = wanted
        self.answer = Answer()
        #: The gate's counts, if any site needs them.
        self.pooled: dict[int, int] = {}
        #: The window and the tally's cells that served, for the next time.
        self.served = wanted
        #: Whether a site sent noise in place of its last answer, as it waits for pooled counts.
        self.waiting = False
        self._tries, self._has_tally = 0, False

    def add(self, terms: Sequence[Arrays], layout: Layout, when: str) -> None:
        """Add every site's reply to `wanted`, and set `wanted` to what is still missing."""
        wanted, self._tries = self.wanted, self._tries + 1
        assert wanted is not None
        if self._tries > MAX_TRIES:
            raise SiteError(f"the sites' masks do not cancel {when}: compare their fingerprints")
        total = {name: ring.add([term[name] for term in terms]) for name in terms[0]}
        flags, sizes = _are_set(total["header"]), total["header"][0].tolist()
        if total["header"][1, [TALLY_SIZE, COUNTS_SIZE]].any():
            raise SiteError(f"the sites' masks do not cancel {when}: compare their fingerprints")
        if wanted.refusals:
            form = wanted.tally_form
            reasons = form.tally(form.table.decode(total["tally"])[0] or {}) or {}
            raise Refusal("; ".join(list(reasons)[:5])[:2_000] or "a site refuses to answer")
        self.waiting = bool(flags[WAITING] and not flags[REFUSING])
        if flags[REFUSING]:
            self.wanted = TermRequest(None, TALLY_CELLS, known=extremes.KEY_BITS, refusals=True)
            return
        if self.waiting:
            counts = self._counts(wanted, total, sizes[COUNTS_SIZE] // len(terms))
            self.wanted = replace(wanted, counts=counts or wanted.counts or COUNT_CELLS)
            return
        left = replace(
            self._tally(self._extremes(wanted, total, layout), total, flags, len(terms)),
            window=self._sums(wanted, total, flags, layout, when),
            counts=0,
        )
        is_whole = left.known == extremes.KEY_BITS and not (left.window or left.tally)
        self.wanted = None if is_whole else left

    def _counts(self, wanted: TermRequest, total: Arrays, mean_size: int) -> int:
        """Read the pooled counts. Return 0, or the cells for another try if they did not fit."""
        counts = COUNTS_TABLE.decode(total["counts"])[0] if wanted.counts else None
        self.pooled |= counts or {}
        return _larger(wanted.counts, mean_size) if counts is None else 0

    def _tally(self, wanted: TermRequest, total: Arrays, flags: Array, sites: int) -> TermRequest:
        """Read the tally, and return the request for none, or for more room if it did not fit."""
        size, form = int(total["header"][0, TALLY_SIZE]), wanted.tally_form
        if self._has_tally or not (size or flags[LARGE_TALLY]):
            return replace(wanted, tally=0)
        if flags[LARGE_TALLY]:
            return replace(wanted, tally=wanted.tally or TALLY_CELLS, whole_tally=True)
        if not wanted.tally or (entries := form.table.decode(total["tally"])[0]) is None:
            return replace(wanted, tally=_larger(wanted.tally, size // sites))
        if (tally := form.tally(entries)) is None:
            return replace(wanted, whole_tally=True)
        self.answer.tally, self._has_tally = tally, True
        self.served = replace(self.served, tally=wanted.tally, whole_tally=wanted.whole_tally)
        return replace(wanted, tally=0)

    def _sums(
        self, wanted: TermRequest, total: Arrays, flags: Array, layout: Layout, when: str
    ) -> ring.Window | None:
        """Read the sums. Return None, or a wider window for another try if they did not fit."""
        if wanted.window is None:
            return None
        if "sums" not in total:  # there are none, or all are empty
            self.answer.total = _unflatten(np.zeros(0), layout, "total")
            return None
        # The next window does not depend on any site's terms, whose size it would show.
        (low, high), count = wanted.window, _size(layout, "total")
        window, is_few = wanted.window_for(count), count <= FEW_VALUES
        if flags[LARGE_SUMS]:
            return ring.WHOLE if is_few else (low, ring.DIGITS)
        has_lower = flags[ASYMMETRIC] and "lower" in total
        lower = ring.decode(total["lower"], window) if has_lower else None
        triangles = Triangles.of(layout[key][1] for key in _keys(layout, "total"))
        values = triangles.join(ring.decode(total["sums"], window), lower)
        self.answer.total = _unflatten(values, layout, "total")
        if not all(ring.resolves(array, window) for array in self.answer.total.values()):
            return ring.WHOLE if is_few else (_FLOAT32_LOW if low > _FLOAT32_LOW else 0, high)
        if broken := [n for n, array in self.answer.total.items() if not np.isfinite(array).all()]:
            names = ", ".join(broken)
            raise NonFiniteError(f"the sum of the sites' updates ({names}) overflowed {when}")
        self.served = replace(self.served, window=wanted.window)
        return None

    def _extremes(self, wanted: TermRequest, total: Arrays, layout: Layout) -> TermRequest:
        """Read the next bits of the minima and maxima, and return the request for the rest."""
        if "extremes" not in total:
            return replace(wanted, prefixes=[], known=extremes.KEY_BITS)
        lows, highs = (_size(layout, part) for part in ("low", "high"))
        bits = extremes.bits_an_exchange(lows + highs, wanted.known)
        prefixes = extremes.extend(_are_set(total["extremes"]), wanted.prefixes, bits)
        if wanted.known + bits == extremes.KEY_BITS:
            values = extremes.from_keys(prefixes)
            self.answer.low = _unflatten(-values[:lows], layout, "low")
            self.answer.high = _unflatten(values[lows:], layout, "high")
        return replace(wanted, prefixes=prefixes, known=wanted.known + bits)


def parts_read(headers: Sequence[Array]) -> Callable[[str], bool]:
    """Tells whether `Totals` reads a part of the replies that have these headers."""
    flags = _are_set(ring.add(headers))
    if flags[REFUSING]:
        return lambda name: name == "header"
    if flags[WAITING]:
        return lambda name: name in ("header", "counts")
    return lambda name: name != "counts" and (name != "lower" or bool(flags[ASYMMETRIC]))


def layout_of(answer: Answer) -> dict[str, Json]:
    return {key: [array.dtype.name, array.shape] for key, array in answer.pack()[1].items()}


def _are_set(flags: Array) -> Array:
    return np.asarray(flags.any(axis=0))


def _larger(cells: int, mean_size: int) -> int:
    """The cells for a table that was too small. It must hold at least a site's mean of keys."""
    return 4 * max(cells, mean_size, TALLY_CELLS // 4)


def _keys(layout: Layout, part: str) -> list[str]:
    return sorted(key for key in layout if key.startswith(f"{part}/"))


def _size(layout: Layout, part: str) -> int:
    return sum(int(np.prod(layout[key][1])) for key in _keys(layout, part))


def _unflatten(values: Array, layout: Layout, part: str) -> Arrays:
    arrays, start = {}, 0
    for key in _keys(layout, part):
        dtype, shape = layout[key]
        end = start + int(np.prod(shape))
        with np.errstate(over="ignore"):
            arrays[key.partition("/")[2]] = values[start:end].reshape(shape).astype(dtype)
        start = end
    return arrays
