"""The outcome, weight, offset and exposure of each row, checked against the family."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from fedspan.core.errors import DataError, SettingError, listed
from fedspan.core.types import Array
from fedspan.data import cells
from fedspan.data.formula import FormulaEncoder
from fedspan.data.levels import find_levels
from fedspan.data.reading import RowNamer, number_column
from fedspan.data.schema import Column
from fedspan.estimators.declared import Declared


@dataclass(frozen=True)
class Response:
    """How a regression's outcome is read and coded as numbers."""

    family: str
    name: str
    #: The pooled mean of the coded outcome.
    average: float
    #: The labels coded 0 and 1; empty for a numeric outcome.
    classes: tuple[str, ...] = ()
    #: How a numeric outcome may be written; see `Column.form`.
    form: str = "plain"
    #: The numbers that stand for the `classes` in files with value labels.
    codes: tuple[str, ...] = ()

    @classmethod
    def of(cls, family: str, target: Column, weighted: bool, order: Sequence[str] = ()) -> Self:
        """A target's coding. Of two classes, the event is the later in `order` or its levels."""
        if target.kind == "number" or family != "binomial":
            if family in ("poisson", "negbin") and target.mean == 0 and target.scale == 0:
                raise DataError(f"the count {target.name!r} is 0 in every row: nothing to fit")
            return cls(family, target.name, target.mean, form=target.form)
        counts = dict(zip(target.levels, target.counts, strict=True))
        values = cells.numbers(pd.Series(target.levels, dtype=object))[0]
        if weighted and ((values > 0) & (values < 1)).any() and np.isfinite(values).all():
            return cls(family, target.name, float(np.average(values, weights=target.counts)))
        if len(counts) < 2:
            raise DataError(
                f"the target {target.name!r} has one class only, and a binomial model needs two"
            )
        usual = {"0", "1"} if {"0", "1"} <= set(counts) else sorted(counts, key=counts.__getitem__)
        pair = [level for level in target.levels if level in list(usual)[-2:]]
        declared = [k for k in find_levels(pair, order) if k >= 0]
        negative, positive = pair[::-1] if declared[-1:] == [0] else pair
        average = counts[positive] / (counts[negative] + counts[positive])
        codes = target.in_order((negative, positive)).codes
        return cls(family, target.name, average, (negative, positive), codes=codes)

    @classmethod
    def for_fit(cls, family: str, target: Column, declared: Declared, positive: object) -> Self:
        """The outcome's coding for a new fit, with `positive` as the event unless it is None."""
        response = cls.of(family, target, "weight" in declared.roles, declared.classes)
        # A third class is refused by the site that holds it, which can name the row.
        if positive is None or (response.classes and target.levels[2:]):
            return response
        return response._with_event(positive)

    def _with_event(self, positive: object) -> Self:
        label = cells.label(positive)
        if not self.classes:
            raise SettingError(
                f"positive chooses one of two classes, but {self.name!r} holds shares"
            )
        if (found := find_levels(self.classes, [label], self.codes)[0]) < 0:
            raise SettingError(
                f"positive is {label!r}, but {self.name!r} has the classes {listed(self.classes)}"
            )
        if found:
            return self
        classes, codes = self.classes[::-1], self.codes[::-1]
        return replace(self, average=1 - self.average, classes=classes, codes=codes)

    def read(
        self, column: pd.Series, describe_row: RowNamer, formula: FormulaEncoder | None
    ) -> Array:
        """The outcomes, from the target's column, which a formula may transform first."""
        return self.outcomes(
            formula.outcome(column, describe_row) if formula else column, describe_row
        )

    def outcomes(self, column: pd.Series, describe_row: RowNamer) -> Array:
        if self.classes:
            target = Column(self.name, "category", levels=self.classes, codes=self.codes)
            y = target.indices(column).astype(float)
            problem = (
                f"holds a third class beside {self.classes[0]!r} and {self.classes[1]!r}; a "
                "binomial model takes two, or shares of successes with the trials as weights"
            )
            _refuse(y < 0, column, describe_row, f"the target {self.name!r} {problem}")
            return y
        y = number_column(column, describe_row, self.form)
        bad, problem = {
            "gaussian": (np.isnan(y), "is missing"),
            "binomial": (~((y >= 0) & (y <= 1)), "is a share, and must lie between 0 and 1"),
            "poisson": (~(y >= 0), "is a count, and cannot be negative"),
            "negbin": (~(y >= 0), "is a count, and cannot be negative"),
            "gamma": (~(y > 0), "must be above 0 for a Gamma model"),
        }[self.family]
        _refuse(bad, column, describe_row, f"the target {self.name!r} {problem}")
        return y


def weights(column: pd.Series, describe_row: RowNamer) -> Array:
    values = number_column(column, describe_row)
    _refuse(values < 0, column, describe_row, "a weight cannot be negative")
    return values


def total_offset(rows: Mapping[str, pd.Series], describe_row: RowNamer) -> Array | float:
    """offset + log(exposure), of those that the rows have."""
    offset: Array | float = 0.0
    if "offset" in rows:
        offset = number_column(rows["offset"], describe_row)
    if "exposure" in rows:
        exposure = number_column(rows["exposure"], describe_row)
        _refuse(exposure <= 0, rows["exposure"], describe_row, "an exposure must be above 0")
        offset = offset + np.log(exposure)
    return offset


def _refuse(bad: Array, column: pd.Series, describe_row: RowNamer, problem: str) -> None:
    if bad.any():
        row = int(bad.argmax())
        raise DataError(f"{describe_row(row)}: {problem}", column.iloc[row])
