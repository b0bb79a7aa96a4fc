"""The arms of a treatment and any subgroups: in the plan, and in a site's prepared rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from fedspan.core.cohort import Cohort
from fedspan.core.errors import SettingError
from fedspan.core.rows import Design, Imputed, Levels, Prepared
from fedspan.core.types import Array
from fedspan.data.columns import find_column, match_column
from fedspan.data.derive import Derived
from fedspan.data.expressions import tolerates_gaps
from fedspan.data.formula import EVERY_COLUMN, Formula, FormulaEncoder
from fedspan.data.formula.grammar import Factor
from fedspan.regression.formulas import parsed, with_terms
from fedspan.regression.model import Model
from fedspan.regression.reader import RowReader

MAX_GROUPS = 12
#: The level of the people who lack a subgroup's value.
MISSING = "(missing)"


@dataclass(frozen=True)
class Arms:
    """A treatment's column and the subgroups, each as a term of a formula.

    People who lack a subgroup's value stay in every model. In that subgroup's model they are a
    level of their own, marked by its flag, such as `is.na(sex)`.

    It adds these arrays to a regression's rows:

        "cells 0"      each row's arm
        "cells 1" ...  its arm within each subgroup's level
        "subgroup X"   the columns that the subgroups' models add to X
        "changes"      (rows, arms, columns): how X would change if the row were in each arm
    """

    treatment: str
    subgroups: tuple[str, ...] = ()
    #: For each subgroup its flag, or "" if the main model needs its columns anyway.
    flags: tuple[str, ...] = ()

    @classmethod
    def of(cls, formula: Formula, effect: str, subgroups: Sequence[str]) -> Self:
        arms = cls(as_term(formula, f"`{effect}`"), tuple(as_term(formula, s) for s in subgroups))
        if len(set(arms.factors)) < len(arms.factors):
            raise SettingError("subgroups names a column twice, or names the treatment")
        return replace(arms, flags=tuple(_flag(formula, each) for each in arms.subgroups))

    @property
    def factors(self) -> list[Factor]:
        return [_factor(term) for term in (self.treatment, *self.subgroups)]

    def cells(self, encoder: FormulaEncoder) -> tuple[int, ...]:
        """How many there are in each set of cells."""
        arms = len(encoder.groups(self.factors[0]))
        return arms, *(arms * len(self.levels(encoder, each)) for each in self.subgroups)

    def levels(self, encoder: FormulaEncoder, subgroup: str) -> dict[str, dict[str, float]]:
        """A subgroup's `FormulaEncoder.groups`, and last any people who lack its value."""
        flag = self._raised_flag(encoder, subgroup)
        return encoder.groups(_factor(subgroup)) | (
            {MISSING: {_factor(flag).label: 1.0}} if flag else {}
        )

    def _raised_flag(self, encoder: FormulaEncoder, subgroup: str) -> str:
        """The subgroup's flag, if anyone lacks its value."""
        flag = self.flags[self.subgroups.index(subgroup)]
        return flag if flag and encoder.schema.by_name[_factor(flag).label].mean else ""

    def _lacking(self, encoder: FormulaEncoder, subgroup: str, frame: pd.DataFrame) -> Array:
        flag = self._raised_flag(encoder, subgroup)
        return frame[_factor(flag).label].to_numpy(bool) if flag else np.zeros(len(frame), bool)

    def unknown(self, widest: FormulaEncoder, frame: pd.DataFrame) -> Array:
        """A mask of the cells of the widest design that a missing value leaves unknown."""
        mask = np.zeros((len(frame), len(widest.features)), bool)
        for subgroup in self.subgroups:
            own, arm = widest.label(_factor(subgroup)), widest.label(self.factors[0])
            places = [feature.column in (own, f"{arm}:{own}") for feature in widest.features]
            mask |= np.outer(self._lacking(widest, subgroup, frame), places)
        return mask

    def interactions(self, terms: Iterable[str]) -> list[str]:
        return [f"{self.treatment} * {term}" for term in terms if term]

    def encoder(self, own: FormulaEncoder, subgroups: Sequence[str]) -> FormulaEncoder:
        """The encoder with these subgroups' terms, which mark groups and so need no scaling."""
        moments = dict(zip(own.feature_names[own.intercept :], own.moments, strict=True))
        flags = [self._raised_flag(own, subgroup) for subgroup in subgroups]
        formula = with_terms(own.formula, self.interactions([*subgroups, *flags]))
        wider = replace(own, formula=formula, moments=())
        names = wider.feature_names[own.intercept :]
        return replace(wider, moments=tuple(moments.get(name, (0.0, 1.0)) for name in names))

    def added_columns(self, own: FormulaEncoder) -> list[str]:
        names = self.encoder(own, self.subgroups).feature_names
        return [name for name in names if name not in own.feature_names]

    def is_main_effect(self, encoder: FormulaEncoder) -> bool:
        """Whether the treatment is a term by itself, and part of no other."""
        formula, treatment = encoder.formula, self.factors[0]
        if formula.text == EVERY_COLUMN:
            return True
        own = [
            term
            for term in formula.over(encoder.schema.names).terms
            if any(match_column(factor.columns, treatment.columns[0]) for factor in term)
        ]
        return len(own) == 1 and len(own[0]) == 1 and own[0][0].column is not None

    def check_derived(self, derived: Derived, columns: Iterable[str]) -> None:
        """Raise if one of the model's columns would not follow the treatment into another arm."""
        name = self.factors[0].columns[0]
        for column in columns:
            if derived.follows(column, name):
                raise SettingError(
                    f"{column!r} is derived from {name!r}, and effect would hold it fixed while "
                    f"{name!r} changes. Write an interaction in the formula, as in {name} * age, "
                    f"and a reference level as C({name}, ref=...). To compare recoded arms, "
                    "derive them under a name, and give that as effect"
                )

    def check(self, reader: RowReader) -> None:
        """Raise unless the model can compare these groups."""
        encoder, (treatment, *subgroups) = reader.encoder, self.factors
        name = treatment.columns[0]
        if not (encoder.formula.dotted or match_column(encoder.formula.columns, name)):
            raise SettingError(f"effect is {name!r}, which must be a term of the model too")
        for factor in self.factors:
            for column in factor.columns:
                find_column(encoder.schema.names, column, "the model")
            if not 2 <= len(encoder.groups(factor)) <= MAX_GROUPS:
                raise SettingError(
                    f"{factor.label!r} must make 2 to {MAX_GROUPS} groups to be compared: list a "
                    "column of codes in categorical. A subgroup may be a condition, such as "
                    "I(age > 65), and a dose has a dose-response curve"
                )
        if encoder.schema.by_name[encoder.label(treatment)].missing:
            raise SettingError(
                f"effect needs every row's {name!r}: leave out the others with where"
            )
        if (subgroups or not standardises(reader.model)) and not self.is_main_effect(encoder):
            why = "subgroups adds the interactions itself" if subgroups else "it has no one effect"
            raise SettingError(
                f"{name!r} must be a plain term, and part of no other, or {why}: take it out of "
                "the other terms, and list those in subgroups"
            )

    def add(
        self, reader: RowReader, cohort: Cohort, prepared: dict[str, Prepared]
    ) -> dict[str, Prepared]:
        encoder, frame = reader.encoder, cohort.rows["X"]
        place = cohort.describe_row, cohort.describe_site()
        treatment, *subgroups = self.factors
        arm, arms = encoder.group_numbers(treatment, frame, *place), encoder.groups(treatment)
        added: dict[str, Prepared] = {"cells 0": Levels(arm, treatment.label, as_read=True)}
        for number, (text, subgroup) in enumerate(zip(self.subgroups, subgroups, strict=True), 1):
            level = encoder.group_numbers(subgroup, frame, *place)
            level[self._lacking(encoder, text, frame)] = len(encoder.groups(subgroup))
            cells = len(arms) * level + arm
            added[f"cells {number}"] = Levels(cells, f"{treatment.label} by {subgroup.label}")
        if subgroups:
            widest, names = self.encoder(encoder, self.subgroups), self.added_columns(encoder)
            X = np.where(self.unknown(widest, frame), 0, widest.transform(frame, *place))
            added["subgroup X"] = Design(X[:, list(map(widest.feature_names.index, names))], names)
        if standardises(reader.model):
            column = encoder.schema.by_name[encoder.label(treatment)]
            name = find_column(frame.columns, column.name, place[1])
            values = arms if column.kind == "category" else map(float, arms)
            designs = [reader._design(frame.assign(**{name: value}), *place) for value in values]
            each: Array = np.stack([design.values for design in designs], axis=1)
            added["changes"] = Imputed(each - each[np.arange(len(arm)), arm, None])
        return prepared | added


def standardises(model: Model) -> bool:
    """Whether the model predicts an outcome for each row, under any treatment."""
    has_level = not model.own_baseline or model.site_parameters > 0
    has_level |= any(each.threshold for each in model.predictors)
    return has_level and not model.random_slopes


def as_term(formula: Formula, text: str) -> str:
    """A term as it can be added to the formula. A plain column is coded as it is there."""
    factor = _factor(text)
    plain = [f for f in formula.factors if f.column and f.kind in ("value", "category")]
    for own in plain if factor.kind == "value" and factor.column else ():
        if match_column(own.columns, factor.columns[0]):
            reference = "" if own.reference is None else f", ref={own.reference!r}"
            return f"`{own.column}`" if own.kind == "value" else f"C(`{own.column}`{reference})"
    return text


def _flag(formula: Formula, subgroup: str) -> str:
    factor = _factor(subgroup)
    needed = [n for f in formula.factors if not tolerates_gaps(f.expression) for n in f.columns]
    if formula.dotted or all(match_column(needed, name) for name in factor.columns):
        return ""
    value = subgroup.strip().removeprefix("I")
    if factor.column is not None:
        value = factor.derived.get(factor.column, f"`{factor.column}`")
    return f"is.na({value})"


def _factor(text: str) -> Factor:
    formula = parsed(text)
    if formula.outcome or len(formula.terms) != 1 or len(formula.factors) != 1:
        raise SettingError(f"a subgroup is one column or condition, unlike {text!r}")
    return formula.factors[0]
