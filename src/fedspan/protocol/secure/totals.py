"""The coordinator's end of a secure sum: adding masked terms, and asking again for what is left."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedspan.core.aggregate import Answer
from fedspan.core.errors import NonFiniteError, Refusal, SiteError
from fedspan.core.types import Array, Arrays, Json
from fedspan.protocol.secure import extremes, ring
from fedspan.protocol.secure.table import tally_from
from fedspan.protocol.secure.terms import (
    ABOVE,
    BELOW,
    COUNTS_SIZE,
    REFUSING,
    TALLY_SIZE,
    WAITING,
    TermRequest,
)

#: The cells with which a table starts.
TALLY_CELLS, COUNT_CELLS = 512, 1_024
#: Sites that keep to the protocol need far fewer exchanges for one answer.
MAX_TRIES = 100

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
            reasons = tally_from(wanted.tally_table.decode(total["tally"]) or {})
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
            self._extremes(wanted, total, layout),
            window=self._sums(wanted, total, flags, layout, when),
            tally=self._tally(wanted, total, sizes[TALLY_SIZE], len(terms)),
            counts=0,
        )
        is_whole = left.known == extremes.KEY_BITS and not (left.window or left.tally)
        self.wanted = None if is_whole else left

    def _counts(self, wanted: TermRequest, total: Arrays, mean_size: int) -> int:
        """Read the pooled counts. Return 0, or the cells for another try if they did not fit."""
        counts = wanted.counts_table.decode(total["counts"]) if wanted.counts else None
        self.pooled |= counts or {}
        return _larger(wanted.counts, mean_size) if counts is None else 0

    def _tally(self, wanted: TermRequest, total: Arrays, size: int, sites: int) -> int:
        """Read the tally. Return 0, or the cells for another try if it did not fit."""
        if self._has_tally or not size:
            return 0
        entries = wanted.tally_table.decode(total["tally"]) if wanted.tally else None
        if entries is None:
            return _larger(wanted.tally, size // sites)
        self.answer.tally, self._has_tally = tally_from(entries), True
        self.served = replace(self.served, tally=wanted.tally)
        return 0

    def _sums(
        self, wanted: TermRequest, total: Arrays, flags: Array, layout: Layout, when: str
    ) -> ring.Window | None:
        """Read the sums. Return None, or a wider window for another try if they did not fit."""
        if wanted.window is None:
            return None
        if "sums" not in total:  # there are none, or all are empty
            self.answer.total = _unflatten(np.zeros(0), layout, "total")
            return None
        if flags[BELOW:].any():
            low, high = wanted.window
            return low - int(flags[BELOW:ABOVE].sum()), high + int(flags[ABOVE:].sum())
        values = ring.decode(total["sums"], wanted.window_for(total["sums"].shape[1]))
        self.answer.total = _unflatten(values, layout, "total")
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
    return lambda name: name == "header" or (name == "counts") == bool(flags[WAITING])


def layout_of(answer: Answer) -> dict[str, Json]:
    return {key: [array.dtype.name, array.shape] for key, array in answer.pack()[1].items()}


def _are_set(flags: Array) -> Array:
    return np.asarray(flags.any(axis=0))


def _larger(cells: int, mean_size: int) -> int:
    """The cells for a table that was too small. It must hold at least a site's mean of keys."""
    return 4 * max(cells, mean_size, TALLY_CELLS // 4)


def _size(layout: Layout, part: str) -> int:
    shapes = (shape for key, (_, shape) in layout.items() if key.startswith(f"{part}/"))
    return sum(int(np.prod(shape)) for shape in shapes)


def _unflatten(values: Array, layout: Layout, part: str) -> Arrays:
    arrays, start = {}, 0
    for key in sorted(key for key in layout if key.startswith(f"{part}/")):
        dtype, shape = layout[key]
        end = start + int(np.prod(shape))
        with np.errstate(over="ignore"):
            arrays[key.partition("/")[2]] = values[start:end].reshape(shape).astype(dtype)
        start = end
    return arrays
