"""The cells into which a formula's terms divide people, and those that a coefficient compares."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, product
from math import prod

import numpy as np
import pandas as pd

from fedspan.core.types import Array
from fedspan.data.formula.encoding import FormulaEncoder, _Table
from fedspan.data.formula.grammar import Factor
from fedspan.data.formula.terms import Block
from fedspan.data.reading import row_number


@dataclass(frozen=True)
class Crossing:
    """A table for each term, of those of its factors that have levels.

    They are the categories, the conditions, and the numbers with two codes such as 0 and 1.
    """

    encoder: FormulaEncoder

    @cached_property
    def cells(self) -> list[dict[str, str]]:
        """The cells of all the tables in turn, each as its factors' levels."""
        return [
            dict(zip(map(self.encoder.label, table), levels, strict=True))
            for table in self._tables
            for levels in product(*map(self._levels.__getitem__, table))
        ]

    @property
    def is_saturated(self) -> bool:
        """Whether the terms say nothing but which cell of one table a person is in."""
        factors = {factor for block in self._blocks for factor, _ in block}
        return any(factors == set(table) for table in self._tables)

    def cell_numbers(self, frame: pd.DataFrame) -> Array:
        """(rows, tables): each row's place among the `cells`, in each table."""
        table = _Table(self.encoder.schema, frame, row_number, "X", checked=False)
        codes = {factor: self._codes(factor, table) for factor in self._levels}
        places = [
            start + np.ravel_multi_index([codes[factor] for factor in own], self._shape(own))
            for own, start in self._tables.items()
        ]
        return np.array(places, np.int32).reshape(len(places), len(frame)).T

    @cached_property
    def compared(self) -> list[set[int]]:
        """For each column of the design, the cells that its coefficient compares.

        Beside an interaction, a factor's own coefficient is for the other's reference level.
        """
        found: list[set[int]] = [set() for _ in range(self.encoder.intercept)]
        for block in self._blocks:
            own = {factor for factor, _ in block}
            wider = (other for other in self._blocks if own <= {factor for factor, _ in other})
            tables = [table for table in map(self._table, wider) if table]
            # As in the design, the first factor varies fastest.
            for levels in product(*(self._contrasts(*coded) for coded in reversed(block))):
                chosen = dict(zip((f for f, _ in reversed(block)), levels, strict=True))
                found.append({cell for table in tables for cell in self._places(table, chosen)})
        return found

    def _places(self, table: tuple[Factor, ...], chosen: dict[Factor, set[int]]) -> list[int]:
        levels = (chosen.get(factor, {self.encoder._reference(factor)}) for factor in table)
        start, shape = self._tables[table], self._shape(table)
        return [start + int(np.ravel_multi_index(cell, shape)) for cell in product(*levels)]

    def _contrasts(self, factor: Factor, reduced: bool) -> list[set[int]]:
        """For each of a factor's columns, the levels that it sets against each other."""
        if not (levels := self.encoder._levels(factor)):
            return [{0, 1}] * len(self.encoder._names(factor, reduced))
        reference = {self.encoder._reference(factor)} if reduced else set()
        return [{level} | reference for level in range(len(levels)) if level not in reference]

    def _codes(self, factor: Factor, table: _Table) -> Array:
        values = self.encoder._values(factor, table)
        if values.shape[1] == len(self._levels[factor]):
            return np.asarray(values.argmax(axis=1))
        return np.asarray(values[:, 0] > float(self._levels[factor][0])).astype(int)

    def _table(self, block: Block) -> tuple[Factor, ...]:
        own = {factor for factor, _ in block if factor in self._levels}
        return tuple(sorted(own, key=self.encoder.label))

    def _shape(self, table: tuple[Factor, ...]) -> tuple[int, ...]:
        return tuple(len(self._levels[factor]) for factor in table)

    @cached_property
    def _blocks(self) -> list[Block]:
        return [block for _, block in self.encoder._blocks]

    @cached_property
    def _levels(self) -> dict[Factor, tuple[str, ...]]:
        found = {}
        for factor in (factor for block in self._blocks for factor, _ in block):
            column = self.encoder._column(factor)
            if levels := self.encoder._levels(factor) or (column and column.two_codes):
                found[factor] = levels
        return found

    @cached_property
    def _tables(self) -> dict[tuple[Factor, ...], int]:
        """Each table's factors, and the place of its first cell."""
        tables = list(dict.fromkeys(filter(None, map(self._table, self._blocks))))
        starts = accumulate((prod(self._shape(table)) for table in tables), initial=0)
        return dict(zip(tables, starts, strict=False))
