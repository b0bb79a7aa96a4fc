"""One column's cells as the values that its field declares."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from fedspan.core.errors import listed
from fedspan.core.types import Array
from fedspan.data import cells
from fedspan.data.cells import Cell
from fedspan.data.codebook.fields import KINDS, Field, FieldMapping
from fedspan.data.codebook.formats import Format
from fedspan.data.tables import Table

_MILLISECONDS_A_DAY = 86_400_000


@dataclass
class ColumnReader:
    """Reads a column of rows that one mapping covers.

    Args:
        labelled: Whether the file is known to hold labels in place of codes.
    """

    table: Table
    source: str
    target: Field
    written: FieldMapping
    labelled: bool
    #: Masks of the cells that depart, by their problem and by whether it makes them gaps.
    broken: dict[tuple[str, bool], Array] = field(default_factory=dict)

    def read(self) -> pd.Series:
        """Labels, or numbers in the codebook's unit, or the days of dates and times."""
        if self.source in self.table.unreadable:
            raise self.table.unreadable[self.source]
        if self.target.kind == "any" or self.target.is_text:
            self._note_by_text(self.target.constraints.of_texts(self._texts))
            return self._column.mask(self._missing) if self._gaps - {""} else self._column
        if self.target.kind in ("category", "boolean"):
            return self._levels()
        return self._measured()

    @property
    def _column(self) -> pd.Series:
        return self.table.cells[self.source].reset_index(drop=True)

    @cached_property
    def _distinct(self) -> tuple[Array, list[object]]:
        """Each row's place among the column's distinct cells, or -1, and those cells."""
        places, distinct = pd.factorize(self._column)
        return places, distinct.tolist()

    @cached_property
    def _format(self) -> Format:
        """The field's format, less what the site's options and its mapping say otherwise."""
        declared, own = self.target.format, self.written.format
        decimal = own.decimal or self.table.dialect.decimal
        group = own.group or (None if declared.group == decimal else declared.group)
        decimal = decimal or (None if declared.decimal == group else declared.decimal)
        bare = declared.bare if own.bare is None else own.bare
        return Format(own.pattern or declared.pattern, decimal, group, bare)

    @cached_property
    def _declared(self) -> set[str]:
        """The texts that count as they are written, such as NA for Namibia."""
        target = self.target
        marks = (label.removesuffix(f" ({code})") for code, label in target.levels.items())
        return {*self.written.codes, *target.levels, *target.codes, *marks}

    def _tidied(self, cell: object) -> str:
        # Where points group the digits, 9.000 is not another spelling of 9.
        if isinstance(cell, str) and (cell in self._declared or self._format.group):
            return cell.strip()
        return cells.label(cell)

    @cached_property
    def _gaps(self) -> set[str]:
        gaps = {cells.fold(self._tidied(code)) for code in (*self.target.gaps, *self.written.gaps)}
        return gaps - {cells.fold(code) for code in self.written.codes}

    @cached_property
    def _mapped(self) -> dict[str, str]:
        return {cells.fold(code): label for code, label in self.written.codes.items()}

    @cached_property
    def _texts(self) -> list[str]:
        return [self._text(cell) for cell in self._distinct[1]]

    def _text(self, cell: object) -> str:
        """A cell with a value label is its label, unless only its code is known to mean something.

        A category's codes do not count for that where every value has a label, since the file
        may use them the other way round.
        """
        text = self._tidied(cell)
        if not isinstance(cell, cells.Coded) or cell.scheme is None:
            return text
        known = {*self._gaps, *self._mapped}
        if cells.fold(text) in known or (not self.target.is_text and self.target.level_of(text)):
            return text
        code = cells.label(cell.code)
        by_code = self.target.type == "boolean" or (cell.scheme.unlabelled and self.target.levels)
        return code if code in known or by_code else text

    @cached_property
    def _missing(self) -> Array:
        marks = cells.MISSING_MARKS - self._declared
        is_gap = [cells.fold(text) in self._gaps or text in marks for text in self._texts]
        return np.asarray(np.array([*is_gap, True])[self._distinct[0]])

    def _note_by_text(
        self, problems: Iterable[tuple[str, Array]], unreadable: bool = False
    ) -> None:
        """Keep the rows of each problem, given a mask of the distinct cells that have it."""
        for problem, mask in problems:
            rows = np.append(mask, False).astype(bool)[self._distinct[0]]
            self.broken[problem, unreadable] = rows & ~self._missing

    def _levels(self) -> pd.Series:
        target, texts = self.target, self._texts
        # Labels may be numbers too, as in "1, 0 | 2, 1 | 3, 2 or more".
        given = {texts[k] for k in np.unique(self._distinct[0][~self._missing])}
        by_label = target.type != "boolean" and given <= target.codes.keys()
        by_label = by_label and (self.labelled or not given <= target.levels.keys())
        labels = [self._level(text, by_label) for text in texts]
        unknown = np.array([label is None for label in labels], bool)
        shared = unknown & np.array([text in target.shared_labels for text in texts], bool)
        wanted = (
            "yes or no" if target.type == "boolean" else f"one of {listed(list(target.levels))}"
        )
        problems = {
            f"is not {wanted}": unknown & ~shared,
            "holds a label that several codes have, so the file needs the codes": shared,
        }
        self._note_by_text(problems.items(), unreadable=True)
        self._check_levels(labels, ~unknown)
        return pd.Series(np.array([*labels, None], object)[self._distinct[0]]).mask(self._missing)

    def _level(self, text: str, by_label: bool) -> str | None:
        if mapped := self.written.codes.get(text, self._mapped.get(cells.fold(text))):
            return mapped
        if by_label and text in self.target.codes:
            return text
        if self._format.decides("number") and KINDS[self.target.type] == "number":
            number = self._format.read("number", text)
            text = text if number is None else cells.label(number)
        return self.target.level_of(text)

    def _check_levels(self, labels: list[str | None], known: Array) -> None:
        """The constraints of a field with levels hold for its codes."""
        target, rules, kind = self.target, self.target.constraints, KINDS[self.target.type]
        codes = [target.codes.get(label or "", "") for label in labels]
        problems = list(rules.of_texts(codes))
        if rules.limits:
            values = np.array([target.format.read(kind, code) for code in codes], float)
            problems += rules.of_values(values, kind, target.unit)
        if rules.allowed is not None:
            outside = np.array([label not in rules.allowed for label in labels], bool)
            problems.append((f"is not one of {listed(rules.allowed)}", outside))
        self._note_by_text((problem, mask & known) for problem, mask in problems)

    def _measured(self) -> pd.Series:
        target, kind = self.target, self.target.kind
        is_typed = self._column.dtype.kind in "fiubmM" or cells.is_coded(self._column)
        if self._format.decides(kind) and not (is_typed and self._is_typed_as(kind)):
            values, missing = self._as_declared(kind)
        else:
            values, missing = self._as_the_file_shows(kind)
        if kind == "number":
            # A code may also be written -99,0 or -9.9e1.
            missing = missing | np.isin(values, self._gap_numbers)
        unsure = np.any([np.zeros(len(values), bool), *self.broken.values()], axis=0)
        self.broken[f"is not a {kind}", True] = ~missing & ~np.isfinite(values) & ~unsure
        values = np.where(missing | ~np.isfinite(values), np.nan, values)
        values = values * self.written.factor + self.written.offset
        if target.type in ("integer", "year") and self.written.factor == 1:
            self.broken["is not a whole number", False] = values % 1 > 0
        compared = np.floor(values) if target.type == "date" else values
        for problem, rows in target.constraints.of_values(compared, kind, target.unit):
            self.broken[problem, False] = rows
        return pd.Series(values)

    def _is_typed_as(self, kind: str) -> bool:
        """Whether the file stores what the field holds, unlike a date stored as 20240131."""
        stored = {"M": "date", "m": "duration"}.get(self._column.dtype.kind, "number")
        return stored == ("duration" if kind == "time" else kind)

    @property
    def _gap_numbers(self) -> list[float]:
        codes = (*self.target.gaps, *self.written.gaps)
        # Were the text around a number stripped, the code "<5" would make a gap of every 5.
        written = replace(self._format, bare=True) if self._format.group else Format()
        return [number for code in codes if (number := written.read("number", code)) is not None]

    def _as_declared(self, kind: str) -> tuple[Array, Array]:
        values = [self._format.read(kind, text) for text in self._texts]
        if kind == "number" and self.source in self.table.stored:
            # A workbook's own numbers have a decimal point, whatever its text cells have.
            pairs = zip(self._texts, values, strict=True)
            values = [float(text) if cells.is_number(text) else value for text, value in pairs]
        return np.array([*values, None], float)[self._distinct[0]], self._missing

    def _as_the_file_shows(self, kind: str) -> tuple[Array, Array]:
        frame = self.table.cells.copy(deep=False)
        frame[self.source] = frame[self.source].mask(self._missing)
        decimal = self._format.decimal if self._format.decimal in (".", ",") else None
        dialect = replace(self.table.dialect, decimal=decimal)
        typed = replace(self.table, cells=frame, dialect=dialect).column(self.source)
        values, kinds = cells.read(typed)
        wanted, unsure, option = Cell.NUMBER, Cell.UNSURE_NUMBER, "--decimal"
        if kind == "date":
            wanted, unsure, option = Cell.DATE, Cell.UNSURE_DATE, "--date-format"
        self.broken[f"can be read in two ways, which {option} settles", True] = kinds == unsure
        return np.where(kinds == wanted, values, np.nan), self._missing | (kinds == Cell.MISSING)


def finished(values: pd.Series, target: Field) -> pd.Series:
    """What `ColumnReader` gave for all of a column's rows, with the type of its field."""
    if target.kind == "date":
        return pd.to_datetime((values * _MILLISECONDS_A_DAY).round(), unit="ms")
    if target.kind in ("time", "duration"):
        return pd.to_timedelta((values * _MILLISECONDS_A_DAY).round(), unit="ms")
    if target.kind == "category" and target.levels:
        return pd.Series(pd.Categorical(values, list(target.codes)))
    return values.astype(float) if target.kind == "boolean" else values
