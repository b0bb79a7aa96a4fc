"""The one exchange after a fit that has a treatment's arms, or propensity weights, or both."""

from dataclasses import dataclass, replace

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.core.cohort import Cohort
from fedspan.core.host import Workload
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import Counts, Sum, summed
from fedspan.core.types import Array
from fedspan.regression.augmented import Augmented
from fedspan.regression.effects.standardised import arm_sums
from fedspan.regression.model import Model
from fedspan.regression.newton import Solution
from fedspan.regression.rows import Rows, cluster_totals
from fedspan.regression.weighting.propensity import Weights


@dataclass(frozen=True)
class Closing(Workload):
    """`cells` has the size of each set of cells that `Arms` has prepared, if they are wanted."""

    model: Model
    errors: str
    cells: tuple[int, ...]

    threaded = True

    @site_step(
        "regression.closing",
        sends=summed("total weight", "exposure", "means", "intercepts' variance")
        | {
            "gradients": Sum("the derivatives of those means"),
            "people *": Counts("the people in each arm, overall and by subgroup"),
            "events *": Counts("those of them who had the event"),
            "stacked *": Sum("products of the outcome's scores and the propensity model's"),
        },
    )
    def sums(self, cohort: Cohort, theta: Array) -> Reply:
        """Each arm's people, events and summed predictions, and how weights bear on the errors."""
        rows = Rows(cohort)
        sums = arm_sums(self.model, rows, theta, self.cells) if self.cells else {}
        if "weight scores" in rows:
            scores, own = self.model.terms(rows, theta).expected().scores(), rows["weight scores"]
            sums["stacked slopes"] = scores.T @ rows["weight slopes"]
            if self.errors == "cluster":
                scores, own = (cluster_totals(rows.clusters(), each) for each in (scores, own))
            sums["stacked cross"] = scores.T @ own
        return Reply(send=sums)


def closed(solution: Solution, cells: tuple[int, ...] = ()) -> Solution:
    """The solution with the closing sums, and with a meat that allows for any weights."""
    problem = solution.problem
    step = Closing(problem.model, problem.errors, cells).sums
    sums = solution.sums | ask_all(problem.federation, step, theta=solution.theta).total
    additions = problem.reader.additions if isinstance(problem.reader, Augmented) else ()
    for weights in (each for each in additions if isinstance(each, Weights)):
        # The square of each row's part, which `weighting.propensity` derives.
        slopes = sums["stacked slopes"]
        cross = slopes @ np.transpose(sums["stacked cross"])
        sums["meat"] = sums["meat"] + cross + cross.T + slopes @ weights.meat @ slopes.T
        sums["approximate"] = np.asarray(sums.get("approximate", 0) + weights.approximate)
    return replace(solution, sums=sums)
