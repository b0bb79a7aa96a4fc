"""From a table to the matrix that a model sees, the same way at every site."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedspan.core.cohort import Cohort
from fedspan.core.errors import warn
from fedspan.core.host import COHORT_BYTES, Workload
from fedspan.core.rows import Design, Levels, Prepared, PreparedRows, Variable
from fedspan.core.types import Array
from fedspan.data import cells, reading
from fedspan.data.levels import is_yes_no
from fedspan.data.reading import RowNamer, named_columns, number_column, row_number
from fedspan.data.schema import Column, Schema


@dataclass(frozen=True)
class Feature:
    """One column of the matrix, which holds (value - center) / scale."""

    name: str
    #: The table's column behind it; None for the intercept.
    column: str | None
    center: float = 0.0
    scale: float = 1.0


class FeatureMatrix(ABC):
    """The names, centres, scales and terms of an encoder's columns, from its `features`."""

    @property
    @abstractmethod
    def features(self) -> list[Feature]: ...

    @property
    def feature_names(self) -> list[str]:
        return [feature.name for feature in self.features]

    @cached_property
    def centers(self) -> Array:
        return np.array([feature.center for feature in self.features])

    @cached_property
    def scales(self) -> Array:
        return np.array([feature.scale for feature in self.features])

    @cached_property
    def starts(self) -> dict[str | None, int]:
        """By term, its first column in the matrix."""
        return {f.column: place for place, f in reversed(list(enumerate(self.features)))}

    @property
    def terms(self) -> dict[str, list[int]]:
        """By term, its columns in the matrix. The intercept is no term."""
        terms: dict[str, list[int]] = {}
        for place, feature in enumerate(self.features):
            if feature.column is not None:
                terms.setdefault(feature.column, []).append(place)
        return terms


@dataclass(frozen=True)
class Encoder(FeatureMatrix, Workload):
    """Turns a table into a matrix: the intercept, values and level indicators, and gap flags.

    A missing number takes the pooled mean; a missing or unknown level takes the levels' pooled
    shares. As a preparer it replaces "X" and "y": a class by its index, a number by its value.

    Args:
        reference: None keeps an indicator for every level, or one for a column of two. A
            mapping leaves out each column's reference level, which is the first unless named.
        scale: Divide numbers by their pooled scale. Of the indicators, only that of a yes/no
            column is scaled, as it would be if it were written as 0 and 1.
        standardize_target: Centre and scale a numeric target.
        given: The features, if their names, centres and scales are decided elsewhere.
    """

    schema: Schema
    intercept: bool = True
    center: bool = True
    scale: bool = True
    reference: Mapping[str, str] | None = None
    standardize_target: bool = False
    given: list[Feature] | None = None

    @cached_property
    def features(self) -> list[Feature]:
        if self.given is not None:
            return self.given
        features = [Feature("intercept", None)] if self.intercept else []
        for column in self.schema.columns:
            name = column.name
            if column.kind == "number":
                scale = (self.scale and column.scale) or 1.0
                features.append(Feature(name, name, self.center * column.mean, scale))
            for level in self._indicated(column):
                share = column.counts[level] / sum(column.counts)
                scaled = self.scale and len(column.levels) == 2 and is_yes_no(column.levels)
                scale = (share * (1 - share)) ** 0.5 if scaled else 1.0
                label = f"{name}={column.levels[level]}"
                features.append(Feature(label, name, self.center * share, scale))
        for column in self._flagged:
            share = self.center * column.missing / self.schema.rows
            features.append(Feature(f"{column.name} is missing", column.name, share))
        return features

    @property
    def optional_columns(self) -> list[int]:
        """The flags for missing cells, which a site's gate may make constant."""
        return list(range(len(self.features) - len(self._flagged), len(self.features)))

    @property
    def cohort_bytes(self) -> int:
        """The raw bytes of a cohort, few enough for its indicators to widen it many times over."""
        raw, encoded = len(self.schema.columns) + 1, len(self.features) + 1
        # Each cohort pays for every column, so wide tables get larger ones.
        return min(max(COHORT_BYTES, 4096 * raw), 8 * COHORT_BYTES) * raw // encoded + 1

    def prepare(self, cohort: Cohort) -> PreparedRows:
        X = self.transform(cohort.rows["X"], cohort.describe_row, cohort.describe_site())
        if cohort.floors.level_count > 1:
            self._hide_rare_gaps(cohort, X)
        rows: dict[str, Prepared] = {"X": Design(X, self.feature_names, self.optional_columns)}
        if (target := self.schema.target) is not None:
            y = self.transform_target(cohort.rows["y"], cohort.describe_row)
            kind = Variable if target.kind == "number" else Levels
            rows["y"] = kind(y, "the outcome")
        return rows

    def transform(
        self, frame: pd.DataFrame, describe_row: RowNamer = row_number, where: str = "X"
    ) -> Array:
        """Encode a frame that has the schema's columns, in any order and among any others."""
        numeric = self._numeric
        numbers = named_columns(frame, numeric.names, where)
        block = reading.unchecked_block(numbers, describe_row, numeric.forms)
        categories = named_columns(frame, [column.name for column in self._categories], where)

        matrix = np.empty((len(frame), len(self.features)))
        matrix[:, : self.intercept] = 1
        centers, scales = self.centers[numeric.places], self.scales[numeric.places]
        suspect, holes = False, np.zeros(len(numeric.names), bool)
        for rows in reading.pieces(block):
            piece = np.array(block[rows], float, order="C")
            # One pass finds whether anything is missing, infinite or huge.
            with np.errstate(all="ignore"):
                if not np.vdot(piece, piece) < reading.MAX_MAGNITUDE**2:
                    np.copyto(piece, numeric.means, where=(missing := np.isnan(piece)))
                    holes |= missing.any(axis=0)
                    suspect |= not np.vdot(piece, piece) < reading.MAX_MAGNITUDE**2
                piece -= centers
                piece /= scales
            matrix[rows, numeric.places] = piece
        if suspect:
            reading.check_magnitudes(block, numeric.names, describe_row)

        gaps = {}
        for column, (_, values) in zip(self._categories, categories.items(), strict=True):
            gaps[column.name] = self._write_indicators(column, values, matrix)
        gappy = [numeric.names[position] for position in np.flatnonzero(holes)]
        self._warn_of_new_gaps([*gappy, *(name for name, gap in gaps.items() if gap.any())])
        positions = {name: position for position, name in enumerate(numeric.names)}
        for place, column in zip(self.optional_columns, self._flagged, strict=True):
            name = column.name
            gap = gaps[name] if name in gaps else np.isnan(block[:, positions[name]])
            matrix[:, place] = gap - self.centers[place]
        return matrix

    def transform_target(self, values: pd.Series, describe_row: RowNamer = row_number) -> Array:
        target = self.schema.target
        assert target is not None
        if target.kind == "number":
            y = number_column(values.rename(target.name), describe_row, target.form)
            return (y - target.mean) / (target.scale or 1.0) if self.standardize_target else y
        codes = target.indices(values)
        problem = f"the target {target.name!r} holds a class that the model was not fitted on"
        reading.refuse_rows(codes < 0, values, describe_row, problem)
        return codes

    @cached_property
    def _numeric(self) -> "_NumericColumns":
        columns = [column for column in self.schema.columns if column.kind == "number"]
        places = [self.starts[column.name] for column in columns]
        consecutive = places and places[-1] - places[0] == len(places) - 1
        return _NumericColumns(
            names=[column.name for column in columns],
            forms={column.name: column.form for column in columns},
            means=np.array([column.mean for column in columns]),
            places=slice(places[0], places[-1] + 1) if consecutive else np.array(places, int),
        )

    @cached_property
    def _categories(self) -> list[Column]:
        return [column for column in self.schema.columns if column.kind == "category"]

    @cached_property
    def _flagged(self) -> list[Column]:
        return [column for column in self.schema.columns if column.missing]

    def _hide_rare_gaps(self, cohort: Cohort, matrix: Array) -> None:
        """Where a site has too few gaps in a column, leave no feature that singles them out."""
        floor = cohort.floors.level_count
        for flag, column in zip(self.optional_columns, self._flagged, strict=True):
            gaps = matrix[:, flag] + self.centers[flag] > 0.5
            counts = cohort.totals(gaps.astype(int))
            width = 1 if column.kind == "number" else len(self._indicated(column))
            places = slice(self.starts[column.name], self.starts[column.name] + width)
            for site in np.flatnonzero((counts > 0) & (counts < np.minimum(floor, cohort.sizes))):
                rows = slice(*cohort.offsets[site : site + 2])
                gap, own = gaps[rows], matrix[rows, places]
                values, repeats = np.unique(own[~gap], axis=0, return_counts=True)
                filler = "the pooled mean"
                if column.kind == "category" or len(values) == 1:
                    own[gap], filler = values[repeats.argmax()], "this site's commonest value"
                matrix[rows, flag] = 0 - self.centers[flag]
                cohort.note(
                    f"column {column.name!r} is missing in fewer than {floor} rows, so they take "
                    f"{filler} and are not flagged"
                )

    def _warn_of_new_gaps(self, gappy: list[str]) -> None:
        flagged = {column.name for column in self._flagged}
        if new := [name for name in gappy if name not in flagged]:
            warn(
                f"there are missing cells in {', '.join(map(repr, new[:5]))}, which had none when "
                "the model was fitted; they take the pooled mean"
            )

    def _indicated(self, column: Column) -> list[int]:
        """The levels that get an indicator."""
        levels = range(len(column.levels))
        if self.reference is None:
            return list(levels if len(levels) > 2 else levels[1:])
        left_out = column.reference_index(self.reference.get(column.name))
        return [level for level in levels if level != left_out]

    def _write_indicators(self, column: Column, values: pd.Series, matrix: Array) -> Array:
        """Fill in the column's features, and return which of its cells are missing."""
        positions, labels = cells.labels(values, column.levels)
        levels = column.find(labels)
        codes = np.array([*levels, -1])[positions]
        if unknown := [label for label, level in zip(labels, levels, strict=True) if level < 0]:
            warn(
                f"column {column.name!r} has levels that the model was not fitted on "
                f"({', '.join(map(repr, unknown[:5]))}); they count as an average level"
            )
        if indicated := self._indicated(column):
            places = np.arange(len(indicated)) + self.starts[column.name]
            centers, scales = self.centers[places], self.scales[places]
            indicators = matrix[:, places[0] : places[-1] + 1]
            indicators[:] = (0 - centers) / scales
            slots = np.full(len(column.levels) + 1, -1)
            slots[indicated] = np.arange(len(indicated))
            rows = np.flatnonzero(slots[codes] >= 0)
            indicators[rows, slots[codes[rows]]] = ((1 - centers) / scales)[slots[codes[rows]]]
            shares = np.array(column.counts)[indicated] / sum(column.counts)
            indicators[codes < 0] = (shares - centers) / scales
        return np.asarray(positions < 0)


class _NumericColumns(NamedTuple):
    names: list[str]
    forms: dict[str, str]
    means: Array
    #: Their columns in the matrix.
    places: slice | Array
