"""The model of one incomplete variable given all others, with a random intercept for the site.

    a number:    x ~ N(η, σ²)           η = Zβ + aⱼ,    aⱼ ~ N(0, σ²/λ)
    a category:  x ~ softmax(0, η)      with σ = 1, and a column of β for each level but the first

Each site solves for its own aⱼ, so the gradient and Hessian in β are sums.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.types import Array, Arrays


@dataclass(frozen=True)
class Variable:
    """An incomplete variable's columns: one of numbers, or an indicator for each later level."""

    start: int
    #: For a category, the pooled share of each level.
    shares: tuple[float, ...] = ()

    @property
    def width(self) -> int:
        return max(1, len(self.shares) - 1)

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + self.width)

    @property
    def marginal(self) -> Array:
        """The η that ignores all other variables. Numbers are standardised."""
        return np.log(np.divide(self.shares[1:], self.shares[0])) if self.shares else np.zeros(1)

    def moments(self, predictor: Array) -> tuple[Array, Array]:
        """Each row's mean, and its covariance over σ²."""
        if not self.shares:
            return predictor, np.ones((len(predictor), 1, 1))
        top = np.maximum(predictor.max(axis=1, keepdims=True), 0)
        odds = np.exp(predictor - top)
        mean = odds / (np.exp(-top) + odds.sum(axis=1, keepdims=True))
        return mean, mean[:, :, None] * (np.eye(self.width) - mean[:, None])

    def draw(self, predictor: Array, sigma: float, uniform: Array) -> Array:
        """A number, or a level's position, for each row."""
        if not self.shares:
            return np.asarray(predictor[:, 0] + sigma * normal(uniform))
        # A draw beyond all later levels wraps round to the first.
        passed = (self.moments(predictor)[0].cumsum(axis=1) <= uniform[:, None]).sum(axis=1)
        return np.asarray((passed + 1) % len(self.shares))

    def encode(self, values: Array) -> Array:
        return values[:, None] == np.arange(1, len(self.shares)) if self.shares else values[:, None]


class Regression:
    """One variable's model at β, (predictors, width), with each site's intercept at its best."""

    def __init__(
        self,
        cohort: Cohort,
        variable: Variable,
        table: Array,
        observed: Array,
        beta: Array,
        precision: float,
    ) -> None:
        self.cohort, self.precision, self.observed = cohort, precision, observed
        self.Z, x = np.delete(table, variable.columns, axis=1), table[:, variable.columns]
        self.shared = self.Z @ beta
        self.intercepts = np.zeros((len(cohort), variable.width))
        for _ in range(50):
            mean, spread = variable.moments(self.shared + cohort.spread(self.intercepts))
            self.residuals = (mean - x) * observed[:, None]
            self.curvature = spread * observed[:, None, None]
            own = cohort.totals(self.curvature) + precision * np.eye(variable.width)
            #: The intercepts' posterior covariance, over σ².
            self.posterior = np.linalg.inv(own)
            slope = cohort.totals(self.residuals) + precision * self.intercepts
            step = -np.vecdot(self.posterior, slope[:, None])
            longest = np.abs(step).max(axis=1, keepdims=True)
            if (longest < 1e-10).all():
                break
            self.intercepts += step / np.maximum(1, longest * bool(variable.shares))

    def sums(self) -> Arrays:
        """The gradient and Hessian in β, column after column, and the sums for the variances."""
        Z, (sites, width) = self.Z, self.intercepts.shape
        hessian = np.empty((width, Z.shape[1], width, Z.shape[1]))
        mixed = np.empty((sites, width, Z.shape[1], width))
        for k, other in product(range(width), repeat=2):
            weighted = Z * self.curvature[:, k, other, None]
            hessian[k, :, other], mixed[:, k, :, other] = (
                weighted.T @ Z,
                self.cohort.totals(weighted),
            )
        flat = mixed.reshape(sites, width * Z.shape[1], width)
        absorbed = np.tensordot(flat @ self.posterior, flat, axes=([0, 2], [0, 2]))
        squares = np.sum(self.intercepts**2)
        total_variance = np.trace(self.posterior, axis1=1, axis2=2).sum()
        return {
            "gradient": (self.residuals.T @ Z).ravel(),
            "hessian": hessian.reshape(absorbed.shape) - absorbed,
            "squares": np.sum(self.residuals**2) + self.precision * squares,
            "rows": self.observed.sum(),
            "intercept squares": squares,
            "intercept freedom": sites * width - self.precision * total_variance,
        }

    def predictors(self, noise: Array) -> Array:
        """Each row's η, with its site's intercept drawn by this N(0, σ²) noise."""
        drawn = self.intercepts + np.vecdot(np.linalg.cholesky(self.posterior), noise[:, None])
        return np.asarray(self.shared + self.cohort.spread(drawn))


def normal(uniform: Array) -> Array:
    from scipy.special import ndtri

    return np.asarray(ndtri(np.maximum(uniform, 2.0**-54)))
