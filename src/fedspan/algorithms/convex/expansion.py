"""The sites' losses near a point: values, gradients, and curvature on demand."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.types import Array, Arrays


@dataclass
class Expansion(ABC):
    #: (sites,) and (sites, d).
    value: Array
    gradient: Array

    @abstractmethod
    def times(self, vectors: Array) -> Array:
        """Each site's Hessian times its own vector, with no d × d matrix."""

    def hessians(self) -> Array:
        """(sites, d, d)."""
        axes = np.eye(self.gradient.shape[1])
        columns = np.stack([self.times(np.broadcast_to(e, self.gradient.shape)) for e in axes], 1)
        return np.asarray((columns + columns.mT) / 2)

    def pooled_hessian(self) -> Array:
        return np.asarray(self.hessians().sum(axis=0))

    def diagonals(self) -> Array:
        """(sites, d): the diagonals of the Hessians."""
        return np.diagonal(self.hessians(), axis1=1, axis2=2)

    def sums(self) -> Arrays:
        return {"objective": self.value.sum(), "gradient": self.gradient.sum(axis=0)}


@dataclass
class DifferencedExpansion(Expansion):
    """Curvature from central differences of the gradient, good to about ten digits."""

    x: Array
    gradient_at: Callable[[Array], Array]

    def times(self, vectors: Array) -> Array:
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        reach = 1e-5 * (1 + np.linalg.norm(self.x, axis=1, keepdims=True))
        step = reach / np.where(lengths > 0, lengths, 1)
        ahead, behind = (self.gradient_at(self.x + sign * step * vectors) for sign in (1, -1))
        return np.asarray((ahead - behind) / (2 * step))


@dataclass
class LinearExpansion(Expansion):
    """For a loss of η = Xx, whose Hessian is Xᵀ diag(curvature) X."""

    cohort: Cohort
    #: By row: η, and the weighted loss's first and second derivatives in it.
    predictor: Array
    slope: Array
    curvature: Array
    #: Whether each site has minimised over an intercept of its own, which centres its X.
    profiled: bool = False

    @cached_property
    def site_means(self) -> Array:
        """(sites, d): the means of X, weighted by curvature."""
        total = np.maximum(self.cohort.totals(self.curvature), np.finfo(float).tiny)
        return np.asarray(self.cohort.cross(self.cohort.rows["X"], self.curvature) / total[:, None])

    @cached_property
    def design(self) -> Array:
        X: Array = self.cohort.rows["X"]
        return X - self.cohort.spread(self.site_means) if self.profiled else X

    def times(self, vectors: Array) -> Array:
        moves = self.cohort.matmul(self.design, vectors)
        return self.cohort.cross(self.design, self.curvature * moves)

    def hessians(self) -> Array:
        root = self._root()
        return self.cohort.cross(root, root)

    def pooled_hessian(self) -> Array:
        root = self._root()
        return np.asarray(root.T @ root)

    def diagonals(self) -> Array:
        return self.cohort.cross(self.design**2, self.curvature)

    def _root(self) -> Array:
        return np.asarray(self.design * np.sqrt(self.curvature)[:, None])
