"""Cox regression with a baseline hazard for each site, by Newton's method.

    sites:        ℓⱼ(x), Uⱼ(x), Iⱼ(x)
    coordinator:  x ← x + (Σⱼ Iⱼ)⁻¹ Σⱼ Uⱼ

A step that lowers the likelihood is shortened, which costs a round. The residual is the length of
the step in standard errors; see `Directions` for a likelihood with no maximum.

One more exchange gives the errors, the concordance and the score test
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
from fedspan.algorithms.survival.directions import Directions
from fedspan.algorithms.survival.likelihood import PartialLikelihood, cluster_totals, clusters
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
        state |= {"x": np.zeros(len(kept)), "last": np.zeros(len(kept))}
        return _stepped(state, total, federation.n_rows)

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        total = ask_all(federation, self.differentiate, x=state["x"]).total
        before = state["log_likelihood"]
        if total["log_likelihood"] < before - OBJECTIVE_ROUNDING * abs(before):
            return _shortened(state, total)
        return _stepped(state, total, federation.n_rows)

    @site_step(
        "StratifiedCox.differentiate_null",
        sends=summed(*_DERIVATIVES, "events", "event_weight", "event_time", "follow_up"),
    )
    def differentiate_null(self, cohort: Cohort) -> Reply:
        """The events, sums of the times, and the likelihood and its derivatives at no effect."""
        likelihood = PartialLikelihood(cohort, np.zeros(cohort.rows["X"].shape[1]))
        time = cohort.rows["time"]
        sums = {
            "events": len(likelihood.sets.events),
            "event_weight": likelihood.event_weight.sum(),
            "event_time": self._event_times(cohort, likelihood).sum(),
            "follow_up": [time.sum(), time @ time],
        }
        return Reply(send=_derivatives(likelihood) | sums)

    @site_step("StratifiedCox.differentiate", sends=summed(*_DERIVATIVES))
    def differentiate(self, cohort: Cohort, x: Array) -> Reply:
        """The partial likelihood, its score and its information at the shared coefficients."""
        return Reply(send=_derivatives(PartialLikelihood(cohort, x)))

    @site_step(
        "StratifiedCox.assess", sends=summed(*_DERIVATIVES, *_TRENDS, "pairs", "scores", "clusters")
    )
    def assess(self, cohort: Cohort, x: Array, origin: Array) -> Reply:
        """The derivatives again, weighted by time too, concordant pairs, and any squared scores."""
        likelihood = PartialLikelihood(cohort, x)
        trend = self._event_times(cohort, likelihood) - origin
        sums = _derivatives(likelihood) | {
            "trend_score": trend @ likelihood.schoenfeld,
            "trend_cross": likelihood.information(trend),
            "trend_information": likelihood.information(trend**2),
            "pairs": count_pairs(likelihood.sets, likelihood.predictor, likelihood.weight),
        }
        if self.cov_type != "classical" or "cluster" in cohort.rows:
            sums |= self._squared_scores(cohort, likelihood)
        return Reply(send=sums)

    def _event_times(self, cohort: Cohort, likelihood: PartialLikelihood) -> Array:
        times = cohort.rows["time"][likelihood.sets.events]
        if self.time_transform == "identity":
            return np.asarray(times)
        if (times <= 0).any():
            row = cohort.describe_row(int(likelihood.sets.events[times.argmin()]))
            raise DataError(f"{row}: an event at time 0 has no logarithm: test against time itself")
        return np.asarray(np.log(times))

    def _squared_scores(self, cohort: Cohort, likelihood: PartialLikelihood) -> Arrays:
        scores, weighted = likelihood.score_residuals(), likelihood.weight > 0
        if self.cov_type == "cluster" or "cluster" in cohort.rows:
            cluster = clusters(cohort)
            scores = cluster_totals(cluster, scores)
            weighted = np.bincount(cluster, weighted) > 0
        return {"scores": scores.T @ scores, "clusters": weighted.sum()}


def trend_statistic(total: Arrays, inverse: Array, columns: Array) -> float:
    """χ² for these columns' coefficients changing with time; NaN if the events cannot tell.

    `inverse` is the inverse of the information.
    """
    cross = total["trend_cross"][:, columns]
    raw = total["trend_information"][np.ix_(columns, columns)]
    variance = raw - cross.T @ inverse @ cross
    if not independent(variance, float(raw.diagonal().max())).all():
        return np.nan
    score = total["trend_score"][columns] - total["score"] @ inverse @ cross
    return float(score @ solve_definite(variance, score))


def _derivatives(likelihood: PartialLikelihood) -> Arrays:
    values = likelihood.terms.sum(), likelihood.schoenfeld.sum(axis=0), likelihood.information()
    return dict(zip(_DERIVATIVES, values, strict=True))


def _stepped(state: Arrays, total: Arrays, rows: int) -> Arrays:
    """The state after a step from state["x"], where the sums are `total`."""
    x, directions = state["x"], Directions.of(total, state, rows)
    step = directions.step(x, previous=x - state["last"])
    # Counting events, and not their weight, keeps the size of the weights out of when to stop.
    length = np.sqrt(state["null_events"] * (directions.slopes @ directions.newton))
    residual = np.maximum(length, directions.unsettled)
    known = {name: total[name] for name in ("log_likelihood", "score")}
    return state | known | {"x": x + step, "last": x, "residual": residual}


def _shortened(state: Arrays, total: Arrays) -> Arrays:
    """Back along the step, to where the tangents at its two ends cross."""
    step = state["x"] - state["last"]
    rising, falling = state["score"] @ step, min(total["score"] @ step, 0.0)
    share = (total["log_likelihood"] - state["log_likelihood"] - falling) / (rising - falling)
    return state | {"x": state["last"] + np.clip(share, 0.02, 0.5) * step}
