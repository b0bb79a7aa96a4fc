"""A round's rows at each site, and the least-squares problem on them."""

from dataclasses import dataclass

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.ragged import Ragged
from fedspan.core.types import Array


@dataclass(frozen=True)
class Batch:
    """fᵢ(θ) = ‖yᵢ − Xᵢθ‖² / 2mᵢ for each site i."""

    sites: Ragged
    X: Array
    y: Array

    @classmethod
    def draw(cls, cohort: Cohort, size: int | None = None) -> "Batch":
        """All rows, or a fresh draw of at most `size` at each site."""
        X, y = cohort.rows["X"], cohort.rows["y"]
        if size is None:
            return cls(cohort, X, y)
        drawn = cohort.permutation("batch")[cohort.row_numbers < size]
        return cls(Ragged(np.minimum(cohort.sizes, size)), X[drawn], y[drawn])

    def through(self, basis: Array) -> "Batch":
        """The head's problem: the same targets from the features XB."""
        return Batch(self.sites, self.X @ basis, self.y)

    def gradients(self, models: Array) -> Array:
        """∇fᵢ(θᵢ), as (sites, features)."""
        residuals = self.sites.matmul(self.X, models) - self.y
        return np.asarray(self.sites.cross(self.X, residuals) / self.sites.sizes[:, None])

    def loss(self, models: Array) -> float:
        """Σᵢ fᵢ(θᵢ)."""
        residuals = self.sites.matmul(self.X, models) - self.y
        return float((self.sites.totals(residuals**2) / self.sites.sizes).sum() / 2)

    def minimisers(self) -> Array:
        """argmin fᵢ; the shortest one where a site has too few rows."""
        models = np.empty((len(self.sites), self.X.shape[1]))
        for sites, (X, y) in self.sites.stacks(self.X, self.y[:, None]):
            models[sites] = (np.linalg.pinv(X, rtol=1e-12) @ y)[:, :, 0]
        return models
