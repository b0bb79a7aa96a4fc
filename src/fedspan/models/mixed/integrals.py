"""A site's likelihood with its effects integrated out, for outcomes that are not Gaussian.

With bⱼ = Λu and u ~ N(0, I), the integrand is exp(−h(u)) for h = Σᵢ wᵢ loss(ηᵢ) + |u|²/2. Its mode
is û and its curvature there H. Laplace's method gives f = h(û) + ½ log |H|, and adaptive
quadrature (Liu and Pierce 1994) sums over Gauss-Hermite points that are centred and scaled so.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.types import Array
from fedspan.models.mixed.method import triangle
from fedspan.regression.families import Binomial, Family

QUADRATURE_POINTS = 25
#: Of the central differences behind Laplace's Hessian, in standardised units.
DIFFERENCE = 1e-4


@dataclass(frozen=True)
class Integral:
    """The sites' marginal likelihoods at the coefficients x and the effects' covariance ΛΛᵀ."""

    cohort: Cohort
    family: Family
    Z: Array
    x: Array
    factor: Array
    #: Where the search for each site's mode begins.
    guess: Array | None = None

    @cached_property
    def fixed(self) -> Array:
        return np.asarray(self.cohort.rows["X"] @ self.x + self.cohort.rows["offset"])

    @cached_property
    def A(self) -> Array:
        return np.asarray(self.Z @ self.factor)

    @cached_property
    def mode(self) -> "_Integrand":
        """The integrand at each site's mode, by Newton's method with steps halved site by site."""
        start = np.zeros((len(self.cohort), self.Z.shape[1])) if self.guess is None else self.guess
        at, share = _Integrand(self, start), np.ones((len(self.cohort), 1))
        for _ in range(200):
            step = at.solve(self.cohort.cross(self.A, -at.slope) - at.u)
            # No predictor moves by over 5 at once, since a flat loss suggests absurd steps.
            moves = np.abs(self.cohort.matmul(self.A, step))
            longest = np.maximum.reduceat(moves, self.cohort.offsets[:-1])[:, None]
            trial = _Integrand(self, at.u + step * share / np.maximum(1, longest / 5))
            worse = trial.value > at.value + 1e-9 * (1 + np.abs(at.value))
            share = np.where(worse[:, None], share / 2, 1)
            at = _Integrand(self, np.where(worse[:, None], at.u, trial.u)) if worse.any() else trial
            if (longest < 1e-6).all() and not worse.any():
                break
        return at

    def laplace(self) -> tuple[float, Array, Array]:
        """Laplace's −log-likelihood, with its gradient and Hessian in x and Λ's lower triangle."""
        value = self.mode.value.sum() + np.linalg.slogdet(self.mode.hessian)[1].sum() / 2
        entries, width = triangle(len(self.factor)), len(self.x)

        def gradient(change: Array) -> Array:
            factor = self.factor + np.tensordot(change[width:], entries, 1)
            x = self.x + change[:width]
            moved = Integral(self.cohort, self.family, self.Z, x, factor, self.mode.u)
            in_x, slope = moved.laplace_slopes
            return np.append(in_x, np.tensordot(entries, 2 * slope @ factor))

        changes = DIFFERENCE * np.eye(width + len(entries))
        hessian = np.array([gradient(c) - gradient(-c) for c in changes]) / (2 * DIFFERENCE)
        return float(value), gradient(0 * changes[0]), (hessian + hessian.T) / 2

    @cached_property
    def laplace_slopes(self) -> tuple[Array, Array]:
        """The gradient of Laplace's f in x, and in D. The mode moves with both, and H with it."""
        cohort, at, A, Z = self.cohort, self.mode, self.A, self.Z
        leverage = np.einsum("ij,ij->i", cohort.matmul(A, np.linalg.inv(at.hessian)), A)
        skew = 1 - 2 * self.family.mean(at.predictor) if isinstance(self.family, Binomial) else 1
        push = at.curvature * skew * leverage / 2
        push -= at.curvature * cohort.matmul(A, at.solve(cohort.cross(A, push)))
        own, pushed = cohort.cross(Z, at.slope), cohort.cross(Z, push)
        slope = self.precision.sum(axis=0) - own.T @ own - own.T @ pushed - pushed.T @ own
        return (at.slope + push) @ cohort.rows["X"], slope / 2

    @cached_property
    def precision(self) -> Array:
        """ZᵀV⁻¹Z at each site, in the linear model that matches the integrand at its mode."""
        S = self.cohort.cross(self.Z, self.mode.curvature[:, None] * self.Z)
        return np.linalg.solve(np.eye(len(self.factor)) + S @ self.factor @ self.factor.T, S)

    def quadrature(self) -> tuple[float, Array, Array]:
        """The −log-likelihood of one random effect by quadrature, with its gradient and Hessian.

        The derivatives are posterior moments (Louis 1982).
        """
        cohort, X, z = self.cohort, self.cohort.rows["X"], self.Z[:, 0]
        points, weights = np.polynomial.hermite_e.hermegauss(QUADRATURE_POINTS)
        width = self.mode.hessian[:, 0, 0] ** -0.5
        nodes = self.mode.u[:, 0] + np.outer(points, width)
        logs = (np.log(weights) + points**2 / 2)[:, None] + np.log(width / np.sqrt(2 * np.pi))

        # Shares of Laplace's value, so that one pass over the nodes does.
        reference = self.mode.value - np.log(width)
        shares, scores, moments = [], [], np.zeros((3, cohort.n_rows))
        for u, log in zip(nodes, logs, strict=True):
            at, by_row = _Integrand(self, u[:, None]), cohort.spread(u) * z
            shares.append(np.exp(log + reference - at.value))
            scores.append(np.c_[cohort.cross(X, at.slope), cohort.totals(by_row * at.slope)])
            moments += (
                cohort.spread(shares[-1]) * at.curvature * [np.ones(len(z)), by_row, by_row**2]
            )
        mass = np.sum(shares, axis=0)
        posterior, moments = (
            np.array(shares)[:, :, None] / mass[:, None],
            moments / cohort.spread(mass),
        )
        mean = (posterior * scores).sum(axis=0)
        scatter = (np.sqrt(posterior) * (scores - mean)).reshape(-1, mean.shape[1])
        cross = moments[1] @ X
        expected = np.block([[(X.T * moments[0]) @ X, cross[:, None]], [cross, moments[2].sum()]])
        value = (reference - np.log(mass)).sum()
        return float(value), mean.sum(axis=0), expected - scatter.T @ scatter


class _Integrand:
    """h at one u for each site, with the rows' weighted derivatives in their predictors."""

    def __init__(self, integral: Integral, u: Array) -> None:
        self._cohort, self._A, self.u = integral.cohort, integral.A, u
        rows = self._cohort.rows
        self.predictor = integral.fixed + self._cohort.matmul(self._A, u)
        terms = integral.family.terms(self.predictor, rows["y"])
        loss, self.slope, self.curvature = (rows["weight"] * term for term in terms)
        self.value = self._cohort.totals(loss) + (u * u).sum(axis=1) / 2

    @cached_property
    def hessian(self) -> Array:
        products = self._cohort.cross(self._A, self.curvature[:, None] * self._A)
        return np.asarray(np.eye(self.u.shape[1]) + products)

    def solve(self, right: Array) -> Array:
        return np.asarray(np.linalg.solve(self.hessian, right[:, :, None])[:, :, 0])
