"""What the Cox and mixed models share: terms from a formula, and a table of coefficients."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from fedspan.algorithms.collinear import partners
from fedspan.algorithms.heterogeneity import Heterogeneity
from fedspan.core.checks import check_integer
from fedspan.core.errors import DataError, FedspanWarning, SettingError, listed
from fedspan.core.federation import Federation
from fedspan.core.runfolder import RunRecord
from fedspan.core.scope import Parts, Scope
from fedspan.core.types import Array
from fedspan.data import cells
from fedspan.data.agreement import TABLE_PARTS, agree_schema
from fedspan.data.columns import find_column
from fedspan.data.formula import Formula, FormulaEncoder
from fedspan.data.levels import find_levels, is_yes_no
from fedspan.data.reading import RowNamer, named_columns
from fedspan.data.schema import Column, Kind, Schema
from fedspan.data.sites import Sites
from fedspan.estimators import by_site, coefficients, inputs
from fedspan.estimators.base import FederatedEstimator, empty_sites
from fedspan.estimators.declared import Declared
from fedspan.estimators.formulas import FORMULA_EXCHANGES, agree_formula, formula_parts
from fedspan.estimators.nesting import Likelihood
from fedspan.estimators.results import Fitted

#: Each exchange carries matrices of this many rows and columns.
MAX_COEFFICIENTS = 500
#: Once the likelihood has converged, a standardised coefficient that moves this far is infinite.
STILL_MOVING = 0.01


@dataclass(frozen=True)
class RegressionSettings:
    formula: str | None
    positive: Any
    categorical: Collection[str] | None
    reference: Mapping[str, Any] | None
    by_site: str | Sequence[str] | None
    max_rounds: int

    specials: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        check_integer("max_rounds", self.max_rounds)
        if not isinstance(self.reference, Mapping | None):
            raise SettingError(f"reference must map columns to levels, not be {self.reference!r}")
        names("categorical", self.categorical)
        names("by_site", self.by_site)
        if self.formula is not None:
            Formula(self.formula, self.specials)

    @classmethod
    def of(cls, parameters: Mapping[str, Any]) -> Self:
        return cls(**{field.name: parameters[field.name] for field in fields(cls)})

    @property
    def model(self) -> Formula:
        return Formula(self.formula or "~ .", self.specials)

    @property
    def parts(self) -> Parts:
        return {**TABLE_PARTS, **formula_parts(self.model)}

    @property
    def exchanges(self) -> int:
        """The agreement, the rounds, and a few exchanges on either side of them."""
        return 5 + FORMULA_EXCHANGES + self.max_rounds + 6

    def scope(self) -> Scope:
        raise NotImplementedError

    def agree(
        self, federation: Federation, kind: Kind, declared: Declared, **coding: bool
    ) -> FormulaEncoder:
        """Settle the columns and the terms. `coding` is as for `agree_formula`."""
        model, named = self.model, dict(self.reference or {})
        labelled = [*names("categorical", self.categorical), *named, *model.categorical]
        labelled += declared.orders
        schema = agree_schema(federation, model.target_kind(kind), labelled)
        reference = declared.first_levels(schema) | {n: cells.label(v) for n, v in named.items()}
        encoder = agree_formula(federation, model, schema, reference=reference, **coding)
        if len(encoder.features) > MAX_COEFFICIENTS:
            raise DataError(
                f"the model has {len(encoder.features):,} coefficients, and the limit is "
                f"{MAX_COEFFICIENTS}: use fewer columns, or group rare levels"
            )
        return encoder


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedRegression(Fitted):
    schema: Schema
    encoder: FormulaEncoder
    #: In the columns' own units, and 0 where `estimated` is not.
    coefficients: Array
    estimated: Array
    covariance: Array
    #: For each column that was left out, the columns that it is a combination of.
    collinear: dict[str, list[str]]
    #: The coefficients that have no finite estimate.
    unbounded: list[str]
    n_obs: int
    df_resid: int
    log_likelihood: float | None
    aic: float | None
    empty_sites: tuple[str, ...]
    #: What exp(coefficient) is called, if anything.
    ratio: str | None = None
    #: The label that is coded 1, and whether it was chosen without a sure sign.
    event: str | None = None
    event_guessed: bool = False
    #: For t and F tests: the degrees of freedom by coefficient, and by term of several.
    freedom: Array | None = None
    term_freedom: dict[str, float] = field(default_factory=dict)
    by_site: dict[str, Any] = field(default_factory=dict)
    heterogeneity: dict[str, Heterogeneity] = field(default_factory=dict)
    per_site: list[str] = field(default_factory=list)
    #: Whether X had column names, and the columns that played other parts.
    named: bool = False
    roles: dict[str, str] = field(default_factory=dict)

    @property
    def target(self) -> Column:
        assert self.encoder.target is not None
        return self.encoder.target

    @property
    def outcome(self) -> str:
        plain = self.event is None or self.encoder.computed_target is not None
        return repr(self.target.name) + ("" if plain else f" = {self.event!r}")

    @property
    def statistic(self) -> str:
        return "z" if self.freedom is None else "t"

    def table(self, level: float = 0.95) -> pd.DataFrame:
        index = pd.Index(self.encoder.feature_names, name="term")
        errors = np.sqrt(self.covariance.diagonal().clip(0))
        errors[~self.estimated | index.isin(self.unbounded)] = np.nan
        estimates = np.where(self.estimated, self.coefficients, np.nan)
        ratio = bool(self.ratio)
        return coefficients.coefficient_table(index, estimates, errors, level, self.freedom, ratio)

    def joint_tests(self) -> pd.DataFrame:
        estimates = np.where(self.estimated, self.coefficients, np.nan)
        known = self.table()["std_err"].notna().to_numpy()
        covariance, tests = self.covariance * np.outer(known, known), []
        for term, places in self.encoder.terms.items():
            if len(places) > 1:
                freedom = self.term_freedom.get(term)
                tests.append(
                    coefficients.joint_tests(estimates, covariance, {term: places}, freedom)
                )
        return pd.concat(tests) if tests else coefficients.joint_tests(estimates, None, {})

    def likelihood(self) -> Likelihood:
        """What a likelihood-ratio test compares."""
        assert self.log_likelihood is not None
        offsets = {offset.label for offset in self.encoder.formula.offsets}
        parts = {role: name for role, name in self.roles.items() if role != "group"}
        return Likelihood(
            setup={"outcome": self.outcome, "times, strata, weights or offsets": (parts, offsets)},
            columns=(self.target, *self.schema.columns),
            rows=self.n_obs,
            terms=(*["intercept"] * self.encoder.intercept, *self.encoder.terms),
            parameters=self.n_obs - self.df_resid,
            deviance=-2 * self.log_likelihood,
        )

    def description(self) -> str:
        """The model, in a sentence."""
        raise NotImplementedError

    def findings(self) -> list[str]:
        """The sentences about the fit that only this kind of model has."""
        raise NotImplementedError

    def cautions(self) -> list[str]:
        found = [empty_sites(self.empty_sites)] if self.empty_sites else []
        if self.event_guessed:
            found.append(
                f"{self.target.name!r} does not say yes or no, so {self.event!r} is taken as the "
                "event: choose it with --positive"
            )
        if self.collinear:
            causes = "; ".join(
                f"{name!r} {f'is a combination of {listed(others)}' if others else self._constant}"
                for name, others in list(self.collinear.items())[:12]
            )
            found.append(f"collinear columns were left out, and have no coefficient: {causes}")
        if self.unbounded:
            found.append(
                f"the likelihood rises without end along {listed(self.unbounded)}, as when a level "
                "has no events. Those coefficients have no finite estimate and get no standard "
                "errors: leave the columns out, or merge rare levels"
            )
        return found

    def remarks(self, n_sites: int) -> list[str]:
        """The sentences under the coefficient table."""
        references = ", ".join(f"{name}={level}" for name, level in self.encoder.references.items())
        knots = (
            f"Knots of {spline}: {', '.join(f'{knot:.10g}' for knot in knots)}."
            for spline, knots in self.encoder.knots.items()
        )
        return [
            *[f"Reference levels: {references}."] * bool(references),
            *knots,
            *coefficients.joint_sentences(self.joint_tests()),
            *self.findings(),
            *by_site.heterogeneity_sentences(self.heterogeneity, n_sites),
            *(f"Warning: {message}." for message in self.cautions()),
        ]

    def encode(
        self, frame: pd.DataFrame, describe_row: RowNamer, where: str
    ) -> tuple[Array, Array]:
        """New rows, centred in their own units, and their offsets: NaN for a row with a gap."""
        gaps = np.zeros(len(frame), bool)
        for _, column in named_columns(frame, self.schema.names, where).items():
            gaps |= cells.is_missing(column)
        rows = np.flatnonzero(~gaps)
        if gaps.any():
            message = f"{gaps.sum():,} of {len(frame):,} rows lack a value, and get no prediction"
            warnings.warn(message, FedspanWarning, stacklevel=4)
        arguments = frame.iloc[rows], lambda row: describe_row(int(rows[row])), where
        X, offset = np.zeros((len(frame), len(self.coefficients))), np.full(len(frame), np.nan)
        X[rows] = self.encoder.transform(*arguments) * self.encoder.scales
        offset[rows] = self.encoder.offset(*arguments)
        return X, offset

    @property
    def _constant(self) -> str:
        return "is constant"


Result = TypeVar("Result", bound=FittedRegression)
Settings = TypeVar("Settings", bound=RegressionSettings)


class FormulaRegression(FederatedEstimator, Generic[Settings, Result]):
    """A subclass's `fit` gathers its columns, and ends in `_fit_rows`."""

    _result_type: type[Result]
    _settings_type: type[Settings]

    def coef_table(self, level: float = 0.95) -> pd.DataFrame:
        """One row a coefficient: coef, std_err, statistic, p_value, ci_low and ci_high.

        For hazard, odds and rate ratios it goes on with ratio, ratio_low and ratio_high.
        """
        return self._fitted.table(level)

    def joint_tests(self) -> pd.DataFrame:
        """For each term of several columns, Wald's test that all its coefficients are 0."""
        return self._fitted.joint_tests()

    def by_site_table(self, term: str | None = None, level: float = 0.95) -> pd.DataFrame:
        """A coefficient of `by_site` as each site estimates it alone, in `coef_table`'s columns."""
        known, fit = list(self.heterogeneity().index), self._fitted
        if term is None and len(known) > 1:
            raise SettingError(f"say which coefficient: {listed(known)}")
        name = known[0] if term is None else find_column(known, term, "by_site")
        return by_site.by_site_table(fit.by_site, name, level, bool(fit.ratio))

    def heterogeneity(self) -> pd.DataFrame:
        """For each coefficient of `by_site`: sites, mean, std_err, q, df, p_value, i_squared."""
        if not self._fitted.heterogeneity:
            raise SettingError("no site estimated a term alone: fit with by_site=TERM")
        return by_site.heterogeneity_table(self._fitted.heterogeneity)

    def summary(self, level: float = 0.95) -> str:
        """The coefficient table as text, under the facts of the fit."""
        fit, sites = self._fitted, len(self._record.site_rows)
        table = coefficients.printable_table(fit.table(level), fit.ratio, fit.statistic, level)
        dropped = sum(self.dropped_rows_.values())
        lines = [
            fit.description(),
            f"Rows used: {fit.n_obs:,}; dropped: {dropped:,}; sites: {sites:,}.",
            "",
            *[table.set_index("term").rename_axis(None).to_string(), ""] * bool(len(table)),
            *fit.remarks(sites),
        ]
        return "\n".join(lines)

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
        """X has only the terms' columns. `columns` holds "y" and the other roles of a frame."""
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
        source = inputs.table_source(X, sites, columns, complete=True)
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


def names(setting: str, value: Any) -> list[str]:
    """A setting that is None, one name or several, as a list."""
    listing = [value] if isinstance(value, str) else () if value is None else value
    if not (isinstance(listing, Collection) and all(isinstance(name, str) for name in listing)):
        raise SettingError(f"{setting} takes column names, not {value!r}")
    return list(listing)


def event_level(target: Column, positive: Any, order: Sequence[str]) -> tuple[str, bool]:
    """The label that counts as the event, and whether it is a guess. `order` ends in it."""
    levels = target.levels
    if positive is not None:
        if (found := find_levels(levels, [cells.label(positive)])[0]) < 0:
            raise SettingError(
                f"{target.name!r} has no level {positive!r} to take as the event; it has "
                f"{listed(levels, 12)}"
            )
        return levels[found], False
    if len(levels) > 2:
        raise DataError(
            f"{target.name!r} has {len(levels):,} levels ({listed(levels, 5)}): correct those that "
            "are wrong, or choose the event with --positive"
        )
    if is_yes_no(levels) and not cells.truth(levels[-1]):
        raise DataError(f"{target.name!r} says no in every row, so there is nothing to fit")
    if order and len(levels) == 2:
        return levels[[found for found in find_levels(levels, order) if found >= 0][-1]], False
    return levels[-1], not is_yes_no(levels)


def collinear_columns(
    encoder: FormulaEncoder, products: Array, kept: Array, typical: float
) -> dict[str, list[str]]:
    features, first = encoder.feature_names, int(encoder.intercept)
    return {
        features[j]: [features[k] for k in partners(products, kept, int(j), typical) if k >= first]
        for j in np.flatnonzero(~kept)
    }
