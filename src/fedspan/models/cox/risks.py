"""Absolute risks by given times, from a site's own baseline or from the common one.

At each time a baseline is kept as a row (H, v, m): the cumulative hazard of the pooled mean row,
or 0 if it is not known; the variance of log H for known coefficients; and the standardised columns'
mean among those at risk, averaged over the hazard. With the coefficients' covariance V:

    risk(x) = 1 − exp(−H exp(xᵀβ)),    Var log H(x) = v + (x − m)ᵀ V (x − m)
"""

from dataclasses import dataclass

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.core.checks import check_number
from fedspan.core.cohort import Cohort
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import summed
from fedspan.core.types import Array, Arrays
from fedspan.models.cox.model import Cox, is_by
from fedspan.regression.newton import Solution
from fedspan.regression.rows import Rows

#: The name of the sites' private baselines.
HAZARDS = "hazards"


@dataclass(frozen=True)
class OwnBaselines:
    """Has each site work out its baseline at these times, and keep it."""

    model: Cox
    times: tuple[float, ...]

    def ask(self, solution: Solution) -> None:
        reader = solution.problem.reader
        basis = np.eye(reader.width) if reader.basis is None else reader.basis
        ask_all(solution.problem.federation, self.keep, theta=solution.theta, basis=basis)

    @site_step("cox.keep_baseline", sends=summed("sites"))
    def keep(self, cohort: Cohort, theta: Array, basis: Array) -> Reply:
        """Only that it has taken part. The site keeps its baseline hazard at the plan's times."""
        rows, floor, kept = Rows(cohort), cohort.floors.level_count, []
        likelihood = self.model.partial_likelihood(rows, theta)
        (jumps, means), events = likelihood.jumps(), likelihood.sets.events
        parts = np.zeros((cohort.n_rows, 2 + len(basis)))
        squares = jumps**2 / likelihood.event_weight
        parts[events] = np.column_stack([jumps, squares, jumps[:, None] * means @ basis.T])
        for time in np.array(self.times)[:, None]:
            happened = is_by(rows["time"], time)[:, 0] & (parts[:, 0] > 0)
            followed = is_by(time, rows["time"])[0] & (rows.weight > 0)
            # The site's own report shows its baseline, so that keeps to the floor too.
            known = cohort.totals(np.c_[happened, followed].astype(int)).min(axis=1) >= floor
            own = cohort.totals(parts * happened[:, None]) * known[:, None]
            hazard = np.where(known, own[:, 0], 1)
            kept.append(np.c_[own[:, 0], own[:, 1] / hazard**2, own[:, 2:] / hazard[:, None]])
        return Reply(send={"sites": len(cohort)}, keep={HAZARDS: np.stack(kept, axis=1)})


def risks(baselines: Array, predictors: Array, X: Array, covariance: Array, level: float) -> Arrays:
    """(rows, times) risks with their errors, and intervals that are symmetric in log H.

    `baselines` has each row's own, and `covariance` is for the standardised columns X.
    """
    from scipy import stats

    check_number("level", level, above=0, below=1)
    hazard = np.where(baselines[..., 0] > 0, baselines[..., 0], np.nan)
    hazard *= np.exp(predictors.clip(max=600))[:, None]
    apart = X[:, None] - baselines[..., 2:]
    error = np.sqrt((baselines[..., 1] + np.vecdot(apart @ covariance, apart)).clip(0))
    reach = np.exp((stats.norm.isf((1 - level) / 2) * error).clip(max=50))
    return {
        "risk": -np.expm1(-hazard),
        "std_err": np.exp(-hazard) * hazard * error,
        "ci_low": -np.expm1(-hazard / reach),
        "ci_high": -np.expm1(-hazard * reach),
    }
