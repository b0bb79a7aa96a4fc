"""Testing a convex loss's derivatives against differences of its value."""

from dataclasses import dataclass

import numpy as np

from fedspan.algorithms.convex.losses import ConvexLoss
from fedspan.algorithms.differences import DIRECTIONS, central_differences, compare_slopes
from fedspan.core import seeding
from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.portable import Factory, resolve
from fedspan.core.release import summed
from fedspan.core.types import Array


def check_gradient(
    loss: ConvexLoss | Factory, federation: Federation, tolerance: float = 1e-5
) -> float:
    """The relative error of a loss's gradient at a random point near zero, in one exchange.

    Args:
        loss: The loss, whose gradient is compared with differences of its value.
        federation: The sites.
        tolerance: An error above this raises `SettingError`.

    Examples:
        >>> data = fedspan.SiteData.from_sites({"a": {"X": np.eye(2), "y": np.ones(2)}})
        >>> with fedspan.connect(data) as federation:
        ...     check_gradient(Logistic(), federation) < 1e-8
        True
    """
    total = federation.sum(_ConvexSlopes(loss, federation.seed).compare)
    return compare_slopes(total["claimed"], total["measured"], tolerance, "Check the gradient")


@dataclass(frozen=True)
class _ConvexSlopes:
    loss: ConvexLoss | Factory
    seed: int

    @site_step("ConvexSlopes.compare", sends=summed("claimed", "measured"))
    def compare(self, cohort: Cohort) -> Reply:
        """Slopes of the site's loss, from its gradient and from differences."""
        loss = resolve(self.loss)
        width = loss.width(cohort)
        draws = seeding.generator(self.seed, "check").standard_normal((1 + DIRECTIONS, width))
        point, directions = 0.1 * draws[0] / np.sqrt(width), draws[1:] / np.sqrt(width)

        def at(move: Array | float) -> list[Array]:
            points = np.tile(point + move, (len(cohort), 1))
            return [part.sum(axis=0) for part in loss.value_and_gradient(cohort, points)]

        measured = central_differences(lambda move: float(at(move)[0]), directions)
        return Reply(send={"claimed": directions @ at(0.0)[1], "measured": measured})
