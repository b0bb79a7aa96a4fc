"""What a GLM's run stores, and its tables."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from fedspan.algorithms.glm.estimates import Estimate
from fedspan.algorithms.glm.steps import KEPT_SIGN
from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Array
from fedspan.data.schema import Column, Schema
from fedspan.estimators.coefficients import coefficient_table
from fedspan.estimators.results import Fitted


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedGLM(Estimate, Fitted):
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
    #: The columns that held the weight, offset and exposure.
    roles: dict[str, str] = field(default_factory=dict)

    @property
    def target(self) -> Column:
        assert self.schema.target is not None
        return self.schema.target

    @property
    def statistic(self) -> str:
        return "z" if self.degrees_of_freedom is None else "t"

    @property
    def reference_levels(self) -> dict[str, str]:
        """The level that each categorical column's coefficients compare with."""
        terms = set(self.terms)
        levels = ((column.name, level) for column in self.schema.columns for level in column.levels)
        return {name: level for name, level in levels if f"{name}={level}" not in terms}

    def table(self, level: float = 0.95) -> pd.DataFrame:
        estimates = np.where(self.estimated, self.coefficients, np.nan)
        errors = np.full(len(estimates), np.nan)
        if self.covariance is not None:
            errors = np.sqrt(np.maximum(self.covariance.diagonal(), 0))
        index, freedom = pd.Index(self.terms, name="term"), self.degrees_of_freedom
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
    return np.where(values[KEPT_SIGN] != 0, np.copysign(np.inf, values[KEPT_SIGN]), effects)
