"""How one file writes numbers, dates and codes, judged by whole columns."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedspan.core.errors import warn
from fedspan.core.types import Array
from fedspan.data import cells, dates
from fedspan.data.tables import codes
from fedspan.data.tables.codes import distinct, holds
from fedspan.data.tables.dialect import Dialect
from fedspan.data.tables.marks import MARK_NAMES, AmbiguousNumbers, Numerals

_CELLS_TO_JUDGE_BY = 1000


@dataclass(frozen=True)
class Notation:
    """Reads a column by what it shows, then by the user's options, then by the other columns."""

    path: Path
    #: The file's columns of Arrow strings.
    text: Mapping[str, Any]
    #: None unless the file is delimited text.
    separator: str | None
    dialect: Dialect
    #: If quotes tell text from gaps in this file: by column, which cells are a quoted NA or NAN.
    quoted: Mapping[str, Array] | None
    #: The columns of a workbook in which it stores fractions as numbers, and not as text.
    stored: Collection[str]

    def convert(self, name: str) -> Any:
        """The column as numbers, dates, a category of codes, text, or `AmbiguousNumbers`."""
        column = self.text[name]
        if self._given_date_format.pattern and _are_dates(column, self._given_date_format):
            return _as_dates(column, self._given_date_format)
        values = cells.plain_numbers(column)
        if values is None and (gapped := codes.without_lettered_gaps(column)) is not column:
            column, values = gapped, cells.plain_numbers(gapped)
        if values is not None and not (
            _may_be_thousands(column, values) and name not in self.stored and self._points_may_group
        ):
            category = self._letter_codes(name, column) if np.isnan(values).all() else None
            if category is not None:
                return category
            return self._padded(name, column) if _has_leading_zeros(column, values) else values
        head = column.drop_null()[:_CELLS_TO_JUDGE_BY]
        if (
            _lists_answers(head)
            and _lists_answers(column)
            and self._commas_separate_answers(name, column)
        ):
            return codes.as_category(column)
        if (numerals := Numerals.of(head)).are_numbers:
            if numerals.marks == {","} and (values := _with_decimal_commas(column)) is not None:
                return values
            whole = Numerals.of(column)
            numbers = self._numbers(name, whole) if whole.are_numbers else None
            return column if numbers is None else numbers
        if any(map(_is_unsure_date, distinct(head))):
            return _as_dates(column, dates.DateFormat(self._day_first(name, column)))
        category = self._letter_codes(name, column)
        return column if category is None else category

    def labels(self, name: str, declared: bool) -> Any:
        """A column of ids or, if `declared`, of levels: text, or a category if it holds codes."""
        column = codes.without_lettered_gaps(self.text[name])
        if self.separator not in (None, ","):
            column = codes.without_grouping(column)
        if not declared:
            return column
        if cells.number_codes(distinct(column)):
            return codes.as_category(column)
        category = self._letter_codes(name, column, declared=True)
        return column if category is None else category

    def _numbers(self, name: str, numerals: Numerals) -> Any:
        written = numerals.written
        # A workbook's own numbers have a decimal point, whatever its text cells have.
        marks = numerals.marks | ({"."} if name in self.stored else set())
        if len(marks) > 1:
            return None
        if marks or not written:
            return numerals.convert(min(marks, default="."))
        told, shown = self.dialect.decimal, self._file_marks
        if len(written) == 1 and written == shown:
            if told and told not in written:
                self._warn(
                    name,
                    f"is read with a decimal {MARK_NAMES[min(shown)]}, like the rest of its "
                    "file, in spite of --decimal",
                )
            return numerals.convert(min(shown))
        if told is not None:
            if told == self.separator == "," and written == {"."}:
                self._warn(name, "has numbers like 1.234, which --decimal makes thousands")
            return numerals.convert(told)
        if written == {"."} and not self._points_may_group:
            return numerals.convert(".")
        guess = None
        if len(shown) == 1:
            guess = min(shown)
        elif written == {"."} or (written == {","} and self.separator in (",", ";")):
            guess = "," if written == {","} and self.separator == ";" else "."
        return AmbiguousNumbers(numerals, guess, self._where(name))

    def _commas_separate_answers(self, name: str, column: Any) -> bool:
        """Whether cells like 1,3 list answers, and are no decimals."""
        if any(text.count(",") > 1 for text in distinct(column)):
            return True
        if self.dialect.decimal is not None:
            return self.dialect.decimal == "."
        lists = self._file_marks == {"."} if self._file_marks else self.separator == ","
        self._warn(
            name,
            "has cells like 1,2, which are read as "
            f"{'lists of answers' if lists else 'decimals'}; if that is wrong, "
            f"{'give --decimal comma' if lists else 'list it with --categorical'}",
        )
        return lists

    def _padded(self, name: str, column: Any) -> Any:
        """A column of whole numbers with leading zeros, as codes or as text, since 007 is not 7."""
        if codes.are_padded_codes(distinct(column), len(column)):
            self._warn(name, "has leading zeros, so it is read as codes: remove them from numbers")
            return codes.as_category(column)
        self._warn(name, "has leading zeros, but is read as numbers: list codes with --categorical")
        return column

    def _letter_codes(self, name: str, column: Any, declared: bool = False) -> pd.Series | None:
        """The column as a category if NA or NAN is one of its codes, and else None."""
        if not self._looks_like_codes(column[:_CELLS_TO_JUDGE_BY]):
            return None
        texts = distinct(column)
        if not cells.are_letter_codes(texts):
            return None
        marks = cells.AMBIGUOUS_MARKS.intersection(texts)
        is_mark = pc.is_in(pc.utf8_trim_whitespace(column), pa.array(marks, column.type))
        if self.quoted is not None:
            if name not in self.quoted or not self._other_columns.isdisjoint(self.quoted):
                return None
            bare = pc.and_(is_mark, pa.array(~self.quoted[name]))
            return codes.as_category(pc.if_else(bare, None, column))
        if cells.MISSING_MARKS.issuperset(texts):
            return None
        elsewhere = not marks.isdisjoint(self._gap_codes)
        if not elsewhere and (declared or marks == {"NAN"}):
            self._warn(
                name,
                f"has {min(marks)} among its codes, so it is a level: empty it if it means missing",
            )
            return codes.as_category(column)
        advice = "put it in quotes" if elsewhere else "list the column with --categorical"
        self._warn(name, f"has {min(marks)} among codes, read as missing: for a level, {advice}")
        return None

    def _day_first(self, name: str, column: Any) -> bool | None:
        for order in (dates.find_order(distinct(column)), self._given_date_format.day_first):
            if order is not None:
                return order
        order = dates.find_order(cell for head in self._heads.values() for cell in distinct(head))
        if order is not None:
            self._warn(
                name,
                f"is read with the {'day' if order else 'month'} first, like the file's other "
                f"dates; if that is wrong, give --date-format {'mdy' if order else 'dmy'}",
            )
        return order

    @staticmethod
    def _looks_like_codes(head: Any) -> bool:
        return cells.are_letter_codes([*distinct(head), *cells.AMBIGUOUS_MARKS])

    @cached_property
    def _given_date_format(self) -> dates.DateFormat:
        given = self.dialect.date_format
        return dates.DateFormat.of(given) if given else dates.DateFormat()

    @cached_property
    def _heads(self) -> dict[str, Any]:
        return {name: column[:_CELLS_TO_JUDGE_BY] for name, column in self.text.items()}

    @cached_property
    def _other_columns(self) -> set[str]:
        """The columns that hold no letter codes, so that an NA in them is surely a gap."""
        return {name for name, head in self._heads.items() if not self._looks_like_codes(head)}

    @cached_property
    def _gap_codes(self) -> frozenset[str]:
        heads = (self._heads[name] for name in self._other_columns)
        return cells.AMBIGUOUS_MARKS.intersection(text for head in heads for text in distinct(head))

    @cached_property
    def _file_marks(self) -> set[str]:
        """The decimal marks that the file's columns prove; a workbook's text counts first."""
        typed = (head for name, head in self._heads.items() if name not in self.stored)
        heads = (Numerals.of(head) for head in typed if not _lists_answers(head))
        marks = {mark for head in heads if head.are_numbers for mark in head.marks}
        return marks or ({"."} if self.stored else set())

    @cached_property
    def _points_may_group(self) -> bool:
        if self.dialect.decimal is not None:
            return self.dialect.decimal == ","
        if self.separator not in (None, ","):
            return True
        return any(holds(head, ",") for head in self._heads.values()) and self._file_marks == {","}

    def _where(self, name: str) -> str:
        return f"column {name!r} of {self.path}"

    def _warn(self, name: str, message: str) -> None:
        warn(f"{self._where(name)} {message}")


def _lists_answers(column: Any) -> bool:
    return holds(column, ",") and codes.are_answer_lists(distinct(column))


def _with_decimal_commas(column: Any) -> Array | None:
    """Plain numbers with decimal commas as floats, or None. Patterns are several times slower."""
    if holds(column, "."):
        return None
    return cells.plain_numbers(pc.replace_substring(column, ",", "."))


def _may_be_thousands(column: Any, values: Array) -> bool:
    """Whether these could have been written like 1.234 and 567."""
    for size in (np.abs(values[:_CELLS_TO_JUDGE_BY]), np.abs(values)):
        if (size >= 1000).any() or ((size > 0) & (size < 1)).any():
            return False
        if (np.abs(size * 1000 - np.round(size * 1000)) > 1e-6).any():
            return False
    return holds(column, ".")


def _has_leading_zeros(column: Any, values: Array) -> bool:
    head = values[:_CELLS_TO_JUDGE_BY]
    if not (np.isnan(head) | (head == np.round(head))).all():
        return False
    zeros = pc.and_(pc.starts_with(column, "0"), pa.array(values >= 1))
    return bool(pc.any(zeros).as_py())


def _is_unsure_date(text: str) -> bool:
    return text[:1].isdigit() and dates.parse(text) is None and dates.is_ambiguous(text)


def _are_dates(column: Any, written: dates.DateFormat) -> bool:
    head = set(distinct(column.drop_null()[:_CELLS_TO_JUDGE_BY])) - cells.MISSING_MARKS
    return bool(head) and all(written.parse(text) is not None for text in head)


def _as_dates(column: Any, written: dates.DateFormat) -> pd.Series:
    """The column with the dates that can now be read spelled as in ISO 8601."""
    codes, distinct = pd.factorize(column.to_pandas())
    spelled = []
    for text in distinct:
        day = written.parse(text.strip())
        spelled.append(text if day is None else str(np.datetime64(round(day * 86_400_000), "ms")))
    return pd.Series(np.array([*spelled, None], object)[codes])
