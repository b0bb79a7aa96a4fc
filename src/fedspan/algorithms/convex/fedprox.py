"""FedProx (Li et al. 2020), in the deterministic form of Pathak and Wainwright 2020, Section 2.2.

    site:         xⱼ = prox_{s·fⱼ}(x)
    coordinator:  x = mean xⱼ

It minimises the sum of the sites' Moreau envelopes, which is not Σⱼ fⱼ.
"""

from dataclasses import dataclass, field

import numpy as np

from fedspan.algorithms.convex.method import ConvexMethod, progress
from fedspan.algorithms.convex.proximal import ExactProx, ProximalSolver, Subproblem
from fedspan.core.checks import check_number
from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import summed
from fedspan.core.types import Array, Arrays


@dataclass(frozen=True)
class FedProx(ConvexMethod):
    """A proximal step at each site and a mean, which misses the minimum where sites differ.

    Args:
        loss: Each site's loss.
        step: The size of the proximal step.
        prox: How a site solves it: `ExactProx` or `GradientProx`.

    Examples:
        >>> method = FedProx(LeastSquares(), step=0.1)  # for fedspan.run
    """

    step: float
    prox: ProximalSolver = field(default_factory=ExactProx)

    def __post_init__(self) -> None:
        check_number("step", self.step, above=0)

    def site_bytes(self, width: int) -> int:
        return self.prox.site_bytes(width)

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        answer = federation.ask(self.approach, x=state["x"])
        return {"x": answer.total["x"] / answer.sites, **progress(federation, answer)}

    @site_step("FedProx.approach", sends=summed("x", "objective", "gradient"))
    def approach(self, cohort: Cohort, x: Array) -> Reply:
        """The site's proximal point, and its loss and gradient at the shared point."""
        near = self.f.expand(cohort, x)
        steps, v = np.full(len(cohort), self.step), np.broadcast_to(x, near.gradient.shape)
        local = self.prox.solve(Subproblem(self.f, cohort, steps, v, x, near))
        return Reply(send={"x": local.sum(axis=0), **near.sums()})
