"""How well a Cox model predicts, on the rows of the fit or on sites that a refit leaves out.

Harrell's C compares pairs within a stratum, and has the infinitesimal jackknife's error. The
calibration slope is the coefficient of the linear predictor in a Cox model. At a horizon, the rows
whose outcome by then is known stand for the censored too, by the inverse of the site's own
probability of not being censored, and are scored like a logistic model's (Graf et al. 1999).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fedspan.algorithms import validation
from fedspan.algorithms.all_sites import ask_all
from fedspan.algorithms.summaries.blurring import Blur, blur_request
from fedspan.algorithms.validation_errors import with_interval
from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.folds import Groups, fold_of_rows, site_groups, without_each
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import PerSite, summed
from fedspan.core.types import Array, Json
from fedspan.estimators.validation import LEAVE_SITE_OUT
from fedspan.models.cox.concordance import pairs_by_row
from fedspan.models.cox.model import Cox, is_by
from fedspan.regression.alone import fit_alone
from fedspan.regression.newton import Solution
from fedspan.regression.rows import Rows, cluster_totals, with_rows
from fedspan.regression.validation import one_persons_weight

#: The slope's rounds end with a step under this many standard errors, or after this many.
TOLERANCE, MAX_ROUNDS = 0.01, 12
_SLOPE = summed("score", "information", "meat")
_SENDS = validation.SENDS | _SLOPE | summed("rows", "pairs", "pair squares")


@dataclass(frozen=True)
class CoxScoring:
    model: Cox
    #: The one time by which risks are scored, if any.
    times: tuple[float, ...]
    errors: str
    #: The sites that each refit has left out.
    groups: Groups = ()

    def validate(
        self, solution: Solution, kind: str, refit: Callable[[Federation], Array]
    ) -> dict[str, Json]:
        """The fields of `Validated`. `refit` gives the parameters for the sites it is handed."""
        federation = solution.problem.federation
        overall, own = self._measures(federation, self.apparent, solution.theta[None])
        fields = {"validation": overall | {"rows_from": "training"}, "site_validation": own}
        if kind == LEAVE_SITE_OUT:
            scoring = replace(self, groups=site_groups(federation))
            points = np.array(without_each(federation, scoring.groups, refit))
            overall, own = scoring._measures(federation, scoring.left_out, points)
            fields |= {"leave_site_out": overall | {"folds": len(points)}, "site_leave_out": own}
        return fields

    def _measures(
        self, federation: Federation, step: Callable[..., Reply], points: Array
    ) -> tuple[Json, Json]:
        answer = ask_all(federation, step, points=points, **blur_request(federation))
        total = answer.total
        found = validation.summarise(total) or {}
        found |= {"rows": int(total["rows"]), **self._slope(federation, points, total)}
        agreeing, pairs = total["pairs"]
        if pairs and not self.model.competing:
            slopes = np.array([1, -agreeing / pairs]) * 2 / pairs
            error = np.sqrt(max(slopes @ total["pair squares"] @ slopes, 0))
            found |= with_interval("concordance", agreeing / pairs, error)
        return found | ({"horizon": self.times[0]} if self.times else {}), answer.facts

    def _slope(self, federation: Federation, points: Array, total: Json) -> Json:
        """By Newton's method from 1, which is where the rows of the fit have it."""
        slope = 1.0
        for _ in range(MAX_ROUNDS):
            if (information := total["information"].item()) <= 1e-12:
                break
            step = total["score"].item() / information
            slope += np.clip(step, -0.5, 0.5)
            if abs(step) * information**0.5 < TOLERANCE:
                meat = information if self.errors == "classical" else total["meat"].item()
                return with_interval("calibration_slope", slope, meat**0.5 / information)
            total = ask_all(federation, self.calibrate, points=points, slope=slope).total
        return with_interval("calibration_slope", np.nan, np.nan)

    @site_step("cox.apparent", sends=_SENDS | {"site_validation": PerSite()})
    def apparent(self, cohort: Cohort, points: Array, blur: Array | None = None) -> Reply:
        """Counts of concordant pairs, the slope's derivatives, and any blurred bins of risk."""
        return self._score(cohort, points, blur)

    @site_step("cox.left_out", sends=_SENDS | {"site_leave_out": PerSite()})
    def left_out(self, cohort: Cohort, points: Array, blur: Array | None = None) -> Reply:
        """The same, for a refit that has not seen this site."""
        return self._score(cohort, points, blur)

    @site_step("cox.calibrate", sends=_SLOPE)
    def calibrate(self, cohort: Cohort, points: Array, slope: Array) -> Reply:
        """The partial likelihood's derivatives in the calibration slope."""
        rows = Rows(self._on_predictor(cohort, points))
        terms = self._stratified.partial_likelihood(rows, slope[None])
        scores = self._by_unit(rows, terms.scores())
        sums = {"score": terms.score(), "information": terms.information()}
        return Reply(send=sums | {"meat": scores.T @ scores})

    def _score(self, cohort: Cohort, points: Array, blur: Array | None) -> Reply:
        rows, model = Rows(self._on_predictor(cohort, points), by_site=True), self._stratified
        sets = model.partial_likelihood(Rows(rows.cohort), np.ones(1)).sets
        pairs = pairs_by_row(sets, rows.X[:, 0], rows.weight)
        units, used = self._by_unit(rows, pairs), rows.total((rows.weight > 0).astype(int))
        sums = {"rows": used.sum(), "pairs": pairs.sum(axis=0), "pair squares": units.T @ units}
        sums |= self.calibrate(cohort, points, np.array(1.0)).send
        own: list[Json] = [None] * len(cohort)
        if self.times:
            at_horizon, own = self._at_horizon(cohort, points).measure(Blur.of(cohort, blur))
            sums |= at_horizon
        agreeing, compared = rows.total(pairs).T
        concordance = np.full(len(cohort), np.nan) if model.competing else agreeing / compared
        slopes = fit_alone(model, rows, np.ones(1)).theta[:, 0]
        slopes[np.abs(agreeing / compared - 0.5) > 0.5 - 1e-9] = np.nan
        figures = pd.DataFrame({"concordance": concordance, "calibration_slope": slopes})
        plain = figures.astype(object).where(figures.notna(), None).to_dict("records")
        is_large = model.can_fit_alone(rows)
        facts = {
            site: (own[j] or {}) | {"rows": int(used[j]), **plain[j]} if is_large[j] else None
            for j, site in enumerate(cohort.names)
        }
        return Reply(send=sums, facts=facts)

    @property
    def _stratified(self) -> Cox:
        """The model with a baseline for each site, whatever the fit had."""
        return Cox(competing=self.model.competing, outcome=self.model.outcome)

    def _by_unit(self, rows: Rows, per_row: Array) -> Array:
        return cluster_totals(rows.clusters(), per_row) if self.errors == "cluster" else per_row

    def _folds(self, cohort: Cohort) -> Array:
        """For each row, the number of the point that scores it."""
        return fold_of_rows(cohort, self.groups) if self.groups else np.zeros(cohort.n_rows, int)

    def _on_predictor(self, cohort: Cohort, points: Array) -> Cohort:
        """The cohort whose X is the linear predictor."""
        rows = Rows(cohort)
        predictor = np.vecdot(rows.X, points[self._folds(cohort), : rows.X.shape[1]]) + rows.offset
        return with_rows(cohort, X=predictor[:, None], offset=np.zeros(cohort.n_rows))

    def _at_horizon(self, cohort: Cohort, points: Array) -> validation.Predictions:
        rows, folds, time = Rows(cohort), self._folds(cohort), np.array(self.times)
        hazards = np.zeros((cohort.n_rows, 1))
        for fold in np.unique(folds):
            own = self.model.cumulative_hazards(rows, points[fold], time)
            hazards[folds == fold] = own[folds == fold]
        ended = rows.y + cohort.rows.get("competes", 0) > 0
        is_lost = ~ended & ~is_by(time, rows["time"])[0]
        stands_for = 1 / _uncensored(rows, is_lost).clip(1e-300)
        stands_for[is_lost | np.isnan(hazards[:, 0])] = 0
        units = one_persons_weight(self.model, rows, self.errors)
        units = None if units is None else units * stands_for
        events = rows.y[:, None] * is_by(rows["time"], time)
        risks = -np.expm1(-np.nan_to_num(hazards))
        return validation.Predictions(cohort, risks, events, rows.weight * stands_for, True, units)


def _uncensored(rows: Rows, is_lost: Array) -> Array:
    """Kaplan and Meier's probability, at each row's site, of not being lost before its time."""
    site = rows.cohort.site_numbers
    order = np.lexsort((is_lost, rows["time"], site))
    weight = pd.Series(rows.weight[order])
    at_risk = weight[::-1].groupby(site[::-1]).cumsum()[::-1]
    staying = (1 - weight * is_lost[order] / at_risk).fillna(1).groupby(site).cumprod()
    found = np.empty(len(order))
    found[order] = staying
    return found
