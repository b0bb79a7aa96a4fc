"""The head step: each site's most probable coefficients, given the shared part.

With Σ the prior covariance, site i minimises  loss(β + u) + uᵀΣ⁻¹u / 2  over its offset u.
Σ may be singular, so the unknown is s with u = Σs. At the minimum s is minus the loss's gradient.
"""

from dataclasses import dataclass

import numpy as np

from fedspan.core.ragged import Ragged
from fedspan.core.types import Array
from fedspan.models.personal.shrunk.model import Shared
from fedspan.models.personal.shrunk.outcomes import Outcome
from fedspan.models.personal.shrunk.spectrum import Spectrum

MAX_STEPS = 100
#: Up to this width, sweeping all sites' matrices at once beats a call to LAPACK for each.
MAX_SWEPT = 6


@dataclass(frozen=True)
class Heads:
    #: s and u, (sites, outputs, features).
    pulls: Array
    offsets: Array
    #: The minimum, summed over the sites.
    misfit: float


class Posterior:
    """The Gaussian posterior of the offsets when output c has the curvature H = ω_c ZᵀZ.

    By Woodbury's identity A = H(I + ΣH)⁻¹ = Zᵀ(D − DP·S·PᵀD)Z, where D = ω/(1 + δ²ωΛ),
    P = ZU, and S = (I + PᵀDP)⁻¹ is the covariance of the head. Arrays are indexed by site
    or row, then output.
    """

    def __init__(self, spectrum: Spectrum, shares: Array, shared: Shared) -> None:
        self.spectrum, self.shared = spectrum, shared
        self.layout = layout = spectrum.layout
        self._shares = layout.spread(shares)
        inflation = shared.residual_spread**2 * self._shares * spectrum.eigenvalues[:, None]
        self.D = self._shares / (1 + inflation)
        self.P = spectrum.rows @ shared.factors
        self.DP = self.D[:, :, None] * self.P[:, None, :]
        outputs, width = self.DP.shape[1:]
        products = layout.cross(self.DP.reshape(-1, outputs * width), self.P)
        precision = products.reshape(-1, outputs, width, width) + np.eye(width)
        self.S, log_determinant = _inverses_and_log_determinant(precision)
        #: log det(I + ΣH), summed over sites and outputs.
        self.log_determinant = np.log1p(inflation).sum() + log_determinant

    def solve(self, residuals: Array) -> tuple[Array, Array]:
        """The ridge solve for residuals r of the rows Z: the heads w, and r − Pw."""
        layout = self.layout
        moments = layout.cross(self.D * residuals, self.P)
        heads = np.einsum("scij,scj->sci", self.S, moments)
        return heads, residuals - layout.matmul(self.P, heads.mT)

    def damp(self, vectors: Array) -> Array:
        """(I + HΣ)⁻¹v = v − AΣv."""
        Z, layout = self.spectrum.rows, self.layout
        _, left = self.solve(layout.matmul(Z, self.shared.covariance_times(vectors).mT))
        return np.asarray(vectors - layout.cross(self.D * left, Z))

    def curvature_times(self, vectors: Array) -> Array:
        Z, layout = self.spectrum.rows, self.layout
        return layout.cross(self._shares * layout.matmul(Z, vectors.mT), Z)

    def determinant_slopes(self) -> tuple[Array, float]:
        """ΣAU and Σtr(A): the derivatives of the log-determinant by U, halved, and by δ²."""
        outputs, eigenvalues = range(self.D.shape[1]), self.spectrum.eigenvalues
        DPS = np.stack([self.layout.matmul(self.DP[:, c], self.S[:, c]) for c in outputs], axis=1)
        diagonal = self.D.sum(axis=1) - np.einsum("rcq,rcq->r", DPS, self.DP)
        return self.spectrum.rows.T @ DPS.sum(axis=1), float(eigenvalues @ diagonal)


def _inverses_and_log_determinant(matrices: Array) -> tuple[Array, float]:
    """The inverses of a stack of positive definite matrices, and their summed log-determinants."""
    width = matrices.shape[-1]
    if width > MAX_SWEPT:
        return np.linalg.inv(matrices), np.linalg.slogdet(matrices)[1].sum()
    # Gauss-Jordan elimination in place, with the sites last so that each step is one long loop.
    swept, log_determinant = np.moveaxis(matrices, (-2, -1), (0, 1)).copy(), 0.0
    for k in range(width):
        column = swept[:, k].copy()
        log_determinant += np.log(column[k]).sum()
        swept[:, k] = 0
        swept[k, k] = 1
        row = swept[k] / column[k]
        swept -= column[:, None] * row
        swept[k] = row
    return np.ascontiguousarray(np.moveaxis(swept, (0, 1), (-2, -1))), log_determinant


def regression_heads(posterior: Posterior) -> Heads:
    """Squared error is its own quadratic model, so one ridge solve is exact."""
    spectrum, shared = posterior.spectrum, posterior.shared
    heads, left = posterior.solve(spectrum.targets[:, None] - spectrum.rows @ shared.mean)
    weighted = posterior.D * left
    pulls = spectrum.layout.cross(weighted, spectrum.rows)
    offsets = (heads[:, 0] @ shared.factors.T)[:, None] + shared.residual_spread**2 * pulls
    return Heads(pulls, offsets, (spectrum.rest + (weighted * left).sum() + (heads**2).sum()) / 2)


@dataclass(frozen=True)
class Rows:
    """Some sites' training rows. A row of weight 0 is held out."""

    sites: Ragged
    X: Array
    targets: Array
    weights: Array
    offset: Array | float = 0.0

    def scores(self, coefficients: Array) -> Array:
        return self.offset + self.sites.matmul(self.X, coefficients.mT)

    def descent(self, expected: Array) -> Array:
        """Minus each site's gradient."""
        return self.sites.cross(self.weights[:, None] * (self.targets - expected), self.X)


def class_heads(posterior: Posterior, outcome: Outcome, rows: Rows, guess: Array) -> Heads:
    """Nonlinear conjugate gradients from the coefficients `guess`, preconditioned by the posterior.

    Each site stops by its own test, so its result does not depend on its cohort.
    """
    shared, sites = posterior.shared, rows.sites

    def inner(left: Array, right: Array) -> Array:
        return np.asarray(np.einsum("scd,scd->s", left, right))

    descent = rows.descent(outcome.expected(rows.scores(guess)))
    pulls = posterior.damp(descent + posterior.curvature_times(guess - shared.mean.T))
    scores = rows.scores(shared.mean.T + shared.covariance_times(pulls))
    direction = last_gap = np.zeros_like(pulls)
    last_decrement = np.full(len(sites), np.inf)
    moving = np.ones(len(sites), bool)
    for _ in range(MAX_STEPS):
        expected = outcome.expected(scores)
        gap = rows.descent(expected) - pulls
        newton = posterior.damp(gap)
        newton_shift = shared.covariance_times(newton)
        decrement = inner(gap, newton_shift)
        moving &= decrement > 1e-7
        if not moving.any():
            break
        momentum = np.maximum(0, (decrement - inner(last_gap, newton_shift)) / last_decrement)
        direction = newton + np.where(moving, momentum, 0)[:, None, None] * direction
        shift = shared.covariance_times(direction)
        change = sites.matmul(rows.X, shift.mT)
        bend = sites.totals(rows.weights * outcome.bend(expected, change)) + inner(direction, shift)
        step = np.where(moving, inner(gap, shift) / np.where(moving, bend, 1), 0)
        # A logistic loss's curvature grows at most exponentially in the scores' change.
        largest = np.maximum.reduceat(rows.weights * np.abs(change).max(axis=1), sites.offsets[:-1])
        reach = np.abs(step) * largest + 1e-12
        step *= np.log1p(reach) / reach
        pulls = pulls + step[:, None, None] * direction
        scores = scores + sites.spread(step)[:, None] * change
        last_gap, last_decrement = gap, np.where(moving, decrement, np.inf)
    offsets = shared.covariance_times(pulls)
    loss = rows.weights @ outcome.losses(scores, rows.targets)
    return Heads(pulls, offsets, loss + inner(pulls, offsets).sum() / 2)
