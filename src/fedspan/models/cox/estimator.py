"""`FederatedCox`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from fedspan.core.errors import SettingError, listed
from fedspan.core.federation import Federation
from fedspan.core.runfolder import RunRecord
from fedspan.core.scope import AnyOf, Parts
from fedspan.core.types import Array, Arrays
from fedspan.data import cells
from fedspan.data.columns import match_column
from fedspan.data.grouping import site_codes
from fedspan.data.reading import RowNamer
from fedspan.data.sites import Sites
from fedspan.estimators import inputs
from fedspan.models.cox.censorings import CensoringSurvey, refuse_competing_events
from fedspan.models.cox.common import CommonBaseline, apart_from_baseline
from fedspan.models.cox.curves.request import CurveRequest
from fedspan.models.cox.fit import CoxFit
from fedspan.models.cox.model import Cox, Status
from fedspan.models.cox.periods import CoxByPeriod, check_estimable
from fedspan.models.cox.risks import HAZARDS, OwnBaselines
from fedspan.models.cox.settings import CoxSettings, as_list, time_list
from fedspan.models.cox.standardised import ArmRisks
from fedspan.models.cox.statistics import cox_statistics
from fedspan.models.cox.validation import MAX_ROUNDS, CoxScoring
from fedspan.models.cox.weights import WeightSurvey
from fedspan.regression.declared import Declared
from fedspan.regression.estimator import Regression
from fedspan.regression.formulas import measured
from fedspan.regression.heterogeneity import find_coefficients
from fedspan.regression.model import Model
from fedspan.regression.newton import Solution
from fedspan.regression.prediction import NewRows
from fedspan.regression.reader import RowReader
from fedspan.regression.settings import name_list
from fedspan.regression.start import Problem

#: The settings that do not go together.
_APART = [
    ("impute", "competing"),
    ("impute", "periods"),
    ("impute", "horizon"),
    ("periods", "horizon"),
    ("periods", "validate"),
    ("periods", "effect"),
    ("propensity", "horizon"),
    ("censored", "competing"),
    *(("baseline", other) for other in ("impute", "competing", "periods", "validate")),
    ("baseline", "propensity"),
]


@dataclass(eq=False, repr=False)
class FederatedCox(CoxSettings, Regression[CoxFit]):
    """Cox regression with a baseline hazard for each site, fitted from the sites' sums.

    It is R's `coxph(... + strata(site))` on the pooled rows, with Efron's ties. The formula may
    have `Surv(time, status)` or `Surv(start, stop, status)`, `strata()` and `cluster()`. Any status
    but the event is a censoring, unless it is `competing`.

    Attributes:
        coef_, coef_names_, covariance_: The log hazard ratios, their names and covariance.
        n_obs_, n_events_, log_likelihood_, aic_, concordance_: The facts of the fit.

    Examples:
        >>> table = pd.DataFrame({"days": [5, 8, 9, 12, 3, 4, 7, 20], "arm": [1, 0] * 4, "died": 1})
        >>> model = fedspan.FederatedCox("Surv(days, died) ~ arm")
        >>> model.fit(table, sites=["a"] * 4 + ["b"] * 4).coef_table()["ratio"].round(2).to_dict()
        {'arm': 2.56}
    """

    _fit_type = CoxFit
    _private_names = (HAZARDS,)
    _optional_roles = ("group",)
    # The estimate is one more step on, which leaves about the square of this.
    _usual_tolerance = 1e-5
    #: Whether the sites have said that some weight is not a whole number.
    _has_fractions = False

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        sites: Any = None,
        time: Any = None,
        start: Any = None,
        strata: Any = None,
        cluster: Any = None,
    ) -> Self:
        """Fit the model. y is the status, and `strata` one column or a frame.

        Incomplete rows are dropped, unless they are imputed.

        A `Sites` has the status as its target, and time, start, strata, cluster and weight in
        `roles`, with further strata as "strata 2" and so on. A formula may name them instead.
        """
        if np.ndim(y) > 1 and np.shape(y)[1] > 1:
            raise SettingError("y has several columns: pass the status as y, and time=...")
        roles = {"time": time, "start": start, "cluster": cluster, "weight": sample_weight}
        if np.ndim(strata) > 1:
            roles |= _numbered([column for _, column in inputs.as_frame(strata).items()], ())
        else:
            roles["strata"] = strata
        return self._fit_table(X, y, sites, **roles)

    def predict(self, X: Any, *, sites: Any = None) -> Array:
        """Each row's hazard over that of the pooled mean row, at the same site and stratum.

        That ratio is the same at every site, so `sites` may be left out.
        """
        frame = inputs.frame_for_prediction(self, X, self._fitted.schema.names)
        return self._relative_hazards(NewRows(frame))

    def predict_risk(self, X: Any, *, sites: Any = None, level: float = 0.95) -> pd.DataFrame:
        """By row and time of `horizon`: risk, std_err, ci_low and ci_high.

        The risk rests on the baseline of the row's site, unless that is common. After a study,
        each site's run has only its own.
        """
        frame = inputs.frame_for_prediction(self, X, self._fitted.schema.names)
        inputs.check_not_column_name(sites, X)
        inputs.check_order(X, sites=sites)
        found = self._risks(NewRows(frame), sites, level)
        index = pd.MultiIndex.from_product(
            [frame.index, self._fitted.horizon], names=[None, "time"]
        )
        return pd.DataFrame({name: values.ravel() for name, values in found.items()}, index)

    def baseline_table(self, level: float = 0.95) -> pd.DataFrame:
        """By site and time of `horizon`, the risk of the pooled mean row, as `predict_risk`."""
        return self._fitted.baseline_table(self._record.private, level)

    def period_table(self, level: float = 0.95) -> pd.DataFrame:
        """By varying coefficient and period, its hazard ratio, in the columns of `coef_table`."""
        return self._fitted.period_table(level)

    def proportional_hazards(self) -> pd.DataFrame:
        """For each term and for all, the test that its effect does not change with time."""
        return self._fitted.proportional_hazards()

    def survival_table(self, level: float = 0.95) -> pd.DataFrame:
        """By group and time: at_risk, events, censored, survival, std_err, ci_low and ci_high.

        `at_risk` counts the rows still followed after that time, and `events` and `censored`
        those since the time before. With competing events it goes on with incidence,
        incidence_std_err, incidence_ci_low and incidence_ci_high, and survival is cause-specific.
        What a study's floors leave unknown is NaN, as is a time after all follow-up.
        """
        if self._fitted.grid is None:
            raise SettingError("this model has no survival curves: fit it with curves=True")
        return self._fitted.survival(level)

    def median_table(self, level: float = 0.95) -> pd.DataFrame:
        """By group of the curves: median, ci_low and ci_high. NaN is not reached, or not known."""
        return self._fitted.medians(level)

    def restricted_means(self, time: float | None = None, level: float = 0.95) -> pd.DataFrame:
        """By group, the mean survival up to `time`: mean, std_err, ci_low and ci_high.

        It goes on with the difference from the first group, difference_low, difference_high and
        p_value. By default the time is the last in `survival_table` at which all have a curve.
        """
        return self._fitted.restricted_means(time, level)

    def log_rank_test(self) -> dict[str, float]:
        """The test of the curves' groups, within sites and strata: statistic, df and p_value."""
        return self._fitted.log_rank_test()

    def survival_intervals(self) -> pd.DataFrame:
        """The curves' grid, by group and each interval's end: events, person_time and survival.

        In a study, each interval holds at least the floor's events.
        """
        return self._fitted.survival_intervals()

    def _model(self) -> Cox:
        own = self.time_transform, tuple(map(cells.label, as_list(self.competing)))
        if cuts := time_list("periods", self.periods):
            return CoxByPeriod(*own, cuts=cuts)
        return CommonBaseline(*own) if self._is_common else Cox(*own)

    @property
    def _is_common(self) -> bool:
        return self.baseline == "common"

    @property
    def _cov_type(self) -> str:
        """Fine and Gray's weighted likelihood is no true one, so its errors are a sandwich's."""
        if self.cov_type not in ("auto", "classical"):
            return self.cov_type
        return "robust" if as_list(self.competing) or self._has_fractions else "classical"

    @property
    def _weights_choose_errors(self) -> bool:
        roles = self._declared.roles
        is_settled = "cluster" in roles or self.propensity is not None or as_list(self.competing)
        return self.cov_type == "auto" and "weight" in roles and not is_settled

    @property
    def _possible_errors(self) -> str | AnyOf:
        return AnyOf(("classical", "robust")) if self._weights_choose_errors else self._errors

    @property
    def _horizon(self) -> tuple[float, ...]:
        return time_list("horizon", self.horizon)

    @property
    def _curves(self) -> CurveRequest:
        return CurveRequest(self.curves, self.times, self.censored, self.cov_type == "cluster")

    def _check_settings(self) -> None:
        super()._check_settings()
        self._has_fractions = False
        self._curves.check()
        if self.censored is not None and not (self.curves or self._horizon):
            raise SettingError(
                "censored bears only on the cumulative incidence and on absolute risks: ask for "
                "curves too, or give a horizon"
            )
        values = vars(self) | {"impute": self.impute or None, "baseline": self._is_common or None}
        given = {name for pair in _APART for name in pair if as_list(values[name])}
        if both := next((pair for pair in _APART if given.issuperset(pair)), None):
            raise SettingError("{} cannot be combined with {}".format(*both))
        if self._is_common and self.curves:
            raise SettingError(
                "curves do not depend on the model: beside the baseline common, give them an "
                "analysis of their own"
            )
        if self._is_common and self._horizon and self.effect is not None:
            raise SettingError(
                "effect standardises risks over the sites' own baselines, not a common one"
            )
        if self.varying is not None and "periods" not in given:
            raise SettingError("varying needs periods: give the times at which effects may change")
        if "competing" in given and self._formula.computes_outcome:
            raise SettingError(
                "competing needs the status as it is, as in Surv(time, status): choose the event "
                "with --positive (positive= in Python)"
            )
        if self.validate and len(self._horizon) > 1:
            raise SettingError("validate scores the risks by one time: give one horizon")

    def _named_roles(self, given: Sequence[str]) -> dict[str, str]:
        formula = self._formula
        times = [factor.column or factor.label for factor in formula.outcome[:-1]]
        roles = dict(zip(("time", "start"), reversed(times), strict=False))
        if "time" not in (*roles, *given):
            raise SettingError("a Cox model needs a time: give --time, or Surv(time, status) ~ ...")
        if isinstance(self.curves, str):
            roles["group"] = self.curves
        return roles | super()._named_roles(given) | _numbered(formula.named("strata"), given)

    def _check_roles(self, roles: Sequence[str]) -> None:
        if "start" in roles and as_list(self.competing):
            raise SettingError(
                "competing needs every row to be followed from time 0, and so takes no start: "
                "without it, the hazard ratios are cause-specific, and allow for late entry"
            )
        if "start" in roles and self.validate and self._horizon:
            raise SettingError(
                "validate scores risks from time 0, which rows with a start have not run: without "
                "horizon, it gives the concordance and the calibration slope"
            )
        if "start" in roles and self.effect is not None and self._horizon:
            raise SettingError(
                "effect averages people's risks from time 0, and rows with a start may be pieces "
                "of one person's follow-up: without horizon, it gives the hazard ratio"
            )
        if (self._horizon or self._is_common) and any(role.startswith("strata") for role in roles):
            setting = "the baseline common" if self._is_common else "horizon"
            raise SettingError(f"{setting} allows one baseline at a site: make the strata terms")
        own = [role for role in roles if role != "group" or not isinstance(self.curves, str)]
        super()._check_roles([role for role in own if role.rstrip(" 0123456789") != "strata"])

    def _check_columns(self, X: Any, declared: Declared) -> None:
        terms = X.features if isinstance(X, Sites) else X.columns
        if terms is None and isinstance(self.curves, str):
            raise SettingError(
                f"with curves by {self.curves!r}, say whether it is a term too: list the terms "
                "with --features or --formula"
            )
        if terms is not None and match_column(terms, time := declared.roles["time"]):
            raise SettingError(f"the time {time!r} cannot also be a term: it would predict itself")

    def _parts(self) -> Parts:
        usual = dict(super()._parts())
        if self._weights_choose_errors:
            usual[WeightSurvey] = {}
        if self._formula.computes_outcome and (self.curves or self._horizon):
            usual[CensoringSurvey] = {}
        if self._is_common:
            return {**usual, **replace(self._curves, curves=True).parts()}
        kind = OwnBaselines if self.effect is None else ArmRisks
        own: Parts = {kind: {"times": self._horizon}} if self._horizon else {}
        if self.validate:
            own = {**own, CoxScoring: {"times": self._horizon}}
        return {**usual, **own, **self._curves.parts()}

    def _agree(self, federation: Federation) -> RowReader:
        reader = super()._agree(federation)
        if not _competing(reader.model) and (self.curves or self._horizon):
            censored = as_list(self.censored) or None
            refuse_competing_events(federation, reader, censored, bool(self._horizon))
        if self._weights_choose_errors:
            self._has_fractions = WeightSurvey().has_fractions(federation)
        if isinstance(model := reader.model, CommonBaseline):
            # The baseline is that of the columns' centres, which must not move afterwards.
            reader = replace(reader, encoder=measured(federation, reader.encoder))
            return replace(
                reader, model=model.on_grid(self._curves.of_all_rows(federation, reader))
            )
        if not isinstance(model, CoxByPeriod):
            return reader
        layout = reader.layout
        asked = name_list("varying", self.varying) or layout.names
        if not (columns := sorted(find_coefficients(asked, layout.names, layout.terms))):
            raise SettingError("periods let the terms' effects change, and the model has no term")
        if len(layout.names) + len(columns) * len(model.cuts) > self._most_coefficients:
            raise SettingError("these periods make too many coefficients: name fewer in varying")
        return replace(reader, model=replace(model, columns=tuple(columns), encoder=reader.encoder))

    def _begin(self, federation: Federation, reader: RowReader) -> Problem:
        problem = super()._begin(federation, reader)
        if isinstance(problem.model, CoxByPeriod):
            check_estimable(problem)
        return problem

    def _validate(self, solution: Solution, kind: str) -> dict[str, Any]:
        model = solution.problem.model
        assert isinstance(model, Cox)
        scoring = CoxScoring(model, self._horizon, self._errors)
        return scoring.validate(solution, kind, partial(self._refit, solution))

    def _most_exchanges(self) -> int:
        return super()._most_exchanges() + 2 * MAX_ROUNDS * bool(self.validate)

    def _conclude(self, solution: Solution) -> dict[str, Any]:
        fields = super()._conclude(solution)
        fields |= cox_statistics(solution, fields) | {"time_transform": self.time_transform}
        if isinstance(model := solution.problem.model, CoxByPeriod):
            fields |= {"periods": list(model.cuts), "varying": list(model.columns)}
        if isinstance(model, CommonBaseline):
            fields = apart_from_baseline(solution, fields, np.array(self._horizon))
        if competing := _competing(model):
            # The pairs are counted as if those with a competing event had left.
            fields |= {"subdistribution": competing, "concordance": None}
        return fields | {"horizon": list(self._horizon)}

    def _finish(self, federation: Federation, solution: Solution, fit: CoxFit) -> CoxFit:
        model, curves = solution.problem.model, self._curves
        assert isinstance(model, Cox)
        if self._is_common:
            return fit
        if self._horizon and fit.effect:
            fit = ArmRisks(model, self._horizon, self._errors).with_risks(solution, fit)
        elif self._horizon:
            OwnBaselines(model, self._horizon).ask(solution)
        if fit.subdistribution:
            events = fit.event, *fit.subdistribution
            curves = replace(curves, censored=[c for c in fit.classes if c not in events])
        return replace(fit, **curves.fit(solution.problem)) if self.curves else fit

    def _expose(self, record: RunRecord) -> None:
        super()._expose(record)
        self.n_events_, concordance = self._fitted.n_events, self._fitted.concordance
        self.concordance_ = np.nan if concordance is None else concordance

    def _predict_columns(
        self, frame: pd.DataFrame, sites: Any, describe_row: RowNamer, where: str
    ) -> Mapping[str, Array]:
        fit, rows = self._fitted, NewRows(frame, describe_row, where)
        columns = {"prediction": self._relative_hazards(rows)}
        if fit.horizon:
            risks = self._risks(rows, sites)["risk"].T
            columns |= {f"risk by {t:g}": own for t, own in zip(fit.horizon, risks, strict=True)}
        return columns

    def _relative_hazards(self, rows: NewRows) -> Array:
        if (fit := self._fitted).periods:
            raise SettingError("this model's hazard ratios change with time: see period_table()")
        return self._model().predict(rows.predictors(fit, rows.offsets(fit, {}))[0])

    def _risks(self, rows: NewRows, sites: Any, level: float = 0.95) -> Arrays:
        fit, record = self._fitted, self._record
        baselines = fit.baselines(record.private)
        codes, names = np.zeros(len(rows.frame), int), list(baselines)
        if fit.common_hazards is None:
            if sites is None and (sites := record.default_site()) is None:
                raise SettingError(
                    "a risk rests on its site's baseline: name each row's site with --site "
                    "(sites= in Python), or fit with the baseline common"
                )
            codes, names = site_codes(sites, len(codes), names)
            if unknown := [name for name in names if name not in baselines]:
                raise SettingError(
                    f"this run holds no baseline for {listed(unknown)}: each site's stays in its "
                    "own copy. For other sites, fit with the baseline common"
                )
        # A row without a site has no baseline.
        own = [*(baselines[name] for name in names), np.zeros(fit.baseline_shape)]
        predictors, X = rows.predictors(fit, rows.offsets(fit, {}))
        return fit.risks(np.array(own)[codes], predictors[:, 0], X, level)


def _competing(model: Model) -> list[str]:
    """The classes of the status that the model takes as competing."""
    assert isinstance(model, Cox) and isinstance(model.outcome, Status)
    return model.outcome.competing(model.competing)


def _numbered(strata: Sequence[Any], taken: Collection[str]) -> dict[str, Any]:
    """The strata under the first of the roles "strata", "strata 2" and so on that are free."""
    roles = ["strata", *(f"strata {n}" for n in range(2, len(strata) + len(taken) + 2))]
    return dict(zip((role for role in roles if role not in taken), strata, strict=False))
