"""Order statistics found by counting: each histogram narrows the range that holds one."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from fedspan.core.types import Array

#: The equal bins into which each interval is cut.
BINS = 256


def bin_edges(intervals: Array) -> Array:
    """The ascending edges (..., edges) that cut intervals (..., intervals, 2) into equal bins."""
    edges = np.linspace(intervals[..., 0], intervals[..., 1], BINS + 1, axis=-1)
    return np.sort(edges.reshape(*intervals.shape[:-2], intervals.shape[-2] * (BINS + 1)), axis=-1)


def histogram(values: Array, edges: Array) -> Array:
    """The values below the first edge, and from each edge to the next. Gaps are not counted."""
    values = np.sort(values[~np.isnan(values)])
    return np.diff(np.searchsorted(values, edges), prepend=0, append=len(values))


@dataclass(frozen=True)
class Search:
    """The state of a search for columns' quantiles: the ranges that are known to hold them."""

    probabilities: Array
    #: (columns, intervals, 2): what the next histograms should cover.
    intervals: Array
    #: (columns, 2 * probabilities, 2): the order statistics below the quantiles, then above.
    brackets: Array
    #: (columns,): how many values each has.
    counts: Array

    @classmethod
    def start(
        cls, probabilities: ArrayLike, means: Array, scales: Array, rows: int, share: ArrayLike = 1
    ) -> Self:
        """A first search, from the moments of at most `rows` values, over `share` of them or more.

        By Cantelli's inequality, at most 1 / (1 + k²) of the values lie k deviations to one side.
        """
        wanted = np.atleast_1d(np.asarray(probabilities, float))
        tail = np.maximum(np.asarray(share) * min(wanted.min(), 1 - wanted.max()) / 2, 0.5 / rows)
        scales = np.maximum(scales, 1e-12 * np.abs(means) + 1e-300)
        sides = np.array([-1.0, 1.0])
        span = means[:, None] + (scales * np.sqrt(1 / tail - 1))[:, None] * sides
        # A long tail inflates the deviation, and leaves the quantiles near zero.
        origin = np.clip(0, span[:, :1], span[:, 1:])
        nested = [origin + (span - origin) / 8.0**power for power in range(7)]
        limits = means[:, None] + 2 * np.sqrt(rows) * scales[:, None] * sides
        brackets = np.repeat(limits[:, None], 2 * len(wanted), axis=1)
        return cls(wanted, np.stack(nested, axis=1), brackets, np.zeros(len(means), int))

    def finer_edges(self, histograms: Array, bins: int) -> Array:
        """(columns, edges) that cut the occupied bins of the first histograms into about `bins`.

        They serve any part of the rows, whose quantiles may lie anywhere among the values.
        """
        limits = self.brackets[:, 0]
        coarse = np.hstack([limits[:, :1], bin_edges(self.intervals), limits[:, 1:]])
        fine = []
        for edges, counts in zip(np.sort(coarse), histograms, strict=True):
            held = np.flatnonzero(counts)
            # Some go by width and some evenly, since a small group may lie in a thin tail.
            weights = np.array([counts[held], np.diff(edges)[held] + 1e-300, np.ones(len(held))])
            parts = np.ceil(bins * (weights / weights.sum(axis=1, keepdims=True)).mean(axis=0))
            cuts = (
                np.linspace(edges[j], edges[j + 1], int(n) + 1)
                for j, n in zip(held, parts, strict=True)
            )
            fine.append(np.unique(np.concatenate([edges[:1], *cuts])))
        width = max(map(len, fine), default=1)
        padded = [np.pad(edges, (0, width - len(edges)), "edge") for edges in fine]
        return np.reshape(padded, (len(fine), width))

    def narrowed(self, histograms: Array, edges: Array | None = None) -> Self:
        """The search after each column's pooled histogram, over `edges` or else `intervals`."""
        edges = bin_edges(self.intervals) if edges is None else edges
        below = np.cumsum(histograms, axis=1)
        counts = below[:, -1]
        places = np.maximum(counts - 1, 0)[:, None] * self.probabilities
        ranks = np.hstack([np.floor(places), np.ceil(places)])
        bins = (below[:, None, :-1] <= ranks[:, :, None]).sum(axis=2)
        edges = np.pad(edges, [(0, 0), (1, 1)], constant_values=np.nan)
        low = np.fmax(np.take_along_axis(edges, bins, 1), self.brackets[..., 0])
        high = np.fmin(np.take_along_axis(edges, bins + 1, 1), self.brackets[..., 1])
        brackets = np.stack([low, np.maximum(low, high)], axis=2)
        return type(self)(self.probabilities, brackets, brackets, counts)

    @property
    def quantiles(self) -> Array:
        """(columns, probabilities), interpolated as NumPy and R do. NaN for an empty column."""
        lower, upper = np.split(_roundest(*np.moveaxis(self.brackets, 2, 0)), 2, axis=1)
        fraction = (self.counts - 1)[:, None] * self.probabilities % 1
        return np.where(self.counts[:, None] > 0, lower + fraction * (upper - lower), np.nan)

    @property
    def error(self) -> Array:
        """(columns,): the most by which a quantile can be off."""
        return np.asarray(np.ptp(self.brackets, axis=2).max(axis=1))


@np.vectorize(otypes=[float])
def _roundest(low: float, high: float) -> float:
    """The number in a range with the fewest digits, which is where recorded values lie."""
    if low <= 0 <= high:
        return 0.0
    middle = (low + high) / 2
    rounded = (float(f"{middle:.{digits}g}") for digits in range(1, 17))
    return next((number for number in rounded if low <= number <= high), middle)
