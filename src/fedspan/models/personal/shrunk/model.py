"""The shared part of the shrunk model."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import numpy as np

from fedspan.core.types import Array, Arrays


@dataclass(frozen=True)
class Shared:
    """Site i has the coefficients θᵢ = β + Bwᵢ + τaᵢe₀ + δvᵢ, with w, a and v standard normal.

    Feature 0 is the intercept. With several outputs, θᵢ has a column for each, all with the same
    prior. For a regression B, τ and δ are in units of the noise's standard deviation.
    """

    #: β, (features, outputs): the model of a site with no rows.
    mean: Array
    #: B, (features, rank): the shared representation.
    basis: Array
    #: τ: how far sites' own intercepts spread.
    intercept_spread: float
    #: δ: how far sites spread in every direction, beyond what B explains.
    residual_spread: float
    #: The logarithm of the ridge penalty α on β's slopes.
    log_ridge: float

    @cached_property
    def factors(self) -> Array:
        """U = [τe₀, B], so that θᵢ has the covariance Σ = UUᵀ + δ²I."""
        return np.hstack([self.intercept_spread * np.eye(len(self.mean), 1), self.basis])

    @property
    def ridge(self) -> float:
        return float(np.exp(np.clip(self.log_ridge, -60, 60)))

    def covariance_times(self, vectors: Array) -> Array:
        """Σv for each v along the last axis."""
        low_rank = (vectors.reshape(-1, len(self.mean)) @ self.factors) @ self.factors.T
        return np.asarray(low_rank.reshape(vectors.shape) + self.residual_spread**2 * vectors)

    def flatten(self) -> Array:
        scalars = [self.intercept_spread, self.residual_spread, self.log_ridge]
        return np.concatenate([self.mean.ravel(), self.basis.ravel(), scalars])

    @classmethod
    def unflatten(cls, vector: Array, features: int, outputs: int) -> Self:
        mean, basis, scalars = np.split(vector, [features * outputs, len(vector) - 3])
        rank = len(basis) // features
        return cls(mean.reshape(features, outputs), basis.reshape(features, rank), *scalars)

    def to_arrays(self) -> Arrays:
        return {field.name: np.asarray(getattr(self, field.name)) for field in fields(self)}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        scalars = (float(arrays[field.name]) for field in fields(cls)[2:])
        return cls(arrays["mean"], arrays["basis"], *scalars)
