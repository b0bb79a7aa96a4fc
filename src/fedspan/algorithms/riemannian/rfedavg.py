"""Riemannian federated averaging."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedspan.algorithms.riemannian.method import ManifoldMethod, at_each_site
from fedspan.algorithms.riemannian.objective import Minibatch
from fedspan.core.checks import check_number
from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import summed
from fedspan.core.types import Array, Arrays

#: What a method adds to the gradients, given the sites' points and their batch.
Correction = Callable[[Array, Minibatch | None], Array | float]


@dataclass(frozen=True)
class RFedAvg(ManifoldMethod):
    """Local steps, then a mean in the tangent space (Li and Ma 2022). With a retraction R:

        site:         y = x;  τ times:  y ← R_y(−η grad fᵢ(y))
        coordinator:  x ← Rₓ(mean Rₓ⁻¹(yᵢ))

    With unlike sites and τ > 1 it settles on a wrong answer, which the state's `residual`, the
    length of the last move, does not show. `step` has no default.

    Its arguments are those of `ProjectedGradient`, without `server_step`.

    Examples:
        >>> method = RFedAvg(KPCA(), Stiefel(10, 3), step=0.01)  # for fedspan.run
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("step", self.step, above=0)

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        return self._average(state["point"], federation.sum(self.descend, point=state["point"]))

    @site_step("RFedAvg.descend", sends=summed("move", "cost", "sites"))
    def descend(self, cohort: Cohort, point: Array) -> Reply:
        """The move that the site's local steps made, and its cost before them."""
        return self._walk(cohort, point, lambda points, batch: 0.0)

    def _walk(self, cohort: Cohort, point: Array, correction: Correction) -> Reply:
        assert self.step is not None
        start = points = at_each_site(cohort, point)
        for number in range(self.local_steps):
            batch = self.minibatch(cohort, number)
            costs, gradients = self.gradients(cohort, points, batch)
            if number == 0:
                cost = costs.sum()
            directions = gradients + correction(points, batch)
            points = self.geometry.retract(points, -self.step * directions)
        moves = self.geometry.inverse_retract(start, points)
        return Reply(send={"move": moves.sum(axis=0), "cost": cost, "sites": len(cohort)})

    def _average(self, point: Array, total: Arrays) -> Arrays:
        move = total["move"] / total["sites"]
        return {
            "point": self.geometry.retract(point, move),
            "cost": total["cost"] / total["sites"],
            "residual": np.asarray(np.linalg.norm(move)),
        }
