"""What a GLM's run stores, and its tables."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from fedspan.algorithms.glm.estimates import Estimate
from fedspan.algorithms.glm.steps import SEPARATION_SIGN
from fedspan.algorithms.heterogeneity import Heterogeneity
from fedspan.algorithms.imputation.rubin import Pooled
from fedspan.core.errors import SettingError
from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Array
from fedspan.data.encoding import Encoder
from fedspan.data.formula import FormulaEncoder
from fedspan.data.schema import Column, Schema
from fedspan.estimators.by_site import SiteEstimates
from fedspan.estimators.coefficients import coefficient_table, joint_tests
from fedspan.estimators.glm.settings import GLMSettings
from fedspan.estimators.nesting import Likelihood
from fedspan.estimators.validation import Validated


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedGLM(Estimate, Validated):
    schema: Schema
    #: The labels coded 0 and 1; empty for a numeric outcome.
    classes: tuple[str, ...]
    solver: str
    empty_sites: tuple[str, ...]
    #: The sites whose effect is infinite, as far as they may be named, and how many there are.
    one_outcome: dict[str, bool]
    one_outcome_sites: int = 0
    per_site: list[str]
    #: Whether X had column names.
    named: bool = False
    #: The columns that held the weight, offset, exposure and cluster.
    roles: dict[str, str] = field(default_factory=dict)
    formula_encoder: FormulaEncoder | None = None
    #: Whether the order of the outcome's own type chose the event.
    ordered_classes: bool = False
    by_site: SiteEstimates = field(default_factory=dict)
    heterogeneity: dict[str, Heterogeneity] = field(default_factory=dict)

    @property
    def target(self) -> Column:
        target = (self.formula_encoder or self.schema).target
        assert target is not None
        return target

    @property
    def pooled(self) -> Pooled | None:
        """The imputations' estimates, pooled."""
        if self.between is None or self.covariance is None:
            return None
        spread = self.covariance, self.between, self.imputations
        return Pooled(self.coefficients, *spread, self.degrees_of_freedom)

    @property
    def statistic(self) -> str:
        return "z" if self.degrees_of_freedom is None and not self.imputations else "t"

    @property
    def reference_levels(self) -> dict[str, str]:
        """The level that each categorical column's coefficients compare with."""
        if self.formula_encoder:
            return self.formula_encoder.references
        terms = set(self.terms)
        levels = ((column.name, level) for column in self.schema.columns for level in column.levels)
        return {name: level for name, level in levels if f"{name}={level}" not in terms}

    def encoder(self, settings: GLMSettings) -> Encoder | FormulaEncoder:
        return self.formula_encoder or settings.encoder(self.schema, self.reference_levels)

    def joint_tests(self, settings: GLMSettings) -> pd.DataFrame:
        estimates = np.where(self.estimated, self.coefficients, np.nan)
        terms, pooled = self.encoder(settings).terms, self.pooled
        test = pooled.joint_test if pooled else None
        return joint_tests(estimates, self.covariance, terms, self.degrees_of_freedom, test)

    def likelihood(self, settings: GLMSettings) -> Likelihood:
        obstacles = {
            "a penalty": settings.alpha,
            "imputations": self.imputations,
            "robust or clustered errors": settings.cov_type != "classical"
            or "cluster" in self.roles,
            "an exact fit": not self.dispersion or self.log_likelihood is None,
        }
        if found := [name for name, holds in obstacles.items() if holds]:
            raise SettingError(f"a likelihood-ratio test does not hold for a model with {found[0]}")
        assert self.dispersion and self.log_likelihood is not None
        offsets = settings.parsed.offsets if settings.parsed else []
        return Likelihood(
            setup={
                "family": settings.family,
                "outcome": (self.target.name, set(self.classes)),
                "weights or offsets": (self.roles, {offset.label for offset in offsets}),
            },
            columns=(self.target, *self.schema.columns),
            rows=self.n_obs,
            terms=(
                *["intercept"] * settings.centred,
                *["site effects"] * settings.site_effects,
                *self.encoder(settings).terms,
            ),
            parameters=self.n_obs - self.df_resid,
            # Each negative binomial has a θ of its own, so their deviances do not compare.
            deviance=self.deviance if self.negbin_alpha is None else -2 * self.log_likelihood,
            dispersion=self.dispersion,
        )

    def table(self, level: float = 0.95) -> pd.DataFrame:
        estimates = np.where(self.estimated, self.coefficients, np.nan)
        errors = np.full(len(estimates), np.nan)
        if self.covariance is not None:
            errors = np.sqrt(np.maximum(self.covariance.diagonal(), 0))
        index = pd.Index(self.terms, name="term")
        freedom = self.pooled.freedom if self.pooled else self.degrees_of_freedom
        return coefficient_table(index, estimates, errors, level, freedom, bool(self.ratio))


def site_table(record: RunRecord, level: float = 0.95) -> pd.DataFrame:
    """The intercepts of those sites whose private state the record holds."""
    fit, private = FittedGLM.of(record), record.private
    effects = centred_effects(record, fit.shift) - fit.centers @ fit.coefficients
    errors = np.full(len(effects), np.nan)
    if "variance" in private.values:
        errors = np.sqrt(np.where(np.isfinite(effects), private.values["variance"].clip(0), np.nan))
    index = pd.Index(private.names, name="site")
    return coefficient_table(index, effects, errors, level, fit.degrees_of_freedom, bool(fit.ratio))


def centred_effects(record: RunRecord, shift: float) -> Array:
    """Each site's predictor at the pooled mean row: infinite if it has one outcome only."""
    values = record.private.values
    if "effect" not in values:
        return np.full(len(record.private.names), np.nan)
    effects = np.where(values["weighed"], values["effect"] + shift, np.nan)
    return np.where(
        values[SEPARATION_SIGN] != 0, np.copysign(np.inf, values[SEPARATION_SIGN]), effects
    )
