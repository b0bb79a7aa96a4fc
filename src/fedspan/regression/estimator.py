"""The estimator behind every regression: from a table and settings to a `Fit`."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from fedspan.algorithms.convex import ElasticNet
from fedspan.core.errors import FedspanWarning, SettingError, listed
from fedspan.core.federation import Federation
from fedspan.core.folds import WithoutSites
from fedspan.core.runfolder import RunRecord
from fedspan.core.scope import AnyOf, Parts, Scope
from fedspan.core.sitedata import Source
from fedspan.core.types import Array
from fedspan.data.agreement import TABLE_PARTS
from fedspan.data.columns import find_column
from fedspan.data.derive import Derived
from fedspan.data.formula import EVERY_COLUMN, Formula
from fedspan.data.sites import Sites
from fedspan.estimators import inputs
from fedspan.estimators.base import FederatedEstimator, Trained
from fedspan.estimators.registry import result_type
from fedspan.estimators.validation import LEAVE_SITE_OUT
from fedspan.regression import formulas, heterogeneity, tables
from fedspan.regression.agreeing import Coding, agree
from fedspan.regression.augmented import Addition, Augmented
from fedspan.regression.by_site import SiteFits, compare_sites
from fedspan.regression.closing import Closing, closed
from fedspan.regression.conditioning import conditioned
from fedspan.regression.declared import Declared
from fedspan.regression.effects import contrasts, standardised, subgroups
from fedspan.regression.effects import report as effects
from fedspan.regression.effects.arms import Arms
from fedspan.regression.fit import Fit
from fedspan.regression.imputation.pooling import (
    EXTRA_CYCLES,
    PooledSiteFits,
    fit_imputations,
    imputation_parts,
)
from fedspan.regression.imputation.table import Table
from fedspan.regression.inference import inference
from fedspan.regression.model import Model
from fedspan.regression.newton import STUDY_SANDWICH_TOLERANCE, STUDY_TOLERANCE, Newton, Solution
from fedspan.regression.prediction import by_row
from fedspan.regression.reader import RowReader
from fedspan.regression.settings import RegressionSettings, name_list
from fedspan.regression.start import Problem, begin
from fedspan.regression.sums import LikelihoodSums
from fedspan.regression.validation import Scoring, validate
from fedspan.regression.weighting.balance import Balance, assess
from fedspan.regression.weighting.propensity import WEIGHTING_EXCHANGES, Propensity
from fedspan.regression.weighting.report import balance_table

Stored = TypeVar("Stored", bound=Fit)

#: A refit for validation stops within this many standard errors, or after this many rounds.
REFIT_TOLERANCE, REFIT_ROUNDS = 1e-5, 40
#: The fields of a `Fit` that may hold values by site.
_BY_SITE = ("by_site", "site_validation", "site_leave_out", "one_outcome")


class Regression(RegressionSettings, FederatedEstimator, Generic[Stored]):
    """The base of the regressions. A subclass has a `_model`, and `fit` calls `_fit_table`."""

    _fit_type: type[Stored]
    _restarts_on_upgrade = True
    #: The defaults of `tol` and `max_rounds`, and the most coefficients that it takes.
    _usual_tolerance: ClassVar[float] = 1e-7
    _usual_rounds: ClassVar[int] = 50
    _most_coefficients: ClassVar[float] = 500
    #: The roles that only an extra reads, so that a row which lacks one stays in the fit.
    _optional_roles: ClassVar[tuple[str, ...]] = ()

    def coef_table(self, level: float = 0.95) -> pd.DataFrame:
        """One row a coefficient: coef, std_err, statistic, p_value, ci_low and ci_high.

        For odds, rate, hazard and other ratios it goes on with ratio, ratio_low and ratio_high,
        which are exp of the coefficient and its interval.
        """
        return self._fitted.table(level)

    def joint_tests(self) -> pd.DataFrame:
        """Wald's test of each term of several columns: df, df_denominator, statistic, p_value.

        The statistic is χ² where there is no denominator, and else F.
        """
        return self._fitted.joint_tests()

    def effect_table(self, level: float = 0.95) -> pd.DataFrame:
        """By measure and arm of `effect`: estimate, ci_low, ci_high and p_value.

        The measures are the standardised risks, rates or means, their difference and ratio, the
        number needed to treat, and the model's own ratio.
        """
        return standardised.effect_table(self._fitted, level)

    def subgroup_table(self, level: float = 0.95) -> pd.DataFrame:
        """The model's own ratio or difference within each of `subgroups`, as in `effect_table`.

        It goes on with p_interaction, and each arm's people and events.
        """
        return subgroups.subgroup_table(self._fitted, level)

    def contrast_table(self, *texts: str, level: float = 0.95) -> pd.DataFrame:
        """Combinations of coefficients such as "arm=b - arm=c", in `coef_table`'s columns.

        By default they are those of the setting `contrasts`.

        In a linear mixed model, a contrast has the fewest degrees of freedom of its coefficients.
        """
        if not (wanted := name_list("contrast_table", texts) or self._fitted.contrasts):
            raise SettingError("give a contrast, such as 'arm=b - arm=c'")
        return contrasts.contrast_table(self._fitted, wanted, level)

    def dose_response(
        self,
        column: str,
        at: Sequence[float] | None = None,
        reference: float | None = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """The effect of a column's values `at` against `reference`, in `coef_table`'s columns.

        By default they lie within two standard deviations of the mean, which is the reference.
        """
        return contrasts.dose_response(self._fitted, column, at, reference, level)

    def balance_table(self) -> pd.DataFrame:
        """By column of `propensity`, the arms' standardised difference before and after."""
        return balance_table(self._fitted.weighting)

    def by_site_table(self, term: str | None = None, level: float = 0.95) -> pd.DataFrame:
        """A coefficient of `by_site` as each site estimates it alone, in `coef_table`'s columns."""
        known, fit = list(self.heterogeneity().index), self._fitted
        if term is None and len(known) > 1:
            raise SettingError(f"say which coefficient: {listed(known)}")
        name = known[0] if term is None else find_column(known, term, "by_site")
        return heterogeneity.by_site_table(fit.by_site, name, level, bool(fit.ratio))

    def heterogeneity(self) -> pd.DataFrame:
        """For each coefficient of `by_site`: sites, mean, std_err, q, df, p_value, i_squared.

        With random effects it goes on with tau_squared, random_mean, random_std_err, and
        prediction_low and prediction_high, between which a new site's coefficient should lie.
        """
        if not self._fitted.heterogeneity:
            raise SettingError("no site estimated a term alone: fit with by_site=TERM")
        return heterogeneity.heterogeneity_table(self._fitted.heterogeneity)

    def summary(self, level: float = 0.95) -> str:
        """The coefficient table as text, under the facts of the fit."""
        fit, record = self._fitted, self._record
        table = tables.printable_table(fit.table(level), fit.ratio, fit.statistic, level)
        below = effects.notes(fit) + fit.remarks(record), effects.tables(fit, level)
        return tables.summary_text(record, fit.description(), fit.n_obs, table, *below)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    # What a subclass gives, and what it may change.

    def _model(self) -> Model:
        """The model that the settings ask for."""
        raise NotImplementedError

    def _named_roles(self, given: Sequence[str]) -> dict[str, str]:
        """The columns that the formula or a setting names, by role. `given` are the other roles."""
        clusters = self._formula.named("cluster")
        if len(clusters) > 1:
            raise SettingError("the formula can have one column in cluster()")
        return {"cluster": clusters[0]} if clusters else {}

    def _check_roles(self, roles: Sequence[str]) -> None:
        known = self._model().roles
        if "exposure" in roles and "exposure" not in known:
            raise SettingError("an exposure needs a log link, which this model does not have")
        inputs.check_roles("this model", roles, known)

    def _agree(self, federation: Federation) -> RowReader:
        """Settle the columns, the terms and the outcome's coding."""
        return agree(federation, self._model(), self._coding(), self._declared)

    def _begin(self, federation: Federation, reader: RowReader) -> Problem:
        return conditioned(begin(federation, reader, self._errors))

    def _solve(self, problem: Problem) -> Solution:
        return self._newton(problem).solve()

    def _newton(self, problem: Problem) -> Newton:
        return Newton(problem, self._tolerance(problem), self.max_rounds or self._usual_rounds)

    def _conclude(self, solution: Solution) -> dict[str, Any]:
        """The fields of the `Fit`."""
        return inference(solution)

    def _refit(self, solution: Solution, federation: Federation) -> Array:
        """The parameters for only these sites."""
        # A faint ridge gives a value to a coefficient that only the other sites could determine.
        faint = 1e-10 * solution.sums["information"].diagonal().mean()
        faint = np.where(solution.problem.reader.intercepts, 0, faint)
        newton = self._newton(replace(solution.problem, federation=federation))
        newton = replace(newton, tolerance=REFIT_TOLERANCE, max_rounds=REFIT_ROUNDS)
        penalty = newton.penalty or ElasticNet(l2=faint)
        return replace(newton, penalty=penalty).solve(solution.theta).theta

    def _validate(self, solution: Solution, kind: str) -> dict[str, Any]:
        return validate(solution, kind, partial(self._refit, solution))

    def _finish(self, federation: Federation, solution: Solution, fit: Stored) -> Stored:
        """Add what rests on the whole fit, or on none of it, such as survival curves."""
        return fit

    def _parts(self) -> Parts:
        """What its requests may hold beside those of every regression; see `Scope`."""
        return {LikelihoodSums: {}}

    # The course of a fit.

    @property
    def _formula(self) -> Formula:
        text = EVERY_COLUMN if self.formula is None else self.formula
        return formulas.parsed(text, self._model().specials)

    @property
    def _outcomes_terms(self) -> Formula:
        """The formula with the terms that the subgroups' models add."""
        terms = arms.interactions([*arms.subgroups, *arms.flags]) if (arms := self._arms) else []
        return formulas.with_terms(self._formula, terms)

    @property
    def _all_terms(self) -> Formula:
        """With the propensity's terms too. It decides which columns are read."""
        return self._with_propensity(self._outcomes_terms)

    def _with_propensity(self, formula: Formula) -> Formula:
        terms = [] if self.propensity is None else [Propensity(self).terms]
        return formulas.with_terms(formula, terms)

    @property
    def _arms(self) -> Arms | None:
        if self.effect is None:
            return None
        return Arms.of(self._formula, self.effect, name_list("subgroups", self.subgroups))

    def _coding(self) -> Coding:
        categorical = name_list("categorical", self.categorical)
        categorical += [
            c for c in self._all_terms.categorical if c not in self._formula.categorical
        ]
        reference = dict(self.reference or {})
        return Coding(self._formula, categorical, reference, self.positive, self._most_coefficients)

    @property
    def _cov_type(self) -> str:
        return self.cov_type

    @property
    def _errors(self) -> str:
        """The kind of errors. A column of clusters overrules `cov_type`, and so do weights."""
        is_weighted = self.propensity is not None and self._cov_type == "classical"
        usual = "robust" if is_weighted else self._cov_type
        return "cluster" if "cluster" in self._declared.roles else usual

    @property
    def _possible_errors(self) -> str | AnyOf:
        """The kind of errors that a site allows, or the kinds among which the data will choose."""
        return self._errors

    def _tolerance(self, problem: Problem) -> float:
        if self.tol is None and problem.federation.costly_exchanges:
            return STUDY_TOLERANCE if problem.errors == "classical" else STUDY_SANDWICH_TOLERANCE
        return self.tol or self._usual_tolerance

    def _fit_table(self, X: Any, y: Any, sites: Any, **given: Any) -> Self:
        """Fit X, or a `Sites`. `given` has each row's weight, offset and so on, by role."""
        named = inputs.has_column_names(X)
        source, self._declared = self._rows(X, y, sites, given)
        derived = {"derive": own} if (own := self._all_terms.derived) else {}
        self._fit(source, named=named, roles=self._declared.roles, **derived)
        for message in self._fitted.cautions():
            warnings.warn(message, FedspanWarning, stacklevel=3)
        return self

    def _source(self, files: Sites) -> Source:
        return self._rows(files, None, None, {})[0]

    def _rows(
        self, X: Any, y: Any, sites: Any, given: Mapping[str, Any]
    ) -> tuple[Source, Declared]:
        """The rows that a fit reads, and what their types declare."""
        self._check_settings()
        if self.positive is not None and not self._model().needs.has_event:
            raise SettingError(
                "positive names the event of a binomial or Cox model, and this is none"
            )
        if self.propensity is not None and self._model().random_slopes is not None:
            raise SettingError(
                "a mixed model's errors follow from its random effects, and cannot allow for "
                "propensity weights: weight a GLM, with clustered errors"
            )
        inputs.check_not_column_name(sites, X)
        inputs.check_order(X, y=y)
        formula, from_pandas = self._all_terms, isinstance(X, pd.DataFrame)
        given = {role: values for role, values in given.items() if values is not None}
        taken = list(X.roles if isinstance(X, Sites) else given)
        named = self._named_roles(taken)
        if twice := [role for role in named if role in taken]:
            raise SettingError(f"the {twice[0]} is given twice, once in the formula")
        self._check_roles([*taken, *named])
        if formula.offsets and "offset" not in self._model().roles:
            raise SettingError("the formula has an offset, which this model cannot use")
        X = inputs.with_derived(X, formula.derived)
        if isinstance(X, Sites):
            X = replace(X, roles={**X.roles, **named})
        else:
            X = inputs.as_frame(X)
            given = by_row(given, len(X))
            given |= {role: X[find_column(X.columns, name, "X")] for role, name in named.items()}
        if self.formula is not None:
            X, y = formulas.select(formula, X, y)
        if isinstance(X, Sites):
            if X.target is None:
                raise SettingError("name the outcome: give a formula such as 'y ~ x', or a target")
            declared, given = Declared(dict(X.roles)), dict.fromkeys(X.roles) | given
        elif y is None:
            raise SettingError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        else:
            roles = {role: str(inputs.as_series(v, role).name) for role, v in given.items()}
            declared = Declared.of(roles, X, y, formula, from_pandas)
        self._check_columns(X, declared)
        if (arms := self._arms) and isinstance(X, Sites):
            arms.check_derived(X.derived, X.features or X.derived.texts)
        elif arms:
            arms.check_derived(Derived(formula.derived), formula.derived)
        # A row that lacks only a subgroup's value is still used.
        deciding = None if self.formula is None else self._with_propensity(self._formula)
        X = replace(X, formula=deciding) if isinstance(X, Sites) and deciding else X
        others = {"y": y, **given}
        source = inputs.table_source(
            X, sites, others, not self.impute, formula=deciding, optional=self._optional_roles
        )
        return source, declared

    def _check_columns(self, X: Any, declared: Declared) -> None:
        """Raise for a column that cannot play its part. X has only the terms' columns."""

    def _scope_for(self, files: Sites) -> Scope:
        self._declared = self._rows(files, None, None, {})[1]
        model = self._model()
        parts = dict(TABLE_PARTS)
        parts.update(formulas.formula_parts(self._formula))
        parts.update(self._parts())
        parts[RowReader], parts[model.needs], parts[type(model)] = {}, {}, model.settings
        if self.by_site:
            parts[SiteFits] = {"asked": self._asked}
        if self.by_site and self.impute:
            parts[PooledSiteFits] = {"asked": self._asked}
        if self.validate:
            parts[Scoring] = {}
        if self.validate == LEAVE_SITE_OUT:
            parts[WithoutSites] = {}
        exchanges = self._most_exchanges()
        split = [] if self._all_terms.text == EVERY_COLUMN else [self._all_terms]
        if (arms := self._arms) or self.propensity is not None:
            parts |= {Augmented: {}, Closing: {}}
        if arms:
            parts[Arms] = vars(arms)
        if self.subgroups:
            parts[subgroups.Submodel] = {}
        if self.propensity is not None:
            parts |= {**Propensity(self).parts(), Balance: {}}
            exchanges += WEIGHTING_EXCHANGES
            split.append(Propensity(self).crossed(self._outcomes_terms))
        if self.impute:
            parts |= imputation_parts(self.impute)
            exchanges += self.impute_cycles + EXTRA_CYCLES + 1
        for part in parts:
            if any(field.name == "errors" for field in dataclasses.fields(part)):
                parts[part] = {**parts[part], "errors": self._possible_errors}
        return Scope(
            parts,
            exchanges,
            unused=["ConvexMethod.count_unknowns"],
            categorical=self._coding().categories,
            target_kind=self._formula.target_kind(model.needs.kind),
            formulas=split,
        )

    def _most_exchanges(self) -> int:
        """The rounds, those of any refits, and some exchanges on either side of them."""
        return 2 * (self.max_rounds or self._usual_rounds) + 50 + formulas.FORMULA_EXCHANGES

    def _train(self, federation: Federation) -> Trained:
        by_site = self.cov_type == "cluster" and "cluster" not in self._declared.roles
        if by_site and federation.size < 2:
            raise SettingError("standard errors clustered by site need at least two sites")
        reader = self._agree(federation)
        compared, arms = self._compared(reader), self._arms
        reader, known = self._with_additions(federation, reader)

        def conclude(solution: Solution, compared: Sequence[int] = ()) -> tuple[Solution, Stored]:
            fields = dict(known)
            if self.validate:
                fields |= self._validate(solution, self.validate)
            if compared:
                fields |= compare_sites(solution, self._asked)
            fields |= self._conclude(solution)
            per_site = [name for name in _BY_SITE if name in fields]
            fit = self._fit_type(**fields, per_site=per_site, roles=dict(self._declared.roles))
            return solution, standardised.with_effect(arms, solution, fit) if arms else fit

        def solved(problem: Problem, is_main: bool = True) -> Solution:
            solution = self._solve(problem)
            cells = arms.cells(reader.encoder) if arms and is_main else ()
            return closed(solution, cells) if cells or "weighting" in known else solution

        def solve(federation: Federation, reader: RowReader, is_main: bool = True) -> Solution:
            return solved(self._begin(federation, reader), is_main)

        if self.impute and (table := Table(reader, self.impute)).incomplete:
            chains = table, self._errors, self.impute_cycles
            solution, fit = fit_imputations(
                federation, *chains, self._begin, lambda problem: conclude(solved(problem))
            )
            if compared:
                fields = compare_sites(solution, self._asked, PooledSiteFits)
                fit = replace(fit, **fields, per_site=["by_site", *fit.per_site])
        elif arms and arms.subgroups:
            solution, known["subgroups"] = subgroups.fit_subgroups(
                federation, reader, arms, solve, lambda own: self._fit_type(**self._conclude(own))
            )
            solution, fit = conclude(solution, compared)
        else:
            solution, fit = conclude(solve(federation, reader), compared)
        fit = self._finish(federation, solution, fit)
        # New rows need not have the columns that only the weights or the subgroups read.
        encoder = fit.encoder.narrowed()
        fit = replace(fit, encoder=encoder, schema=encoder.schema)
        return Trained(*fit.stored(), solution.result)

    def _with_additions(
        self, federation: Federation, reader: RowReader
    ) -> tuple[RowReader, dict[str, Any]]:
        """The reader with any arms and weights, and the fields of the `Fit` that are known now."""
        known: dict[str, Any] = {"contrasts": name_list("contrasts", self.contrasts)}
        for text in known["contrasts"]:
            contrasts.read_contrast(text, reader.layout.names)
        additions: list[Addition] = []
        if arms := self._arms:
            arms.check(reader)
            additions.append(arms)
        if self.propensity is not None:
            encoder = reader.encoder
            named = {f.label: f.reference for f in encoder.formula.factors if f.reference}
            reference = {**encoder.reference, **named}
            weights = Propensity(self).fit(federation, encoder.schema, reference, self._errors)
            known["weighting"] = assess(federation, weights)
            additions.append(weights)
        return Augmented.of(reader, *additions) if additions else reader, known

    @property
    def _asked(self) -> tuple[str, ...]:
        return tuple(name_list("by_site", self.by_site))

    def _compared(self, reader: RowReader) -> list[int]:
        """The positions of the coefficients that each site is to estimate alone."""
        if not self.by_site:
            return []
        layout = reader.layout
        places = heterogeneity.find_coefficients(self.by_site, layout.names, layout.terms)
        if not layout.slopes[places].all():
            raise SettingError("by_site compares slopes; site_effects gives each site an intercept")
        return places

    # The fitted model.

    @property
    def _fitted(self) -> Stored:
        check_is_fitted(self)
        return self._stored

    def _expose(self, record: RunRecord) -> None:
        self._stored = fit = self._fit_type.of(record)
        inputs.expose_columns(self, fit.schema.names, fit.named)
        blocks, first = [block for _, block in fit.layout.with_terms], int(fit.encoder.intercept)
        slopes = np.array([fit.coefficients[block][first:] for block in blocks])
        self.coef_ = slopes[0] if len(blocks) == 1 else slopes
        self.coef_names_ = fit.encoder.feature_names[first:]
        self.covariance_, self.n_obs_, self.df_resid_ = fit.covariance, fit.n_obs, fit.df_resid
        self.log_likelihood_, self.aic_ = np.array([fit.log_likelihood, fit.aic], float).tolist()
        self.validation_, self.leave_site_out_ = fit.validation_summary().values()


def stored_fit(record: RunRecord) -> Fit | None:
    """What a run holds, if it is a regression's."""
    if (kind := result_type(record.kind)) and issubclass(kind, Fit):
        fit: Fit = kind.of(record)
        return fit
    return None
