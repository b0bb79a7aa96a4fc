"""Cox regression with a baseline hazard for each site, by Newton's method.

    sites:        ℓⱼ(x), Uⱼ(x), Iⱼ(x)
    coordinator:  x ← x + (Σⱼ Iⱼ)⁻¹ Σⱼ Uⱼ

A step that lowers the likelihood is shortened, which costs a round. The residual is the length of
the step in standard errors. One more exchange gives the errors, the concordance and the score test
of proportional hazards (Grambsch and Therneau 1994), which asks whether x should be x + θ·g(t).
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.algorithms.collinear import independent
from fedspan.algorithms.convex.method import OBJECTIVE_ROUNDING
from fedspan.algorithms.convex.quadratic import solve_definite
from fedspan.algorithms.survival.concordance import count_pairs
from fedspan.algorithms.survival.likelihood import PartialLikelihood, within_sites
from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import summed
from fedspan.core.types import Array, Arrays

#: Convergence is quadratic. The errors are taken one step on, and the coefficients two.
TOLERANCE = 3e-3
TIME_TRANSFORMS = ("identity", "log")

_DERIVATIVES = ("log_likelihood", "score", "information")
_TRENDS = ("trend_score", "trend_cross", "trend_information")


@dataclass(frozen=True)
class StratifiedCox:
    """Fits a Cox model to the rows of `PartialLikelihood`, with errors clustered by any "cluster".

    Args:
        cov_type: Without one, "robust" squares each row's score and "cluster" each site's.
        time_transform: g(t) in the test of proportional hazards.
    """

    cov_type: str = "classical"
    time_transform: str = "identity"

    threaded: ClassVar[bool] = True

    def start(self, federation: Federation) -> Arrays:
        """The first step, from x = 0, where the columns that add nothing are found."""
        total = ask_all(federation, self.differentiate_null).total
        if total["events"] == 0:
            raise DataError("no row has an event, so there is nothing to fit")
        kept = independent(total["information"], float(total["event_weight"]))
        state = {f"null_{name}": value for name, value in total.items()} | {"kept": kept}
        return _stepped(state, np.zeros(len(kept)), total)

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        total = ask_all(federation, self.differentiate, x=state["x"]).total
        before = state["log_likelihood"]
        if total["log_likelihood"] < before - OBJECTIVE_ROUNDING * abs(before):
            return _shortened(state, total)
        return _stepped(state, state["x"], total)

    @site_step(
        "StratifiedCox.differentiate_null",
        sends=summed(*_DERIVATIVES, "events", "event_weight", "event_time", "follow_up"),
    )
    def differentiate_null(self, cohort: Cohort) -> Reply:
        """The events, sums of the times, and the likelihood and its derivatives at no effect."""
        near, time = (
            PartialLikelihood(cohort, np.zeros(cohort.rows["X"].shape[1])),
            cohort.rows["time"],
        )
        sums = {
            "events": len(near.sets.events),
            "event_weight": near.event_weight.sum(),
            "event_time": self._event_times(cohort, near).sum(),
            "follow_up": [time.sum(), time @ time],
        }
        return Reply(send=_derivatives(near) | sums)

    @site_step("StratifiedCox.differentiate", sends=summed(*_DERIVATIVES))
    def differentiate(self, cohort: Cohort, x: Array) -> Reply:
        """The partial likelihood, its score and its information at the shared coefficients."""
        return Reply(send=_derivatives(PartialLikelihood(cohort, x)))

    @site_step(
        "StratifiedCox.assess", sends=summed(*_DERIVATIVES, *_TRENDS, "pairs", "scores", "clusters")
    )
    def assess(self, cohort: Cohort, x: Array, origin: Array) -> Reply:
        """The derivatives again, weighted by time too, concordant pairs, and any squared scores."""
        near = PartialLikelihood(cohort, x)
        trend = self._event_times(cohort, near) - origin
        sums = _derivatives(near) | {
            "trend_score": trend @ near.schoenfeld,
            "trend_cross": near.information(trend),
            "trend_information": near.information(trend**2),
            "pairs": count_pairs(near.sets, near.predictor, near.weight),
        }
        if self.cov_type != "classical" or "cluster" in cohort.rows:
            sums |= self._squared_scores(cohort, near)
        return Reply(send=sums)

    def _event_times(self, cohort: Cohort, near: PartialLikelihood) -> Array:
        times = cohort.rows["time"][near.sets.events]
        if self.time_transform == "identity":
            return np.asarray(times)
        if (times <= 0).any():
            row = cohort.describe_row(int(near.sets.events[times.argmin()]))
            raise DataError(f"{row}: an event at time 0 has no logarithm: test against time itself")
        return np.asarray(np.log(times))

    def _squared_scores(self, cohort: Cohort, near: PartialLikelihood) -> Arrays:
        scores, weighted = near.score_residuals(), near.weight > 0
        if self.cov_type == "cluster" or "cluster" in cohort.rows:
            cluster = np.unique(within_sites(cohort, "cluster"), return_inverse=True)[1]
            scores = np.column_stack([np.bincount(cluster, column) for column in scores.T])
            weighted = np.bincount(cluster, weighted) > 0
        return {"scores": scores.T @ scores, "clusters": weighted.sum()}


def newton_step(total: Arrays, kept: Array) -> Array:
    step = np.zeros(len(kept))
    if kept.any():
        step[kept] = solve_definite(total["information"][np.ix_(kept, kept)], total["score"][kept])
    return step


def trend_statistic(total: Arrays, kept: Array, columns: Array) -> float:
    """χ² for these columns' coefficients changing with time; NaN if the events cannot tell."""
    information, cross = total["information"][np.ix_(kept, kept)], total["trend_cross"][kept]
    raw = total["trend_information"][np.ix_(columns, columns)]
    variance = raw - cross[:, columns].T @ solve_definite(information, cross[:, columns])
    if not independent(variance, float(raw.diagonal().max())).all():
        return np.nan
    score = total["trend_score"][columns] - newton_step(total, kept)[kept] @ cross[:, columns]
    return float(score @ solve_definite(variance, score))


def _derivatives(near: PartialLikelihood) -> Arrays:
    values = near.terms.sum(), near.schoenfeld.sum(axis=0), near.information()
    return dict(zip(_DERIVATIVES, values, strict=True))


def _stepped(state: Arrays, x: Array, total: Arrays) -> Arrays:
    step = newton_step(total, state["kept"])
    # The size of the weights must not decide when to stop.
    mean_weight = state["null_event_weight"] / state["null_events"]
    residual = np.sqrt(np.abs(total["score"] @ step) / mean_weight)
    known = {name: total[name] for name in ("log_likelihood", "score")}
    return state | known | {"x": x + step, "last": x, "residual": residual}


def _shortened(state: Arrays, total: Arrays) -> Arrays:
    """Back along the step, to where the tangents at its two ends cross."""
    step = state["x"] - state["last"]
    rising, falling = state["score"] @ step, min(total["score"] @ step, 0.0)
    share = (total["log_likelihood"] - state["log_likelihood"] - falling) / (rising - falling)
    return state | {"x": state["last"] + np.clip(share, 0.02, 0.5) * step}
