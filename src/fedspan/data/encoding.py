"""From a table to the matrix that a model sees, the same way at every site."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError, FedspanWarning, SettingError
from fedspan.core.types import Array, Arrays
from fedspan.data import cells
from fedspan.data.columns import find_column
from fedspan.data.reading import RowNamer, named_columns, number_block, number_column, row_number
from fedspan.data.schema import Column, Schema


@dataclass(frozen=True)
class Feature:
    """One column of the matrix, which holds (value - center) / scale."""

    name: str
    #: The table's column behind it; None for the intercept.
    column: str | None
    center: float = 0.0
    scale: float = 1.0


@dataclass(frozen=True)
class Encoder:
    """The intercept, then each column's value or level indicators, then flags for missing cells.

    A missing number takes the pooled mean; a missing or unknown level takes the levels' pooled
    shares. As a preparer it replaces "X" and "y": a class by its index, a number by its value.

    Args:
        reference: None keeps an indicator for every level, or one for a column of two. A
            mapping leaves out each column's reference level, which is the first unless named.
        scale: Divide numbers by their pooled scale. Indicators are never scaled.
        standardize_target: Centre and scale a numeric target.
    """

    schema: Schema
    intercept: bool = True
    center: bool = True
    scale: bool = True
    reference: Mapping[str, str] | None = None
    standardize_target: bool = False

    @cached_property
    def features(self) -> list[Feature]:
        features = [Feature("intercept", None)] if self.intercept else []
        for column in self.schema.columns:
            name = column.name
            if column.kind == "number":
                scale = (self.scale and column.scale) or 1.0
                features.append(Feature(name, name, self.center * column.mean, scale))
            for level in self._indicated(column):
                share = self.center * column.counts[level] / sum(column.counts)
                features.append(Feature(f"{name}={column.levels[level]}", name, share))
        for column in self._flagged:
            share = self.center * column.missing / self.schema.rows
            features.append(Feature(f"{column.name} is missing", column.name, share))
        return features

    @property
    def feature_names(self) -> list[str]:
        return [feature.name for feature in self.features]

    @cached_property
    def centers(self) -> Array:
        return np.array([feature.center for feature in self.features])

    @cached_property
    def scales(self) -> Array:
        return np.array([feature.scale for feature in self.features])

    def prepare(self, cohort: Cohort) -> Arrays:
        where = f"site {cohort.names[0]!r}"
        rows = {"X": self.transform(cohort.rows["X"], cohort.describe_row, where)}
        if self.schema.target is not None:
            rows["y"] = self.transform_target(cohort.rows["y"], cohort.describe_row)
        return rows

    def transform(
        self, frame: pd.DataFrame, describe_row: RowNamer = row_number, where: str = "X"
    ) -> Array:
        """Encode a frame that has the schema's columns, in any order and among any others."""
        numeric = [column for column in self.schema.columns if column.kind == "number"]
        names = [column.name for column in numeric]
        block = number_block(named_columns(frame, names, where), describe_row)
        holes = np.isnan(block)
        if holes.any():
            block = np.where(holes, [column.mean for column in numeric], block)
        gaps = dict(zip(names, holes.T, strict=True))

        matrix = np.empty((len(frame), len(self.features)))
        matrix[:, : self.intercept] = 1
        position, places = int(self.intercept), []
        for column in self.schema.columns:
            if column.kind == "number":
                places.append(position)
                position += 1
                continue
            values = frame[find_column(frame.columns, column.name, where)]
            indicators, gaps[column.name] = self._indicators(column, values)
            matrix[:, position : position + indicators.shape[1]] = indicators
            position += indicators.shape[1]
        consecutive = places and places[-1] - places[0] == len(places) - 1
        matrix[:, slice(places[0], places[-1] + 1) if consecutive else places] = block
        for offset, column in enumerate(self._flagged):
            matrix[:, position + offset] = gaps[column.name]
        matrix -= self.centers
        matrix /= self.scales
        return matrix

    def transform_target(self, values: pd.Series, describe_row: RowNamer = row_number) -> Array:
        target = self.schema.target
        assert target is not None
        if target.kind == "number":
            y = number_column(values, describe_row)
            return (y - target.mean) / (target.scale or 1.0) if self.standardize_target else y
        codes = _level_codes(target, values)[0]
        if (codes < 0).any():
            row = int((codes < 0).argmax())
            raise DataError(
                f"{describe_row(row)}: the target {target.name!r} holds a class that the model "
                "was not fitted on",
                values.iloc[row],
            )
        return codes

    @cached_property
    def _flagged(self) -> list[Column]:
        return [column for column in self.schema.columns if column.missing]

    def _indicated(self, column: Column) -> list[int]:
        """The levels that get an indicator."""
        levels = range(len(column.levels))
        if self.reference is None:
            return list(levels if len(levels) > 2 else levels[1:])
        if column.name not in self.reference:
            return list(levels[1:])
        reference = cells.label(self.reference[column.name])
        if reference not in column.levels:
            raise SettingError(
                f"column {column.name!r} has no level {reference!r} to take as its reference; "
                f"it has {', '.join(map(repr, column.levels[:12])) or 'numbers'}"
            )
        return [level for level in levels if column.levels[level] != reference]

    def _indicators(self, column: Column, values: pd.Series) -> tuple[Array, Array]:
        codes, missing, unknown = _level_codes(column, values)
        if unknown:
            warnings.warn(
                f"column {column.name!r} has levels that the model was not fitted on "
                f"({', '.join(map(repr, unknown[:5]))}); they count as an average level",
                FedspanWarning,
                stacklevel=2,
            )
        indicated = self._indicated(column)
        indicators = (codes[:, None] == np.array(indicated, int)).astype(float)
        indicators[codes < 0] = np.array(column.counts)[indicated] / max(1, sum(column.counts))
        return indicators, missing


def _level_codes(column: Column, values: pd.Series) -> tuple[Array, Array, list[str]]:
    """Indices into the column's levels or -1, which cells are missing, and the unknown labels."""
    codes, names = cells.labels(values)
    index = {level: number for number, level in enumerate(column.levels)}
    known = np.array([*(index.get(name, -1) for name in names), -1])
    return known[codes], codes < 0, [name for name in names if name not in index]
