"""`FederatedGLM`."""

import warnings
from collections.abc import Collection, Mapping, Sequence, Set
from functools import partial
from os import PathLike
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import RegressorMixin
from sklearn.utils import ClassifierTags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from fedspan.algorithms.glm.steps import SEPARATION_SIGN
from fedspan.core.engine import Engine
from fedspan.core.errors import DataError, FedspanWarning, SettingError
from fedspan.core.federation import Federation
from fedspan.core.runfolder import RunRecord
from fedspan.core.scope import Scope
from fedspan.core.types import Array, Json
from fedspan.data.columns import find_column, match_column
from fedspan.data.reading import RowNamer, row_number
from fedspan.data.sites import Sites
from fedspan.estimators import formulas, inputs
from fedspan.estimators.base import FederatedEstimator, Trained
from fedspan.estimators.by_site import BySiteMixin
from fedspan.estimators.declared import Declared
from fedspan.estimators.glm.cautions import cautions
from fedspan.estimators.glm.prediction import Predictor
from fedspan.estimators.glm.result import FittedGLM, site_table
from fedspan.estimators.glm.settings import FAMILIES, GLMSettings
from fedspan.estimators.glm.summary import as_text
from fedspan.estimators.glm.training import scope, train
from fedspan.estimators.nesting import Likelihood

ROLES = ("weight", "offset", "exposure", "cluster")
_STATISTICS = ("n_obs", "df_resid", "deviance", "dispersion", "log_likelihood", "aic")


class FederatedGLM(BySiteMixin, RegressorMixin, FederatedEstimator):
    """The generalised linear model of the pooled rows, fitted from the sites' sums.

    Args:
        family: "gaussian" (identity link), "binomial" (logit), or with a log link "poisson",
            "negbin" or "gamma".
        formula: The model in R's notation, such as "died ~ arm * sex + ns(age, df=3)".
        positive: The class whose probability a binomial model gives.
        alpha, l1_ratio: The penalty α(ρ‖β‖₁ + (1 − ρ)‖β‖²/2) on half the mean deviance.
        categorical: Columns to treat as categories even if they hold numbers.
        reference: For a categorical column, the level to compare with; by default the first.
        site_effects: Give each site an intercept of its own.
        cov_type: The standard errors: "classical", "robust" (HC0), or "cluster" (by site).
            A `cluster` in `fit` overrules it.
        by_site: A term, or several, that each site also estimates alone; see `by_site_table`.
        impute: Fill in missing features this many times, and pool the fits. 0 drops their rows.
        impute_cycles: How often the chained equations visit each incomplete column.
        validate: "apparent" scores the rows of the fit (`validation_`), and "leave-site-out" also
            each site under a refit without it (`leave_site_out_`).
        solver: "fedsplit" sends vectors, "newton" matrices; "auto" picks by the data's width.
        tol: Stop within this many standard errors of the optimum; by default 1e-7.
        max_rounds: By default 500. Very wide data gets 5,000, and a `tol` of 1e-5.

    Attributes:
        intercept_, coef_, coef_names_, covariance_: The coefficients, in the columns' own units.
        n_obs_, df_resid_, deviance_, dispersion_, log_likelihood_, aic_: The facts of the fit.

    Examples:
        >>> table = pd.DataFrame({"dose": [1, 2, 3, 4] * 2, "ill": [0, 0, 1, 1, 0, 1, 0, 1]})
        >>> model = fedspan.FederatedGLM("binomial", formula="ill ~ dose")
        >>> model.fit(table, sites=["a"] * 4 + ["b"] * 4).coef_table()["ratio"].round(2).to_dict()
        {'intercept': 0.01, 'dose': 5.71}
    """

    _private_names = ("effect", SEPARATION_SIGN, "weighed", "variance")
    _restarts_on_upgrade = True
    __metadata_request__fit = {"sites": True}  # noqa: RUF012
    __metadata_request__predict = {"sites": True}  # noqa: RUF012
    __metadata_request__predict_proba = {"sites": True}  # noqa: RUF012
    __metadata_request__score = {"sites": True}  # noqa: RUF012

    def __init__(
        self,
        family: str = "gaussian",
        *,
        formula: str | None = None,
        positive: Any = None,
        alpha: float = 0.0,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        categorical: Collection[str] | None = None,
        reference: Mapping[str, Any] | None = None,
        site_effects: bool = False,
        cov_type: str = "classical",
        by_site: str | Sequence[str] | None = None,
        impute: int = 0,
        impute_cycles: int = 5,
        validate: str | None = None,
        solver: str = "auto",
        tol: float | None = None,
        max_rounds: int | None = None,
        engine: str | Engine = "local",
        random_state: Any = 0,
        checkpoint: str | PathLike[str] | None = None,
        progress: bool = False,
    ) -> None:
        self.family = family
        self.formula = formula
        self.positive = positive
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.categorical = categorical
        self.reference = reference
        self.site_effects = site_effects
        self.cov_type = cov_type
        self.by_site = by_site
        self.impute = impute
        self.impute_cycles = impute_cycles
        self.validate = validate
        self.solver = solver
        self.tol = tol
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
        offset: Any = None,
        exposure: Any = None,
        cluster: Any = None,
    ) -> Self:
        """Fit the model. Incomplete rows are dropped and counted, unless they are imputed.

        `cluster` names each row's patient, or other unit within its site, for clustered errors.
        A `Sites` names its own target, and its weight, offset, exposure and cluster in `roles`.
        """
        settings = GLMSettings.of(self.get_params())
        given = dict(zip(ROLES, (sample_weight, offset, exposure, cluster), strict=True))
        named = inputs.has_column_names(X)
        from_pandas = isinstance(X, pd.DataFrame)
        if settings.parsed:
            inputs.check_not_column_name(sites, X)
            X, y = formulas.select(settings.parsed, X, y)
        if isinstance(X, Sites):
            roles = dict(X.roles)
            self._declared = Declared(roles)
        elif y is None:
            raise SettingError("FederatedGLM requires y to be passed, but the target y is None")
        else:
            _refuse_two_columns(self.family, y)
            X = inputs.as_frame(X)
            given |= _by_row({"offset": offset, "exposure": exposure}, len(X))
            roles = {r: inputs.as_series(v, r).name for r, v in given.items() if v is not None}
            self._declared = Declared.of(roles, X, y, settings.parsed, from_pandas)
        inputs.check_roles("a GLM", roles, ROLES)
        if "exposure" in roles and FAMILIES[self.family].link_name != "log":
            raise SettingError(f"an exposure needs a log link, which {self.family} does not have")
        source = inputs.table_source(
            X, sites, {"y": y, **given}, complete=not self.impute, formula=settings.parsed
        )
        self._fit(source, named=named, roles=roles)
        for message in cautions(self._predictor.fit, settings):
            warnings.warn(message, FedspanWarning, stacklevel=2)
        return self

    def predict(
        self, X: Any, *, sites: Any = None, offset: Any = None, exposure: Any = None
    ) -> Array:
        """The expected outcome: for a binomial model, the probability of the event."""
        inputs.check_order(X, sites=sites, offset=offset, exposure=exposure)
        predictor = self._linear_predictor(X, sites, offset, exposure)
        return self._predictor.family.mean(predictor)

    @available_if(lambda self: self.family == "binomial")  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any, *, sites: Any = None, offset: Any = None) -> Array:
        """A column for each of `classes_`."""
        inputs.check_order(X, sites=sites, offset=offset)
        predictor = self._linear_predictor(X, sites, offset, None)
        return self._predictor.probabilities(predictor)

    def score(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        sites: Any = None,
        offset: Any = None,
        exposure: Any = None,
    ) -> float:
        """D², the share of the deviance explained on the complete rows. For Gaussian it is R²."""
        inputs.check_order(
            X, y=y, sample_weight=sample_weight, sites=sites, offset=offset, exposure=exposure
        )
        predictor = self._linear_predictor(X, sites, offset, exposure)
        weight = None if sample_weight is None else inputs.as_series(sample_weight, "weight")
        return self._predictor.explained(predictor, inputs.as_series(y, "y"), weight)

    def coef_table(self, level: float = 0.95) -> pd.DataFrame:
        """One row a term: coef, std_err, statistic, p_value, ci_low and ci_high.

        With a logit or log link it goes on with ratio, ratio_low and ratio_high, which are exp
        of the coefficient and its interval.
        """
        return self._fitted.table(level)

    def site_table(self, level: float = 0.95) -> pd.DataFrame:
        """Each site's own intercept, in the columns of `coef_table`."""
        check_is_fitted(self)
        if not self._predictor.settings.site_effects:
            raise SettingError("this model has no site effects: fit it with site_effects=True")
        return site_table(self._record, level)

    def joint_tests(self) -> pd.DataFrame:
        """Wald's test of each term of several columns: df, df_denominator, statistic, p_value.

        The statistic is χ² where there is no denominator, and else F.
        """
        return self._fitted.joint_tests(self._predictor.settings)

    def summary(self, level: float = 0.95) -> str:
        """The coefficient table as text, under the facts of the fit."""
        check_is_fitted(self)
        return as_text(self._record, level)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        if self.family == "binomial":
            tags.estimator_type, tags.regressor_tags = "classifier", None
            tags.classifier_tags = ClassifierTags(multi_class=False)
        tags.target_tags.positive_only = self.family in ("poisson", "negbin", "gamma")
        return tags

    def _settings(self) -> dict[str, Json]:
        settings = super()._settings()
        if isinstance(self.categorical, Set):
            settings["categorical"] = sorted(self.categorical)
        elif not isinstance(self.categorical, str | None):
            settings["categorical"] = list(self.categorical)
        return settings

    @classmethod
    def _likelihood(cls, record: RunRecord) -> Likelihood:
        return FittedGLM.of(record).likelihood(GLMSettings.of(record.settings))

    def _scope(self) -> Scope:
        return scope(GLMSettings.of(self.get_params()))

    def _train(self, federation: Federation) -> Trained:
        return train(federation, GLMSettings.of(self.get_params()), self._declared)

    def _expose(self, record: RunRecord) -> None:
        fit, settings = FittedGLM.of(record), GLMSettings.of(record.settings)
        encoder = fit.encoder(settings)
        self._predictor = Predictor(record, fit, settings, encoder)
        inputs.expose_columns(self, fit.schema.names, fit.named)
        first = int(encoder.intercept)
        self.coef_ = fit.coefficients[first:]
        self.coef_names_ = encoder.feature_names[first:]
        self.intercept_ = float(fit.baseline - fit.centers[first:] @ self.coef_)
        self.covariance_ = fit.covariance
        self.solver_ = fit.solver
        self.validation_, self.leave_site_out_ = fit.validation_summary().values()
        for name in _STATISTICS:
            setattr(self, f"{name}_", np.nan if (value := getattr(fit, name)) is None else value)
        if fit.negbin_alpha is not None:
            self.theta_ = 1 / fit.negbin_alpha if fit.negbin_alpha else np.inf
        if settings.family == "binomial":
            self.classes_ = self._predictor.classes[self._predictor.class_order]

    @property
    def _fitted(self) -> FittedGLM:
        check_is_fitted(self)
        return self._predictor.fit

    @property
    def _offset_columns(self) -> dict[str, str]:
        return {r: n for r, n in self._predictor.fit.roles.items() if r in ("offset", "exposure")}

    def _linear_predictor(self, X: Any, sites: Any, offset: Any, exposure: Any) -> Array:
        check_is_fitted(self)
        frame = inputs.frame_for_prediction(self, X, self._predictor.encoder.schema.names)
        extras = _by_row({"offset": offset, "exposure": exposure}, len(frame))
        if self._record.training["columns"]:  # fitted on files, whose columns X may have too
            for role, name in self._offset_columns.items():
                if (column := match_column(frame.columns, name)) is not None:
                    extras.setdefault(role, frame[column])
        return self._predictor.linear(frame, sites, extras, row_number, "X")

    def _predict_columns(
        self, frame: pd.DataFrame, sites: Any, describe_row: RowNamer, where: str
    ) -> Mapping[str, Array]:
        find = partial(find_column, frame.columns, where=where)
        extras = {role: frame[find(name)] for role, name in self._offset_columns.items()}
        predictor = self._predictor.linear(frame, sites, extras, describe_row, where)
        return {"prediction": self._predictor.family.mean(predictor)}


def _by_row(given: Mapping[str, Any], n_rows: int) -> dict[str, pd.Series]:
    """The given values that are not None, as series. A single number stands for every row."""
    return {
        role: inputs.as_series(np.full(n_rows, values) if np.isscalar(values) else values, role)
        for role, values in given.items()
        if values is not None
    }


def _refuse_two_columns(family: str, y: Any) -> None:
    if family == "binomial" and getattr(y, "shape", ())[1:] == (2,):
        raise DataError(
            "y has two columns: for successes and failures, give the share of successes as y "
            "and the trials as sample_weight"
        )
