"""How one file writes numbers and dates, judged by whole columns."""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedspan.core.errors import FedspanWarning
from fedspan.core.types import Array
from fedspan.data import cells, dates
from fedspan.data.numerals import AMBIGUOUS, OTHER_MARK, pattern
from fedspan.data.tables.dialect import Dialect

_CURRENCY = "[$€£¥]"
_CELLS_TO_JUDGE_BY = 1000


def convert_columns(
    text: Mapping[str, Any],
    wanted: Collection[str],
    separator: str | None,
    dialect: Dialect,
    where: str,
) -> dict[str, Any]:
    """Those wanted columns of Arrow strings that hold numbers or dates, as such.

    A column that leaves its decimal mark or its order of day and month open follows the file's
    other columns. If they do too it stays text, which is refused by row if it is used.
    """

    @cache
    def file_marks() -> set[str]:
        if dialect.decimal is not None:
            return {dialect.decimal}
        heads = (_Numerals.of(column[:_CELLS_TO_JUDGE_BY]) for column in text.values())
        return {mark for head in heads if head.are_numbers for mark in head.marks}

    @cache
    def points_may_group() -> bool:
        if dialect.decimal is not None:
            return dialect.decimal == ","
        if separator != ",":
            return separator is not None
        heads = (column[:_CELLS_TO_JUDGE_BY] for column in text.values())
        return any(_holds(head, ",") for head in heads) and file_marks() == {","}

    @cache
    def file_order() -> bool | None:
        heads = (_distinct(column[:_CELLS_TO_JUDGE_BY]) for column in text.values())
        return dates.find_order(cell for head in heads for cell in head)

    converted = {}
    told = dates.DateFormat.of(dialect.date_format) if dialect.date_format else dates.DateFormat()
    for name, column in text.items():
        if name not in wanted:
            continue
        if told.pattern and _are_dates(column, told):
            converted[name] = _as_dates(column, told)
            continue
        values = cells.plain_numbers(column)
        if values is not None and not (_may_be_thousands(column, values) and points_may_group()):
            if not _has_leading_zeros(column, values):
                converted[name] = values
        elif (head := _Numerals.of(column.drop_null()[:_CELLS_TO_JUDGE_BY])).are_numbers:
            if head.marks == {","} and (values := _with_decimal_commas(column)) is not None:
                converted[name] = values
                continue
            numerals = head if len(column) <= _CELLS_TO_JUDGE_BY else _Numerals.of(column)
            marks = numerals.marks or (file_marks() if numerals.undecided else {"."})
            mark = _choose_mark(numerals, marks, separator, f"column {name!r} of {where}")
            if mark is not None and numerals.are_numbers:
                converted[name] = numerals.convert(mark)
        elif any(map(_is_unsure_date, _distinct(column[:_CELLS_TO_JUDGE_BY]))):
            order = dates.find_order(_distinct(column))
            order = told.day_first if order is None else order
            converted[name] = _as_dates(
                column, dates.DateFormat(file_order() if order is None else order)
            )
    return converted


@dataclass(frozen=True)
class _Numerals:
    """A column with signs made plain and currency and percent signs removed; null if missing."""

    original: Any
    text: Any
    divisor: int

    @classmethod
    def of(cls, column: Any) -> "_Numerals":
        text = column
        if not _all(pc.string_is_ascii(text)):
            text = pc.utf8_normalize(text, "NFKC")
            text = pc.replace_substring(pc.replace_substring_regex(text, "[−–]", "-"), "’", "'")
        text = pc.utf8_trim_whitespace(text)
        text = pc.if_else(pc.is_in(text, pa.array(sorted(cells.MISSING_MARKS))), None, text)
        divisor = 1
        if _count(text, rf"{_CURRENCY}|[%)-]$"):
            symbols = pc.unique(pc.replace_substring_regex(text, f"[^{_CURRENCY[1:]}", ""))
            if len(set(symbols.to_pylist()) - {"", None}) == 1:
                text = pc.replace_substring_regex(text, rf" ?{_CURRENCY} ?", "")
            if _count(text, "%$") >= (1 - cells.STRAY_SHARE) * (len(text) - text.null_count):
                # A number without its percent sign must stay a stray word.
                signed = pc.ends_with(text, "%")
                text = pc.if_else(signed, pc.utf8_rtrim(text, "% "), "no percent sign")
                divisor = 100
            text = pc.replace_substring_regex(text, r"^\(([\d., ']+)\)$|^([\d., ']+)-$", r"-\1\2")
        return cls(column, text, divisor)

    @cached_property
    def fits(self) -> dict[str, Any]:
        """Which cells are numbers, by decimal mark."""
        return {m: pc.match_substring_regex(self.text, f"^{pattern(m)}$") for m in OTHER_MARK}

    @cached_property
    def are_numbers(self) -> bool:
        """But for a few stray words."""
        numbers = pc.sum(pc.or_(*self.fits.values())).as_py() or 0
        words = len(self.text) - self.text.null_count - numbers
        return bool(words < numbers and words <= max(1, cells.STRAY_SHARE * numbers))

    @cached_property
    def marks(self) -> set[str]:
        """The decimal marks that some cell proves."""
        fits = self.fits
        return {m for m in fits if pc.any(pc.and_not(fits[m], fits[OTHER_MARK[m]])).as_py()}

    @cached_property
    def undecided(self) -> list[str]:
        """Some of the cells whose value depends on the decimal mark."""
        found = pc.filter(self.text, pc.match_substring_regex(self.text, f"^{AMBIGUOUS}$"))
        return list(found[:_CELLS_TO_JUDGE_BY].to_pylist())

    def convert(self, mark: str) -> Any:
        """Floats, or where stray words remain, text in which only they are not plain numbers."""
        plain = pc.replace_substring_regex(self.text, f"[{OTHER_MARK[mark]} ']", "")
        plain = pc.if_else(self.fits[mark], pc.replace_substring(plain, ",", "."), None)
        values = pc.divide(pc.cast(plain, pa.float64()), self.divisor)
        if _all(self.fits[mark]):
            return values.to_numpy(zero_copy_only=False)
        words = self.original
        if self.divisor != 1:
            words = pc.replace_substring_regex(words, r"(\d)$", r"\1 without %")
        return pc.if_else(self.fits[mark], pc.cast(values, words.type), words).to_pandas()


def _choose_mark(
    numerals: _Numerals, marks: set[str], separator: str | None, where: str
) -> str | None:
    written = {cell[-4] for cell in numerals.undecided} if marks != {"."} else set()
    # A workbook's own numbers have a decimal point, whatever its text cells have.
    if len(numerals.marks) > 1 or (separator is None and "." in written):
        return "." if written == {"."} and not numerals.marks else None
    if len(marks) == 1:
        return next(iter(marks))
    if written == {"."} or (written == {","} and separator in (",", ";")):
        mark = "," if written == {","} and separator == ";" else "."
        warnings.warn(
            f"{where} does not show what the {'point' if '.' in written else 'comma'} in numbers "
            f"like 1{min(written)}234 means: it is read as "
            f"{'a decimal mark' if mark in written else 'a mark between thousands'}",
            FedspanWarning,
            stacklevel=4,
        )
        return mark
    return None


def _with_decimal_commas(column: Any) -> Array | None:
    """The usual case, without patterns, which are several times slower."""
    if _holds(column, "."):
        return None
    return cells.plain_numbers(pc.replace_substring(column, ",", "."))


def _may_be_thousands(column: Any, values: Array) -> bool:
    """Whether these could have been written like 1.234 and 567."""
    for size in (np.abs(values[:_CELLS_TO_JUDGE_BY]), np.abs(values)):
        if (size >= 1000).any() or ((size > 0) & (size < 1)).any():
            return False
        if (np.abs(size * 1000 - np.round(size * 1000)) > 1e-6).any():
            return False
    return _holds(column, ".")


def _has_leading_zeros(column: Any, values: Array) -> bool:
    """Such a column stays text, in case it is a category at another site: 007 is not 7."""
    head = values[:_CELLS_TO_JUDGE_BY]
    if not (np.isnan(head) | (head == np.round(head))).all():
        return False
    zeros = pc.and_(pc.starts_with(column, "0"), pa.array(values >= 1))
    return bool(pc.any(zeros).as_py())


def _is_unsure_date(text: str) -> bool:
    return text[:1].isdigit() and dates.parse(text) is None and dates.needs_order(text)


def _are_dates(column: Any, written: dates.DateFormat) -> bool:
    head = set(_distinct(column.drop_null()[:_CELLS_TO_JUDGE_BY])) - cells.MISSING_MARKS
    return bool(head) and all(written.parse(text) is not None for text in head)


def _as_dates(column: Any, written: dates.DateFormat) -> pd.Series:
    """The column with the dates that can now be read spelled as in ISO 8601."""
    codes, distinct = pd.factorize(column.to_pandas())
    spelled = []
    for text in distinct:
        day = written.parse(text.strip())
        spelled.append(text if day is None else str(np.datetime64(round(day * 86_400_000), "ms")))
    return pd.Series(np.array([*spelled, None], object)[codes])


def _distinct(column: Any) -> list[str]:
    return [text.strip() for text in pc.unique(column).drop_null().to_pylist()]


def _holds(text: Any, mark: str) -> bool:
    return bool(pc.any(pc.greater(pc.find_substring(text, mark), -1)).as_py())


def _count(text: Any, regex: str) -> int:
    return int(pc.sum(pc.match_substring_regex(text, regex)).as_py() or 0)


def _all(mask: Any) -> bool:
    return pc.all(mask).as_py() is not False
