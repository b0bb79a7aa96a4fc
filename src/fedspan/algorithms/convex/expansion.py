"""The sites' losses near a point: values, gradients, and curvature on demand."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.types import Array, Arrays

#: Weighted rows are formed this many values at a time, so that they stay in the processor's cache.
PIECE_VALUES = 1 << 17


class Expansion(ABC):
    """The losses of a cohort's sites to second order, each around its own point."""

    @property
    @abstractmethod
    def value(self) -> Array:
        """Each site's loss, as (sites,)."""

    @property
    @abstractmethod
    def gradient(self) -> Array:
        """Each site's gradient, as (sites, d)."""

    @abstractmethod
    def times(self, vectors: Array) -> Array:
        """Each site's Hessian times its own vector, with no d × d matrix."""

    def hessians(self) -> Array:
        """Each site's Hessian, as (sites, d, d)."""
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
    evaluate: Callable[[Array], tuple[Array, Array]]

    def __post_init__(self) -> None:
        self._value, self._gradient = self.evaluate(self.x)

    @property
    def value(self) -> Array:
        return self._value

    @property
    def gradient(self) -> Array:
        return self._gradient

    def times(self, vectors: Array) -> Array:
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        reach = 1e-5 * (1 + np.linalg.norm(self.x, axis=1, keepdims=True))
        step = reach / np.where(lengths > 0, lengths, 1)
        ahead, behind = (self.evaluate(self.x + sign * step * vectors)[1] for sign in (1, -1))
        return np.asarray((ahead - behind) / (2 * step))


@dataclass
class LinearExpansion(Expansion):
    """The expansion of a loss of η = Xx, whose Hessian is Xᵀ diag(curvature) X."""

    cohort: Cohort
    #: By row: η, and the weighted loss with its first and second derivatives in η.
    predictor: Array
    losses: Array
    slope: Array
    curvature: Array
    #: Whether each site has minimised over an intercept of its own, which centres its X.
    profiled: bool = False

    # Before Python 3.12, `cached_property` holds one lock for all instances, and so all threads.
    _gradient: Array | None = field(default=None, init=False)
    _design: Array | None = field(default=None, init=False)

    @property
    def value(self) -> Array:
        return self.cohort.totals(self.losses)

    @property
    def gradient(self) -> Array:
        if self._gradient is None:
            self._gradient = self.cohort.cross(self.cohort.rows["X"], self.slope)
        return self._gradient

    @property
    def site_means(self) -> Array:
        """(sites, d): the means of X, weighted by curvature."""
        total = np.maximum(self.cohort.totals(self.curvature), np.finfo(float).tiny)
        return np.asarray(self.cohort.cross(self.cohort.rows["X"], self.curvature) / total[:, None])

    @property
    def design(self) -> Array:
        if self._design is None:
            X: Array = self.cohort.rows["X"]
            self._design = X - self.cohort.spread(self.site_means) if self.profiled else X
        return self._design

    def sums(self) -> Arrays:
        return {"objective": self.losses.sum(), "gradient": self.slope @ self.cohort.rows["X"]}

    def times(self, vectors: Array) -> Array:
        moves = self.cohort.matmul(self.design, vectors)
        return self.cohort.cross(self.design, self.curvature * moves)

    def hessians(self) -> Array:
        root = self.design * np.sqrt(self.curvature)[:, None]
        return self.cohort.cross(root, root)

    def pooled_hessian(self) -> Array:
        return weighted_gram(self.design, self.curvature)

    def diagonals(self) -> Array:
        return self.cohort.cross(self.design**2, self.curvature)


def weighted_gram(design: Array, weights: Array) -> Array:
    """designᵀ diag(weights) design, for weights that are not negative."""
    width = design.shape[1]
    gram, step = np.zeros((width, width)), max(PIECE_VALUES // max(width, 1), 16 * width)
    for start in range(0, len(design), step):
        rows = slice(start, start + step)
        root = design[rows] * np.sqrt(weights[rows])[:, None]
        gram += root.T @ root
    return gram
