"""Federated Newton: the sites sum their gradients and Hessians.

    coordinator:  x ← x − (Σⱼ ∇²fⱼ(x))⁻¹ Σⱼ ∇fⱼ(x)

A step that raises the objective is halved, at one round a halving. With a penalty, the step
minimises the quadratic model plus the penalty (Lee, Sun and Saunders 2014). The residual is
the Newton decrement: the length of the step in the Hessian's norm.
"""

from dataclasses import dataclass

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.algorithms.convex.method import OBJECTIVE_ROUNDING, ConvexMethod
from fedspan.algorithms.convex.penalty import ElasticNet
from fedspan.algorithms.convex.quadratic import solve_definite
from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import summed
from fedspan.core.types import Array, Arrays


@dataclass(frozen=True)
class FederatedNewton(ConvexMethod):
    """Newton's method on the sums of the sites' gradients and Hessians.

    Args:
        loss: Each site's loss.
        penalty: An `ElasticNet` that is added to the pooled loss.

    Examples:
        >>> method = FederatedNewton(Logistic(), ElasticNet(l1=0.5))  # for fedspan.run
    """

    penalty: ElasticNet | None = None

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        x = state["x"]
        total = ask_all(federation, self.differentiate, x=x).total
        objective = total["objective"] + (self.penalty.value(x) if self.penalty else 0)
        if "last" in state:
            before = state["objective"]
            if objective > before + OBJECTIVE_ROUNDING * abs(before):
                return state | {"x": (x + state["last"]) / 2}
        target, decrement = newton_step(total["hessian"], total["gradient"], x, self.penalty)
        return {"x": target, "last": x, "objective": objective, "residual": np.asarray(decrement)}

    @site_step("FederatedNewton.differentiate", sends=summed("hessian", "objective", "gradient"))
    def differentiate(self, cohort: Cohort, x: Array) -> Reply:
        """The site's loss, gradient and Hessian at the shared point."""
        near = self.f.expand(cohort, x)
        return Reply(send={"hessian": near.pooled_hessian(), **near.sums()})


def newton_step(
    hessian: Array, gradient: Array, x: Array, penalty: ElasticNet | None
) -> tuple[Array, float]:
    """The minimiser of the model around x, and the decrement."""
    if penalty is None:
        step = -solve_definite(hessian, gradient)
        return x + step, float(np.sqrt(abs(gradient @ step)))
    target = penalty.minimize(hessian, gradient, x)
    step = target - x
    return target, float(np.sqrt(abs(step @ (hessian @ step + penalty.l2 * step))))
