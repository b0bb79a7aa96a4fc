"""What the run of a regression stores, and its tables and sentences."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from fedspan.core.errors import SettingError, listed
from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Array, Json
from fedspan.data.formula import FormulaEncoder
from fedspan.data.schema import Column, Schema
from fedspan.estimators.validation import Validated
from fedspan.regression import cautions, tables
from fedspan.regression.effects.publishing import without_hidden_effects
from fedspan.regression.heterogeneity import Heterogeneity, heterogeneity_sentences
from fedspan.regression.imputation.rubin import Pooled
from fedspan.regression.knots import knot_sentences
from fedspan.regression.layout import Layout
from fedspan.regression.model import Predictor
from fedspan.regression.weighting import report as weights
from fedspan.regression.weighting.publishing import without_hidden_balance
from fedspan.regression.withholding import withheld_sentence, without_hidden_coefficients
from fedspan.report.readers.gate import Gate
from fedspan.report.titles import Titles


@dataclass(frozen=True)
class Likelihood:
    """What a likelihood-ratio test needs to know of one fitted model."""

    #: What two models must have in common, by its name for a message: family, offsets and so on.
    setup: Mapping[str, Any]
    #: The outcome and the columns that it read. Their pooled figures tell if rows are the same.
    columns: tuple[Column, ...]
    rows: int
    terms: tuple[str, ...]
    parameters: int
    #: −2 log-likelihood, up to a constant that the rows fix, times the `dispersion`.
    deviance: float
    dispersion: float = 1.0
    #: For a partial likelihood: figures on which two fits agree if their risk sets are the same.
    risk_set_checks: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True, eq=False, kw_only=True)
class Fit(Validated):
    """A fitted regression. A model with more to report has a subclass."""

    #: The fields of the model's `Wording`, and what exp(coefficient) is called, if anything.
    wording: dict[str, Any] = field(default_factory=dict)
    ratio: str | None = None
    schema: Schema
    encoder: FormulaEncoder
    #: The fields of each of the model's `Predictor`s.
    predictors: list[Json] = field(default_factory=lambda: [{}])
    #: Whether X had column names, and the columns that played other parts.
    named: bool = False
    roles: dict[str, str] = field(default_factory=dict)
    #: The outcome's labels in the order of their codes, if it has any.
    classes: Sequence[str] = ()
    #: The label that is the event, and whether it was chosen without a sure sign.
    event: str | None = None
    event_guessed: bool = False

    #: In the columns' own units, and 0 where `estimated` is not.
    coefficients: Array
    estimated: Array
    #: Each predictor's value at the columns' centres, from where predictions lose no digits.
    baseline: Array | None = None
    #: For each column that was left out, the columns that it is a combination of.
    collinear: dict[str, list[str]]
    condition_number: float | None = None
    #: The coefficients that have no finite estimate, and whether every row is predicted perfectly.
    unbounded: list[str] = field(default_factory=list)
    completely_separated: bool = False

    #: The covariance and its kind, or else why there is none.
    covariance: Array | None = None
    cov_type: str | None = None
    no_standard_errors: str | None = None
    #: Whether a small cell kept the errors from being those of the pooled rows.
    approximate_errors: bool = False
    #: How many independent units a sandwich adds up.
    clusters: int | None = None
    #: For t and F tests: the degrees of freedom by coefficient, and by term.
    freedom: Array | None = None
    term_freedom: dict[str, float] = field(default_factory=dict)

    #: In a study: by cell of the terms' `Crossing` and kind of outcome, its rows.
    cell_counts: Array | None = None
    #: In a copy for readers: the coefficients that are NaN, since they rest on a hidden count.
    withheld: list[str] = field(default_factory=list)

    n_obs: int
    df_resid: int
    log_likelihood: float | None
    aic: float | None
    deviance: float | None = None
    empty_sites: tuple[str, ...]
    #: How many fits were pooled, and the covariance of their estimates.
    imputations: int = 0
    between: Array | None = None
    #: The cycles that the imputation took. It is 0 in a run that was imputed by chained equations.
    cycles: int = 0
    #: By site and coefficient, its own estimate and standard error; and how far they differ.
    by_site: dict[str, Any] = field(default_factory=dict)
    heterogeneity: dict[str, Heterogeneity] = field(default_factory=dict)
    #: The "treatment" with its "arms", their "people" and "events", and the "measure" that is
    #: standardised. That has a row for each arm, and a column for the mean or for each class.
    effect: Json = None
    standardised: Array | None = None
    standardised_covariance: Array | None = None
    #: For each subgroup: its levels, their counts by arm, the effects, and the interaction's p.
    subgroups: list[Json] = field(default_factory=list)
    contrasts: list[str] = field(default_factory=list)
    #: What `weighting.balance.assess` gives.
    weighting: Json = None
    #: The fields that are by site, of which a real site gets only its own entry.
    per_site: list[str] = field(default_factory=list)

    @cached_property
    def layout(self) -> Layout:
        return Layout([Predictor(**own) for own in self.predictors], self.encoder)

    @property
    def title(self) -> str:
        return str(self.wording["title"])

    @property
    def target(self) -> Column:
        assert self.encoder.target is not None
        return self.encoder.target

    @property
    def outcome(self) -> str:
        is_computed = self.encoder.computed_target is not None
        plain = self.event is None or (is_computed and self.event == "1")
        return repr(self.target.name) + ("" if plain else f" = {self.event!r}")

    def titled_outcome(self, titles: Titles) -> str:
        is_plain = self.event is None or self.event.casefold() in ("1", "yes", "true")
        return titles.label(self.target.name) + ("" if is_plain else f": {self.event}")

    @property
    def measure(self) -> str:
        """What a paper calls an estimate."""
        if self.ratio or self.wording.get("link") != "identity":
            return self.ratio or "coefficient"
        return "difference" if self.event is None else "risk difference"

    @property
    def units(self) -> str:
        """What its counts count. With clusters or late entry, a person may have several rows."""
        return "rows" if self.roles.keys() & {"cluster", "start"} else "people"

    @property
    def people(self) -> int:
        """How many have those rows, if they are a GEE's or a mixed model's patients. Else 0."""
        return int(vars(self).get("n_patients", 0))

    @property
    def statistic(self) -> str:
        return "z" if self.freedom is None else "t"

    @property
    def errors(self) -> str:
        """The kind of standard errors, in words."""
        kinds = {"robust": "robust (HC0)", "cluster": "clustered by site"}
        kind = kinds.get(self.cov_type or "", "classical")
        if "cluster" in self.roles:
            kind = f"clustered by {self.roles['cluster']!r} ({self.clusters:,} clusters)"
        return kind + (", allowing for the estimated weights" if self.weighting else "")

    @property
    def at_centre(self) -> Array:
        """`baseline`, which follows from the coefficients where a run does not hold it."""
        if self.baseline is not None:
            return self.baseline
        return self.layout.at_centre(
            self.layout.uncentred(self.coefficients, -self.encoder.centers)
        )

    def published(self, gate: Gate) -> Self:
        fit = without_hidden_coefficients(super().published(gate), gate)
        fit = replace(fit, weighting=without_hidden_balance(fit.weighting, gate))
        return without_hidden_effects(fit, gate)

    def table(self, level: float = 0.95) -> pd.DataFrame:
        index = pd.Index(self.layout.names, name="term")
        estimates = np.where(self.estimated, self.coefficients, np.nan)
        table = tables.coefficient_table(
            index, estimates, self._standard_errors, level, self.freedom, bool(self.ratio)
        )
        # exp of a threshold or a shape is no ratio.
        has_terms = self.layout.spread([True] * len(self.encoder.features), False)
        table.loc[~has_terms, table.columns.str.startswith("ratio")] = np.nan
        return table

    def joint_tests(self) -> pd.DataFrame:
        estimates, tests = np.where(self.estimated, self.coefficients, np.nan), []
        if self.covariance is not None:
            known = ~np.isnan(self._standard_errors)
            covariance = np.where(np.outer(known, known), self.covariance, 0)
            for term, places in self.layout.terms.items():
                if len(places) > 1 and not np.isnan(self.coefficients[places]).any():
                    freedom = self.term_freedom.get(term)
                    test = pooled.joint_test if (pooled := self.pooled(freedom)) else None
                    own = estimates, covariance, {term: places}, freedom, test
                    tests.append(tables.joint_tests(*own))
        tests = [table for table in tests if len(table)]
        return pd.concat(tests) if tests else tables.joint_tests(estimates, None, {})

    def pooled(self, complete_freedom: float | None = None) -> Pooled | None:
        """The imputations' estimates, pooled, if there were any."""
        if self.between is None or self.covariance is None:
            return None
        spread = self.covariance, self.between, self.imputations
        return Pooled(self.coefficients, *spread, complete_freedom)

    def likelihood(self) -> Likelihood:
        """What a likelihood-ratio test compares. It raises if no such test holds."""
        if self.withheld:
            raise SettingError("the likelihood is withheld")
        if self.imputations or self.clusters is not None or self.log_likelihood is None:
            obstacle = "an exact fit" if self.clusters is None else "robust or clustered errors"
            obstacle = "imputations" if self.imputations else obstacle
            raise SettingError(f"a likelihood-ratio test does not hold for a model with {obstacle}")
        offsets = {offset.label for offset in self.encoder.formula.offsets}
        roles = {role: name for role, name in self.roles.items() if role != "group"}
        return Likelihood(
            setup={
                "family or link": (self.title, self.wording.get("link")),
                "outcome": (self.target.name, self._coding),
                "times, strata, weights or offsets": (roles, offsets),
            },
            columns=(self.target, *self.schema.columns),
            rows=self.n_obs,
            terms=(*(["intercept"] if self.encoder.intercept else []), *self.encoder.terms),
            parameters=self.n_obs - self.df_resid,
            deviance=-2 * self.log_likelihood,
        )

    def averaged(self, fits: Sequence[Self]) -> dict[str, Any]:
        """The fields beside the coefficients and their covariance, pooled from imputations."""
        pooled: dict[str, Any] = {"deviance": mean_of([fit.deviance for fit in fits])}
        if self.standardised is not None:
            means = np.array([fit.standardised for fit in fits])
            between = np.cov(means.reshape(len(fits), -1), rowvar=False)
            within = np.array([fit.standardised_covariance for fit in fits]).mean(axis=0)
            pooled["standardised"] = means.mean(axis=0)
            pooled["standardised_covariance"] = within + (1 + 1 / len(fits)) * between
        return pooled

    def description(self) -> str:
        """The model, in a sentence."""
        link = [f"{self.wording['link']} link"] if self.wording.get("link") else []
        return ", ".join([f"{self.title} of {self.outcome}", *link, *self.extras()]) + "."

    def extras(self) -> list[str]:
        """What the model has beside its terms, each in a few words."""
        roles = [f"{role} {name!r}" for role, name in self.roles.items()]
        return roles + [offset.label for offset in self.encoder.formula.offsets]

    def findings(self, record: RunRecord) -> list[str]:
        """The sentences about how well the model fits, and how it was fitted."""
        raise NotImplementedError

    def cautions(self) -> list[str]:
        """What a user must know about a fit that was still produced."""
        return cautions.of_any_regression(self) + weights.cautions(self.weighting)

    def remarks(self, record: RunRecord) -> list[str]:
        """The sentences under the coefficient table."""
        levels = ", ".join(f"{name}={level}" for name, level in self.encoder.references.items())
        sentences = [
            withheld_sentence(self.withheld),
            self.wording.get("remark", ""),
            f"Reference levels: {levels}." if levels else "",
            *knot_sentences(self.encoder),
            *weights.sentences(self.weighting),
            *tables.joint_sentences(self.joint_tests()),
            *heterogeneity_sentences(self.heterogeneity, record.n_sites),
            self._imputation_sentence(record.settings),
            *self.findings(record),
            *(f"Warning: {message}." for message in self.cautions()),
        ]
        return [sentence for sentence in sentences if sentence]

    def footnotes(self, titles: Titles) -> list[str]:
        """What the reader of a paper's table must know of its estimates."""
        treatment = self.weighting and titles.name(self.weighting["treatment"])
        notes = {
            self.wording.get("remark", ""): self.wording.get("remark"),
            f"Weighted by the propensity for {treatment}.": treatment,
            f"Pooled from {self.imputations} imputations.": self.imputations,
            "The standard errors are approximate.": self.approximate_errors,
            "An estimate is withheld where it rests on too few people.": any(
                np.isin(self.layout.names, self.withheld) & self.layout.slopes
            ),
        }
        return [note for note, applies in notes.items() if applies]

    def why_constant(self) -> str:
        """What it means that a column which was left out is a combination of no others."""
        return "is constant"

    def guessed_event_warning(self) -> str:
        return (
            f"{self.target.name!r} does not say yes or no, so {self.event!r} is taken as the "
            "event: choose it with --positive"
        )

    def infinite_warning(self) -> str:
        return (
            f"the likelihood rises without end along {listed(self.unbounded)}, as when a level "
            "has no events. Those coefficients have no finite estimate and get no standard "
            "errors: leave the columns out, or merge rare levels"
        )

    @property
    def _coding(self) -> object:
        """What two models' outcomes must share. Swapping two classes changes no likelihood."""
        return set(self.classes) if len(self.classes) == 2 else (tuple(self.classes), self.event)

    @property
    def _standard_errors(self) -> Array:
        if self.covariance is None:
            return np.full(len(self.coefficients), np.nan)
        known = self.estimated & ~np.isin(self.layout.names, self.unbounded)
        return np.where(known, np.sqrt(self.covariance.diagonal().clip(0)), np.nan)

    def _imputation_sentence(self, settings: Mapping[str, Json]) -> str:
        if not self.imputations:
            return "No value was missing, so nothing was imputed." if settings.get("impute") else ""
        gappy = [column for column in self.schema.columns if column.missing]
        text = (
            f"Pooled from {self.imputations} imputations of {sum(c.missing for c in gappy):,} "
            f"missing values in {listed([column.name for column in gappy])}."
        )
        if pooled := self.pooled():
            shares = np.nan_to_num(pooled.missing_share)
            text += (
                f" Missing values cause at most {shares.max():.0%} of a coefficient's variance "
                f"({self.layout.names[shares.argmax()]!r})."
            )
        return text


def mean_of(values: Sequence[float | None]) -> float | None:
    return None if None in values else float(np.mean(np.array(values)))
