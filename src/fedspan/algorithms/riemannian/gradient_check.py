"""Testing a gradient against differences of its cost."""

from dataclasses import dataclass

import numpy as np

from fedspan.algorithms.differences import DIRECTIONS, central_differences, compare_slopes
from fedspan.algorithms.riemannian.manifolds import Manifold
from fedspan.algorithms.riemannian.method import ManifoldMethod, at_each_site
from fedspan.algorithms.riemannian.objective import Objective
from fedspan.core import seeding
from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.portable import Factory
from fedspan.core.release import summed
from fedspan.core.types import Array


def check_gradient(
    objective: Objective | Factory,
    manifold: Manifold | Factory,
    federation: Federation,
    tolerance: float = 1e-5,
) -> float:
    """The relative error of an objective's gradient at a random point, in one exchange.

    Args:
        objective: The cost, whose gradient is compared with differences of its value.
        manifold: Where the point lies.
        federation: The sites.
        tolerance: An error above this raises `SettingError`.

    Examples:
        >>> data = fedspan.SiteData.from_sites({"a": {"X": np.diag([3.0, 1.0])}})
        >>> with fedspan.connect(data) as federation:
        ...     check_gradient(KPCA(), Sphere(2), federation) < 1e-6
        True
    """
    probe = _Slopes(objective, manifold)
    point, geometry = probe.start(federation)["point"], probe.geometry
    draws = seeding.generator(federation.seed, "check").standard_normal((DIRECTIONS, *point.shape))
    directions = geometry.project_tangent(point, draws)
    directions *= np.linalg.norm(point) / np.linalg.norm(directions)
    total = federation.sum(probe.compare, point=point, directions=directions)
    advice = "Check the gradient, and the tangent projection of a custom manifold"
    return compare_slopes(total["claimed"], total["measured"], tolerance, advice)


@dataclass(frozen=True)
class _Slopes(ManifoldMethod):
    @site_step("_Slopes.compare", sends=summed("claimed", "measured"))
    def compare(self, cohort: Cohort, point: Array, directions: Array) -> Reply:
        """Slopes of the site's cost, from its gradient and from differences."""

        def cost(move: Array) -> float:
            points = at_each_site(cohort, self.geometry.retract(point, move))
            return float(self.gradients(cohort, points, None)[0].sum())

        gradient = self.gradients(cohort, at_each_site(cohort, point), None)[1].sum(axis=0)
        claimed = [np.vdot(gradient, direction) for direction in directions]
        measured = central_differences(cost, directions)
        return Reply(send={"claimed": claimed, "measured": measured})
