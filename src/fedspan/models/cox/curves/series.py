"""A series of times as the coordinator knows it: by fine bin, exactly or from blurred counts."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedspan.algorithms.summaries.blurring import noise_covariance, unblurred
from fedspan.core.types import Array


@dataclass(frozen=True, eq=False)
class Series:
    """A series' rows and their weight, by fine bin."""

    rows: Array
    weight: Array

    def variance(self, factors: Array | float = 1.0) -> Array:
        """The variance of the running total of factors × weight, about that of the pooled rows."""
        return np.zeros(len(self.rows))


@dataclass(frozen=True, eq=False)
class BlurredSeries(Series):
    """Blurred counts in intervals of time, each of which is spread over its bins as was guessed."""

    #: Each bin's interval, and its share of that interval.
    interval: Array
    share: Array
    #: The total of the sites' blurred histograms of weight.
    total: Array

    @classmethod
    def of(cls, totals: Array, cuts: Array, guess: Array) -> Self:
        """From the `totals` of rows and of any weights. `cuts` marks each interval's last bin."""
        interval = np.cumsum(cuts) - cuts
        share = guess / np.bincount(interval, guess)[interval]
        counts = [unblurred(own)[interval] * share for own in totals]
        return cls(counts[0], counts[-1], interval, share, totals[-1])

    def variance(self, factors: Array | float = 1.0) -> Array:
        """It is the noise's at the intervals' ends. Inside one, it is unsure who came first."""
        means = np.bincount(self.interval, self.share * factors)
        products = noise_covariance(self.total) * np.outer(means, means)
        at_ends = np.append(0, products.cumsum(axis=0).cumsum(axis=1).diagonal())
        passed = np.cumsum(self.share)
        # The more that an interval holds, the more its rows may crowd to one side of it.
        sizes = np.bincount(self.interval, self.rows)
        spread = sizes * (1 + sizes / 16) * (self.weight.sum() / self.rows.sum()) ** 2
        # What a row adds, if it lies at random in its interval, has this variance so far.
        reached = np.cumsum(self.share * factors) - (np.cumsum(means) - means)[self.interval]
        steps = self.share * factors * (factors - 2 * reached + self.share * factors)
        within = np.cumsum(spread[self.interval] * steps)
        return np.asarray((np.interp(passed, np.arange(len(at_ends)), at_ends) + within).clip(0))


@dataclass(frozen=True, eq=False)
class AveragedSeries(Series):
    """Two estimates with independent noise, whose running totals are weighted by precision."""

    parts: tuple[Series, Series]

    @classmethod
    def of(cls, first: Series, second: Series) -> Self:
        from scipy.optimize import isotonic_regression

        variances = first.variance() + 1e-9, second.variance() + 1e-12
        share = variances[1] / sum(variances)
        running = (
            share * np.cumsum(one) + (1 - share) * np.cumsum(other)
            for one, other in ((first.rows, second.rows), (first.weight, second.weight))
        )
        rows, weight = (np.diff(isotonic_regression(own).x, prepend=0) for own in running)
        return cls(rows, weight, (first, second))

    def variance(self, factors: Array | float = 1.0) -> Array:
        first, second = (part.variance(factors) for part in self.parts)
        return np.asarray(first * second / (first + second + 1e-300))


def even_cuts(guess: Array, intervals: int, apart: Array) -> Array:
    """A mask of the bins that end intervals of about equal counts.

    A bin is an interval by itself if it is to be kept `apart`, or holds as much as one should.
    """
    running = np.cumsum(guess)
    apart = apart | (guess >= running[-1] / intervals)
    cuts = apart | np.append(apart[1:], True)
    # No interval lies wholly before the first bin that may hold a row.
    cuts &= running > 1e-12 * running[-1]
    cuts[np.searchsorted(running, running[-1] * np.arange(1, intervals) / intervals)] = True
    return np.asarray(cuts)
