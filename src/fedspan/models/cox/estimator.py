"""`FederatedCox`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from fedspan.core.errors import SettingError
from fedspan.core.federation import Federation
from fedspan.core.runfolder import RunRecord
from fedspan.core.scope import Parts
from fedspan.core.types import Array
from fedspan.data.columns import match_column
from fedspan.data.reading import RowNamer, row_number
from fedspan.data.sites import Sites
from fedspan.estimators import inputs
from fedspan.models.cox.curves.request import CurveRequest
from fedspan.models.cox.fit import CoxFit
from fedspan.models.cox.model import Cox
from fedspan.models.cox.settings import CoxSettings
from fedspan.models.cox.statistics import cox_statistics
from fedspan.regression.declared import Declared
from fedspan.regression.estimator import Regression
from fedspan.regression.newton import Solution
from fedspan.regression.prediction import NewRows


@dataclass(eq=False, repr=False)
class FederatedCox(CoxSettings, Regression[CoxFit]):
    """Cox regression with a baseline hazard for each site, fitted from the sites' sums.

    It is R's `coxph(... + strata(site))` on the pooled rows, with Efron's ties. The formula may
    have `Surv(time, status)` or `Surv(start, stop, status)`, `strata()` and `cluster()`. Any status
    but the event is a censoring.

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
    # The estimate is one more step on, which leaves about the square of this.
    _usual_tolerance = 1e-5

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
        return self._predict_columns(frame, sites, row_number, "X")["prediction"]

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

    def survival_intervals(self) -> pd.DataFrame:
        """The curves' grid, by group and each interval's end: events, person_time and survival.

        In a study, each interval holds at least the floor's events.
        """
        return self._fitted.survival_intervals()

    def _model(self) -> Cox:
        return Cox(self.time_transform)

    @property
    def _curves(self) -> CurveRequest:
        return CurveRequest(self.curves, self.times, self.censored, self.cov_type == "cluster")

    def _check_settings(self) -> None:
        super()._check_settings()
        self._curves.check()
        if self.validate:
            raise SettingError(
                "validate compares predicted outcomes with observed ones, and a Cox model predicts "
                "only relative hazards: its summary gives the concordance"
            )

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
        return {**super()._parts(), **self._curves.parts()}

    def _conclude(self, solution: Solution) -> dict[str, Any]:
        fields = super()._conclude(solution)
        return fields | cox_statistics(solution, fields) | {"time_transform": self.time_transform}

    def _finish(self, federation: Federation, solution: Solution, fit: CoxFit) -> CoxFit:
        return replace(fit, **self._curves.fit(solution.problem)) if self.curves else fit

    def _expose(self, record: RunRecord) -> None:
        super()._expose(record)
        self.n_events_, concordance = self._fitted.n_events, self._fitted.concordance
        self.concordance_ = np.nan if concordance is None else concordance

    def _predict_columns(
        self, frame: pd.DataFrame, sites: Any, describe_row: RowNamer, where: str
    ) -> Mapping[str, Array]:
        fit, rows = self._fitted, NewRows(frame, describe_row, where)
        return {"prediction": self._model().predict(rows.predictors(fit, rows.offsets(fit, {}))[0])}


def _numbered(strata: Sequence[Any], taken: Collection[str]) -> dict[str, Any]:
    """The strata under the first of the roles "strata", "strata 2" and so on that are free."""
    roles = ["strata", *(f"strata {n}" for n in range(2, len(strata) + len(taken) + 2))]
    return dict(zip((role for role in roles if role not in taken), strata, strict=False))
