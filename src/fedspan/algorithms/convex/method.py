"""What the convex methods share."""

from dataclasses import dataclass

import numpy as np

from fedspan.algorithms.convex.losses import ConvexLoss
from fedspan.core.aggregate import Answer
from fedspan.core.cohort import Cohort
from fedspan.core.errors import SettingError
from fedspan.core.federation import Federation
from fedspan.core.host import Workload
from fedspan.core.messages import Reply, site_step
from fedspan.core.portable import Factory, resolve
from fedspan.core.release import summed
from fedspan.core.types import Array, Arrays

#: Sums of losses agree to about this share of their size, so a smaller rise proves nothing.
OBJECTIVE_ROUNDING = 1e-10


@dataclass(frozen=True)
class ConvexMethod(Workload):
    """The base of the convex methods: it holds the loss, and starts at zero."""

    loss: ConvexLoss | Factory

    @property
    def f(self) -> ConvexLoss:
        loss = resolve(self.loss)
        if not isinstance(loss, ConvexLoss):
            raise SettingError(f"loss must be a ConvexLoss, such as LeastSquares(), not {loss!r}")
        return loss

    @property
    def threaded(self) -> bool:
        return self.f.thread_safe

    def start(self, federation: Federation) -> Arrays:
        answer = federation.ask(self.count_unknowns)
        return {"x": np.zeros(int(answer.total["width"]) // answer.sites)}

    @site_step("ConvexMethod.count_unknowns", sends=summed("width"))
    def count_unknowns(self, cohort: Cohort) -> Reply:
        """The number of coefficients."""
        return Reply(send={"width": len(cohort) * self.f.width(cohort)})


def progress(federation: Federation, answer: Answer) -> Arrays:
    """The pooled objective and the norm of its gradient, or nothing if a site did not answer."""
    if answer.sites < federation.size:
        return {}
    total = answer.total
    return {"objective": total["objective"], "residual": norm(total["gradient"])}


def norm(vector: Array) -> Array:
    return np.asarray(np.linalg.norm(vector))
