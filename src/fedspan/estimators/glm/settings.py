"""The settings of a GLM, checked."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from fedspan.algorithms.convex.families import FAMILIES
from fedspan.algorithms.glm.estimates import COV_TYPES
from fedspan.core.checks import check_choice, check_integer, check_number
from fedspan.core.errors import SettingError
from fedspan.data.columns import find_column
from fedspan.data.encoding import Encoder
from fedspan.data.schema import Schema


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

    @classmethod
    def of(cls, parameters: Mapping[str, Any]) -> Self:
        return cls(**{f.name: parameters[f.name] for f in fields(cls) if f.name in parameters})

    @property
    def label_columns(self) -> list[str]:
        """The columns that are categories even if they hold numbers."""
        named = [self.categorical] if isinstance(self.categorical, str) else self.categorical
        return [*(() if named is None else named), *(self.reference or ())]

    @property
    def intercept(self) -> bool:
        return bool(self.fit_intercept and not self.site_effects)

    def encoder(self, schema: Schema, usual: Mapping[str, str]) -> Encoder:
        """`usual` holds reference levels for columns that `reference` does not name."""
        reference = dict(usual) | {
            find_column(schema.names, name, "the data"): level
            for name, level in (self.reference or {}).items()
        }
        return Encoder(
            schema,
            intercept=self.intercept,
            center=bool(self.fit_intercept or self.site_effects),
            reference=reference,
        )
