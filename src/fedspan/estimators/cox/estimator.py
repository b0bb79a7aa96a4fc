"""`FederatedCox`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, Self

import numpy as np
import pandas as pd

from fedspan.core.engine import Engine
from fedspan.core.errors import SettingError
from fedspan.core.federation import Federation
from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Array
from fedspan.data.columns import find_column, match_column
from fedspan.data.reading import RowNamer, row_number
from fedspan.data.sites import Sites
from fedspan.estimators import inputs
from fedspan.estimators.base import Trained
from fedspan.estimators.cox.result import FittedCox
from fedspan.estimators.cox.training import CoxSettings, train
from fedspan.estimators.formulas import select
from fedspan.estimators.regression.estimator import FormulaRegression

ROLES = ("time", "start", "strata", "cluster", "weight")


class FederatedCox(FormulaRegression[CoxSettings, FittedCox]):
    """Cox regression with a baseline hazard for each site, fitted from the sites' sums.

    It is R's `coxph(... + strata(site))` on the pooled rows, with Efron's ties.

    Args:
        formula: Such as "Surv(time, status) ~ age + sex". It may have `Surv(start, stop, status)`,
            `strata()` and `cluster()`. Without it, every column of X is a term.
        positive: The status that is the event. Every other is a censoring.
        categorical: Columns to treat as categories even if they hold numbers.
        reference: For a categorical column, the level to compare with; by default the first.
        cov_type: "classical", "robust", or "cluster" (by site). A cluster column overrides it.
        by_site: Terms to estimate at each site alone too, with a test of heterogeneity.
        curves: True for one survival curve, or a column for one curve a group.
        times: Where to report the curves; by default at about 50 round times.
        censored: With a third status, the one or several that are censorings. The others compete
            with the event. By default it is 0, or a label such as "censored" or "alive".
        time_transform: Test proportional hazards against time ("identity") or its "log".
        impute: Fill in missing features this many times, and pool the fits. 0 drops their rows.
        impute_cycles: How often the chained equations visit each incomplete column.

    Attributes:
        coef_, coef_names_, covariance_: The log hazard ratios, their names and covariance.
        n_obs_, n_events_, log_likelihood_, aic_, concordance_: The facts of the fit.

    Examples:
        >>> table = pd.DataFrame({"days": [5, 8, 9, 12, 3, 4, 7, 20], "arm": [1, 0] * 4, "died": 1})
        >>> model = fedspan.FederatedCox("Surv(days, died) ~ arm")
        >>> model.fit(table, sites=["a"] * 4 + ["b"] * 4).coef_table()["ratio"].round(2).to_dict()
        {'arm': 2.56}
    """

    _settings_type, _result_type = CoxSettings, FittedCox

    def __init__(
        self,
        formula: str | None = None,
        *,
        positive: Any = None,
        categorical: Collection[str] | None = None,
        reference: Mapping[str, Any] | None = None,
        cov_type: str = "classical",
        by_site: str | Sequence[str] | None = None,
        curves: bool | str = False,
        times: Sequence[float] | None = None,
        censored: Any = None,
        time_transform: str = "identity",
        impute: int = 0,
        impute_cycles: int = 5,
        max_rounds: int = 50,
        engine: str | Engine = "local",
        random_state: Any = 0,
        checkpoint: str | PathLike[str] | None = None,
        progress: bool = False,
    ) -> None:
        self.formula = formula
        self.positive = positive
        self.categorical = categorical
        self.reference = reference
        self.cov_type = cov_type
        self.by_site = by_site
        self.curves = curves
        self.times = times
        self.censored = censored
        self.time_transform = time_transform
        self.impute = impute
        self.impute_cycles = impute_cycles
        self.max_rounds = max_rounds
        self.engine = engine
        self.random_state = random_state
        self.checkpoint = checkpoint
        self.progress = progress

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
        settings = self._checked
        inputs.check_not_column_name(sites, X)
        if np.ndim(y) > 1 and np.shape(y)[1] > 1:
            raise SettingError("y has several columns: pass the status as y, and time=...")
        columns = {"time": time, "start": start, "cluster": cluster, "weight": sample_weight}
        if strata is not None:
            several = (
                [c for _, c in inputs.as_frame(strata).items()] if np.ndim(strata) > 1 else None
            )
            columns |= _numbered(several or [strata], ())
        given = {role: values for role, values in columns.items() if values is not None}
        named, from_pandas = inputs.has_column_names(X), isinstance(X, pd.DataFrame)
        if isinstance(X, Sites):
            X = _with_roles(X, settings)
        else:
            X = inputs.as_frame(X)
            given |= {
                r: X[find_column(X.columns, n, "X")] for r, n in _roles(settings, given).items()
            }
        X, y = select(settings.model, X, y)
        _check_time_is_no_term(X, given)
        return self._fit_rows(X, sites, {"y": y, **given}, named, from_pandas)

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

    def _train(self, federation: Federation) -> Trained:
        return train(federation, self._checked, self._declared)

    def _expose(self, record: RunRecord) -> None:
        super()._expose(record)
        self.n_events_, concordance = self._fitted.n_events, self._fitted.concordance
        self.concordance_ = np.nan if concordance is None else concordance

    def _predict_columns(
        self, frame: pd.DataFrame, sites: Any, describe_row: RowNamer, where: str
    ) -> Mapping[str, Array]:
        X, offset = self._fitted.encode(frame, describe_row, where)
        return {"prediction": np.exp(X @ self.coef_ + offset)}


def _roles(settings: CoxSettings, given: Collection[str]) -> dict[str, str]:
    """The columns that the settings name, by role."""
    model = settings.model
    times = [factor.column or factor.label for factor in model.outcome[:-1]]
    roles = dict(zip(("time", "start"), reversed(times), strict=False))
    if len(model.named("cluster")) > 1:
        raise SettingError("the formula can have one column in cluster()")
    roles |= dict(zip(["cluster"], model.named("cluster"), strict=False))
    if twice := [role for role in roles if role in given]:
        raise SettingError(f"the {twice[0]} is given twice, once in the formula")
    if "time" not in (*roles, *given):
        raise SettingError("a Cox model needs a time: give --time, or Surv(time, status) ~ ...")
    if isinstance(settings.curves, str):
        roles["group"] = settings.curves
    return roles | _numbered(model.named("strata"), given)


def _check_time_is_no_term(X: Any, given: Mapping[str, Any]) -> None:
    time = X.roles["time"] if isinstance(X, Sites) else getattr(given["time"], "name", None)
    terms = (X.features or ()) if isinstance(X, Sites) else X.columns
    if isinstance(time, str) and match_column(terms, time):
        raise SettingError(f"the time {time!r} cannot also be a term: it would predict itself")


def _numbered(strata: Sequence[Any], taken: Collection[str]) -> dict[str, Any]:
    roles = ["strata", *(f"strata {n}" for n in range(2, len(strata) + len(taken) + 2))]
    return dict(zip((role for role in roles if role not in taken), strata, strict=False))


def _with_roles(sites: Sites, settings: CoxSettings) -> Sites:
    not_strata = (role for role in sites.roles if role.rstrip(" 0123456789") != "strata")
    inputs.check_roles("a Cox model", not_strata, ROLES)
    if sites.target is None and settings.model.target is None:
        raise SettingError("a Cox model needs a status: give --status, or Surv(time, status) ~ ...")
    if isinstance(settings.curves, str) and settings.model.dotted and sites.features is None:
        raise SettingError(
            f"with curves by {settings.curves!r}, say whether it is a term too: list the terms "
            "with --features or --formula"
        )
    return replace(sites, roles={**sites.roles, **_roles(settings, sites.roles)})
