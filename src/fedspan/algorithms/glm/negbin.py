"""The negative binomial, whose variance is μ + αμ², and Newton's method for β and α together.

Working with α = 1/θ makes the Poisson model the ordinary point α = 0. A row's log-likelihood is

    ℓ = A(y, α) + y log μ − (y + 1/α) log(1 + αμ) − log y!,    A(y, α) = Σₖ log(1 + kα) over k < y
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.polynomial import Polynomial

from fedspan.algorithms.convex.families import MAX_EXPONENT, Binomial, Poisson, log_factorial
from fedspan.algorithms.convex.losses import Terms
from fedspan.algorithms.convex.newton import FederatedNewton
from fedspan.algorithms.convex.quadratic import solve_definite
from fedspan.core.cohort import Cohort
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import summed
from fedspan.core.types import Array, Arrays

#: From this θ on, Stirling's series is exact to rounding, and differences of log Γ are not.
STIRLING_THETA = 30
#: The rest of Stirling's series for log Γ(1/z), and the series of log(1 + t)/t.
_STIRLING = Polynomial([0, 1 / 12, 0, -1 / 360, 0, 1 / 1260, 0, -1 / 1680])
_LOG_RATIO = Polynomial([(-1) ** k / (k + 1) for k in range(12)])
#: The most that one step changes the logarithm of a typical row's variance.
MAX_LOG_STEP = 4.0


@dataclass(frozen=True)
class NegativeBinomial(Poisson):
    alpha: float = 0.0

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

    def log_likelihoods(self, predictor: Array, y: Array, weight: Array, scale: float) -> Array:
        return np.asarray(weight * (self.in_alpha(predictor, y)[0] - log_factorial(y)))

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


@dataclass(frozen=True, kw_only=True)
class NegativeBinomialNewton(FederatedNewton):
    """Minimises −ℓ over x = (β, α), with α at least 0.

    −ℓ is not convex in α. But a row's variance is proportional to v = α + 1/μ, so the step fits
    the curve a·log v + b/v, as for a normal variance, to −ℓ with β at its best. β then follows.
    What β loses by not being at its best is itself proportional to 1/v, and the terms in `alone`
    allow for that: without them β overshoots whenever α falls far.

    Of a penalty, it takes only the ridge.
    """

    loss: NegativeBinomial
    #: The pooled mean count.
    average: float

    def step(self, total: Arrays, x: Array) -> tuple[Array, float]:
        hessian, gradient, alpha = total["hessian"], total["gradient"], x[-1]
        if self.penalty:
            ridge = np.broadcast_to(self.penalty.l2, x.shape)
            hessian, gradient = hessian + np.diag(ridge), gradient + ridge * x
        sides = np.c_[gradient[:-1], hessian[:-1, -1]]
        alone, drift = solve_definite(hessian[:-1, :-1], sides).T
        v = alpha + 1 / self.average
        slope = (gradient[-1] - drift @ gradient[:-1]) * v - gradient[:-1] @ alone / 2
        curvature = (hessian[-1, -1] - drift @ hessian[:-1, -1]) * v**2 + slope
        fits = min(curvature, curvature + slope) > 0
        log_step = -np.log1p(slope / curvature) if fits else -np.sign(slope)
        change = max(-alpha, v * np.expm1(np.clip(log_step, -MAX_LOG_STEP, MAX_LOG_STEP)))
        decrement = np.sqrt(abs(gradient[:-1] @ alone) + abs(slope * change / v))
        return x + np.append(-alone - (drift + alone / v) * change, change), float(decrement)

    @site_step(
        "NegativeBinomialNewton.differentiate", sends=summed("hessian", "objective", "gradient")
    )
    def differentiate(self, cohort: Cohort, x: Array) -> Reply:
        """The site's log-likelihood, gradient and Hessian in the coefficients and dispersion."""
        family, weight = replace(self.loss, alpha=float(x[-1])), cohort.rows["weight"]
        near = family.expand(cohort, x[:-1])
        value, slope, curvature = family.in_alpha(near.predictor, cohort.rows["y"])
        mixed = -near.slope * family.information(near.predictor, near.curvature, np.ones(1))
        side, corner = mixed @ near.design, -weight @ curvature
        if family.site_effects:
            own = np.maximum(cohort.totals(near.curvature), np.finfo(float).tiny)
            corner -= np.sum(cohort.totals(mixed) ** 2 / own)
        return Reply(
            send={
                "objective": -weight @ value,
                "gradient": np.append(near.sums()["gradient"], -weight @ slope),
                "hessian": np.block([[near.pooled_hessian(), side[:, None]], [side, corner]]),
            }
        )


def _log_product(y: Array, alpha: float) -> Terms:
    """Σₖ log(1 + kα) over k < y, and its two derivatives in α."""
    from scipy.special import digamma, gammaln, polygamma

    if alpha * STIRLING_THETA > 1:
        theta = 1 / alpha
        first, second = digamma(y + theta) - digamma(theta), polygamma(1, y + theta)
        second -= polygamma(1, theta)
        return (
            gammaln(y + theta) - gammaln(theta) + y * np.log(alpha),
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
