"""The coordinator's objective: minus the log-probability of all rows, with the heads summed out."""

from collections.abc import Callable
from dataclasses import dataclass, fields

import numpy as np

from fedspan.algorithms.subspace import eigenpairs
from fedspan.core.types import Array, Arrays
from fedspan.models.personal.shrunk.model import Shared

#: The noise variance is at least this share of the target's, so an exact fit has a minimum.
NOISE_FLOOR = 1e-8
#: A faint prior on the ridge, which keeps it finite when no feature has an effect.
RIDGE_PRIOR = 1e-5
#: Added to the sum of squares where β could fit every row, and would take the noise to be 0.
WIDE_SQUARES = 0.02
_ARRAYS = ("axes", "eigenvalues", "shares")


@dataclass(frozen=True)
class Evidence:
    """The objective, and a model of its curvature from one pooled Gram matrix.

    With m the summed misfit, including α‖β‖²/2, and g the Gram matrix's eigenvalues, it is

        data + t/2·(Σᵢ log det(I + ΣHᵢ) + Σⱼ log(1 + gⱼ/α)) + n/2·log(1 + κ‖B‖²/n),

    where data is m for classes, and N/2·log m for a regression, whose noise is profiled out.
    The last term is a weak prior on B's n entries, for those that few rows speak of.
    """

    #: The Gram matrix's eigenvectors, or none if only its diagonal is known, and eigenvalues.
    axes: Array
    eigenvalues: Array
    #: Each output's share of the Gram matrix.
    shares: Array
    #: The summed curvature of the rows' losses.
    mass: float
    #: t: see `_determinant_weight`.
    determinant_weight: float
    sites: int
    rows: float
    has_noise: bool
    #: κ.
    basis_ridge: float

    @classmethod
    def of(
        cls, sums: Arrays, pilot: Shared, sites: int, rows: float, has_noise: bool
    ) -> "Evidence":
        gram, mass = sums["gram"], float(sums["shares"].sum())
        values, axes = eigenpairs(gram) if gram.ndim == 2 else (gram, np.empty(0))
        # B's entries are expected to be as large as the spread that they are to explain.
        variance = pilot.residual_spread**2 + 0.05 / len(gram)
        scalars = (mass, _determinant_weight(mass, sums.get("flattening")), sites, rows, has_noise)
        return cls(axes, np.maximum(values, 0), sums["shares"] / mass, *scalars, 1 / variance)

    def unflatten(self, vector: Array) -> Shared:
        return Shared.unflatten(vector, len(self.eigenvalues), len(self.shares))

    @property
    def dimensions(self) -> int:
        """The features, less those that depend on others."""
        return int((self.eigenvalues > 1e-10 * self.eigenvalues.max()).sum())

    def freedom(self, shared: Shared) -> float:
        """How many of β's entries the rows determine."""
        information, count = self._information()
        return float(count * (information / (information + shared.ridge)).sum())

    def noise(self, shared: Shared, misfit: float) -> float:
        squares = 2 * misfit + shared.ridge * (shared.mean[1:] ** 2).sum()
        squares += WIDE_SQUARES * (len(self.eigenvalues) >= self.rows)
        return float(squares / self.rows + NOISE_FLOOR) if self.has_noise else 1.0

    def evaluate(self, shared: Shared, sums: Arrays) -> tuple[float, Shared, float]:
        """The value, its gradient, and the noise variance, from the sites' sums."""
        misfit, log_determinant, pull_squares, trace = sums["totals"]
        ridge, noise = shared.ridge, self.noise(shared, misfit)
        basis_ridge = self._basis_ridge_at(shared)
        slopes = shared.mean * (np.arange(len(shared.mean)) > 0)[:, None]
        penalty = ridge * (slopes**2).sum() / 2
        information, count = self._information()
        value = (
            (self.rows / 2 * np.log(noise) if self.has_noise else misfit + penalty)
            + self.determinant_weight * log_determinant / 2
            + count * np.log1p(information / ridge).sum() / 2
            + RIDGE_PRIOR * ridge
            + shared.basis.size / 2 * np.log(self.basis_ridge / basis_ridge)
        )
        by_factors = self.determinant_weight * sums["spread"] - sums["pull_heads"] / noise
        gradient = Shared(
            mean=(ridge * slopes - sums["pulls"]) / noise,
            basis=by_factors[:, 1:] + basis_ridge * shared.basis,
            intercept_spread=by_factors[0, 0],
            residual_spread=shared.residual_spread
            * (self.determinant_weight * trace - pull_squares / noise),
            log_ridge=penalty / noise - self.freedom(shared) / 2 + RIDGE_PRIOR * ridge,
        )
        return float(value), gradient, noise

    def preconditioner(
        self, shared: Shared, gradient: Shared, noise: float, sums: Arrays
    ) -> Callable[[Shared], Shared]:
        """Roughly the inverse Hessian at `shared`, block by block."""
        ridge, outputs = shared.ridge, len(self.shares)
        basis_ridge = self._basis_ridge_at(shared) / outputs
        # The mean of wᵢwᵢᵀ + Sᵢ, which is I at the optimum and larger while B is too short.
        moments = np.eye(shared.basis.shape[1]) - shared.basis.T @ gradient.basis / (
            self.sites * outputs
        )
        values, vectors = np.linalg.eigh((moments + moments.T) / 2)
        by_moments = vectors / (outputs * np.maximum(values, 1)) @ vectors.T

        tiny, tau = 1e-12, shared.intercept_spread
        _, _, pull_squares, trace = sums["totals"]
        by_intercept = tau * (sums["spread"][0, 0] + sums["pull_heads"][0, 0] / noise)
        by_ridge = self.freedom(shared) / 2 + 0.5
        by_ridge += ridge * ((shared.mean[1:] ** 2).sum() / (2 * noise) + RIDGE_PRIOR)

        def precondition(slope: Shared) -> Shared:
            mean = [
                self._solve(shared, share, ridge, slope.mean[:, [output]])
                for output, share in enumerate(self.shares)
            ]
            return Shared(
                mean=noise * np.hstack(mean),
                basis=self._solve(shared, 1 / outputs, basis_ridge, slope.basis) @ by_moments,
                intercept_spread=slope.intercept_spread * (tau**2 + tiny) / (by_intercept + tiny),
                residual_spread=slope.residual_spread / (trace + pull_squares / noise + tiny),
                log_ridge=2 * slope.log_ridge / by_ridge,
            )

        return precondition

    def whiten(self, shared: Shared, vectors: Array) -> Array:
        """Ā^(−1/2)·v, where Ā is the covariance of the sites' summed pulls at rank 0."""
        outputs = len(self.shares)
        curvature = outputs * self._curvature(shared, 1 / outputs) + self.basis_ridge
        return self._from_axes(self._to_axes(vectors) / np.sqrt(curvature)[:, None])

    def to_arrays(self) -> Arrays:
        arrays = {f"evidence/{name}": getattr(self, name) for name in _ARRAYS}
        scalars = [getattr(self, field.name) for field in fields(self)[len(_ARRAYS) :]]
        return arrays | {"evidence/scalars": np.array(scalars, float)}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Evidence":
        axes, eigenvalues, shares = (arrays[f"evidence/{name}"] for name in _ARRAYS)
        return cls(axes, eigenvalues, shares, *arrays["evidence/scalars"].tolist())

    def _basis_ridge_at(self, shared: Shared) -> float:
        return float(
            1 / (1 / self.basis_ridge + (shared.basis**2).sum() / max(1, shared.basis.size))
        )

    def _information(self) -> tuple[Array, float]:
        """What the rows say about β's slopes in each direction, and how often each counts."""
        information = np.outer(self.eigenvalues, self.shares)
        features = len(self.eigenvalues)
        # A diagonal hides that fewer rows than features span only so many directions.
        spanned = 1.0 if self.axes.size else min(1.0, self.rows / features)
        return information / spanned, self.determinant_weight * spanned * (features - 1) / features

    def _curvature(self, shared: Shared, share: float) -> Array:
        gram = share * self.eigenvalues
        return np.asarray(gram / (1 + shared.residual_spread**2 * gram / self.sites))

    def _solve(self, shared: Shared, share: float, ridge: float, vectors: Array) -> Array:
        """(Ā + ridge)⁻¹v, taking Ā = Σᵢ Aᵢ as if all sites had the same Gram matrix."""
        curvature = self._curvature(shared, share)[:, None]
        basis, vectors = self._to_axes(shared.basis), self._to_axes(vectors)
        inverse = 1 / (curvature + ridge + 1e-12 * curvature.max())
        lifted = inverse * curvature * basis
        core = self.sites * np.eye(basis.shape[1]) + ridge * basis.T @ lifted
        solved = inverse * vectors + lifted @ np.linalg.solve(core, lifted.T @ vectors)
        return self._from_axes(solved)

    def _to_axes(self, vectors: Array) -> Array:
        return self.axes.T @ vectors if self.axes.size else vectors

    def _from_axes(self, vectors: Array) -> Array:
        return self.axes @ vectors if self.axes.size else vectors


def _determinant_weight(mass: float, flattening: Array | None) -> float:
    """Corrects for holding the curvature fixed; 1 for a regression.

    A weaker prior lengthens the scores, and longer scores flatten a class loss, so the
    log-determinants really rise more slowly than they seem to. Without this, well separated
    classes are shrunk too much.
    """
    if flattening is None:
        return 1.0
    mass_lost, prior, bend = flattening
    lengthening = max(prior, 0.0) / (max(prior, 0.0) + bend + 1e-12)
    return float(np.clip(1 - lengthening * mass_lost / mass, 0.3, 1))
