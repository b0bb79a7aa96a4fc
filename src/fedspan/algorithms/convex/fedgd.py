"""FedGD(s, e), the deterministic form of FedAvg (Pathak and Wainwright 2020, Section 2.1).

    site:         xⱼ = x;  e times:  xⱼ ← xⱼ − s∇fⱼ(xⱼ)
    coordinator:  x = mean xⱼ

With e = 1 it is gradient descent. With e > 1 it stops at a point that does not minimise Σⱼ fⱼ.
"""

from dataclasses import dataclass

from fedspan.algorithms.convex.method import ConvexMethod, progress
from fedspan.core.checks import check_integer, check_number
from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import summed
from fedspan.core.types import Array, Arrays


@dataclass(frozen=True)
class FedGD(ConvexMethod):
    """Local gradient steps and a mean, which misses the minimum with more than one epoch.

    Args:
        loss: Each site's loss.
        step: The size of a gradient step.
        epochs: The steps that a site takes in a round.

    Examples:
        >>> method = FedGD(LeastSquares(), step=0.01, epochs=10)  # for fedspan.run
    """

    step: float
    epochs: int = 1

    def __post_init__(self) -> None:
        check_number("step", self.step, above=0)
        check_integer("epochs", self.epochs)

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        answer = federation.ask(self.descend, x=state["x"])
        return {"x": answer.total["x"] / answer.sites, **progress(federation, answer)}

    @site_step("FedGD.descend", sends=summed("x", "objective", "gradient"))
    def descend(self, cohort: Cohort, x: Array) -> Reply:
        """The site's point after its gradient steps, and its loss and gradient before them."""
        near = self.f.expand(cohort, x)
        local = x - self.step * near.gradient
        for _ in range(self.epochs - 1):
            local = local - self.step * self.f.expand(cohort, local).gradient
        return Reply(send={"x": local.sum(axis=0), **near.sums()})
