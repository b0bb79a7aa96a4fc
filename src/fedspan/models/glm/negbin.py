"""The negative binomial, whose variance is μ + αμ².

Working with α = 1/θ makes the Poisson model the ordinary point α = 0. A row's log-likelihood is

    ℓ = A(y, α) + y log μ − (y + 1/α) log(1 + αμ) − log y!,    A(y, α) = Σₖ log(1 + kα) over k < y
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import scipy
from numpy.polynomial import Polynomial

from fedspan.algorithms.convex.expansion import LinearExpansion
from fedspan.algorithms.convex.losses import Terms
from fedspan.core.cohort import Cohort
from fedspan.core.types import Array, Arrays
from fedspan.regression.families import MAX_EXPONENT, Binomial, Poisson

#: From this θ on, Stirling's series is exact to rounding, and differences of log Γ are not.
STIRLING_THETA = 30
#: The rest of Stirling's series for log Γ(1/z), and the series of log(1 + t)/t.
_STIRLING = Polynomial([0, 1 / 12, 0, -1 / 360, 0, 1 / 1260, 0, -1 / 1680])
_LOG_RATIO = Polynomial([(-1) ** k / (k + 1) for k in range(12)])


@dataclass(frozen=True)
class NegativeBinomial(Poisson):
    alpha: float = 0.0

    links: ClassVar = {"log": "rate ratio"}

    def terms(self, predictor: Array, y: Array) -> Terms:
        alpha, predictor = self.alpha, np.minimum(predictor, MAX_EXPONENT)
        if alpha == 0:
            return super().terms(predictor, y)
        mean = np.exp(predictor)
        inflation, excess = 1 + alpha * mean, predictor - np.log(np.where(y > 0, y, 1))
        value = (y + 1 / alpha) * (np.log1p(alpha * mean) - np.log1p(alpha * y)) - y * excess
        return value, (mean - y) / inflation, mean / inflation * (1 + alpha * y) / inflation

    def information(self, predictor: Array, curvature: Array, weight: Array) -> Array:
        mean = np.exp(np.minimum(predictor, MAX_EXPONENT))
        return np.asarray(weight * mean / (1 + self.alpha * mean))

    def first_guess(self, y: Array, average: float) -> Array:
        # The logarithms of very scattered counts lie far below that of their mean.
        pull = (self.alpha / 6) ** 2
        return (super().first_guess(y, average) + pull * average) / (1 + pull)

    def alpha_sums(self, near: LinearExpansion) -> Arrays:
        """The whole log-likelihood, and the score and the information that involve α."""
        cohort, y = near.cohort, near.cohort.rows["y"]
        weight = self.weights(cohort)
        value, slope, curvature = self.in_alpha(near.predictor, y)
        mixed = -near.slope * self.information(near.predictor, near.curvature, np.ones(1))
        profiled = 0.0
        if self.site_effects:
            own = np.maximum(cohort.totals(near.curvature), np.finfo(float).tiny)
            profiled = np.sum(cohort.totals(mixed) ** 2 / own)
        return {
            "likelihood": weight @ (value - scipy.special.gammaln(y + 1)),
            "alpha score": weight @ slope,
            "alpha cross": mixed @ near.design,
            "alpha information": np.array([-weight @ curvature, profiled]),
        }

    def in_alpha(self, predictor: Array, y: Array) -> Terms:
        """For each row: ℓ + log y!, and its first and second derivatives in α."""
        predictor = np.minimum(predictor, MAX_EXPONENT)
        mean, (counts, rows) = np.exp(predictor), np.unique(y, return_inverse=True)
        product = (part[rows] for part in _log_product(counts, self.alpha))
        power = _log_power(mean, y, self.alpha)
        value, slope, curvature = (a - b for a, b in zip(product, power, strict=True))
        return value + y * predictor, slope, curvature

    def _intercepts(self, cohort: Cohort, shared: Array, y: Array, weight: Array) -> Array:
        """Each site's best intercept, as in a logistic model of y successes and θ failures."""
        if self.alpha == 0:
            return super()._intercepts(cohort, shared, y, weight)
        trials = y + 1 / self.alpha
        return Binomial()._intercepts(
            cohort, shared + np.log(self.alpha), y / trials, weight * trials
        )


def _log_product(y: Array, alpha: float) -> Terms:
    """Σₖ log(1 + kα) over k < y, and its two derivatives in α."""
    if alpha * STIRLING_THETA > 1:
        theta = 1 / alpha
        first, second = (
            scipy.special.digamma(y + theta) - scipy.special.digamma(theta),
            scipy.special.polygamma(1, y + theta),
        )
        second -= scipy.special.polygamma(1, theta)
        return (
            scipy.special.gammaln(y + theta) - scipy.special.gammaln(theta) + y * np.log(alpha),
            theta * (y - theta * first),
            theta**2 * (theta**2 * second + 2 * theta * first - y),
        )
    value, slope, curvature = _log_power(y, y - 0.5, alpha)
    rest, first, second = (_STIRLING.deriv(order) for order in range(3))
    shrink = 1 / (1 + alpha * y)
    z = alpha * shrink
    return (
        value - y + rest(z) - rest(alpha),
        slope + first(z) * shrink**2 - first(alpha),
        curvature + second(z) * shrink**4 - 2 * y * first(z) * shrink**3 - second(alpha),
    )


def _log_power(m: Array, k: Array, alpha: float) -> Terms:
    """(k + 1/α) log(1 + αm) and its two derivatives in α, without cancellation near α = 0."""
    t = alpha * m
    small, log, share = t < 0.02, np.log1p(t), m / (1 + t)
    parts = [
        m ** (order + 1) * _LOG_RATIO.deriv(order)(np.where(small, t, 0)) for order in range(3)
    ]
    if not small.all():
        value = log / alpha
        slope = (share - value) / alpha
        closed = value, slope, -(share**2 + 2 * slope) / alpha
        parts = [np.where(small, *forms) for forms in zip(parts, closed, strict=True)]
    return k * log + parts[0], k * share + parts[1], parts[2] - k * share**2
