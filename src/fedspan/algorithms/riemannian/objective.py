"""What a site minimises: a cost, and its gradient in the surrounding Euclidean space."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.errors import SettingError
from fedspan.core.ragged import Ragged
from fedspan.core.sitedata import take
from fedspan.core.types import Array

_POWER_STEPS = 10


@dataclass(frozen=True)
class Minibatch:
    """At most `size` of each site's terms, drawn without replacement."""

    size: int
    #: One uniform draw for each of the cohort's rows.
    draws: Array

    def choose(self, terms: Ragged, rows: Array | slice = slice(None)) -> tuple[Ragged, Array]:
        """The layout and positions of the chosen terms. `rows` picks one row for each term."""
        order = np.argsort(terms.site_numbers + self.draws[rows] / 2)
        chosen = np.sort(order[terms.row_numbers < self.size])
        return Ragged(np.minimum(terms.sizes, self.size)), chosen


class Objective(ABC):
    """The base of a cost at each site, whose sum is minimised. A subclass writes `evaluate`.

    Examples:
        >>> class Alignment(Objective):  # takes no minibatches
        ...     def evaluate(self, cohort, points, batch=None):
        ...         totals = cohort.totals(cohort.rows["X"])
        ...         return -np.vecdot(totals, points), -totals
    """

    @abstractmethod
    def evaluate(
        self, cohort: Cohort, points: Array, batch: Minibatch | None = None
    ) -> tuple[Array, Array]:
        """Each site's cost and Euclidean gradient at its own point, unbiased under a batch."""

    def curvature(self, cohort: Cohort, points: Array) -> Array:
        """Roughly how fast each site's gradient turns, which sets the automatic step.

        This is power iteration on differences of gradients. A bending manifold turns even a
        constant gradient, so the gradient's own size is a floor.
        """
        _, gradients = self.evaluate(cohort, points)
        size = lengths(points)
        draws = [g.standard_normal(points.shape[1:]) for g in cohort.generators("probe")]
        probes = np.reshape(draws, points.shape)
        for _ in range(_POWER_STEPS):
            nudges = 1e-6 * size * probes / np.maximum(lengths(probes), np.finfo(float).tiny)
            probes = (self.evaluate(cohort, points + nudges)[1] - gradients) / (1e-6 * size)
        return np.asarray(np.maximum(lengths(probes), lengths(gradients) / size).ravel())


@dataclass(frozen=True)
class CustomObjective(Objective):
    """An objective from two functions of one point and one site's rows, `{"X": ..., ...}`.

    For minibatches the cost must be a sum over the rows.

    Args:
        cost: `cost(point, rows)` is one number.
        gradient: `gradient(point, rows)` is its Euclidean gradient, in the point's shape.

    Examples:
        >>> objective = CustomObjective(
        ...     cost=lambda x, rows: -(rows["X"] @ x).sum(),
        ...     gradient=lambda x, rows: -rows["X"].sum(axis=0),
        ... )
    """

    cost: Callable[[Array, Mapping[str, Any]], float]
    gradient: Callable[[Array, Mapping[str, Any]], Array]

    def evaluate(
        self, cohort: Cohort, points: Array, batch: Minibatch | None = None
    ) -> tuple[Array, Array]:
        used, positions = batch.choose(cohort) if batch else (cohort, np.arange(cohort.n_rows))
        costs, gradients = np.empty(len(cohort)), np.empty(points.shape)
        for site, chosen in enumerate(used.split(positions)):
            rows = {name: take(column, chosen) for name, column in cohort.rows.items()}
            point = np.array(points[site])
            cost, gradient = self.cost(point, rows), self.gradient(point, rows)
            if np.ndim(cost):
                raise SettingError(f"the cost must be one number, not of shape {np.shape(cost)}")
            if np.shape(gradient) != point.shape:
                raise SettingError(
                    f"the gradient has shape {np.shape(gradient)}, and a point has shape "
                    f"{point.shape}"
                )
            costs[site], gradients[site] = cost, gradient
        scale = cohort.sizes / used.sizes
        return costs * scale, gradients * by_site(scale, gradients)


def by_site(values: Array, like: Array) -> Array:
    """One number a site, shaped to broadcast against the sites' arrays."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def lengths(arrays: Array) -> Array:
    """The Euclidean length of each site's array, shaped to broadcast against it."""
    return np.asarray(
        np.linalg.vector_norm(arrays, axis=tuple(range(1, arrays.ndim)), keepdims=True)
    )
