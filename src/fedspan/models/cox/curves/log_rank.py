"""The log-rank test of the curves' groups, stratified by site. It is exact, whatever the floors.

It is the score test of a Cox model of the groups, with Breslow's rule for ties and the
hypergeometric variance. For weighted or clustered rows the variance is a sandwich's instead.
"""

from dataclasses import dataclass, replace

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.release import Sum
from fedspan.core.types import Array, Arrays
from fedspan.models.cox.likelihood import PartialLikelihood
from fedspan.models.cox.model import read_strata
from fedspan.models.cox.risk_sets import RiskSets
from fedspan.regression.rows import Rows, cluster_totals

LOG_RANK_SUMS = {
    "excess": Sum("for the log-rank test, each group's events less those expected"),
    "variance": Sum("their covariance"),
    "events": Sum("the number of events"),
}


def log_rank_test(total: Arrays) -> tuple[float, int] | None:
    """χ² and its degrees of freedom, if any groups meet within a stratum."""
    values, axes = np.linalg.eigh(total["variance"])
    known = values > 1e-10 * total["events"]
    statistic = ((total["excess"] @ axes[:, known]) ** 2 / values[known]).sum()
    return (float(statistic), int(known.sum())) if known.any() else None


def log_rank_sums(cohort: Cohort, groups: int, robust: bool, by_site: bool) -> Arrays:
    """From the rows of a `CurveDesign`. `by_site` is as in `FollowUp`."""
    rows, stratum = _OfGroups(cohort, count=groups), cohort.site_numbers
    for own in read_strata(cohort).values():
        stratum = stratum * (own.values.max(initial=0) + 1) + own.values
    event = (rows["status"] == 1) & (rows.weight > 0)
    sets = RiskSets.of(stratum, cohort.rows.get("start"), rows["time"], event)
    sets = replace(sets, fraction=0 * sets.fraction)
    terms = PartialLikelihood(rows, np.zeros(rows.count), sets, np.zeros_like)
    if robust:
        scores = terms.scores()
        if by_site or "cluster" in rows:
            scores = cluster_totals(rows.clusters(), scores)
        variance = scores.T @ scores
    else:
        at_risk = sets.totals(rows.weight[:, None])[:, 0]
        tied = (sets.ending @ rows.weight)[sets.slot]
        variance = terms.information((at_risk - tied).clip(0) / (at_risk - 1).clip(1))
    return {"excess": terms.score(), "variance": variance, "events": terms.mass()}


@dataclass(frozen=True)
class _OfGroups(Rows):
    """The rows, with a column for each group and no offset."""

    count: int = 0

    @property
    def X(self) -> Array:
        return np.asarray(np.eye(self.count)[self["group"]])

    @property
    def offset(self) -> Array:
        return np.zeros(self.cohort.n_rows)
