"""A regression's rows with further arrays, such as a treatment's arms or propensity weights."""

from dataclasses import dataclass, fields
from typing import Protocol, Self

import pandas as pd

from fedspan.core.cohort import Cohort
from fedspan.core.rows import Prepared
from fedspan.core.types import Array
from fedspan.data.formula import FormulaEncoder
from fedspan.regression.effects.arms import Arms
from fedspan.regression.reader import RowReader


class Addition(Protocol):
    def add(
        self, reader: RowReader, cohort: Cohort, prepared: dict[str, Prepared]
    ) -> dict[str, Prepared]:
        """The prepared arrays, with its own."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Augmented(RowReader):
    additions: tuple[Addition, ...] = ()

    @classmethod
    def of(cls, reader: RowReader, *additions: Addition) -> Self:
        own = {each.name: getattr(reader, each.name) for each in fields(RowReader)}
        return cls(**own, additions=additions)

    @property
    def _subgroups(self) -> Arms | None:
        return next(
            (own for own in self.additions if isinstance(own, Arms) and own.subgroups), None
        )

    @property
    def marked(self) -> FormulaEncoder:
        arms = self._subgroups
        return arms.encoder(self.encoder, arms.subgroups) if arms else self.encoder

    def _unknown(self, frame: pd.DataFrame) -> Array | bool:
        return arms.unknown(self.marked, frame) if (arms := self._subgroups) else False

    def prepare(self, cohort: Cohort) -> dict[str, Prepared]:
        prepared = super().prepare(cohort)
        for addition in self.additions:
            prepared = addition.add(self, cohort, prepared)
        return prepared
