"""`FederatedGLM`."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import RegressorMixin
from sklearn.utils import ClassifierTags
from sklearn.utils.metaestimators import available_if

from fedspan.core.errors import DataError, FedspanWarning, SettingError
from fedspan.core.federation import Federation
from fedspan.core.runfolder import RunRecord
from fedspan.core.scope import Parts
from fedspan.core.types import Array, Json
from fedspan.data.columns import match_column
from fedspan.data.reading import RowNamer
from fedspan.estimators import inputs
from fedspan.models.glm import prediction, solving
from fedspan.models.glm.families import OTHER_FAMILIES, is_users_own, model_for
from fedspan.models.glm.fit import GLMFit
from fedspan.models.glm.gee import GEE, GEENewton
from fedspan.models.glm.model import GLM
from fedspan.models.glm.settings import GLMSettings
from fedspan.models.glm.solving import Solver
from fedspan.regression.agreeing import Coding
from fedspan.regression.declared import Declared
from fedspan.regression.estimator import Regression
from fedspan.regression.model import Model
from fedspan.regression.newton import Newton, Solution
from fedspan.regression.outcomes import Classes
from fedspan.regression.patients import Patients
from fedspan.regression.prediction import NewRows, by_row
from fedspan.regression.reader import RowReader
from fedspan.regression.start import Problem, begin

_WITH_CLASSES = ("binomial", *OTHER_FAMILIES)
_NOT_WITH_GEE = ("impute", "by_site", "site_effects", "alpha")


@dataclass(eq=False, repr=False)
class FederatedGLM(GLMSettings, RegressorMixin, Regression[GLMFit]):
    """The generalised linear model of the pooled rows, fitted from the sites' sums.

    As in `glm.nb`, a negative binomial's errors hold θ fixed, and its AIC counts θ. If the counts
    vary no more than Poisson's, θ is infinite.

    To scikit-learn a binomial model is a classifier of probabilities. For a scorer of labels, wrap
    it in `FixedThresholdClassifier`. Named scorers pass no sites or offsets, but `score` takes
    them.

    Attributes:
        intercept_, coef_, coef_names_, covariance_: The coefficients, in the columns' own units. A
            multinomial model has a row of them for each class but the first.
        thresholds_: An ordinal model's, in place of an intercept.
        correlation_: A GEE's working correlation.
        n_obs_, df_resid_, deviance_, dispersion_, log_likelihood_, aic_: The facts of the fit.
        theta_: A negative binomial's θ, in the variance μ + μ²/θ.
        classes_: An outcome's classes, sorted as scikit-learn's metrics expect.
        solver_: The solver that was used.

    Examples:
        >>> table = pd.DataFrame({"dose": [1, 2, 3, 4] * 2, "ill": [0, 0, 1, 1, 0, 1, 0, 1]})
        >>> model = fedspan.FederatedGLM("binomial", formula="ill ~ dose")
        >>> model.fit(table, sites=["a"] * 4 + ["b"] * 4).coef_table()["ratio"].round(2).to_dict()
        {'intercept': 0.01, 'dose': 5.71}
    """

    _fit_type = GLMFit
    _private_names = GLMFit.private_names
    _usual_rounds = 500
    _most_coefficients = math.inf
    #: A run folder's family is never imported, since loading must run no code that it names.
    _may_import = True
    __metadata_request__fit = {"sites": True}  # noqa: RUF012
    __metadata_request__predict = {"sites": True}  # noqa: RUF012
    __metadata_request__predict_proba = {"sites": True}  # noqa: RUF012
    __metadata_request__score = {"sites": True}  # noqa: RUF012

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
        if self.family == "binomial" and np.shape(y)[1:] == (2,):
            raise DataError(
                "y has two columns: for successes and failures, give the share of successes as y "
                "and the trials as sample_weight"
            )
        roles = {
            "weight": sample_weight,
            "offset": offset,
            "exposure": exposure,
            "cluster": cluster,
        }
        return self._fit_table(X, y, sites, **roles)

    def predict(
        self, X: Any, *, sites: Any = None, offset: Any = None, exposure: Any = None
    ) -> Array:
        """The expected outcome. For a binomial model it is the probability of the event, and for

        Unless they are given, the offset is 0 and the exposure 1.
        an ordinal or multinomial model the most probable class."""
        expected = self._expected(self._predictors(X, sites, offset=offset, exposure=exposure))
        return expected if expected.ndim == 1 else prediction.likeliest(self._fitted, expected)

    def predict_link(
        self, X: Any, *, sites: Any = None, offset: Any = None, exposure: Any = None
    ) -> Array:
        """The linear predictor, or a column for each if the model has several."""
        predictors = self._predictors(X, sites, offset=offset, exposure=exposure)
        return predictors[:, 0] if predictors.shape[1] == 1 else predictors

    @available_if(lambda self: self.family in _WITH_CLASSES)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any, *, sites: Any = None, offset: Any = None) -> Array:
        """A column for each of `classes_`."""
        predictors = self._predictors(X, sites, offset=offset)
        if isinstance(model := self._fitted_model, GLM):
            probabilities = prediction.both_probabilities(model, predictors[:, 0])
        else:
            probabilities = model.predict(predictors)
        if len(self.classes_) == 2 and self.classes_[0] > self.classes_[1]:
            first, second = self.classes_.tolist()
            warnings.warn(
                f"the columns are for {first!r} and {second!r}, but scikit-learn's metrics take "
                f"them in sorted order: to get that order, fit with positive={second!r}",
                FedspanWarning,
                stacklevel=2,
            )
        return probabilities[:, self._class_order]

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
        inputs.check_order(X, y=y, sample_weight=sample_weight)
        predictors = self._predictors(X, sites, offset=offset, exposure=exposure)
        weight = None if sample_weight is None else inputs.as_series(sample_weight, "weight")
        reader = RowReader(self._fitted_model, self._fitted.encoder)
        return prediction.explained(reader, predictors, inputs.as_series(y, "y"), weight)

    def site_table(self, level: float = 0.95) -> pd.DataFrame:
        """Each site's own intercept, in the columns of `coef_table`.

        `intercept_` is their mean over rows. A site with only one outcome has an infinite one.
        """
        if not self._fitted.site_effects:
            raise SettingError("this model has no site effects: fit it with site_effects=True")
        return self._fitted.site_table(self._record.private, level)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        if self.family in _WITH_CLASSES:
            tags.estimator_type, tags.regressor_tags = "classifier", None
            tags.classifier_tags = ClassifierTags(multi_class=self.family != "binomial")
        tags.target_tags.positive_only = self.family in ("poisson", "negbin", "gamma")
        return tags

    def _model(self) -> Model:
        if not self._may_import and isinstance(self.family, str) and is_users_own(self.family):
            raise SettingError(
                f"this model's family is your own code: give it, as in fedspan.load(run, "
                f"family={self.family.rpartition(':')[2]}), or with --family {self.family}"
            )
        model = model_for(self.family, self.link, self.site_effects)
        if self.correlation != "exchangeable":
            return model
        if not isinstance(model, GLM) or model.family == "negbin":
            raise SettingError("a GEE takes the families gaussian, binomial, poisson and gamma")
        return GEE(model.family, model.link)

    def _check_settings(self) -> None:
        super()._check_settings()
        model = self._model()
        if self.levels is not None and not issubclass(model.needs, Classes):
            raise SettingError("levels is for the families ordinal and multinomial")
        if isinstance(self.levels, str):
            raise SettingError(f"levels must list the classes, not be {self.levels!r}")
        if model.own_baseline and not (self.site_effects or self.fit_intercept):
            raise SettingError("this model has thresholds, and no intercept to leave out")
        unusable = [name for name in _NOT_WITH_GEE if vars(self)[name]]
        unusable += ["the solver fedsplit"] if self.solver == "fedsplit" else []
        if isinstance(model, GEE) and unusable:
            raise SettingError(f"correlation cannot be combined with {unusable[0]}")
        self._solver.check()

    def _check_columns(self, X: Any, declared: Declared) -> None:
        if isinstance(self._model(), GEE) and "cluster" not in declared.roles:
            raise SettingError(
                "correlation is between the rows of one patient: name their column with "
                "cluster() in the formula, or with --cluster"
            )

    @property
    def _solver(self) -> Solver:
        model = self._model()
        return Solver(replace(self, solver="newton") if isinstance(model, GEE) else self, model)

    def _coding(self) -> Coding:
        return replace(super()._coding(), intercept=bool(self.fit_intercept), levels=self.levels)

    def _parts(self) -> Parts:
        own: Parts = {Patients: {}} if isinstance(self._model(), GEE) else {}
        return {**super()._parts(), **self._solver.parts(), **own}

    def _agree(self, federation: Federation) -> RowReader:
        reader = super()._agree(federation)
        if not isinstance(reader.model, GEE):
            return reader
        patients = Patients(reader.encoder, reader.model.outcome).agreed(federation)
        return replace(reader, model=replace(reader.model, patients=patients))

    def _most_exchanges(self) -> int:
        may_be_wide = self._solver.may_split and not self.max_rounds
        return max(super()._most_exchanges(), solving.WIDE_ROUNDS + 50 if may_be_wide else 0)

    def _begin(self, federation: Federation, reader: RowReader) -> Problem:
        return self._solver.begin(federation, reader, self._errors)

    def _newton(self, problem: Problem) -> Newton:
        usual = super()._newton(problem)
        is_gee = isinstance(problem.model, GEE)
        return GEENewton(**vars(usual)) if is_gee else self._solver.newton(usual)

    def _solve(self, problem: Problem) -> Solution:
        return self._solver.solve(self._newton(problem))

    def _refit(self, solution: Solution, federation: Federation) -> Array:
        if self.alpha:
            # The penalty stands beside a mean over the rows, so it follows their weight.
            own = begin(federation, solution.problem.reader, "classical")
            solution = replace(solution, problem=own)
        return super()._refit(solution, federation)

    def _conclude(self, solution: Solution) -> dict[str, Any]:
        family, target = self._settings()["family"], solution.problem.reader.encoder.target
        ordered = bool(self._declared.classes or (target and target.ordered))
        by_site = bool(solution.problem.model.site_parameters)
        own = {"family": family, "site_effects": by_site, "ordered_classes": ordered}
        no_likelihood = {"log_likelihood": None, "aic": None}
        is_gee = isinstance(solution.problem.model, GEE)
        return self._solver.conclude(solution) | own | (no_likelihood if is_gee else {})

    def _settings(self) -> dict[str, Json]:
        settings = super()._settings()
        if isinstance(self.family, type):
            settings["family"] = f"{self.family.__module__}:{self.family.__qualname__}"
        return settings

    @classmethod
    def _from_settings(cls, settings: dict[str, Json], **supplied: Any) -> Self:
        model = super()._from_settings(settings, **supplied)
        model._may_import = "family" in supplied
        return model

    def _expose(self, record: RunRecord) -> None:
        super()._expose(record)
        fit, layout = self._fitted, self._fitted.layout
        blocks = [block for _, block in layout.with_terms]
        intercepts = np.array(
            [fit.coefficients[block.start] if fit.encoder.intercept else 0.0 for block in blocks]
        )
        if fit.site_effects:
            intercepts = fit.at_centre - fit.encoder.centers @ fit.coefficients
        self.intercept_ = float(intercepts[0]) if len(blocks) == 1 else intercepts
        if thresholds := [
            b.start for p, b in zip(layout.predictors, layout.blocks, strict=True) if p.threshold
        ]:
            self.thresholds_ = fit.coefficients[thresholds]
        self.solver_, self.correlation_ = fit.solver, fit.correlation or 0.0
        self.deviance_, self.dispersion_ = np.array([fit.deviance, fit.dispersion], float).tolist()
        if fit.negbin_alpha is not None:
            self.theta_ = 1 / fit.negbin_alpha if fit.negbin_alpha else np.inf
        if fit.family in _WITH_CLASSES:
            self.classes_ = prediction.class_labels(fit)[self._class_order]

    @property
    def _class_order(self) -> Array:
        """The order of `classes_`: sorted as scikit-learn's metrics assume, but no before yes."""
        labels, fit = prediction.class_labels(self._fitted), self._fitted
        if fit.family == "binomial" and self.positive is None and not fit.ordered_classes:
            return np.arange(2)
        return np.argsort(labels)

    @property
    def _fitted_model(self) -> Model:
        return self._fitted.restored(self._model())

    def _expected(self, predictors: Array) -> Array:
        return self._fitted_model.predict(predictors)

    def _predictors(self, X: Any, sites: Any, **given: Any) -> Array:
        """An offset is 0 and an exposure 1, unless it is given or X has the fit's column."""
        inputs.check_order(X, sites=sites, **given)
        fit = self._fitted
        rows = NewRows(inputs.frame_for_prediction(self, X, fit.schema.names))
        offsets = by_row(given, len(rows.frame))
        self._check_roles(list(offsets))
        if self._record.training["columns"]:
            for role in fit.roles.keys() & {"offset", "exposure"}:
                if (column := match_column(rows.frame.columns, fit.roles[role])) is not None:
                    offsets.setdefault(role, rows.frame[column])
        return prediction.with_site_effects(
            fit, self._record, rows.predictors(fit, offsets)[0], sites
        )

    def _predict_columns(
        self, frame: pd.DataFrame, sites: Any, describe_row: RowNamer, where: str
    ) -> Mapping[str, Array]:
        fit, rows = self._fitted, NewRows(frame, describe_row, where)
        predictors = rows.predictors(fit, rows.offsets(fit, {}))[0]
        expected = self._expected(
            prediction.with_site_effects(fit, self._record, predictors, sites)
        )
        if expected.ndim == 1:
            return {"prediction": expected}
        columns = {
            f"probability of {c}": own for c, own in zip(fit.classes, expected.T, strict=True)
        }
        return {"prediction": prediction.likeliest(fit, expected), **columns}
