"""Order statistics found by counting: each histogram narrows the range that holds one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from fedspan.core.types import Array

#: The equal bins into which each interval is cut.
BINS = 256
#: About as many bins as a column's later histograms have.
FINE_BINS = 2_048
#: A search may end once no quantile can be off by more than this share of their range.
TOLERANCE = 0.01
#: The most exchanges that a search adds where it is not within that, as beside a huge value. Each
#: gains at least 5 of a number's 64 bits, and usually 11.
EXTRA_EXCHANGES = 10
#: A share of the weight that is this close to a probability reaches it, whatever the rounding.
WEIGHT_ROUNDING = 1e-9
#: The fullest bins, which get a bin of their own for a value that many rows may share.
_TIED_BINS = 64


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
    #: (columns,): how many values each has, or their weight.
    counts: Array
    #: Whether the histograms hold weights. A quantile is then the least value at which their
    #: share reaches the probability, as in R's `svyquantile`.
    weighted: bool = False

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

    @property
    def edges(self) -> Array:
        """(columns, edges) for the next histograms."""
        return bin_edges(self.intervals)

    def of_columns(self, columns: Array) -> Self:
        """The search among these columns alone, which may repeat."""
        return replace(
            self,
            intervals=self.intervals[columns],
            brackets=self.brackets[columns],
            counts=self.counts[columns],
        )

    def finer_edges(self, histograms: Array) -> Array:
        """(columns, edges) that cut the occupied bins of the first histograms into finer ones.

        They serve any part of the rows, whose quantiles may lie anywhere among the values.
        """
        limits = self.brackets[:, 0]
        coarse = np.hstack([limits[:, :1], self.edges, limits[:, 1:]])
        fine = []
        for edges, counts in zip(np.sort(coarse), histograms, strict=True):
            held = np.flatnonzero(counts)
            # Some go by width and some evenly, since a small group may lie in a thin tail.
            weights = np.array([counts[held], np.diff(edges)[held] + 1e-300, np.ones(len(held))])
            parts = np.ceil(FINE_BINS * (weights / weights.sum(axis=1, keepdims=True)).mean(axis=0))
            cuts = (
                np.linspace(edges[j], edges[j + 1], int(n) + 1)
                for j, n in zip(held, parts, strict=True)
            )
            fullest = held[np.argsort(-counts[held], kind="stable")[:_TIED_BINS]]
            ties = around_roundest(edges[fullest], edges[fullest + 1])
            fine.append(np.unique(np.concatenate([edges[:1], ties, *cuts])))
        return padded(fine)

    def closer_edges(self, columns: Array) -> Array:
        """One set of edges that cuts the ranges known to hold these columns' quantiles."""
        ranges = np.unique(self.brackets[columns].reshape(-1, 2), axis=0)
        bins = max(32, FINE_BINS // max(1, len(ranges)))
        cuts = (cut_by_magnitude(low, high, bins) for low, high in ranges)
        return np.unique(np.concatenate([[0.0], around_roundest(*ranges.T), *cuts]))

    def narrowed(self, histograms: Array, edges: Array | None = None) -> Self:
        """The search after each column's pooled histogram, over `edges` or else `intervals`."""
        edges = self.edges if edges is None else edges
        below = np.cumsum(histograms, axis=1)
        counts = below[:, -1]
        if self.weighted:
            reached = counts[:, None] * np.tile(self.probabilities - WEIGHT_ROUNDING, 2)
            bins = (below[:, None, :-1] < reached[:, :, None]).sum(axis=2)
        else:
            places = np.maximum(counts - 1, 0)[:, None] * self.probabilities
            ranks = np.hstack([np.floor(places), np.ceil(places)])
            bins = (below[:, None, :-1] <= ranks[:, :, None]).sum(axis=2)
        edges = np.pad(edges, [(0, 0), (1, 1)], constant_values=np.nan)
        low = np.fmax(np.take_along_axis(edges, bins, 1), self.brackets[..., 0])
        high = np.fmin(np.take_along_axis(edges, bins + 1, 1), self.brackets[..., 1])
        brackets = np.stack([low, np.maximum(low, high)], axis=2)
        return replace(self, intervals=brackets, brackets=brackets, counts=counts)

    @property
    def quantiles(self) -> Array:
        """(columns, probabilities), interpolated as NumPy and R do. NaN for an empty column."""
        found = self._interpolated(roundest(*np.moveaxis(self.brackets, 2, 0)))
        return np.where(self.counts[:, None] > 0, found, np.nan)

    @property
    def errors(self) -> Array:
        """(columns, probabilities): the most by which each quantile can be off."""
        return self._interpolated(np.ptp(self.brackets, axis=2))

    def loose(self, tolerance: float = TOLERANCE) -> Array:
        """A mask of the columns in which a quantile may be off by over this share of their range.

        The standard deviation is no measure of that, since one huge value inflates it.
        """
        found, errors = self.quantiles, self.errors
        allowed = tolerance * np.ptp(found, axis=1, keepdims=True)
        # Many huge values inflate the range too. So a quantile must also be told apart from its
        # neighbours, or else be known to several digits.
        steps = np.pad(np.diff(found), [(0, 0), (1, 1)], constant_values=np.inf)
        nearest = np.minimum(steps[:, :-1], steps[:, 1:])
        allowed = np.minimum(allowed, tolerance * np.maximum(10 * nearest, np.abs(found) / 10))
        return np.asarray((errors > np.maximum(allowed, 4 * _hair(found))).any(axis=1))

    def _interpolated(self, figures: Array) -> Array:
        """From figures of the order statistics below and above the quantiles, to the quantiles'."""
        lower, upper = np.split(figures, 2, axis=1)
        fraction = (self.counts - 1)[:, None] * self.probabilities % 1
        return np.asarray(lower + fraction * (upper - lower))


def padded(edges: Sequence[Array]) -> Array:
    """Each column's edges as a row of one array, with empty bins at the end of the shorter."""
    width = max(map(len, edges), default=1)
    rows = [np.pad(own, (0, width - len(own)), "edge") for own in edges]
    return np.reshape(rows, (len(edges), width))


def cut_by_magnitude(low: float, high: float, bins: int) -> Array:
    """Edges with equally many floating-point numbers between them.

    They are even over a narrow range, and logarithmic over one that spans many powers of ten.
    """
    # A positive float's bits, read as a whole number, are its rank among all floats.
    first, last = (int(np.sign(end)) * int(np.abs(end).view(np.int64)) for end in (low, high))
    ranks = np.array([first + (last - first) * step // bins for step in range(bins + 1)])
    return np.asarray(np.sign(ranks) * np.abs(ranks).view(float))


def heavy_tailed(count: int) -> Array:
    """Evenly spaced quantiles of Student's t with 2 degrees of freedom.

    Sites check that edges are the same bits as their own, so these come from arithmetic alone.
    """
    shares = np.linspace(0, 1, count + 2)[1:-1]
    return np.asarray((2 * shares - 1) / np.sqrt(2 * shares * (1 - shares)))


def geometric(low: float, high: float, count: int, digits: int = 6) -> Array:
    """As `numpy.geomspace`, but rounded, since powers differ by processor in their last bits."""
    return np.array([float(f"{size:.{digits}g}") for size in np.geomspace(low, high, count)])


def around_roundest(low: Array, high: Array) -> Array:
    """Edges just around the roundest number of each range, to show whether rows are tied at it."""
    middles = roundest(low, high)
    return np.concatenate([middles - _hair(middles), middles + _hair(middles)])


def _hair(values: Array) -> Array:
    """A distance so small that only rounding can put two values within it."""
    return np.asarray(1e-15 * np.abs(values) + 1e-300)


@np.vectorize(otypes=[float])
def roundest(low: float, high: float) -> float:
    """The number in a range with the fewest digits, which is where recorded values lie."""
    if low <= 0 <= high:
        return 0.0
    middle = (low + high) / 2
    rounded = (float(f"{middle:.{digits}g}") for digits in range(1, 17))
    return next((number for number in rounded if low <= number <= high), middle)
