"""`FederatedMixed`."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, Self

import numpy as np
import pandas as pd

from fedspan.algorithms.convex.families import FAMILIES
from fedspan.core.engine import Engine
from fedspan.core.errors import DataError, FedspanWarning, SettingError, listed
from fedspan.core.federation import Federation
from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Array
from fedspan.data.columns import find_column, match_column
from fedspan.data.grouping import site_codes
from fedspan.data.reading import RowNamer, row_number
from fedspan.data.sites import Sites
from fedspan.estimators import inputs
from fedspan.estimators.base import Trained
from fedspan.estimators.formulas import select
from fedspan.estimators.glm.response import total_offset
from fedspan.estimators.mixed.result import FittedMixed
from fedspan.estimators.mixed.training import MixedSettings, train
from fedspan.estimators.regression.estimator import FormulaRegression

ROLES = ("weight", "offset", "exposure")


class FederatedMixed(FormulaRegression[MixedSettings, FittedMixed]):
    """A mixed model with the site as the group, fitted from the sites' sums.

    It is lme4's `lmer` or `glmer` on the pooled rows, with `(1 + random | site)`.

    Args:
        formula: Such as "score ~ age + sex". It may end in "+ (1 + age | site)". Without it,
            every column of X is a term.
        family: "gaussian", "binomial" (logit link) or "poisson" (log link).
        random: The terms whose slope differs by site. The intercept always does.
        reml: Fit a Gaussian model by REML. Comparing models with other terms needs False.
        laplace: Use Laplace's approximation even for one effect, as `glmer` does by default.
        positive: For a binomial model, the label that is the event.
        categorical: Columns to treat as categories even if they hold numbers.
        reference: For a categorical column, the level to compare with; by default the first.
        by_site: Terms to estimate at each site alone too, with a test of heterogeneity.
        impute: Fill in missing features this many times, and pool the fits. 0 drops their rows.
        impute_cycles: How often the chained equations visit each incomplete column.

    Attributes:
        intercept_, coef_, coef_names_, covariance_: The fixed effects.
        effect_covariance_, residual_variance_, icc_: The variance components.
        n_obs_, log_likelihood_, aic_: The facts of the fit. REML has neither of the last two.

    Examples:
        >>> table = pd.DataFrame({"age": [30, 40, 50] * 3, "score": [1, 2, 4, 4, 6, 7, 8, 8, 11]})
        >>> model = fedspan.FederatedMixed("score ~ age").fit(table, sites=list("aaabbbccc"))
        >>> model.coef_.round(2)
        array([0.15])
    """

    _settings_type, _result_type = MixedSettings, FittedMixed
    _private_names = ("effects", "effect_covariance")
    __metadata_request__fit = {"sites": True}  # noqa: RUF012
    __metadata_request__predict = {"sites": True}  # noqa: RUF012

    def __init__(
        self,
        formula: str | None = None,
        family: str = "gaussian",
        *,
        random: str | Sequence[str] | None = None,
        reml: bool = True,
        laplace: bool = False,
        positive: Any = None,
        categorical: Collection[str] | None = None,
        reference: Mapping[str, Any] | None = None,
        by_site: str | Sequence[str] | None = None,
        impute: int = 0,
        impute_cycles: int = 5,
        max_rounds: int = 50,
        engine: str | Engine = "local",
        random_state: Any = 0,
        checkpoint: str | PathLike[str] | None = None,
        progress: bool = False,
    ) -> None:
        self.formula = formula
        self.family = family
        self.random = random
        self.reml = reml
        self.laplace = laplace
        self.positive = positive
        self.categorical = categorical
        self.reference = reference
        self.by_site = by_site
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
        offset: Any = None,
        exposure: Any = None,
    ) -> Self:
        """Fit the model. Weights are precisions, or a binomial share's trials.

        Incomplete rows are dropped, unless they are imputed.

        A `Sites` has its weight, offset and exposure in `roles`.
        """
        model = self._checked.model
        given = dict(zip(ROLES, (sample_weight, offset, exposure), strict=True))
        roles = X.roles if isinstance(X, Sites) else [r for r in given if given[r] is not None]
        inputs.check_roles("a mixed model", roles, ROLES)
        if "exposure" in roles and self.family != "poisson":
            raise SettingError(f"an exposure needs a log link, which {self.family} does not have")
        if isinstance(X, Sites) and X.target is None and model.target is None:
            raise SettingError("name the outcome: give --formula 'y ~ ...', or --target")
        named, from_pandas = inputs.has_column_names(X), isinstance(X, pd.DataFrame)
        inputs.check_not_column_name(sites, X)
        for group in model.named("|"):
            X, sites = _grouped(X, sites, group)
        X, y = select(model, X, y)
        return self._fit_rows(X, sites, {"y": y, **given}, named, from_pandas)

    def predict(
        self, X: Any, *, sites: Any = None, offset: Any = None, exposure: Any = None
    ) -> Array:
        """The expected outcome, given each row's site. Without a site, its effects are 0."""
        frame = inputs.frame_for_prediction(self, X, self._fitted.schema.names)
        inputs.check_not_column_name(sites, X)
        given = {"offset": offset, "exposure": exposure}
        extras = {r: inputs.as_series(v, r) for r, v in given.items() if v is not None}
        return self._expected(frame, sites, extras, row_number, "X")

    def variance_table(self) -> pd.DataFrame:
        """By random effect, and for the residual: variance, sd, and correlations."""
        return self._fitted.variances()

    def site_table(self, level: float = 0.95) -> pd.DataFrame:
        """By site and term, how far the site is from the fixed effect, as in `coef_table`.

        After a study of real sites, each site's run has its own rows, and the coordinator's none.
        """
        return self._fitted.site_table(self._record.private, level)

    def _train(self, federation: Federation) -> Trained:
        return train(federation, self._checked, self._declared)

    def _expose(self, record: RunRecord) -> None:
        super()._expose(record)
        fit = self._fitted
        self.intercept_ = float(fit.coefficients[0]) if fit.encoder.intercept else 0.0
        self.effect_covariance_ = fit.effect_covariance
        self.residual_variance_, self.icc_ = np.array([fit.residual_variance, fit.icc], float)
        if fit.classes:
            self.classes_ = np.array(fit.classes, dtype=object)

    def _predict_columns(
        self, frame: pd.DataFrame, sites: Any, describe_row: RowNamer, where: str
    ) -> Mapping[str, Array]:
        return {"prediction": self._expected(frame, sites, {}, describe_row, where)}

    def _expected(
        self,
        frame: pd.DataFrame,
        sites: Any,
        extras: dict[str, pd.Series],
        describe_row: RowNamer,
        where: str,
    ) -> Array:
        fit, record = self._fitted, self._record
        for role, name in fit.roles.items():
            if role != "weight" and role not in extras:
                extras[role] = frame[find_column(frame.columns, name, where)]
        for role, column in extras.items():
            if len(column) != len(frame):
                raise DataError(f"{role} has {len(column)} rows, but X has {len(frame)}")
        if "exposure" in extras and fit.family != "poisson":
            raise SettingError("an exposure needs a log link, which this model does not have")
        X, offset = fit.encode(frame, describe_row, where)
        X += fit.encoder.centers
        predictor = X @ fit.coefficients + offset + total_offset(extras, describe_row)
        if sites is None and (sites := _site_column(frame, fit)) is None:
            sites = record.default_site()
        if sites is not None:
            effects = self._effects_by_row(sites, len(frame))
            predictor += effects[:, 0] + (effects[:, 1:] * X[:, fit.slopes]).sum(axis=1)
        return FAMILIES[fit.family]().mean(predictor)

    def _effects_by_row(self, sites: Any, n_rows: int) -> Array:
        private = self._record.private
        modes = self._fitted.site_effects(private)[0]
        codes, names = site_codes(sites, n_rows)
        places = [private.index.get(name, -1) if len(modes) else -1 for name in names]
        if unknown := [name for name, place in zip(names, places, strict=True) if place < 0]:
            message = f"this model holds no effects for {listed(unknown)}: using a typical site's"
            warnings.warn(message, FedspanWarning, stacklevel=4)
        return np.asarray(np.vstack([modes, np.zeros(modes.shape[1])])[[*places, -1]][codes])


def _site_column(frame: pd.DataFrame, fit: FittedMixed) -> pd.Series | None:
    """The column after the formula's bar, if the frame has it."""
    found = (match_column(frame.columns, group) for group in fit.encoder.formula.named("|"))
    return next((frame[column] for column in found if column is not None), None)


def _grouped(X: Any, sites: Any, group: str) -> tuple[Any, Any]:
    """Make the column after the formula's bar the site. The word "site" always means the site."""
    problem = f"the formula's groups, {group!r}, must be the sites: a mixed model has no others"
    if isinstance(X, Sites):
        if X.site is None and (group != "site" or (len(X.files) == 1 and X.names is None)):
            return replace(X, site=group), sites
        if group != "site" and not match_column([X.site or ""], group):
            raise SettingError(problem)
        return X, sites
    frame = inputs.as_frame(X)
    if sites is None:
        return frame, frame[find_column(frame.columns, group, "X")]
    if group != "site":
        own = site_codes(frame[find_column(frame.columns, group, "X")], len(frame))[0]
        if not np.array_equal(
            pd.factorize(own)[0], pd.factorize(site_codes(sites, len(frame))[0])[0]
        ):
            raise SettingError(problem)
    return frame, sites
