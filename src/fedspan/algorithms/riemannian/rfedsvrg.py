"""Riemannian federated averaging with variance reduction."""

from dataclasses import dataclass

from fedspan.algorithms.riemannian.method import at_each_site
from fedspan.algorithms.riemannian.objective import Minibatch
from fedspan.algorithms.riemannian.rfedavg import RFedAvg
from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import summed
from fedspan.core.types import Array, Arrays


@dataclass(frozen=True)
class RFedSVRG(RFedAvg):
    """RFedAvg corrected by the mean gradient at the shared point x (Li and Ma 2022):

        y ← R_y(−η (grad fᵢ(y) − T_y(grad fᵢ(x) − grad f(x))))

    The transport T is the tangent projection. grad f(x) costs a second exchange in each round.
    It is the mean over the sites that take part, so it is exact only when all do.

    Examples:
        >>> method = RFedSVRG(KPCA(), Stiefel(10, 3), step=0.01)  # for fedspan.run
    """

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        point = state["point"]
        total = federation.sum(self.differentiate, point=point)
        mean = total["gradient"] / total["sites"]
        return self._average(point, federation.sum(self.correct, point=point, mean_gradient=mean))

    @site_step("RFedSVRG.differentiate", sends=summed("gradient", "sites"))
    def differentiate(self, cohort: Cohort, point: Array) -> Reply:
        """The site's gradient at the shared point."""
        _, gradients = self.gradients(cohort, at_each_site(cohort, point), None)
        send = {"gradient": gradients.sum(axis=0), "sites": len(cohort)}
        return Reply(keep={"gradient": gradients}, send=send)

    @site_step("RFedSVRG.correct", sends=summed("move", "cost", "sites"))
    def correct(self, cohort: Cohort, point: Array, mean_gradient: Array) -> Reply:
        """The move that the site's corrected local steps made, and its cost before them."""
        full = cohort.private("gradient", default=mean_gradient)

        def remove_drift(points: Array, batch: Minibatch | None) -> Array:
            own = self.gradients(cohort, at_each_site(cohort, point), batch)[1] if batch else full
            return self.geometry.project_tangent(points, mean_gradient - own)

        return self._walk(cohort, point, remove_drift)
