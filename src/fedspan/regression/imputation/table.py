"""A regression's table as chained equations see it, and its completed copies as frames again."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Self

import numpy as np
import pandas as pd

from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError, listed
from fedspan.core.federation import Federation
from fedspan.core.loop import run
from fedspan.core.rows import Design, Grouping, Prepared
from fedspan.core.scope import Parts
from fedspan.core.types import Array, Arrays
from fedspan.data.encoding import Encoder
from fedspan.data.schema import Column, Schema
from fedspan.regression.imputation.chained import ChainedEquations
from fedspan.regression.imputation.regression import Variable
from fedspan.regression.imputation.relations import Relations, find_relations
from fedspan.regression.reader import RowReader, weights_and_clusters

#: The most coefficients in one variable's model. Each chain sends a square matrix of them.
MAX_COEFFICIENTS = 500


@dataclass(frozen=True)
class Imputer:
    """Prepares a table for imputing each variable from the others, the outcome, offset and weight.

    "X" is there for the gate: it is the table's columns, and a flag for each variable's gaps.
    """

    reader: RowReader
    chains: int
    cycles: int
    #: What the completed tables must keep to, once `impute` has found it.
    relations: Relations | None = field(default=None, kw_only=True)

    @property
    def schema(self) -> Schema:
        return self.reader.encoder.schema

    @cached_property
    def equations(self) -> ChainedEquations:
        variables = tuple(Variable(self._starts[c.name], _shares(c)) for c in self._incomplete)
        width = len(self._scales) + 1
        return ChainedEquations(variables, width, self.chains, self.cycles)

    def impute(self, federation: Federation) -> Self:
        """Have the sites draw values for their gaps, and return the imputer that reads them."""
        self._check_sizes()
        sums = self._draw(federation)
        relations = find_relations(federation, self.equations.variables, sums, len(self._scales))
        if relations is None:
            return self
        imputer = replace(self, relations=relations)
        imputer._draw(federation)
        return imputer

    def _draw(self, federation: Federation) -> Arrays:
        federation.prepare(self)
        return run(self.equations, federation, rounds=self.equations.rounds, label="Imputing").state

    def _check_sizes(self) -> None:
        for column, variable in zip(self._incomplete, self.equations.variables, strict=True):
            predictors = self.equations.width - variable.width
            if (present := self.schema.rows - column.missing) < predictors + 5:
                raise DataError(
                    f"column {column.name!r} is filled in {present:,} rows, too few to impute it "
                    f"from {predictors:,} other columns: leave it out"
                )
            if (size := predictors * variable.width) > MAX_COEFFICIENTS:
                raise DataError(
                    f"imputing {column.name!r} needs {size:,} coefficients, and the limit is "
                    f"{MAX_COEFFICIENTS}: group levels, or use fewer columns"
                )

    def prepare(self, cohort: Cohort) -> dict[str, Prepared]:
        X, weight = self._read(cohort), weights_and_clusters(cohort)["weight"].values
        y = self.reader.read_outcome(cohort.rows["y"], cohort.describe_row)
        table, gaps = self._for_drawing(cohort, *self._split(X))
        own = {"table": np.column_stack([table, y]), "gaps": gaps, "counted": weight > 0}
        return {"X": Design(X, self._encoder.feature_names)} | {
            n: Grouping(v) for n, v in own.items()
        }

    def frames(self, cohort: Cohort, first: int = 0) -> Iterator[pd.DataFrame]:
        """The cohort's features as each chain, from the `first` on, completes them."""
        X = self._read(cohort)
        table, gaps = self._split(X)
        drawn = self.equations.completed(cohort, *self._for_drawing(cohort, table, gaps))
        for filled in islice(drawn, first, None):
            if self.relations:
                filled = self.relations.complete(cohort, table, gaps, filled)
                self._refuse_broken(self.relations, cohort, filled)
            # Where nothing was drawn, standardising and undoing it must not round a cell.
            cells = np.where(filled == table, X[:, : len(self._scales)], self._undo(filled))
            yield pd.DataFrame({c.name: self._column(c, cells) for c in self.schema.columns})

    def _for_drawing(self, cohort: Cohort, table: Array, gaps: Array) -> tuple[Array, Array]:
        return self.relations.for_drawing(cohort, table, gaps) if self.relations else (table, gaps)

    def _refuse_broken(self, relations: Relations, cohort: Cohort, filled: Array) -> None:
        """Refuse a drawn level that its row's other values rule out."""
        broken = relations.broken(cohort, filled).any(axis=0)
        places = np.flatnonzero(np.array(relations.coefficients)[broken].any(axis=0))
        names = [name for place in places if (name := self._encoder.features[place].column)]
        if names:
            raise DataError(
                f"the columns {listed(list(dict.fromkeys(names)))} are collinear, and imputing "
                "their gaps would hide that: leave out the one that the others determine"
            )

    def _read(self, cohort: Cohort) -> Array:
        where = cohort.describe_site()
        return self._encoder.transform(cohort.rows["X"], cohort.describe_row, where)

    def _split(self, X: Array) -> tuple[Array, Array]:
        """The standardised table, and the gaps of the variables that are imputed."""
        flagged = [column for column in self.schema.columns if column.missing]
        flags = [len(self._scales) + flagged.index(column) for column in self._incomplete]
        return (X[:, : len(self._scales)] - self._centers) / self._scales, X[:, flags] > 0

    def _undo(self, table: Array) -> Array:
        return np.asarray(table * self._scales + self._centers)

    def _column(self, column: Column, cells: Array) -> object:
        own = cells[:, self._starts.get(column.name, 0) :]
        if column.kind == "category":
            later = np.arange(1, len(column.levels))
            return pd.Categorical.from_codes(
                (own[:, : len(later)] @ later).astype(int), column.levels
            )
        return pd.to_datetime(own[:, 0], unit="D") if column.dates else own[:, 0]

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.schema, center=False, scale=False, reference={})

    @cached_property
    def _starts(self) -> dict[str | None, int]:
        features = self._encoder.features[: len(self._scales)]
        return {f.column: place for place, f in reversed(list(enumerate(features)))}

    @cached_property
    def _incomplete(self) -> list[Column]:
        """The columns to impute: those with gaps, unless they have only one level."""
        return [
            column for column in self.schema.columns if column.missing and len(column.levels) != 1
        ]

    @cached_property
    def _centers(self) -> Array:
        return self._per_column([c.mean for c in self.schema.columns], 0.0)

    @cached_property
    def _scales(self) -> Array:
        return self._per_column([c.scale or 1.0 for c in self.schema.columns], 1.0)

    def _per_column(self, measured: list[float], indicator: float) -> Array:
        values = [indicator]
        for column, value in zip(self.schema.columns, measured, strict=True):
            values += [indicator] * (len(shares) - 1) if (shares := _shares(column)) else [value]
        return np.array(values)


def imputation_parts(chains: int, cycles: int) -> Parts:
    fixed = {"chains": chains, "cycles": cycles}
    return {Imputer: fixed, ChainedEquations: fixed, Variable: {}, Relations: {}}


def out_of_range(error: DataError) -> DataError:
    """The error for a formula's term that is undefined at an imputed value."""
    return DataError(
        f"{error.public.rpartition(':')[0]}, from an imputed value, which may lie outside its "
        "column's range: compute the term in the file, so that it is imputed on that scale"
    )


def _shares(column: Column) -> tuple[float, ...]:
    """The shares of a category's levels, or of zeros and ones; none for a measurement."""
    if column.kind == "category":
        return tuple(count / sum(column.counts) for count in column.counts)
    return (1 - column.mean, column.mean) if column.form == "binary" and column.scale else ()
