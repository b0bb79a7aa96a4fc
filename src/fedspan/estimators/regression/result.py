"""What the run of a Cox or mixed model stores, its tables, and its cautions."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd

from fedspan.algorithms.collinear import partners
from fedspan.algorithms.heterogeneity import Heterogeneity
from fedspan.algorithms.imputation.rubin import Pooled
from fedspan.core.errors import FedspanWarning, SettingError, listed
from fedspan.core.types import Array
from fedspan.data.formula import FormulaEncoder
from fedspan.data.reading import RowNamer
from fedspan.data.schema import Column, Schema
from fedspan.estimators import by_site, coefficients
from fedspan.estimators.base import empty_sites_warning
from fedspan.estimators.imputed import imputation_cautions, imputation_sentence
from fedspan.estimators.knots import knot_sentences
from fedspan.estimators.nesting import Likelihood
from fedspan.estimators.results import Fitted

#: Once the likelihood has converged, a standardised coefficient that moves this far is infinite.
STILL_MOVING = 0.01


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedRegression(Fitted):
    """The stored result that the Cox and mixed models have in common."""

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
    #: How many fits were pooled, and the covariance of their estimates.
    imputations: int = 0
    between: Array | None = None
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
        is_computed = self.encoder.computed_target is not None
        plain = self.event is None or (is_computed and self.event == "1")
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
                test = pooled.joint_test if (pooled := self._pooled(freedom)) else None
                tests.append(
                    coefficients.joint_tests(estimates, covariance, {term: places}, freedom, test)
                )
        return pd.concat(tests) if tests else coefficients.joint_tests(estimates, None, {})

    def likelihood(self) -> Likelihood:
        """What a likelihood-ratio test compares."""
        if self.log_likelihood is None:
            raise SettingError("a likelihood-ratio test does not hold for a model with imputations")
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

    def averaged(self, fits: Sequence[Self]) -> dict[str, Any]:
        """The fields that only this kind of model has, pooled from imputations."""
        raise NotImplementedError

    def description(self) -> str:
        """The model, in a sentence."""
        raise NotImplementedError

    def findings(self) -> list[str]:
        """The sentences about the fit that only this kind of model has."""
        raise NotImplementedError

    def cautions(self) -> list[str]:
        found = [empty_sites_warning(self.empty_sites)] if self.empty_sites else []
        if self.event_guessed:
            found.append(
                f"{self.target.name!r} does not say yes or no, so {self.event!r} is taken as the "
                "event: choose it with --positive"
            )
        if self.imputations:
            found += imputation_cautions(self.encoder)
        if self.collinear:
            constant = self._constant_column_reason
            causes = "; ".join(
                f"{name!r} {f'is a combination of {listed(others)}' if others else constant}"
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
        imputed = self.schema, self.imputations, self._pooled(None), self.encoder.feature_names
        return [
            *[f"Reference levels: {references}."] * bool(references),
            *knot_sentences(self.encoder),
            *coefficients.joint_sentences(self.joint_tests()),
            *([imputation_sentence(*imputed)] if self.imputations else []),
            *self.findings(),
            *by_site.heterogeneity_sentences(self.heterogeneity, n_sites),
            *(f"Warning: {message}." for message in self.cautions()),
        ]

    def encode(
        self, frame: pd.DataFrame, describe_row: RowNamer, where: str
    ) -> tuple[Array, Array]:
        """New rows, centred in their own units, and their offsets: NaN for a row with a gap."""
        gaps = self.encoder.incomplete(frame, where)
        rows = np.flatnonzero(~gaps)
        if gaps.any():
            message = f"{gaps.sum():,} of {len(frame):,} rows lack a value, and get no prediction"
            warnings.warn(message, FedspanWarning, stacklevel=4)
        arguments = frame.iloc[rows], lambda row: describe_row(int(rows[row])), where
        X, offset = np.zeros((len(frame), len(self.coefficients))), np.full(len(frame), np.nan)
        with warnings.catch_warnings():
            # The gaps that remain decide no term.
            warnings.filterwarnings("ignore", "there are missing cells", FedspanWarning)
            X[rows] = self.encoder.transform(*arguments) * self.encoder.scales
            offset[rows] = self.encoder.offset(*arguments)
        return X, offset

    def _pooled(self, complete: float | None) -> Pooled | None:
        if self.between is None:
            return None
        return Pooled(self.coefficients, self.covariance, self.between, self.imputations, complete)

    @property
    def _constant_column_reason(self) -> str:
        return "is constant"


def collinear_columns(
    encoder: FormulaEncoder, products: Array, kept: Array, typical: float
) -> dict[str, list[str]]:
    features, first = encoder.feature_names, int(encoder.intercept)
    return {
        features[j]: [features[k] for k in partners(products, kept, int(j), typical) if k >= first]
        for j in np.flatnonzero(~kept)
    }
