"""Quantiles estimated from blurred histograms: each one places the bins of the next."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from fedspan.algorithms.summaries.blurring import doubt, unblurred
from fedspan.algorithms.summaries.histograms import (
    Search,
    around_roundest,
    cut_by_magnitude,
    geometric,
    heavy_tailed,
    padded,
    roundest,
)
from fedspan.core.types import Array

#: A rank is told from the end of the values if it lies this many doubts inside.
CLEAR = 2.5


def _nothing() -> Array:
    return np.zeros((0, 0))


@dataclass(frozen=True)
class BlurredSearch(Search):
    """A search whose histograms are totals of `Blur.histogram`, so that each rank is in doubt.

    Its brackets have a width only where a quantile's bin holds so many that it should be cut.
    """

    #: (columns, 2): bounds on all the values.
    limits: Array = field(default_factory=_nothing)
    #: (columns, edges): those of the last histograms, or of the first that are to come.
    cuts: Array = field(default_factory=_nothing)
    #: (columns, edges + 2): the weight below the lower limit, each cut and the upper limit.
    below: Array = field(default_factory=_nothing)
    #: (columns,): the standard deviation of those.
    doubts: Array = field(default_factory=_nothing)

    @classmethod
    def start(
        cls, probabilities: ArrayLike, means: Array, scales: Array, rows: int, share: ArrayLike = 1
    ) -> Self:
        search = super().start(probabilities, means, scales, rows, share)
        limits, means, scales = search.brackets[:, 0], means[:, None], scales[:, None]
        bulk = means + scales * heavy_tailed(128)
        # A long tail inflates the deviation, and leaves the quantiles near zero.
        small = scales * geometric(1e-7, 0.5, 48, digits=3)
        cuts = np.hstack([bulk, small, -small[:, ::2], [[-1e-300, 1e-300]] + 0 * means])
        return replace(search, limits=limits, cuts=np.sort(cuts.clip(limits[:, :1], limits[:, 1:])))

    @property
    def edges(self) -> Array:
        return self.cuts

    def of_columns(self, columns: Array) -> Self:
        """The first search among these columns alone, which may repeat."""
        chosen = super().of_columns(columns)
        return replace(chosen, limits=self.limits[columns], cuts=self.cuts[columns])

    def finer_edges(self, histograms: Array) -> Array:
        search = self.narrowed(histograms)
        return padded([search._even_edges(j) for j in range(len(histograms))])

    def closer_edges(self, columns: Array) -> Array:
        """The last edges, which all columns must share, and more in these columns' full bins."""
        ranges = np.unique(self.brackets[columns].reshape(-1, 2), axis=0)
        cuts = [cut_by_magnitude(low, high, 128) for low, high in ranges if low < high]
        cuts += map(self._even_edges, np.arange(len(self.cuts))[columns])
        return np.unique(np.concatenate([*self.cuts[columns], self.cuts[0], *cuts]))

    def narrowed(self, histograms: Array, edges: Array | None = None) -> Self:
        cuts = self.cuts if edges is None else edges
        below = np.zeros((len(cuts), cuts.shape[1] + 2))
        for own, total in zip(below, histograms, strict=True):
            own[1:] = np.cumsum(unblurred(total))
        doubts, counts = np.array(list(map(doubt, histograms))), below[:, -1]
        search = replace(self, cuts=cuts, below=below, doubts=doubts, counts=counts)
        bins = search._bins
        low, high = (np.take_along_axis(search._ends, bins + side, 1) for side in (0, 1))
        is_full = np.take_along_axis(np.diff(below), bins, 1) > (5 * doubts + counts / 20)[:, None]
        brackets = np.stack([low, np.where(is_full, high, low)], axis=2)
        return replace(search, brackets=np.tile(brackets, (1, 2, 1)))

    @property
    def quantiles(self) -> Array:
        """(columns, probabilities), each with no more digits than its doubt allows."""
        found = np.full(self._ranks.shape, np.nan)
        for j, (ranks, reach) in enumerate(zip(self._ranks, self.doubts, strict=True)):
            if self.counts[j] > 0:
                reach = min(reach / 3, self.counts[j] / 50)
                sides = self._at(j, np.array([ranks - reach, ranks + reach]))
                low, high = sides.clip(*self.cuts[j, [0, -1]])
                # Noise puts a little weight just beside a tied value.
                beside = np.minimum(np.ptp(low), np.abs(low)) / 500
                found[j] = np.sort(roundest(low - beside, high + beside))
        return found

    @property
    def clear_quantiles(self) -> Array:
        """The quantiles, with NaN for any that the noise could put outside all the values."""
        tails = self.counts[:, None] * np.minimum(self.probabilities, 1 - self.probabilities)
        return np.where(tails >= CLEAR * self.doubts[:, None], self.quantiles, np.nan)

    @property
    def tied_quantiles(self) -> Array:
        """The quantiles, with all that share a bin at one value, since its rows may all be tied."""
        found = self.quantiles
        for own, bins in zip(found, self._bins, strict=True):
            first, last = (np.searchsorted(bins, bins, side) for side in ("left", "right"))
            own[:] = own[(first + last) // 2]
        return found

    @property
    def _bins(self) -> Array:
        """(columns, probabilities): the bin of each quantile."""
        return np.asarray((self.below[:, None, 1:-1] < self._ranks[:, :, None]).sum(axis=2))

    @property
    def _ranks(self) -> Array:
        """(columns, probabilities): the weight below each quantile, kept clear of the ends."""
        counts = self.counts[:, None]
        margin = np.minimum(CLEAR * self.doubts[:, None], counts / 10)
        return np.asarray((counts * self.probabilities).clip(margin, counts - margin))

    @property
    def _ends(self) -> Array:
        return np.sort(np.hstack([self.limits, self.cuts]))

    def _at(self, column: int, ranks: Array) -> Array:
        """The values that have these weights below them."""
        ends = np.sort(np.append(self.cuts[column], self.limits[column]))
        return np.asarray(np.interp(ranks, self.below[column], ends))

    def _even_edges(self, column: int) -> Array:
        """Edges with about equally many values between them, at round numbers that may be tied."""
        whole = self.counts[column]
        count = int(np.clip(whole / (self.doubts[column] or 1), 24, 500))
        points = self._at(column, whole * (np.arange(count) + 0.5) / count)
        # Some go by width, since a small group may lie in a thin tail.
        low, high = points[[count // 50, -1 - count // 50]]
        # These are lopsided, so that none lies within rounding of one of the others.
        wider = np.linspace(low - (high - low) / 4, high + (high - low) / np.pi, count // 2)
        points = np.concatenate([points, wider])
        points = np.unique(np.where(np.abs(points) > 1e-299, points, 0))
        ends = np.append(points[1:], points[-1] + 1e-6 * abs(points[-1]))
        return np.unique(around_roundest(points, ends))
