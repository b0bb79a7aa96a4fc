"""The settings of a Cox or mixed model, and the agreement on its terms."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

from fedspan.core.checks import check_integer
from fedspan.core.errors import DataError, SettingError
from fedspan.core.federation import Federation
from fedspan.core.scope import Parts, Scope
from fedspan.data import cells
from fedspan.data.agreement import TABLE_PARTS, agree_schema
from fedspan.data.checks.reporting import refuse_two_codings
from fedspan.data.formula import Formula, FormulaEncoder
from fedspan.data.schema import Kind
from fedspan.estimators.declared import Declared
from fedspan.estimators.formulas import FORMULA_EXCHANGES, agree_formula, formula_parts
from fedspan.estimators.glm.imputing import (
    TableImputer,
    check_imputations,
    imputation_parts,
    refuse_idle_cycles,
)
from fedspan.estimators.regression.imputations import Completed

#: Each exchange carries matrices of this many rows and columns.
MAX_COEFFICIENTS = 500


@dataclass(frozen=True)
class RegressionSettings:
    formula: str | None
    positive: Any
    categorical: Collection[str] | None
    reference: Mapping[str, Any] | None
    by_site: str | Sequence[str] | None
    impute: int
    impute_cycles: int
    max_rounds: int

    specials: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        check_integer("max_rounds", self.max_rounds)
        if not isinstance(self.reference, Mapping | None):
            raise SettingError(f"reference must map columns to levels, not be {self.reference!r}")
        name_list("categorical", self.categorical)
        check_imputations(self.impute, self.impute_cycles)
        if name_list("by_site", self.by_site) and self.impute:
            raise SettingError("by_site and impute go together only in a GLM: ask for one of them")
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
        imputing = bool(self.impute) * self.impute_cycles * MAX_COEFFICIENTS
        return 5 + FORMULA_EXCHANGES + imputing + (self.max_rounds + 6) * (self.impute or 1)

    def imputing_parts(self, imputer: type[TableImputer]) -> Parts:
        parts = imputation_parts(imputer, self.impute, self.impute_cycles)
        return {**parts, Completed: {}} if self.impute else {}

    def imputes(self, encoder: FormulaEncoder) -> bool:
        return bool(self.impute) and any(column.missing for column in encoder.schema.columns)

    def scope(self) -> Scope:
        raise NotImplementedError

    def agree(
        self, federation: Federation, kind: Kind, declared: Declared, **coding: bool
    ) -> FormulaEncoder:
        """Settle the columns and the terms. `coding` is as for `agree_formula`."""
        refuse_idle_cycles(self.impute, self.impute_cycles)
        model, named = self.model, dict(self.reference or {})
        labelled = [*name_list("categorical", self.categorical), *named, *model.categorical]
        labelled += declared.orders
        schema = agree_schema(federation, model.target_kind(kind), labelled)
        refuse_two_codings(federation)
        reference = declared.first_levels(schema) | {n: cells.label(v) for n, v in named.items()}
        encoder = agree_formula(federation, model, schema, reference=reference, **coding)
        if len(encoder.features) > MAX_COEFFICIENTS:
            raise DataError(
                f"the model has {len(encoder.features):,} coefficients, and the limit is "
                f"{MAX_COEFFICIENTS}: use fewer columns, or group rare levels"
            )
        return encoder


def name_list(setting: str, value: Any) -> list[str]:
    """A setting that is None, one name or several, as a list."""
    listing = [value] if isinstance(value, str) else () if value is None else value
    if not (isinstance(listing, Collection) and all(isinstance(name, str) for name in listing)):
        raise SettingError(f"{setting} takes column names, not {value!r}")
    return list(listing)
