"""A series of times as the coordinator knows it: by fine bin, exactly or fitted to some sums."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fedspan.algorithms.summaries.blurring import noise_covariance
from fedspan.core.types import Array

#: The variance that an exact sum is given. It keeps the fit finite, and unique.
RIDGE = 1e-7


@dataclass(frozen=True, eq=False)
class Series:
    """A series' rows and their weight, by fine bin."""

    rows: Array
    weight: Array

    def variance(self, factors: Array | float = 1.0) -> Array:
        """The variance of the running total of factors × weight, about that of the pooled rows."""
        return np.zeros(len(self.rows))


@dataclass(frozen=True, eq=False)
class Sums:
    """Some totals over a series. The first axis has those of rows, and then of any weights."""

    #: (bins, sums): what a row in each bin adds to each sum.
    terms: Array
    totals: Array
    #: The covariance of their noise is this pattern times the variance.
    pattern: Array
    variances: Array

    @classmethod
    def of_histograms(cls, blurred: Array, cuts: Array) -> Self:
        pattern = noise_covariance(np.ones(blurred.shape[1]))
        return cls(np.eye(cuts.sum())[interval_of(cuts)], blurred[:, :-1], pattern, blurred[:, -1])


@dataclass(frozen=True, eq=False)
class FittedSeries(Series):
    """The counts that meet some sums within their noise, and are otherwise nearest to a guess."""

    #: The sums' terms, as a sparse matrix, and the covariance of their noise, in rows.
    terms: Any
    noise: Array
    #: Σw²/Σw, which is the weight of a row for the purpose of a variance.
    row_weight: float
    #: The variance of a count about the guess, as a multiple of the count.
    dispersion: float

    @classmethod
    def of(cls, guess: Array, parts: Sequence[Sums], dispersion: float) -> Self:
        """The first of the `parts` must be a histogram."""
        from scipy import linalg, sparse

        terms = sparse.csr_array(np.hstack([part.terms for part in parts]))
        # Its noise is in proportion to the weight of a typical row.
        variances = parts[0].variances
        noise = variances[0] * linalg.block_diag(*(part.pattern for part in parts))
        noise += RIDGE * np.eye(len(noise))
        fits = []
        for measure, unit in enumerate(np.sqrt(variances / variances[0])):
            totals = np.concatenate([part.totals[measure] for part in parts]) / unit
            guess = guess * parts[0].totals[measure].sum() / unit / guess.sum()
            guess = _tilted(guess, terms, totals, noise)
            fits.append(unit * guess * (guess > 1e-12))
        return cls(fits[0], fits[-1], terms, noise, unit, dispersion)

    def variance(self, factors: Array | float = 1.0) -> Array:
        """It is that of independent counts, given the sums."""
        from scipy import linalg

        counts = self.dispersion * self.weight / self.row_weight
        root = np.linalg.cholesky(_products(self.terms, counts) + self.noise)
        whitened = self.terms @ linalg.solve_triangular(root, np.eye(len(root)), lower=True).T
        explained = (np.cumsum((factors * counts)[:, None] * whitened, axis=0) ** 2).sum(axis=1)
        return np.asarray(self.row_weight**2 * (np.cumsum(factors**2 * counts) - explained).clip(0))


def _tilted(guess: Array, terms: Any, totals: Array, noise: Array) -> Array:
    """The counts guess × exp(terms θ) of greatest entropy, by Newton's method on the dual."""
    theta, logs = np.zeros(len(totals)), np.log(guess)

    def dual(theta: Array) -> tuple[float, Array]:
        counts = np.exp((logs + terms @ theta).clip(-200, 50))
        return counts.sum() - theta @ totals + theta @ noise @ theta / 2, counts

    value, counts = dual(theta)
    for _ in range(100):
        gradient = terms.T @ counts - totals + noise @ theta
        step = np.linalg.solve(_products(terms, counts) + noise, -gradient)
        if (gain := -gradient @ step) < 1e-12 * counts.sum():
            break
        for length in 0.5 ** np.arange(40):
            if (trial := dual(theta + length * step))[0] < value - length * gain / 10:
                theta, (value, counts) = theta + length * step, trial
                break
        else:
            break
    return counts


def _products(terms: Any, counts: Array) -> Array:
    return np.asarray((terms.T @ terms.multiply(counts[:, None])).toarray())


def interval_of(cuts: Array) -> Array:
    """Each bin's interval, from a mask of the bins that end one."""
    return np.asarray(np.cumsum(cuts) - cuts)


def spread(totals: Array, cuts: Array, guess: Array) -> Array:
    """Each interval's total, shared among its bins in proportion to the guess."""
    interval = interval_of(cuts)
    return np.asarray(guess * (totals / np.bincount(interval, guess))[interval])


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
