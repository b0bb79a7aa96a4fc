"""Riemannian federated averaging with a pull towards the shared point."""

from dataclasses import dataclass

from fedspan.algorithms.riemannian.objective import Minibatch
from fedspan.algorithms.riemannian.rfedavg import RFedAvg
from fedspan.core.checks import check_number
from fedspan.core.cohort import Cohort
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import summed
from fedspan.core.types import Array


@dataclass(frozen=True, kw_only=True)
class RFedProx(RFedAvg):
    """RFedAvg whose local steps are held near the shared point x (Li and Ma 2022):

        y ← R_y(−η (grad fᵢ(y) − μ R_y⁻¹(x)))

    `pull` is μ. It lessens the drift of unlike sites, and does not remove it.

    Examples:
        >>> method = RFedProx(KPCA(), Stiefel(10, 3), step=0.01, pull=1.0)  # for fedspan.run
    """

    pull: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("pull", self.pull, minimum=0)

    @site_step("RFedProx.descend", sends=summed("move", "cost", "sites"))
    def descend(self, cohort: Cohort, point: Array) -> Reply:
        """The move that the site's local steps made, and its cost before them."""

        def hold_back(points: Array, batch: Minibatch | None) -> Array:
            return -self.pull * self.geometry.inverse_retract(points, point)

        return self._walk(cohort, point, hold_back)
