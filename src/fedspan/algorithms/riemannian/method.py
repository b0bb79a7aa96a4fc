"""The settings and site arithmetic that the methods on manifolds share."""

import math
from dataclasses import KW_ONLY, dataclass

import numpy as np

from fedspan.algorithms.defaults import LOCAL_STEPS
from fedspan.algorithms.riemannian.manifolds import Manifold
from fedspan.algorithms.riemannian.objective import Minibatch, Objective
from fedspan.core import seeding
from fedspan.core.checks import check_integer, check_number
from fedspan.core.cohort import Cohort
from fedspan.core.errors import SettingError
from fedspan.core.federation import Federation
from fedspan.core.host import Workload
from fedspan.core.portable import Factory, resolve
from fedspan.core.types import Array, Arrays


@dataclass(frozen=True)
class ManifoldMethod(Workload):
    """The base of the methods that minimise the sites' mean cost over a manifold.

    The state's `point` is the answer so far.

    Args:
        step: The size η of a local step.
        local_steps: The steps τ that a site takes in a round.
        batch_size: The terms of its cost that a site draws for a step; by default all.
        initial: Where to start; by default at random.
    """

    objective: Objective | Factory
    manifold: Manifold | Factory
    _: KW_ONLY
    step: float | None = None
    local_steps: int = LOCAL_STEPS
    batch_size: int | None = None
    initial: Array | None = None

    def __post_init__(self) -> None:
        if self.step is not None:
            check_number("step", self.step, above=0)
        check_integer("local_steps", self.local_steps)
        if self.batch_size is not None:
            check_integer("batch_size", self.batch_size)

    @property
    def geometry(self) -> Manifold:
        manifold: Manifold = resolve(self.manifold)
        return manifold

    def start(self, federation: Federation) -> Arrays:
        manifold = self.geometry
        if self.initial is None:
            return {"point": manifold.random_point(seeding.generator(federation.seed, "start"))}
        if np.shape(self.initial) != manifold.shape:
            raise SettingError(
                f"initial has shape {np.shape(self.initial)}, and a point has {manifold.shape}"
            )
        return {"point": manifold.project(np.asarray(self.initial, float))}

    def site_bytes(self, width: int) -> int:
        """About ten arrays of a point's size."""
        return 80 * math.prod(self.geometry.shape)

    def minibatch(self, cohort: Cohort, local_step: int) -> Minibatch | None:
        if self.batch_size is None:
            return None
        return Minibatch(self.batch_size, cohort.uniform(f"batch {local_step}"))

    def gradients(
        self, cohort: Cohort, points: Array, batch: Minibatch | None
    ) -> tuple[Array, Array]:
        """Each site's cost and Riemannian gradient."""
        costs, gradients = resolve(self.objective).evaluate(cohort, points, batch)
        return costs, self.geometry.project_tangent(points, gradients)


def at_each_site(cohort: Cohort, point: Array) -> Array:
    return np.broadcast_to(point, (len(cohort), *point.shape))
