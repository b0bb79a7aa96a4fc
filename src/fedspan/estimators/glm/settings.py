"""The settings of a GLM, checked."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from fedspan.algorithms.convex import families
from fedspan.algorithms.glm.estimates import COV_TYPES
from fedspan.algorithms.glm.negbin import NegativeBinomial
from fedspan.core.checks import check_choice, check_integer, check_number
from fedspan.core.errors import SettingError
from fedspan.data.columns import find_column
from fedspan.data.encoding import Encoder
from fedspan.data.formula import Formula
from fedspan.data.schema import Schema
from fedspan.estimators.glm.imputing import USUAL_CYCLES, check_imputations, refuse_idle_cycles
from fedspan.estimators.glm.validating import check_validate

FAMILIES = families.FAMILIES | {"negbin": NegativeBinomial}


@dataclass(frozen=True)
class GLMSettings:
    family: str
    alpha: float
    l1_ratio: float
    fit_intercept: bool
    categorical: Collection[str] | None
    reference: Mapping[str, str] | None
    site_effects: bool
    cov_type: str
    solver: str
    tol: float | None
    max_rounds: int | None
    formula: str | None = None
    positive: Any = None
    by_site: str | Sequence[str] | None = None
    impute: int = 0
    impute_cycles: int = USUAL_CYCLES
    validate: str | None = None

    def __post_init__(self) -> None:
        check_choice("family", self.family, FAMILIES)
        check_number("alpha", self.alpha, minimum=0)
        check_number("l1_ratio", self.l1_ratio, minimum=0, maximum=1)
        check_choice("cov_type", self.cov_type, COV_TYPES)
        check_choice("solver", self.solver, ("auto", "fedsplit", "newton"))
        if self.tol is not None:
            check_number("tol", self.tol, above=0, below=1)
        if self.max_rounds is not None:
            check_integer("max_rounds", self.max_rounds)
        for name in ("fit_intercept", "site_effects"):
            if not isinstance(value := getattr(self, name), bool | np.bool_):
                raise SettingError(f"{name} must be True or False, not {value!r}")
        if not isinstance(self.reference, Mapping | None):
            raise SettingError(f"reference must map columns to levels, not be {self.reference!r}")
        if not isinstance(self.categorical, Collection | None):
            raise SettingError(f"categorical must list columns, not be {self.categorical!r}")
        if odd := [name for name in self.label_columns if not isinstance(name, str)]:
            raise SettingError(
                f"categorical and reference take column names, not {odd[0]!r}; an array's columns "
                "are called x0, x1 and so on"
            )
        self._check_combinations()
        check_validate(self.validate, self.site_effects, self.impute)

    def _check_combinations(self) -> None:
        if self.positive is not None and self.family != "binomial":
            raise SettingError(
                f"positive names a binomial model's event, and this is {self.family}"
            )
        if not isinstance(self.by_site, Sequence | None) or not all(
            isinstance(term, str) for term in self.by_site or ()
        ):
            raise SettingError(
                f"by_site takes a term's name or a list of them, not {self.by_site!r}"
            )
        check_imputations(self.impute, self.impute_cycles)
        if self.needs_matrices and self.alpha:
            raise SettingError(f"{self.needs_matrices} cannot be combined with a penalty (alpha)")
        if self.solver == "fedsplit" and (self.family == "negbin" or self.impute):
            raise SettingError("negbin and impute need the solver newton, not fedsplit")

    def refuse_idle(self, clustered: bool) -> None:
        """Refuse to fit with a setting that would have no effect. A saved run may hold one."""
        refuse_idle_cycles(self.impute, self.impute_cycles)
        if self.l1_ratio and not self.alpha:
            raise SettingError(
                "l1_ratio chooses the kind of penalty: set alpha above 0 to have one"
            )
        if self.alpha and (chosen := self.chosen_errors(clustered)):
            raise SettingError(
                f"{chosen} chooses the standard errors, and a fit with a penalty (alpha) has none"
            )

    def chosen_errors(self, clustered: bool) -> str | None:
        """The name of the setting that asks for robust or clustered errors, if one does."""
        if clustered:
            return "cluster"
        return None if self.cov_type == "classical" else "cov_type"

    @classmethod
    def of(cls, parameters: Mapping[str, Any]) -> Self:
        return cls(**{f.name: parameters[f.name] for f in fields(cls) if f.name in parameters})

    @property
    def label_columns(self) -> list[str]:
        """The columns that are categories even if they hold numbers."""
        named = [self.categorical] if isinstance(self.categorical, str) else self.categorical
        return [
            *(() if named is None else named),
            *(self.reference or ()),
            *(self.parsed.categorical if self.parsed else ()),
        ]

    @cached_property
    def parsed(self) -> Formula | None:
        return None if self.formula is None else Formula(self.formula)

    @property
    def needs_matrices(self) -> str | None:
        """The name of a given setting that needs the unpenalised Hessian, if there is one."""
        wanted = {"negbin": self.family == "negbin", "impute": self.impute, "by_site": self.by_site}
        return next((name for name, given in wanted.items() if given), None)

    @property
    def centred(self) -> bool:
        """Whether the model has an intercept, or one for each site."""
        own = self.fit_intercept and (self.parsed is None or self.parsed.intercept)
        return bool(own or self.site_effects)

    @property
    def intercept(self) -> bool:
        return self.centred and not self.site_effects

    def references(self, schema: Schema, usual: Mapping[str, str]) -> dict[str, str]:
        """The reference level by column: from `reference`, or else from `usual`."""
        return dict(usual) | {
            find_column(schema.names, name, "the data"): level
            for name, level in (self.reference or {}).items()
        }

    def encoder(self, schema: Schema, usual: Mapping[str, str]) -> Encoder:
        """The encoder of a model without a formula. Gaps get no flags: none reach the model."""
        schema = replace(schema, columns=tuple(replace(c, missing=0) for c in schema.columns))
        return Encoder(
            schema, self.intercept, self.centred, reference=self.references(schema, usual)
        )
