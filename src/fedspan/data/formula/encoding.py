"""From a table to the matrix that a formula describes, the same way at every site."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, reduce
from itertools import product
from math import prod
from typing import Self

import numpy as np
import pandas as pd

from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError, SettingError
from fedspan.core.host import COHORT_BYTES
from fedspan.core.rows import Design, Prepared
from fedspan.core.types import Array, Json
from fedspan.data import cells
from fedspan.data.columns import find_column, match_column
from fedspan.data.encoding import Encoder, Feature, FeatureMatrix
from fedspan.data.expressions import Expression, compares, evaluate, leaves, tolerates_gaps
from fedspan.data.formula.gaps import lacks_a_term
from fedspan.data.formula.grammar import Factor
from fedspan.data.formula.splines import spline_basis
from fedspan.data.formula.terms import Block, Formula
from fedspan.data.levels import find_levels, is_yes_no
from fedspan.data.precision import as_typed
from fedspan.data.reading import (
    MAX_MAGNITUDE,
    MIN_MAGNITUDE,
    RowNamer,
    named_columns,
    refuse_small,
    row_number,
)
from fedspan.data.schema import Column, Schema

MAX_WIDTH = 10_000
#: The formula of a model that has none. It is never expanded, so it suits very many columns.
EVERY_COLUMN = "~ ."


def names_sites(column: str, why: str, group: str = "effects") -> DataError:
    return DataError(
        f"column {column!r} names the sites, and {why}, which a secure study keeps at the sites: "
        f'leave it out, or let the plan say per_site = ["{group}"]'
    )


@dataclass(frozen=True)
class FormulaEncoder(FeatureMatrix):
    """Turns a table into the matrix of a formula's terms. A feature's `column` is its term.

    Args:
        schema: The columns that the formula reads, as the table has them.
        intercept: Begin with a column of ones.
        center: Centre the columns. They are then coded as beside an intercept, even without one.
        reference: Reference levels of the columns whose level the formula does not name.
        knots: By a spline's label, its knots from the lower boundary to the upper.
        moments: The pooled mean and deviation of each column after the intercept.
        measured: False while `moments` are only a guess at the means.
        computed_target: The pooled facts of an outcome that the formula computes.
    """

    formula: Formula
    schema: Schema
    intercept: bool = True
    center: bool = True
    scale: bool = True
    reference: Mapping[str, str] = field(default_factory=dict)
    knots: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    moments: tuple[tuple[float, float], ...] = ()
    computed_target: Column | None = None
    measured: bool = True

    @property
    def target(self) -> Column | None:
        """The outcome as the model sees it: see `outcome`."""
        return self.computed_target or self.schema.target

    @cached_property
    def features(self) -> list[Feature]:
        widths = (prod(len(self._names(*coded)) for coded in block) for _, block in self._blocks)
        if (width := sum(widths)) > MAX_WIDTH and self.formula.text != EVERY_COLUMN:
            raise DataError(f"the formula makes {width:,} columns, and the limit is {MAX_WIDTH:,}")
        named = [
            (":".join(reversed(names)), term)
            for term, block in self._blocks
            # As in R, the first factor varies fastest.
            for names in product(*(self._names(*coded) for coded in reversed(block)))
        ]
        if twice := [name for name, n in Counter(name for name, _ in named).items() if n > 1]:
            raise SettingError(f"the formula gives the column {twice[0]!r} twice")
        return [Feature("intercept", None)] * self.intercept + [
            Feature(name, term, self.center * mean, (self.scale and deviation) or 1.0)
            for (name, term), (mean, deviation) in zip(
                named, self.moments or [(0.0, 1.0)] * len(named), strict=True
            )
        ]

    @property
    def site_terms(self) -> list[str]:
        """The terms that have no columns, since they name the sites; see `Column.sites`."""
        kept = dict(self._blocks)
        return [term for term in dict(self._written_blocks) if term not in kept]

    @property
    def references(self) -> dict[str, str]:
        """The level that each category's coefficients compare with."""
        compared = (factor for _, block in self._blocks for factor, reduced in block if reduced)
        return {
            column.name: column.levels[self._reference(factor)]
            for factor in compared
            if (column := self._category(factor))
        }

    @property
    def cohort_bytes(self) -> int:
        """The raw bytes of a cohort, few enough for the terms to widen it many times over."""
        if self._plain is not None:
            return self._plain.cohort_bytes
        return COHORT_BYTES * (len(self.schema.columns) + 1) // (len(self.features) + 1) + 1

    def prepare(self, cohort: Cohort) -> dict[str, Prepared]:
        matrix = self.transform(cohort.rows["X"], cohort.describe_row, cohort.describe_site())
        return {"X": Design(matrix, self.feature_names)}

    def transform(
        self,
        frame: pd.DataFrame,
        describe_row: RowNamer = row_number,
        where: str = "X",
        checked: bool = True,
    ) -> Array:
        """Encode a frame that has the schema's columns, in any order and among any others.

        A value such as log(-1) is refused or, if not `checked`, left as NaN or infinity.
        """
        if self._plain is not None:
            return self._plain.transform(frame, describe_row, where)
        table = _Table(self.schema, frame, describe_row, where, checked)
        factors = dict.fromkeys(factor for _, block in self._blocks for factor, _ in block)
        values = {factor: self._values(factor, table) for factor in factors}
        matrix = np.empty((len(frame), len(self.features)))
        matrix[:, : self.intercept] = 1
        place = int(self.intercept)
        for term, block in self._blocks:
            parts = (
                np.delete(values[factor], self._reference(factor), 1) if reduced else values[factor]
                for factor, reduced in block
            )
            with np.errstate(over="ignore", invalid="ignore"):
                columns = reduce(_interact, parts)
            if len(block) > 1 or block[0][0].width > 1:
                table.check(columns, term)
            matrix[:, place : (place := place + columns.shape[1])] = columns
        matrix -= self.centers
        matrix /= self.scales
        return matrix

    def incomplete(self, frame: pd.DataFrame, where: str = "X") -> Array:
        """A mask of the rows that get no prediction, since a gap leaves a term with no value."""
        return lacks_a_term(self.formula, named_columns(frame, self.schema.names, where))

    def offset(
        self,
        frame: pd.DataFrame,
        describe_row: RowNamer = row_number,
        where: str = "X",
        checked: bool = True,
    ) -> Array:
        """For each row, the sum of the formula's offsets. `checked` is as for `transform`."""
        if not self.formula.offsets:
            return np.zeros(len(frame))
        table = _Table(self.schema, frame, describe_row, where, checked)
        return np.asarray(sum(map(table.compute, self.formula.offsets), np.zeros(len(frame))))

    def arguments(
        self, factors: list[Factor], frame: pd.DataFrame, describe_row: RowNamer, where: str
    ) -> Array:
        """The argument of each spline, such as log(x) in ns(log(x), 3), as a column."""
        table = _Table(self.schema, frame, describe_row, where)
        return np.column_stack([table.compute(factor) for factor in factors])

    def outcome(self, column: pd.Series, describe_row: RowNamer = row_number) -> pd.Series:
        """The target's column as it is, or what the formula computes from it."""
        if not self.formula.computes_outcome:
            return column
        assert self.schema.target is not None
        factor = self.formula.outcome[-1]
        target = replace(self.schema.target, name=self.formula.target or "")
        schema = replace(self.schema, columns=(target,), target=None)
        table = _Table(schema, column.to_frame(target.name), describe_row, "y")
        return pd.Series(table.compute(factor), name=factor.label)

    def label(self, factor: Factor) -> str:
        return column.name if (column := self._column(factor)) else factor.label

    def groups(self, factor: Factor) -> dict[str, dict[str, float]]:
        """The groups that a factor makes, from the reference, each with its columns' values.

        A number makes groups only if it has two codes, such as 0 and 1.
        """
        label, first = self.label(factor), self._reference(factor)
        if levels := self._levels(factor):
            return {level: {f"{label}={level}": 1.0} for level in (levels[first], *levels)}
        column = self._column(factor)
        return {code: {label: float(code)} for code in column.two_codes} if column else {}

    def group_numbers(
        self, factor: Factor, frame: pd.DataFrame, describe_row: RowNamer, where: str
    ) -> Array:
        """Each row's place among the factor's `groups`."""
        values = self._values(factor, _Table(self.schema, frame, describe_row, where))
        groups = list(self.groups(factor))
        if levels := self._levels(factor):
            return np.asarray(np.array(list(map(groups.index, levels)))[values.argmax(axis=1)])
        return np.asarray(values[:, 0] > float(groups[0]) + 0.5, np.intp)

    def narrowed(self) -> Self:
        """The encoder whose schema has only the columns that its formula reads."""
        names = self.formula.columns
        read = tuple(c for c in self.schema.columns if match_column(names, c.name))
        if self.formula.dotted or len(read) == len(self.schema.columns):
            return self
        return replace(self, schema=replace(self.schema, columns=read))

    def schema_moments(self) -> tuple[tuple[float, float], ...] | None:
        """Each column's mean and deviation from the schema, or None if a column is computed."""
        moments: list[tuple[float, float]] = []
        for _, ((factor, reduced), *others) in self._blocks:
            if others or (column := self._column(factor)) is None:
                return None
            if column.kind == "number":
                moments.append((column.mean, column.scale))
                continue
            shares = np.array(column.counts) / sum(column.counts)
            shares = np.delete(shares, self._reference(factor)) if reduced else shares
            moments += [(share, (share * (1 - share)) ** 0.5) for share in shares.tolist()]
        return tuple(moments)

    @cached_property
    def screened_features(self) -> list[int]:
        """The positions of the features that a site can compute alone, and so has screened.

        The others depend on knots, a pooled scale or the filling in of missing values.
        """

        def is_own(factor: Factor) -> bool:
            is_scaled = any(leaf[0] == "scale" for leaf in leaves(factor.expression))
            is_complete = not any(_find(self.schema, name).missing for name in factor.columns)
            return factor.kind in ("value", "category") and is_complete and not is_scaled

        own = {term for term, block in self._blocks if all(is_own(factor) for factor, _ in block)}
        return [j for j, each in enumerate(self.features) if not each.column or each.column in own]

    def with_moments(self, means: Array, deviations: Array) -> Self:
        """The encoder whose columns, after any intercept, have these pooled moments."""
        names, sizes = self.feature_names[self.intercept :], np.hypot(means, deviations)
        for name, size in zip(names, sizes, strict=True):
            if 0 < size < MIN_MAGNITUDE:
                refuse_small(name)
        moments = tuple(zip(means.tolist(), deviations.tolist(), strict=True))
        return replace(self, moments=moments, measured=True)

    def typical_row(self) -> pd.DataFrame:
        """One row, with each number at its mean and each category at its commonest level."""
        return pd.DataFrame({c.name: _typical(c) for c in self.schema.columns}, index=[0])

    def to_json(self) -> Json:
        plain = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return plain | {
            "formula": {"text": self.formula.text, "specials": self.formula.specials},
            "schema": self.schema.to_json(),
            "computed_target": self.computed_target and asdict(self.computed_target),
        }

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        computed = stored["computed_target"]
        return cls(
            **stored
            | {
                "formula": Formula(stored["formula"]["text"], tuple(stored["formula"]["specials"])),
                "schema": Schema.from_json(stored["schema"]),
                "knots": {label: tuple(knots) for label, knots in stored["knots"].items()},
                "moments": tuple(map(tuple, stored["moments"])),
                "computed_target": computed and Column.from_json(computed),
            }
        )

    @cached_property
    def _plain(self) -> Encoder | None:
        """The faster `Encoder`, where the terms are the table's columns as they stand."""
        factors = [coded for _, block in self._blocks for coded in block]
        columns = [self._column(factor) for factor, _ in factors]
        in_full = any(self._levels(factor) and not reduced for factor, reduced in factors)
        if in_full or len(factors) > len(self._blocks) or columns != list(self.schema.columns):
            return None
        # No gap is flagged: the rows that have one are dropped, or completed first.
        schema = replace(
            self.schema, columns=tuple(replace(c, missing=0) for c in self.schema.columns)
        )
        return Encoder(schema, self.intercept, reference=self.references, given=self.features)

    @cached_property
    def _blocks(self) -> list[tuple[str, Block]]:
        """Each block with the label of its term. Sites' own intercepts replace a term for them."""
        kept = []
        for term, block in self._written_blocks:
            read = (_find(self.schema, name) for factor, _ in block for name in factor.columns)
            naming = next((column for column in read if column.sites), None)
            if naming is None:
                kept.append((term, block))
            elif naming.sites != "constant" or len(block) > 1 or not self._column(block[0][0]):
                raise names_sites(naming.name, f"the term {term!r} would give estimates by site")
        return kept

    @cached_property
    def _written_blocks(self) -> list[tuple[str, Block]]:
        if self.formula.text == EVERY_COLUMN:
            return [
                (c.name, ((Factor.of_column(c.name), c.kind == "category"),))
                for c in self.schema.columns
            ]
        declared = [factor.label for factor in self.formula.factors if factor.kind == "category"]
        formula = self.formula.over([n for n in self.schema.names if not match_column(declared, n)])
        categories = [factor for factor in formula.factors if self._levels(factor)]
        blocks = formula.blocks(categories, self.intercept or self.center)
        return [
            (":".join(map(self.label, term)), block)
            for term, of_term in zip(formula.terms, blocks, strict=True)
            for block in of_term
        ]

    def _column(self, factor: Factor) -> Column | None:
        """The table's column that the factor stands for, or None if the factor is computed."""
        if factor.column is None or factor.kind not in ("value", "category"):
            return None
        return _find(self.schema, factor.column)

    def _category(self, factor: Factor) -> Column | None:
        column = self._column(factor)
        return column if column and column.kind == "category" else None

    def _levels(self, factor: Factor) -> tuple[str, ...]:
        if factor.is_condition:
            return "FALSE", "TRUE"
        return column.levels if (column := self._category(factor)) else ()

    def _reference(self, factor: Factor) -> int:
        if (column := self._category(factor)) is None:
            return 0
        level = self.reference.get(column.name) if factor.reference is None else factor.reference
        return column.reference_index(level)

    def _names(self, factor: Factor, reduced: bool) -> list[str]:
        label = self.label(factor)
        if levels := self._levels(factor):
            left_out = self._reference(factor) if reduced else None
            return [f"{label}={level}" for n, level in enumerate(levels) if n != left_out]
        if factor.kind == "value":
            return [label]
        return [f"{label}{number}" for number in range(1, factor.width + 1)]

    def _values(self, factor: Factor, table: "_Table") -> Array:
        if column := self._category(factor):
            return table.indicators(column)
        x = table.compute(factor)
        if factor.kind in ("ns", "bs"):
            return spline_basis(factor.kind, x, self.knots[factor.label])
        if factor.kind == "poly":
            with np.errstate(over="ignore"):
                return np.vander(x, factor.width + 1, increasing=True)[:, 1:]
        return np.column_stack([1 - x, x]) if factor.is_condition else x[:, None]


class _Table:
    """A frame's columns as numbers and indicators, read and filled in as `Encoder` does."""

    def __init__(
        self,
        schema: Schema,
        frame: pd.DataFrame,
        describe_row: RowNamer,
        where: str,
        checked: bool = True,
    ) -> None:
        encoder = Encoder(schema, intercept=False, center=False, scale=False, reference={})
        self._schema, self._describe_row, self._checked = schema, describe_row, checked
        self._frame = named_columns(frame, schema.names, where)
        self._matrix = encoder.transform(frame, describe_row, where)
        self._starts = encoder.starts

    def indicators(self, column: Column) -> Array:
        later = self._matrix[:, self._starts.get(column.name, 0) :][:, : len(column.levels) - 1]
        return np.column_stack([1 - later.sum(axis=1), later])

    def compute(self, factor: Factor) -> Array:
        """The factor's values. Those that a gap leaves undecided use the cell's filled-in value."""
        expression = factor.expression
        read = self._read_as_typed if compares(expression) else self._read
        values = evaluate(expression, read)
        if tolerates_gaps(expression):
            settled = evaluate(expression, lambda x: np.where(self._gaps(x), np.nan, read(x)))
            values = np.where(np.isnan(settled), values, settled)
        values = np.broadcast_to(values, len(self._matrix))
        if factor.column is None:
            self.check(values[:, None], factor.label)
        return values

    def check(self, columns: Array, label: str) -> None:
        if self._checked and (bad := ~(np.abs(columns) <= MAX_MAGNITUDE)).any():
            raise DataError(
                f"{self._describe_row(int(bad.any(axis=1).argmax()))}: {label} is undefined or "
                "too large here: correct the row, leave it out, or change the term"
            )

    def _gaps(self, leaf: Expression) -> Array:
        column = _find(self._schema, leaf[1])
        if column.kind == "number":
            return cells.is_missing(self._frame[column.name])
        return np.asarray(cells.labels(self._frame[column.name], column.levels)[0] < 0)

    def _read_as_typed(self, leaf: Expression) -> Array:
        """`_read`, but with a single-precision 0.7 as 0.7, so that it meets that cut-off."""
        values, stored = self._read(leaf), self._frame[_find(self._schema, leaf[1]).name]
        if leaf[0] != "column" or (typed := as_typed(stored)) is stored:
            return values
        return np.where(typed.isna(), values, typed)

    def _read(self, leaf: Expression) -> Array:
        column = _find(self._schema, leaf[1])
        if leaf[0] == "is":
            level = find_levels(column.levels, [leaf[2]])[0]
            return self.indicators(column)[:, level] if level >= 0 else np.zeros(len(self._matrix))
        if column.kind == "number":
            values = self._matrix[:, self._starts[column.name]]
            if leaf[0] != "scale":
                return values
            present = self._schema.rows - column.missing
            return np.asarray((values - column.mean) / column.scale * (1 - 1 / present) ** 0.5)
        numbers = column.codes or column.levels
        countable = is_yes_no(numbers) or all(map(cells.is_number, numbers))
        if leaf[0] == "scale" or not countable:
            raise DataError(f"the formula computes with {column.name!r}, which is a category")
        return np.asarray(self.indicators(column) @ [cells.meaning(x)[0] for x in numbers])


def _find(schema: Schema, name: str) -> Column:
    return schema.by_name.get(name) or schema.by_name[find_column(schema.names, name, "the data")]


def _typical(column: Column) -> object:
    if column.kind == "category":
        return column.levels[int(np.argmax(column.counts))]
    return pd.Timestamp(round(column.mean), unit="D") if column.dates else column.mean


def _interact(left: Array, right: Array) -> Array:
    products = right[:, :, None] * left[:, None, :]
    return np.asarray(products.reshape(len(left), left.shape[1] * right.shape[1]))
