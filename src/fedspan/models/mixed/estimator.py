"""`FederatedMixed`."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from fedspan.core.errors import DataError, FedspanWarning, SettingError, listed
from fedspan.core.federation import Federation
from fedspan.core.runfolder import RunRecord
from fedspan.core.scope import Parts, Scope
from fedspan.core.sitedata import Source
from fedspan.core.types import Array
from fedspan.data.columns import find_column, match_column
from fedspan.data.formula import Formula
from fedspan.data.grouping import site_codes
from fedspan.data.reading import RowNamer
from fedspan.data.sites import Sites
from fedspan.estimators import inputs
from fedspan.models.mixed import solving
from fedspan.models.mixed.fit import MixedFit
from fedspan.models.mixed.generalized import GeneralizedMixed
from fedspan.models.mixed.groups import grouped
from fedspan.models.mixed.linear import LinearMixed
from fedspan.models.mixed.method import STUDY_TOLERANCE, TOLERANCE, MixedMethod
from fedspan.models.mixed.model import Mixed
from fedspan.models.mixed.nested import Nested, NestedGeneralized, NestedLinear
from fedspan.models.mixed.patients import GeneralizedByPatient, LinearByPatient
from fedspan.models.mixed.settings import MixedSettings
from fedspan.regression.declared import Declared
from fedspan.regression.estimator import Regression
from fedspan.regression.formulas import measured
from fedspan.regression.heterogeneity import find_coefficients
from fedspan.regression.newton import Solution
from fedspan.regression.patients import Patients
from fedspan.regression.prediction import NewRows
from fedspan.regression.reader import RowReader
from fedspan.regression.settings import name_list
from fedspan.regression.small_cells import count_marks
from fedspan.regression.start import Problem, tallying

MAX_EFFECTS = 6
#: On the coefficients times the entries of the effects' covariance. A site sends its square.
MAX_CURVATURE_WIDTH = 1_000
#: Joining sizes can leave a variance too small by the factor 1 + this; see `Patients`.
MAX_DISTORTION = 0.2
_OWN_ERRORS = "a mixed model's errors follow from its random effects, so it takes no {}"


@dataclass(eq=False, repr=False)
class FederatedMixed(MixedSettings, Regression[MixedFit]):
    """A mixed model with random effects for the site or the patient, from the sites' sums.

    It is lme4's `lmer` or `glmer` on the pooled rows, with `(1 + random | site)`. The formula may
    end in such a part, or in `(1 | patient)` or `(1 | site/patient)`.

    With quadrature, lme4 leaves a constant out of a Poisson log-likelihood, and this model does
    not. `icc_` takes π²/3 as a logistic model's residual, and any slopes at their columns' means.
    With patients, it is the correlation of one patient's rows.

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

    _fit_type = MixedFit
    _private_names = ("effects", "effect_covariance")
    __metadata_request__fit = {"sites": True}  # noqa: RUF012
    __metadata_request__predict = {"sites": True}  # noqa: RUF012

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
        return self._fit_table(X, y, sites, weight=sample_weight, offset=offset, exposure=exposure)

    def predict(
        self, X: Any, *, sites: Any = None, offset: Any = None, exposure: Any = None
    ) -> Array:
        """The expected outcome, given each row's site. Without a site, its effects are 0."""
        link = self.predict_link(X, sites=sites, offset=offset, exposure=exposure)
        return self._model().predict(link[:, None])

    def predict_link(
        self, X: Any, *, sites: Any = None, offset: Any = None, exposure: Any = None
    ) -> Array:
        """The linear predictor, with the effects of each row's site."""
        rows = NewRows(inputs.frame_for_prediction(self, X, self._fitted.schema.names))
        inputs.check_not_column_name(sites, X)
        inputs.check_order(X, sites=sites, offset=offset, exposure=exposure)
        return self._predictors(rows, sites, {"offset": offset, "exposure": exposure})[:, 0]

    def variance_table(self) -> pd.DataFrame:
        """By random effect, and for the residual: variance, sd, and correlations."""
        return self._fitted.variances()

    def site_table(self, level: float = 0.95) -> pd.DataFrame:
        """By site and term, how far the site is from the fixed effect, as in `coef_table`.

        After a study of real sites, each site's run has its own rows, and the coordinator's none.
        """
        return self._fitted.site_table(self._record.private, level)

    def _model(self) -> Mixed:
        return Mixed(self.family)

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.laplace and self.family == "gaussian":
            raise SettingError(
                "laplace is for the families binomial and poisson: a gaussian likelihood is exact"
            )
        if self.cov_type != "classical":
            raise SettingError(_OWN_ERRORS.format("other cov_type"))
        barred = Formula(self._formula.random or "1")
        if not barred.intercept:
            raise SettingError("the sites always have a random intercept: write (1 + x | site)")
        if barred.dotted or barred.offsets:
            raise SettingError(
                "a random part cannot hold '.' or an offset: name its terms, as in (1 + x | site)"
            )

    def _rows(
        self, X: Any, y: Any, sites: Any, given: Mapping[str, Any]
    ) -> tuple[Source, Declared]:
        formula = self._formula
        if formula.named("cluster") or (isinstance(X, Sites) and "cluster" in X.roles):
            raise SettingError(_OWN_ERRORS.format("cluster: write (1 | patient) in the formula"))
        has_slopes = bool(self.random or Formula(formula.random or "1").terms)
        X, sites, patient = grouped(X, sites, formula.named("|"), has_slopes)
        if patient is None:
            return super()._rows(X, y, sites, given)
        if unusable := [name for name in ("impute", "by_site") if vars(self)[name]]:
            raise SettingError(f"{unusable[0]} cannot be combined with a patient's random effect")
        if self.effect is not None and self.family != "gaussian":
            raise SettingError(
                "effect averages over patients, and this model's ratios are for one patient: fit "
                "a GLM with correlation='exchangeable' and cluster()"
            )
        if isinstance(X, Sites):
            return super()._rows(replace(X, roles={**X.roles, "cluster": patient}), y, sites, given)
        column = X[find_column(X.columns, patient, "X")]
        return super()._rows(X, y, sites, {**given, "cluster": column})

    @property
    def _method(self) -> tuple[type[MixedMethod], dict[str, Any]]:
        """The solver for the rows that were last read, and its fields that the plan fixes."""
        levels = len(self._formula.named("|")) if "cluster" in self._declared.roles else 0
        if self.family == "gaussian":
            return (LinearMixed, LinearByPatient, NestedLinear)[levels], {"reml": self.reml}
        kind = (GeneralizedMixed, GeneralizedByPatient, NestedGeneralized)[levels]
        return kind, {"family": self.family, "laplace": self.laplace}

    @property
    def _has_site_effects(self) -> bool:
        return self._method[0] not in (LinearByPatient, GeneralizedByPatient)

    def _scope_for(self, files: Sites) -> Scope:
        """The totals under many covariances can be solved for each site's size and means."""
        scope = super()._scope_for(files)
        return replace(scope, by_site=self._has_site_effects)

    def _parts(self) -> Parts:
        return dict([self._method]) | ({Patients: {}} if "cluster" in self._declared.roles else {})

    def _agree(self, federation: Federation) -> RowReader:
        if federation.size < 2 and self._has_site_effects:
            raise SettingError(
                "a mixed model needs at least two sites: name their column with --site (sites= in "
                "Python), or give one file for each"
            )
        reader = super()._agree(federation)
        if self.by_site and not reader.encoder.intercept:
            raise SettingError("by_site compares slopes, in a model with an intercept")
        model = Mixed(self.family, slopes=self._slopes(reader), outcome=reader.model.outcome)
        if "cluster" in self._declared.roles:
            patients = Patients(reader.encoder, model.outcome).agreed(federation)
            model = replace(model, patients=patients)
            if model.quadratic and patients.distortion > MAX_DISTORTION:
                raise DataError(
                    "the sites' floor needs patients with very different numbers of rows to be "
                    "weighed alike, which would make a mixed model's errors too small: merge rare "
                    "levels, or fit a GLM with correlation='exchangeable' and cluster()"
                )
        return replace(reader, model=model, encoder=measured(federation, reader.encoder))

    def _slopes(self, reader: RowReader) -> tuple[int, ...]:
        """The positions of the columns with a random slope, from the formula and from `random`."""
        barred, layout = Formula(self._formula.random or "1").terms, reader.layout
        labels = [":".join(factor.label for factor in term) for term in barred]
        try:
            asked = labels + name_list("random", self.random)
            places = find_coefficients(asked, layout.names, layout.terms)
        except DataError as error:
            raise SettingError(f"a random slope must be a term of the model too: {error}") from None
        slopes, width = tuple(place for place in places if layout.slopes[place]), len(layout.names)
        if not width:
            raise DataError("there is no column to fit a coefficient for")
        size = len(slopes) + 1
        if size > MAX_EFFECTS or size * (size + 1) // 2 * width > MAX_CURVATURE_WIDTH:
            raise SettingError(
                f"{size} random effects beside {width:,} coefficients are too many: the limit is "
                f"{MAX_EFFECTS}, and {MAX_CURVATURE_WIDTH:,} for their variances and covariances "
                "times the coefficients"
            )
        return slopes

    def _begin(self, federation: Federation, reader: RowReader) -> Problem:
        """The solver asks for its own first sums."""
        federation.prepare(reader := tallying(federation, reader))
        return Problem(federation, reader, reader.model, "classical", first={})

    def _solve(self, problem: Problem) -> Solution:
        (kind, own), model = self._method, problem.model
        assert isinstance(model, Mixed)
        if issubclass(kind, GeneralizedMixed):
            own["average"] = model.outcome.average
            if problem.federation.floors.level_count > 1:
                reader = problem.reader
                own |= {"marks": count_marks(reader.marked), "least_blur": reader.least_blur}
        elif kind is NestedLinear and (patients := model.patients):
            own |= {"patients": patients.count, "rows": patients.rows, "weight": patients.weight}
        method = kind(2 if issubclass(kind, Nested) else len(model.slopes) + 1, **own)
        rounds = self.max_rounds or self._usual_rounds
        usual = STUDY_TOLERANCE if problem.federation.costly_exchanges else TOLERANCE
        return solving.solve(problem, method, self.tol or usual, rounds)

    def _refit(self, solution: Solution, federation: Federation) -> Array:
        if federation.size < 2 and self._has_site_effects:
            raise SettingError("leave-site-out needs at least three sites for a mixed model")
        return self._solve(replace(solution.problem, federation=federation)).theta

    def _conclude(self, solution: Solution) -> dict[str, Any]:
        return solving.conclude(solution, self.reml, self.laplace) | {"family": self.family}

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
        predictors = self._predictors(NewRows(frame, describe_row, where), sites, {})
        return {"prediction": self._model().predict(predictors)}

    def _predictors(self, rows: NewRows, sites: Any, given: Mapping[str, Any]) -> Array:
        fit = self._fitted
        offsets = rows.offsets(fit, given)
        self._check_roles(list(offsets))
        predictors, X = rows.predictors(fit, offsets)
        if sites is None and (sites := _site_column(rows.frame, fit)) is None:
            sites = self._record.default_site()
        if sites is not None and fit.effect_names:
            effects, slopes = self._effects_by_row(sites, len(X)), fit.slopes
            columns = X[:, slopes] * fit.encoder.scales[slopes] + fit.encoder.centers[slopes]
            predictors[:, 0] += effects[:, 0] + np.vecdot(effects[:, 1:], columns)
        return predictors

    def _effects_by_row(self, sites: Any, n_rows: int) -> Array:
        private = self._record.private
        modes = self._fitted.site_effects(private)[0]
        codes, names = site_codes(sites, n_rows)
        places = [private.index.get(name, -1) if len(modes) else -1 for name in names]
        if unknown := [name for name, place in zip(names, places, strict=True) if place < 0]:
            message = f"this model holds no effects for {listed(unknown)}: using a typical site's"
            warnings.warn(message, FedspanWarning, stacklevel=4)
        return np.asarray(np.vstack([modes, np.zeros(modes.shape[1])])[[*places, -1]][codes])


def _site_column(frame: pd.DataFrame, fit: MixedFit) -> pd.Series | None:
    """The column after the formula's bar, if the frame has it."""
    found = (match_column(frame.columns, group) for group in fit.encoder.formula.named("|")[:1])
    return next((frame[column] for column in found if column is not None), None)
