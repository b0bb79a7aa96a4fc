"""The features of the nonlinear model: ramps, and products of up to three of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise
from typing import Self

import numpy as np

from fedspan.core.types import Array

#: The pooled quantiles that place the ramps: the ends, the outer percentiles, and 48ths.
PROBABILITIES = np.concatenate([[0, 0.01], np.arange(1, 48) / 48, [0.99, 1]])
#: A line goes flat at the outer percentiles, or this many interquartile ranges past the quartiles.
FENCE = 2.0


class Kind(IntEnum):
    """What a term is. Terms of one kind have a common prior. The first five are single ramps."""

    LINE = 0
    #: A line that goes on through a long tail.
    LONG_LINE = 1
    #: Ramps that each span a 4th, a 16th and a 48th of the rows.
    COARSE = 2
    FINE = 3
    FINEST = 4
    LINE_BY_LINE = 5
    LINE_BY_RAMP = 6
    RAMP_BY_RAMP = 7
    TRIPLE = 8
    #: A product that the search found.
    FOUND = 9


#: A ramp is gain·clip(x, low, high) − center, for x a `feature` of X that comes from the table's
#: `column`. It has about this `mean`, and the straight line closest to it is slope·x.
FIELDS = ("feature", "column", "kind", "low", "high", "gain", "center", "mean", "slope")


@dataclass(frozen=True)
class Ramps:
    """A table with a row of `FIELDS` for each ramp. Ramp 0 is the constant 1."""

    table: Array

    @classmethod
    def place(cls, columns: Array, quantiles: dict[int, Array], pairs: dict[int, Array]) -> Self:
        """Each feature's line, in order, and then the ramps of those that have `quantiles`.

        `pairs` holds the values of the features that have only two. The table ends with two more
        copies of all this: see `corners`.
        """
        lines: list[tuple[float, ...]] = [
            (j, c, Kind.LINE, -1e100, 1e100, 1, 0, 0, 1) for j, c in enumerate(columns.tolist())
        ]
        others = []
        for feature, knots in quantiles.items():
            sample = knots[2:-2]
            for kind, low, high in _spans(knots):
                gain = 1 if kind <= Kind.LONG_LINE else 1 / (high - low)
                values = gain * np.clip(sample, low, high)
                slope = np.cov(values, sample)[0, 1] / max(sample.var(ddof=1), 1e-12)
                center, slope = (0, 1) if kind <= Kind.LONG_LINE else (values.mean(), slope)
                ramp = (feature, columns[feature], kind, low, high, gain, center, 0, slope)
                if kind == Kind.LINE:
                    lines[feature] = ramp
                else:
                    others.append(ramp)
        for feature, (low, high) in pairs.items():
            lines[feature] = (feature, columns[feature], Kind.LINE, low, high, 1, 0, 0, 1)
        copies = np.tile(np.array(lines + others, float), (3, 1, 1))
        _, _, kinds, low, high, gain, center, _, _ = copies[0].T
        bounded = (kinds >= Kind.COARSE) | np.isin(np.arange(len(kinds)), list(pairs))
        copies[1:, bounded, 6] = (gain * [low, high])[:, bounded]
        copies[..., 7] = center - copies[..., 6]
        copies[1:, bounded, 2] = Kind.FOUND
        copies[1:, ~bounded, 2] = -1
        return cls(copies.reshape(-1, len(FIELDS)))

    def corners(self, ramp: int) -> list[int]:
        """The ramp shifted to be 0 at its low end, and at its high end; or a line as it is.

        A product of such ramps is 0 but in one corner, as a rule of a tree is.
        """
        size = len(self) // 3
        if ramp >= size or self.table[ramp + size, 2] < 0:
            return [ramp]
        return [ramp + size, ramp + 2 * size]

    def __len__(self) -> int:
        return len(self.table)

    @property
    def features(self) -> Array:
        return self.table[:, 0].astype(int)

    @property
    def columns(self) -> Array:
        return self.table[:, 1].astype(int)

    @property
    def kinds(self) -> Array:
        return self.table[:, 2].astype(int)

    def ends(self, feature: int) -> Array:
        """Where this feature's coarse ramps start and stop."""
        return self.table[(self.features == feature) & (self.kinds == Kind.COARSE), 3:5]

    def values(self, X: Array) -> Array:
        """(ramps, rows)."""
        low, high, gain, center = self.table.T[3:7, :, None]
        values = np.ascontiguousarray(X.T)[self.features]
        np.clip(values, low, high, out=values)
        values *= gain
        values -= center
        return values


def _spans(knots: Array) -> Iterator[tuple[Kind, float, float]]:
    """The kind and the two ends of each ramp of a column with these quantiles."""
    inner = knots[1:-1]
    first, third = inner[[12, 36]]
    low = min(inner[0], first - FENCE * (third - first))
    high = max(inner[-1], third + FENCE * (third - first))
    if low == high:
        # Nearly all rows share one value. The rest lie far out, where no site's slope should go.
        low, high = low - 1, high + 1
    yield Kind.LINE, low, high
    if knots[0] < low or knots[-1] > high:
        yield Kind.LONG_LINE, min(low, 1.25 * knots[0]), max(high, 1.25 * knots[-1])
    coarser = 2
    levels = {
        Kind.COARSE: inner[::12],
        Kind.FINE: np.append(inner[::3], knots[[0, -1]]),
        Kind.FINEST: knots,
    }
    for kind, chosen in levels.items():
        if len(edges := np.unique(chosen)) > coarser:
            coarser = len(edges)
            yield from ((kind, *ends) for ends in pairwise(edges))


@dataclass(frozen=True)
class Terms:
    """Each term is the product of three ramps, of which the last ones may be the constant."""

    ramps: Ramps
    #: (terms, 3): indices of ramps.
    factors: Array

    def __len__(self) -> int:
        return len(self.factors)

    @property
    def columns(self) -> Array:
        """(terms, 3): the columns that each term depends on, descending and padded with 0."""
        return np.sort(self.ramps.columns[self.factors], axis=1)[:, ::-1]

    def compact(self) -> "Terms":
        """The same terms, without the ramps that none of them uses."""
        used = np.union1d(0, self.factors)
        return Terms(Ramps(self.ramps.table[used]), np.searchsorted(used, self.factors))

    def matrix(self, X: Array) -> Array:
        """(rows, terms), stored term by term."""
        ramps = self.ramps.values(X)
        values = ramps[self.factors[:, 0]]
        for factor in self.factors.T[1:]:
            for term in np.flatnonzero(factor):
                values[term] *= ramps[factor[term]]
        return np.asarray(values.T)

    def averaged(self, column: int) -> "Terms":
        """These terms, with the ramps of all other columns held at their means."""
        table = self.ramps.table.copy()
        others = ~np.isin(self.ramps.columns, [0, column])
        table[others, 5], table[others, 6] = 0, -table[others, 7]
        return Terms(Ramps(table), self.factors)

    def straightened(self, X: Array) -> Array:
        """As `matrix`, with each ramp replaced by its closest line and each product by 0."""
        first, single = self.factors[:, 0], self.factors[:, 1] == 0
        return np.asarray(X[:, self.ramps.features[first]] * self.ramps.table[first, -1] * single)


def single_terms(ramps: Array) -> Array:
    """The factors of terms that are one ramp each."""
    return np.pad(ramps[:, None], [(0, 0), (0, 2)])
