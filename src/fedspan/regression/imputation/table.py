"""A regression's columns as the imputation sees them, and a copy of each site for each chain."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedspan.core import seeding
from fedspan.core.cohort import Cohort
from fedspan.core.host import Workload
from fedspan.core.rows import Design, Prepared
from fedspan.core.types import Array
from fedspan.data.columns import find_columns
from fedspan.data.encoding import Encoder
from fedspan.data.precision import with_typed_columns
from fedspan.data.schema import Column, Schema
from fedspan.regression.reader import RowReader, total_offset, weights_and_clusters
from fedspan.regression.rows import with_rows

#: The names of the first columns, which help to predict the others.
LEADING = "intercept", "the offset", "the weight"


class Variable(NamedTuple):
    """Where a column stands in the table: as one number, or as indicators of its later levels."""

    column: Column
    places: slice
    #: The pooled share of each level, or of 0 and 1. A measurement has none.
    shares: tuple[float, ...]


@dataclass(frozen=True, eq=False)
class Table(Workload):
    """Reads a site's columns in the order of imputation: complete ones, categories, numbers."""

    reader: RowReader
    chains: int

    @property
    def cohort_bytes(self) -> int:
        return self.reader.cohort_bytes // self.chains

    @property
    def schema(self) -> Schema:
        return self.reader.encoder.schema

    @cached_property
    def variables(self) -> list[Variable]:
        columns = sorted(self.schema.columns, key=lambda c: (_has_gaps(c), not _shares(c)))
        widths = [len(_shares(column)) - 1 if _shares(column) else 1 for column in columns]
        starts = accumulate(widths, initial=len(LEADING))
        return [
            Variable(column, slice(start, start + width), _shares(column))
            for column, start, width in zip(columns, starts, widths, strict=False)
        ]

    @cached_property
    def incomplete(self) -> list[Variable]:
        return [variable for variable in self.variables if _has_gaps(variable.column)]

    def prepare(self, cohort: Cohort) -> dict[str, Prepared]:
        """For the gate: the columns, and the analysis's rows with `read`'s cells."""
        cells = self.read(cohort)[0]
        names = [*LEADING, *self._encoder.feature_names][: cells.shape[1]]
        own = {"table": Design(cells, names)}
        return self.reader.prepare(with_rows(cohort, X=self.frame(cells))) | own

    def read(self, cohort: Cohort) -> tuple[Array, Array]:
        """The cells, with each gap at its column's mean or commonest level, and the gaps."""
        rows, describe, frame = cohort.rows, cohort.describe_row, cohort.rows["X"]
        compared = find_columns(frame.columns, self.reader.encoder.formula.compared, "X")
        frame = with_typed_columns(frame, compared)
        encoded = self._encoder.transform(frame, describe, cohort.describe_site())
        weight = weights(cohort)
        offset = np.zeros(len(weight)) + total_offset(rows, describe)
        leading = np.ones(len(weight)), offset, np.log(np.where(weight > 0, weight, 1))
        cells = np.column_stack([*leading, encoded])[:, : self.variables[-1].places.stop]
        gaps = np.zeros(cells.shape, bool)
        # The encoder ends in a flag for each column that has gaps.
        for variable, flag in zip(self.incomplete[::-1], encoded.T[::-1] > 0, strict=False):
            gaps[flag, variable.places] = True
            if shares := variable.shares:
                cells[flag, variable.places] = indicators(int(np.argmax(shares)), len(shares))
        return cells, gaps

    def complete(self, cohort: Cohort, cells: Array, gaps: Array) -> Array:
        """Each row's factor in the first sums: 0 unless it has weight and no missing value.

        Under a floor the others' factors are secret, or these sums, taken from those over all
        rows, would leave the incomplete rows'. Too few complete rows, of any level, are left out.
        """
        complete, floor = ~gaps.any(axis=1) & (weights(cohort) > 0), cohort.floors.level_count
        if floor <= 1:
            return np.asarray(1.0 * complete)
        rows, missing = self.schema.rows, sum(column.missing for column in self.schema.columns)
        groups = [
            (cells[:, places] @ np.arange(1, len(shares)) == level, share * (rows - column.missing))
            for column, places, shares in self.variables
            for level, share in enumerate(shares)
        ]
        for members, pooled in [*groups, (np.ones_like(complete), rows)]:
            # Under masks only the total is seen, which lacks no more rows than there are gaps.
            is_hidden = cohort.secure and pooled - missing >= floor
            if not is_hidden and len(np.unique(cohort.people[complete & members])) < floor:
                complete &= ~members
        return np.asarray(
            complete * seeding.generator(cohort.secret, "complete").uniform(0.1, 1.9, len(gaps))
        )

    def standardised(self, cells: Array) -> Array:
        return np.asarray((cells - self.moments[0]) / self.moments[1])

    def frame(self, cells: Array) -> pd.DataFrame:
        """Complete cells, as a frame that the formula's encoder can read."""
        columns: dict[str, Any] = {}
        for column, places, shares in self.variables:
            own = cells[:, places]
            if column.kind == "category":
                codes = (own @ np.arange(1, len(shares))).astype(int)
                columns[column.name] = pd.Categorical.from_codes(codes, list(column.levels))
            else:
                columns[column.name] = (
                    pd.to_datetime(*own.T, unit="D") if column.dates else own[:, 0]
                )
        return pd.DataFrame({name: columns[name] for name in self.schema.names})

    @cached_property
    def moments(self) -> tuple[Array, Array]:
        """The centre and the scale that standardise each of the cells' columns."""
        moments = np.repeat([[0.0], [1.0]], self.variables[-1].places.stop, axis=1)
        for column, places, shares in self.variables:
            if not shares:
                moments[:, places.start] = column.mean, column.scale or 1.0
        return moments[0], moments[1]

    @cached_property
    def _encoder(self) -> Encoder:
        schema = replace(self.schema, columns=tuple(v.column for v in self.variables))
        return Encoder(schema, intercept=False, center=False, scale=False, reference={})


class Copies(Cohort):
    """A cohort in which each site stands once for each chain, so that all chains move at once.

    Sums by site are then sums by chain, and a site's own effects are those of one chain.
    """

    def __init__(self, cohort: Cohort, chains: int, cycle: int) -> None:
        super().__init__(cohort._host, np.repeat(cohort._sites, chains), cohort._seed, cycle)
        #: The chain of each copy of a site, and for each row the one of `cohort` that it copies.
        self.chain = np.tile(np.arange(chains), len(cohort))
        self.source = self.spread(np.repeat(cohort.offsets[:-1], chains)) + self.row_numbers
        self._keys = self.spread(cohort._host.keys[self._sites])
        if cohort.floors.level_count > 1:
            # The coordinator knows the seed, and could solve known draws for their rows.
            self._keys = self._keys ^ seeding.generator(cohort.secret, "draws").integers(
                2**64, dtype="uint64"
            )
        self._counters = self.row_numbers * chains + self.spread(self.chain)
        self._cache: dict[Hashable, Any] = {}

    def uniform(self, purpose: str, rows: Array | slice = slice(None)) -> Array:
        """A draw on (0, 1) for each of these rows, which no other site or chain affects."""
        stream = seeding.stream_key(self._seed, purpose, self.round)
        draws = seeding.counter_uniform(stream, self._keys[rows], self._counters[rows])
        return np.maximum(draws, 2.0**-54)

    def normal(self, purpose: str, rows: Array, width: int) -> Array:
        """(rows, width): standard normal draws."""
        from scipy.special import ndtri

        return np.asarray(ndtri([self.uniform(f"{purpose} {k}", rows) for k in range(width)]).T)

    def cached(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        return self._cache[key] if key in self._cache else self._cache.setdefault(key, compute())


def weights(cohort: Cohort) -> Array:
    return weights_and_clusters(cohort)["weight"].values


def table_of(cohort: Cohort) -> Table:
    """The table that the gate has checked. A step must sum no other."""
    assert isinstance(cohort.preparer, Table)
    return cohort.preparer


def indicators(level: int, count: int) -> Array:
    """The cells that stand for this level of a category that has `count`."""
    return np.asarray(np.eye(count)[level, 1:])


def _has_gaps(column: Column) -> bool:
    """Whether there is anything to draw. A column that has only one value gets that."""
    return column.missing > 0 and (len(column.levels) > 1 or column.scale > 0)


def _shares(column: Column) -> tuple[float, ...]:
    if column.kind == "category":
        return tuple(count / sum(column.counts) for count in column.counts)
    return (1 - column.mean, column.mean) if column.form == "binary" and column.scale else ()
