"""Fine bins of time that all sites share, and the smooth curves that stand in for counts in them.

A bin's count would often be one person, so under floors it stays at the site. What is summed is
each cosine of the bins' places, over all of a series' rows, with a third as many cosines as rows.
The coordinator takes the smoothest counts that have those sums: the ones of greatest entropy.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedspan.core.types import Array
from fedspan.models.cox.risk_sets import TIED

MAX_COSINES = 100
ROWS_A_COSINE = 3
#: How far the smooth counts may miss their sums. It keeps the solution finite, and unique.
RIDGE = 1e-10


@dataclass(frozen=True, eq=False)
class Timeline:
    """Bins of time. Each runs from the end of the one before, up to and including its own end."""

    ends: Array
    #: Each bin's place from 0 to 1, on a scale that spreads the rows about evenly.
    places: Array
    #: The earliest time that each bin can hold, which is when a curve takes that bin's step.
    steps: Array

    @classmethod
    def around(
        cls, moments: Sequence[tuple[float, float]], tied: Array, parts: int | None, fineness: int
    ) -> Self:
        """About 2,000 × `fineness` bins, and one more for each of the `tied` times.

        `moments` are the mean and deviation of the exits, and of any entries. `parts` says that
        times are whole numbers (1), or halves (2) and so on, so that nothing lies between those.
        """
        count = 2000 * fineness // len(moments)
        usual = np.sort(np.concatenate([_likely_times(*own, count) for own in moments]))
        ends = usual
        if parts:
            ends, tied = (usual * parts).round() / parts, (tied * parts).round() / parts

        def next_to(times: Array, side: int) -> Array:
            """The nearest different times that rows can have."""
            if parts:
                return np.asarray(((times * parts).round() + side) / parts)
            return np.asarray(times + side * (10 * TIED * np.abs(times) + 1e-300))

        ends = np.unique(np.concatenate([ends, tied, next_to(tied, -1)]))
        steps = np.concatenate([ends[:1], next_to(ends[:-1], 1)])
        places = np.interp(ends, usual, np.linspace(0, 1, len(usual)))
        return cls(ends, places, np.where(np.isin(ends, tied), ends, np.minimum(steps, ends)))

    @property
    def is_wide(self) -> Array:
        """Whether each bin can hold several times."""
        return np.asarray(self.steps < self.ends)

    @property
    def widths(self) -> Array:
        """Each bin's share of the scale of places."""
        return np.asarray(np.gradient(self.places))


def _likely_times(mean: float, deviation: float, count: int) -> Array:
    """About `count` times, which lie densest where times with these moments are likely to."""
    from scipy.special import stdtrit

    # Rounded, so that the order in which the sites were added does not move the bins.
    deviation = float(f"{max(deviation, 1e-6 * abs(mean)) or 1:.2g}")
    mean = round(mean / deviation, 2) * deviation
    bulk = mean + deviation * stdtrit(2, np.linspace(0, 1, count * 4 // 5)[1:-1])
    # Hazards often change fastest just after time 0, and a few rows may last far longer.
    early = np.geomspace(1e-5, 1, count // 5), np.geomspace(1e-10, 1e-5, count // 25)
    far = deviation * np.geomspace(8, 1e4, count // 50)
    size = abs(mean) + deviation
    return np.concatenate([bulk, size * np.concatenate(early), mean + far, mean - far, [0]])


def bins_of(times: Array, ends: Array) -> Array:
    """The bin of each time. A time that is past an end only by rounding is not past it."""
    return np.asarray(np.searchsorted(ends[:-1] + TIED * np.abs(ends[:-1]), times))


def cosines(places: Array, count: int) -> Array:
    """(bins, count + 1): a constant, and then the first cosines."""
    return np.asarray(np.cos(np.pi * places[:, None] * np.arange(count + 1)))


@dataclass(frozen=True, eq=False)
class Smooth:
    """The counts by bin that have given sums, and are otherwise closest to a first guess."""

    counts: Array
    #: (bins, sums): what one row in each bin adds to each sum.
    terms: Array

    @classmethod
    def of(cls, terms: Array, sums: Array, guess: Array) -> Self:
        """The first term must be 1. The counts are guess × exp(terms θ), by Newton's method."""
        counts, possible = np.zeros(len(guess)), guess > 1e-15 * guess.sum()
        if sums[0] > 0:
            shares = guess[possible] / guess.sum()
            counts[possible] = sums[0] * _tilted(shares, terms[possible], sums / sums[0])
        return cls(counts, terms)

    def variance(self, factors: Array | float = 1.0) -> Array:
        """The variance that the sums leave in the running total of factors × counts.

        It is that of Poisson counts, given their sums. It is 0 wherever the sums fix the total.
        """
        if not (total := self.counts.sum()):
            return np.zeros(len(self.counts))
        shares, terms = self.counts / total, self.terms
        products = (terms.T * shares) @ terms + RIDGE * np.eye(terms.shape[1])
        known = np.cumsum((factors * shares)[:, None] * terms, axis=0)
        explained = (np.linalg.solve(np.linalg.cholesky(products), known.T) ** 2).sum(axis=0)
        return np.asarray(total * (np.cumsum(factors**2 * shares) - explained).clip(0))


def _tilted(guess: Array, terms: Array, means: Array) -> Array:
    """The shares guess × exp(terms θ) under which the terms have these means."""
    theta, ridge = np.zeros(len(means)), RIDGE * np.eye(len(means))

    def dual(theta: Array) -> tuple[float, Array]:
        shares = np.exp((np.log(guess) + terms @ theta).clip(-200, 50))
        return shares.sum() - theta @ means + theta @ ridge @ theta / 2, shares

    value, shares = dual(theta)
    for _ in range(300):
        gradient = shares @ terms - means + ridge @ theta
        step = np.linalg.solve((terms.T * shares) @ terms + ridge, -gradient)
        if (gain := -gradient @ step) < 1e-16:
            break
        for length in 0.5 ** np.arange(40):
            # The slack lets the last steps through, whose gain is less than the rounding.
            if (trial := dual(theta + length * step))[0] < value - length * gain / 10 + 1e-11:
                theta, (value, shares) = theta + length * step, trial
                break
        else:
            break
    return shares
