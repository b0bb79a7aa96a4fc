"""Compact submanifolds of Euclidean space. Every operation is batched over leading axes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedspan.core.checks import check_integer
from fedspan.core.errors import SettingError
from fedspan.core.types import Array

_INVERSION_STEPS = 100


class Manifold(ABC):
    """The base of a manifold. A subclass gives its shape and two projections.

    Examples:
        >>> class Circle(Manifold):
        ...     shape = (2,)
        ...     def project(self, arrays):
        ...         return arrays / np.linalg.norm(arrays, axis=-1, keepdims=True)
        ...     def project_tangent(self, points, vectors):
        ...         return vectors - points * np.vecdot(points, vectors)[..., None]
        >>> Circle().retract(np.array([1.0, 0.0]), np.array([0.0, 0.75]))
        array([0.8, 0.6])
    """

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of one point."""

    @abstractmethod
    def project(self, arrays: Array) -> Array:
        """The nearest points of the manifold."""

    @abstractmethod
    def project_tangent(self, points: Array, vectors: Array) -> Array:
        """The part of each vector that is tangent at its point. It also serves as transport."""

    def random_point(self, generator: np.random.Generator) -> Array:
        return self.project(generator.standard_normal(self.shape))

    def retract(self, points: Array, tangent_vectors: Array) -> Array:
        return self.project(points + tangent_vectors)

    def inverse_retract(self, points: Array, targets: Array) -> Array:
        """The tangent vectors that `retract` takes to the nearby `targets`."""
        vectors = self.project_tangent(points, targets - points)
        for _ in range(_INVERSION_STEPS):
            miss = self.project_tangent(points, targets - self.retract(points, vectors))
            vectors = vectors + miss
            if np.abs(miss).max() <= 1e-14 * np.abs(points).max():
                break
        return vectors


@dataclass(frozen=True)
class Stiefel(Manifold):
    """Matrices with orthonormal columns.

    Args:
        rows, columns: The shape of a matrix, which has at least as many rows as columns.

    Examples:
        >>> Stiefel(2, 2).project(np.diag([3.0, 5.0])).tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """

    rows: int
    columns: int

    def __post_init__(self) -> None:
        check_integer("columns", self.columns)
        check_integer("rows", self.rows, minimum=self.columns)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.rows, self.columns)

    def project(self, arrays: Array) -> Array:
        """The polar factor."""
        if not np.isfinite(arrays).all():
            # The SVD would raise, where the engine's own check names the site.
            return np.full(arrays.shape, np.nan)
        left, _, right = np.linalg.svd(arrays, full_matrices=False)
        return np.asarray(left @ right)

    def project_tangent(self, points: Array, vectors: Array) -> Array:
        """G − X sym(XᵀG)."""
        overlap = points.mT @ vectors
        return np.asarray(vectors - points @ ((overlap + overlap.mT) / 2))

    def inverse_retract(self, points: Array, targets: Array) -> Array:
        """YS − X, where S solves (XᵀY)S + S(YᵀX) = 2I."""
        overlap, identity = points.mT @ targets, np.eye(self.columns)
        system = np.einsum("...ik,jl->...ijkl", overlap, identity)
        system = system + np.einsum("ik,...jl->...ijkl", identity, overlap)
        system = system.reshape(*overlap.shape[:-2], identity.size, identity.size)
        stretch = np.linalg.solve(system, 2 * identity.ravel()).reshape(overlap.shape)
        return np.asarray(targets @ stretch - points)


class _UnitLength(Manifold):
    """Points whose vectors along the first of their own axes have length one."""

    def project(self, arrays: Array) -> Array:
        return np.asarray(arrays / np.sqrt(self._dot(arrays, arrays)))

    def project_tangent(self, points: Array, vectors: Array) -> Array:
        return np.asarray(vectors - points * self._dot(points, vectors))

    def inverse_retract(self, points: Array, targets: Array) -> Array:
        return np.asarray(targets / self._dot(points, targets) - points)

    def _dot(self, left: Array, right: Array) -> Array:
        return np.asarray((left * right).sum(axis=-len(self.shape), keepdims=True))


@dataclass(frozen=True)
class Sphere(_UnitLength):
    """Vectors of `size` numbers and length one.

    Examples:
        >>> Sphere(2).project(np.array([3.0, 4.0]))
        array([0.6, 0.8])
    """

    size: int

    def __post_init__(self) -> None:
        check_integer("size", self.size)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size,)


@dataclass(frozen=True)
class Oblique(_UnitLength):
    """Matrices whose columns have length one.

    Args:
        rows, columns: The shape of a matrix.

    Examples:
        >>> Oblique(2, 2).project(np.array([[3.0, 0.0], [4.0, 2.0]])).tolist()
        [[0.6, 0.0], [0.8, 1.0]]
    """

    rows: int
    columns: int

    def __post_init__(self) -> None:
        check_integer("rows", self.rows)
        check_integer("columns", self.columns)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.rows, self.columns)


@dataclass(frozen=True)
class CustomManifold(Manifold):
    """A manifold from two functions of one point each.

    Args:
        point_shape: The shape of a point.
        projection: `projection(array)` is the nearest point of the manifold.
        tangent_projection: `tangent_projection(point, vector)` is the vector's tangent part.

    Examples:
        >>> unit, tangent = lambda a: a / np.linalg.norm(a), lambda p, v: v - p * (p @ v)
        >>> CustomManifold((2,), unit, tangent).project(np.array([3.0, 4.0]))
        array([0.6, 0.8])
    """

    point_shape: tuple[int, ...]
    projection: Callable[[Array], Array]
    tangent_projection: Callable[[Array, Array], Array]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.point_shape)

    def project(self, arrays: Array) -> Array:
        return self._each(self.projection, "projection", arrays)

    def project_tangent(self, points: Array, vectors: Array) -> Array:
        stacks = np.broadcast_arrays(points, vectors)
        return self._each(self.tangent_projection, "tangent_projection", *stacks)

    def _each(self, function: Callable[..., Array], name: str, *stacks: Array) -> Array:
        """Apply a function of one point to each point of the stacks."""
        results = np.empty(stacks[0].shape)
        for index in np.ndindex(results.shape[: results.ndim - len(self.shape)]):
            result = function(*(np.array(stack[index]) for stack in stacks))
            if np.shape(result) != self.shape:
                raise SettingError(
                    f"the {name} returned shape {np.shape(result)}, and a point has "
                    f"shape {self.shape}"
                )
            results[index] = result
        return results
