"""Inference from m imputations (Rubin 1987).

With W the mean of their covariances and B the covariance of their estimates, the mean estimate
has the covariance T = W + (1 + 1/m)B.
"""

from dataclasses import dataclass

import numpy as np

from fedspan.core.types import Array


@dataclass(frozen=True, eq=False)
class Pooled:
    """The estimates of m imputations, pooled, with their total and between covariances."""

    estimates: Array
    total: Array
    between: Array
    m: int
    #: The degrees of freedom without gaps; None for a normal test.
    complete: float | Array | None

    @property
    def missing_share(self) -> Array:
        """For each estimate, the share of its variance that is due to the gaps."""
        with np.errstate(invalid="ignore"):  # a column that was left out has neither
            return np.asarray((1 + 1 / self.m) * self.between.diagonal() / self.total.diagonal())

    @property
    def freedom(self) -> Array:
        """Each estimate's degrees of freedom, by Barnard and Rubin (1999)."""
        share, full = np.maximum(self.missing_share, 1e-8), self.complete
        observed = np.inf if full is None else (full + 1) / (full + 3) * full * (1 - share)
        return np.asarray(1 / (share**2 / (self.m - 1) + 1 / observed))

    def joint_test(self, places: Array) -> tuple[float, float]:
        """D₁ of Li, Raghunathan and Rubin (1991): F, and its denominator's degrees of freedom."""
        k, block, estimates = len(places), np.ix_(places, places), self.estimates[places]
        added = (1 + 1 / self.m) * self.between[block]
        within = self.total[block] - added
        rise = max(np.trace(np.linalg.solve(within, added)) / k, 1e-8)
        statistic = estimates @ np.linalg.solve(within, estimates) / (k * (1 + rise))
        if (t := k * (self.m - 1)) > 4:
            freedom = 4 + (t - 4) * (1 + (1 - 2 / t) / rise) ** 2
        else:
            freedom = t * (1 + 1 / k) * (1 + 1 / rise) ** 2 / 2
        return float(statistic), min(float(freedom), float(self.complete or np.inf))
