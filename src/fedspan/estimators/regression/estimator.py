"""The base of `FederatedCox` and `FederatedMixed`."""

import warnings
from collections.abc import Mapping
from typing import Any, Generic, Self, TypeVar

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from fedspan.core.errors import FedspanWarning, SettingError
from fedspan.core.runfolder import RunRecord
from fedspan.core.scope import Scope
from fedspan.data.sites import Sites
from fedspan.estimators import coefficients, inputs
from fedspan.estimators.base import FederatedEstimator
from fedspan.estimators.by_site import BySiteMixin
from fedspan.estimators.declared import Declared
from fedspan.estimators.nesting import Likelihood
from fedspan.estimators.regression.result import FittedRegression
from fedspan.estimators.regression.settings import RegressionSettings

Result = TypeVar("Result", bound=FittedRegression)
Settings = TypeVar("Settings", bound=RegressionSettings)


class FormulaRegression(BySiteMixin, FederatedEstimator, Generic[Settings, Result]):
    """A regression on a formula's terms. A subclass's `fit` ends in `_fit_rows`."""

    _result_type: type[Result]
    _settings_type: type[Settings]
    _restarts_on_upgrade = True

    def coef_table(self, level: float = 0.95) -> pd.DataFrame:
        """One row a coefficient: coef, std_err, statistic, p_value, ci_low and ci_high.

        For hazard, odds and rate ratios it goes on with ratio, ratio_low and ratio_high.
        """
        return self._fitted.table(level)

    def joint_tests(self) -> pd.DataFrame:
        """For each term of several columns, Wald's test that all its coefficients are 0."""
        return self._fitted.joint_tests()

    def summary(self, level: float = 0.95) -> str:
        """The coefficient table as text, under the facts of the fit."""
        fit, record = self._fitted, self._record
        table = coefficients.printable_table(fit.table(level), fit.ratio, fit.statistic, level)
        remarks = fit.remarks(record.n_sites)
        return coefficients.summary_text(record, fit.description(), fit.n_obs, table, remarks)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    @property
    def _fitted(self) -> Result:
        check_is_fitted(self)
        return self._regression

    @property
    def _checked(self) -> Settings:
        return self._settings_type.of(self.get_params())

    @classmethod
    def _likelihood(cls, record: RunRecord) -> Likelihood:
        return cls._result_type.of(record).likelihood()

    def _scope(self) -> Scope:
        return self._checked.scope()

    def _fit_rows(
        self, X: Any, sites: Any, columns: Mapping[str, Any], named: bool, from_pandas: bool
    ) -> Self:
        """Fit X, which has only the terms' columns. `columns` holds "y" and the other roles."""
        if isinstance(X, Sites):
            roles = dict(X.roles)
            self._declared = Declared(roles)
        else:
            if columns["y"] is None:
                name = type(self).__name__
                raise SettingError(f"{name} requires y to be passed, or named by its formula")
            series = {r: inputs.as_series(v, r) for r, v in columns.items() if v is not None}
            roles = {role: series[role].name for role in series if role != "y"}
            model = self._checked.model
            self._declared = Declared.of(roles, X, columns["y"], model, from_pandas)
        # The subclass has checked the roles.
        others, settings = {**dict.fromkeys(roles), **columns}, self._checked
        source = inputs.table_source(X, sites, others, not settings.impute, formula=settings.model)
        self._fit(source, named=named, roles=roles)
        for message in self._regression.cautions():
            warnings.warn(message, FedspanWarning, stacklevel=3)
        return self

    def _expose(self, record: RunRecord) -> None:
        self._regression = fit = self._result_type.of(record)
        inputs.expose_columns(self, fit.schema.names, fit.named)
        first = int(fit.encoder.intercept)
        self.coef_, self.coef_names_ = fit.coefficients[first:], fit.encoder.feature_names[first:]
        self.covariance_, self.n_obs_, self.df_resid_ = fit.covariance, fit.n_obs, fit.df_resid
        self.log_likelihood_, self.aic_ = np.array([fit.log_likelihood, fit.aic], float).tolist()
