"""What the ordinal and the multinomial model share."""

from dataclasses import dataclass
from typing import Self

from fedspan.core.errors import DataError, listed
from fedspan.core.types import Array, Arrays
from fedspan.regression.rows import Rows
from fedspan.regression.rowwise import RowModel


@dataclass(frozen=True)
class ClassModel(RowModel):
    """A model that gives each class of the outcome a probability, so each must carry weight."""

    def first_sums(self, rows: Rows, theta: Array) -> Arrays:
        return super().first_sums(rows, theta) | self.class_weights(rows)

    def class_weights(self, rows: Rows) -> Arrays:
        return {"class weights": rows.cross(self.outcome.targets(rows.y), rows.weight)}

    def informed(self, first: Arrays) -> Self:
        weights = zip(self.outcome.classes, first["class weights"], strict=True)
        if empty := [label for label, weight in weights if weight == 0]:
            raise DataError(
                f"every row in which {self.outcome.name!r} is {listed(empty)} has the weight 0, so "
                "there is nothing to estimate that class from: leave those rows out"
            )
        return self
