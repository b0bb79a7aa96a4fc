"""The coordinator's objective: minus the log-probability of all rows, with the heads summed out."""

from dataclasses import dataclass, fields

import numpy as np

from fedspan.algorithms.personal.shrunk.model import Shared
from fedspan.core.types import Array, Arrays

#: The noise variance is at least this share of the target's, so an exact fit has a minimum.
NOISE_FLOOR = 1e-8
#: A faint prior on the ridge, which keeps it finite when no feature has an effect.
RIDGE_PRIOR = 1e-5


@dataclass(frozen=True)
class Evidence:
    """The objective, and a model of its curvature from one pooled Gram matrix.

    With m the summed misfit, including α‖β‖²/2, and g the Gram matrix's eigenvalues, it is

        data + Σᵢ log det(I + ΣHᵢ)/2 + Σⱼ log(1 + gⱼ/α)/2 + κ‖B‖²/2,

    where data is m for classes, and N/2·log m for a regression, whose noise is profiled out.
    """

    #: The Gram matrix's eigenvectors, or none if only its diagonal is known, and eigenvalues.
    axes: Array
    eigenvalues: Array
    #: Each output's share of the Gram matrix.
    shares: Array
    #: Sites, rows, whether there is a noise variance, and κ.
    constants: Array

    @classmethod
    def of(cls, gram: Array, shares: Array, *constants: float) -> "Evidence":
        values, axes = np.linalg.eigh(gram) if gram.ndim == 2 else (gram, np.empty(0))
        return cls(axes, np.maximum(values, 0), shares / shares.sum(), np.array(constants, float))

    @property
    def dimensions(self) -> int:
        """The features, less those that depend on others."""
        return int((self.eigenvalues > 1e-10 * self.eigenvalues.max()).sum())

    def noise(self, shared: Shared, misfit: float) -> float:
        _, rows, has_noise, _ = self.constants
        squares = 2 * misfit + shared.ridge * (shared.mean[1:] ** 2).sum()
        return float(squares / rows + NOISE_FLOOR) if has_noise else 1.0

    def evaluate(self, shared: Shared, sums: Arrays) -> tuple[float, Shared, float]:
        """The value, its gradient, and the noise variance, from the sites' sums."""
        _, rows, has_noise, basis_ridge = self.constants
        misfit, log_determinant, pull_squares, trace = sums["totals"]
        ridge, noise = shared.ridge, self.noise(shared, misfit)
        slopes = shared.mean * (np.arange(len(shared.mean)) > 0)[:, None]
        penalty = ridge * (slopes**2).sum() / 2
        information, count = self._information()
        value = (
            (rows / 2 * np.log(noise) if has_noise else misfit + penalty)
            + log_determinant / 2
            + count * np.log1p(information / ridge).sum() / 2
            + RIDGE_PRIOR * ridge
            + basis_ridge * (shared.basis**2).sum() / 2
        )
        by_factors = sums["spread"] - sums["pull_heads"] / noise
        determined = count * (information / (information + ridge)).sum()
        gradient = Shared(
            mean=(ridge * slopes - sums["pulls"]) / noise,
            basis=by_factors[:, 1:] + basis_ridge * shared.basis,
            intercept_spread=by_factors[0, 0],
            residual_spread=shared.residual_spread * (trace - pull_squares / noise),
            log_ridge=penalty / noise - determined / 2 + RIDGE_PRIOR * ridge,
        )
        return float(value), gradient, noise

    def precondition(self, shared: Shared, noise: float, sums: Arrays, slope: Shared) -> Shared:
        """Roughly the inverse Hessian at `shared` times `slope`, block by block."""
        basis_ridge, ridge, outputs = self.constants[3], shared.ridge, len(self.shares)
        mean = [
            self._solve(shared, share, ridge, slope.mean[:, [output]])
            for output, share in enumerate(self.shares)
        ]
        basis = self._solve(shared, 1 / outputs, basis_ridge / outputs, slope.basis) / outputs
        tiny = 1e-12
        intercept_curvature = sums["spread"][0, 0] * shared.intercept_spread
        information, count = self._information()
        ridge_curvature = count * (information / (information + ridge)).sum() / 2 + 0.5
        ridge_curvature += ridge * ((shared.mean[1:] ** 2).sum() / (2 * noise) + RIDGE_PRIOR)
        return Shared(
            mean=noise * np.hstack(mean),
            basis=basis,
            intercept_spread=slope.intercept_spread
            * (shared.intercept_spread**2 + tiny)
            / (2 * intercept_curvature + tiny),
            residual_spread=slope.residual_spread / (2 * sums["totals"][3] + tiny),
            log_ridge=2 * slope.log_ridge / ridge_curvature,
        )

    def whiten(self, shared: Shared, vectors: Array) -> Array:
        """Ā^(−1/2)·v, where Ā is the covariance of the sites' summed pulls at rank 0."""
        outputs = len(self.shares)
        curvature = outputs * self._curvature(shared, 1 / outputs) + self.constants[3]
        return self._from_axes(self._to_axes(vectors) / np.sqrt(curvature)[:, None])

    def to_arrays(self) -> Arrays:
        return {f"evidence/{field.name}": getattr(self, field.name) for field in fields(self)}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "Evidence":
        return cls(**{field.name: arrays[f"evidence/{field.name}"] for field in fields(cls)})

    def _information(self) -> tuple[Array, float]:
        """What the rows say about β's slopes in each direction, and how often each counts."""
        information = np.outer(self.eigenvalues, self.shares)
        features, rows = len(self.eigenvalues), self.constants[1]
        # A diagonal hides that fewer rows than features span only so many directions.
        spanned = 1.0 if self.axes.size else min(1.0, rows / features)
        return information / spanned, spanned * (features - 1) / features

    def _curvature(self, shared: Shared, share: float) -> Array:
        gram = share * self.eigenvalues
        return np.asarray(gram / (1 + shared.residual_spread**2 * gram / self.constants[0]))

    def _solve(self, shared: Shared, share: float, ridge: float, vectors: Array) -> Array:
        """(Ā + ridge)⁻¹v, taking Ā = Σᵢ Aᵢ as if all sites had the same Gram matrix."""
        curvature = self._curvature(shared, share)[:, None]
        basis, vectors = self._to_axes(shared.basis), self._to_axes(vectors)
        inverse = 1 / (curvature + ridge + 1e-12 * curvature.max())
        lifted = inverse * curvature * basis
        core = self.constants[0] * np.eye(basis.shape[1]) + ridge * basis.T @ lifted
        solved = inverse * vectors + lifted @ np.linalg.solve(core, lifted.T @ vectors)
        return self._from_axes(solved)

    def _to_axes(self, vectors: Array) -> Array:
        return self.axes.T @ vectors if self.axes.size else vectors

    def _from_axes(self, vectors: Array) -> Array:
        return self.axes @ vectors if self.axes.size else vectors
