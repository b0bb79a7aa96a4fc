"""What one cell means: missing, a number, a date, yes or no, or a label."""

import re
import unicodedata
from bisect import bisect
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from enum import IntEnum
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedspan.core.errors import DataError
from fedspan.core.types import Array
from fedspan.data import dates, numerals

MISSING_MARKS = frozenset(
    {"", "?", ".", "NA", "N/A", "N/a", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "NaT"}
    | {"NULL", "Null", "null", "#NULL!", "\\N"}
)
#: The marks that may also be codes, as of North America and of Nadi's airport.
AMBIGUOUS_MARKS = frozenset({"NA", "NAN"})
#: Each word for no, with its word for yes.
OPPOSITES = {"0": "1", "no": "yes", "n": "y", "false": "true", "f": "t", "nein": "ja"}
OPPOSITES |= {"non": "oui", "não": "sim", "falsch": "wahr", "faux": "vrai"}
OPPOSITES |= {"unchecked": "checked", "unticked": "ticked", "unselected": "selected"}
YES_WORDS = frozenset({*OPPOSITES.values(), "sí", "si"})
NO_WORDS = frozenset({*OPPOSITES, "nee", "not checked", "not ticked", "not selected"})
#: In a column of numbers, up to this share of words are mistakes rather than categories.
STRAY_SHARE = 0.05
#: What starts a formula when a spreadsheet opens a CSV file.
FORMULA = r"[\t\r]| *[=+\-@]"

_NUMBER = re.compile(numerals.PLAIN + "|[+-]?inf(inity)?", re.ASCII | re.IGNORECASE)
_WITH_ZERO_FRACTION = re.compile(r"(-?(?:0|[1-9]\d*))\.0+")
#: How R and spreadsheets write a round or long number. Without its sign, 1E5 is a code.
_WITH_EXPONENT = re.compile(r"-?[1-9]([.,]\d+)?[eE]\+\d\d?", re.ASCII)
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")
_INVISIBLE = "\0\u200b\ufeff"


class Cell(IntEnum):
    MISSING = 0
    NUMBER = 1
    DATE = 2
    YES_NO = 3
    WORD = 4
    #: Such as 1,234 and 01/02/2024, which only the rest of their file can settle.
    UNSURE_NUMBER = 5
    UNSURE_DATE = 6


@dataclass(frozen=True, eq=False)
class ValueLabels:
    """How one file labels a column of numbers."""

    by_code: Mapping[float, str]
    #: The column's values in that file that have no label.
    unlabelled: frozenset[float]


@dataclass(frozen=True)
class Coded:
    """A cell that its file stores as a code. `labels` reads its label, and `read` its code."""

    label: str
    code: float
    #: None where the code only gives the level's place in the order, as in R's factors.
    scheme: ValueLabels | None = None

    def __str__(self) -> str:
        return self.label


def is_coded(column: Any) -> bool:
    """Whether the column holds `Coded` cells. Such a column is a pandas category."""
    dtype = getattr(column, "dtype", None)
    return isinstance(dtype, pd.CategoricalDtype) and isinstance(
        next(iter(dtype.categories[:1]), None), Coded
    )


def named_cells(column: pd.Series) -> list[Any]:
    """A coded column's categories that are `Coded` or text. They precede its unlabelled numbers."""
    categories = column.cat.categories
    return list(categories[: bisect(categories, False, key=lambda cell: isinstance(cell, float))])


def is_declared(column: pd.Series) -> bool:
    """Whether the column's type says that it is a category, whatever its cells look like.

    Value labels alone do not say so. A coded column that is declared is marked as ordered.
    """
    return bool(column.dtype == "category" and (column.cat.ordered or not is_coded(column)))


def label(value: Any) -> str:
    """A cell as tidy text, so that 7, 7.0 and "7" all give "7", while "007" stays as it is."""
    if isinstance(value, np.integer) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    if isinstance(value, datetime | np.datetime64):
        return str(pd.Timestamp(value)).removesuffix(" 00:00:00")
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    if "\x1b" in text:
        text = _COLOUR_CODE.sub("", text)
    text = unicodedata.normalize("NFC", text.strip().strip(_INVISIBLE).strip())
    if text[:1] == "'" and re.match(FORMULA, text[1:]):
        # As `write_table` guards it.
        return text[1:].strip()
    whole = _WITH_ZERO_FRACTION.fullmatch(text)
    return whole[1] if whole else text


def fold(text: str) -> str:
    """Text without the differences of letter case, character width and spacing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def truth(text: str) -> bool | None:
    """Whether a label says yes or no; None if it says neither."""
    word = fold(text).removesuffix(".")
    if word in YES_WORDS:
        return True
    return False if word in NO_WORDS else None


def identifier(value: Any) -> str:
    """The id of a site, user or item as text. 100000, 1e+05 and 100,000 all give "100000"."""
    text = label(value)
    if text.isdigit() or not numerals.is_number(text):
        return text
    if _WITH_EXPONENT.fullmatch(text):
        number = Decimal(text.replace(",", "."))
        return str(int(number)) if number == int(number) else text
    for mark in numerals.OTHER_MARK:
        whole, _, fraction = text.partition(mark)
        digits = re.sub("[.,' ]", "", whole)
        # One point may part a code, such as 250.100.
        is_code = whole.count(".") == 1 and not fraction
        fits = re.fullmatch(numerals.pattern(mark), text) and re.fullmatch(
            r"-?(0|[1-9]\d*)", digits
        )
        if fits and not (fraction.strip("0") or is_code or text.endswith(mark)):
            return digits
    return text


def identifiers(values: Iterable[Any], known: Collection[str]) -> list[str]:
    """The values as ids, spelled as the `known` ones are: a run may hold 1e+05 for 100000."""
    if not known:
        return list(map(identifier, values))
    names = [text if text in known else identifier(text) for text in map(label, values)]
    if all(name in known for name in names):
        return names
    stored = {identifier(name): name for name in known}
    return [name if name in known else stored.get(name, name) for name in names]


def site_labels(values: Any, known: Collection[str] = ()) -> tuple[Array, list[str]]:
    """Each cell's index among the distinct names (-1 if empty), and those names.

    Any text is a name, even "NA".
    """
    codes, distinct = _factorize(values)
    return _recode(codes, identifiers(distinct, known), {""})


def labels(values: Any, levels: Collection[str] = ()) -> tuple[Array, list[str]]:
    """Each cell's index among the distinct labels (-1 if missing), and those labels, sorted.

    A label stays as it is written if it is among the `levels`, or among a category's own codes.
    A `Coded` cell gives its label, unless the `levels` have only its code.
    """
    kept = set(levels) - MISSING_MARKS
    if isinstance(dtype := getattr(values, "dtype", None), pd.CategoricalDtype):
        kept |= own_codes(dtype)
    codes, distinct = _factorize(values)
    named = {cell.label for cell in distinct if isinstance(cell, Coded)}

    def spelling(value: Any) -> str:
        if isinstance(value, Coded):
            by_code = value.scheme and value.label not in kept and label(value.code) in kept
            return label(value.code) if by_code else value.label
        return value.strip() if isinstance(value, str) and value.strip() in kept else label(value)

    return _recode(codes, list(map(spelling, distinct)), MISSING_MARKS - kept - named)


def own_codes(dtype: pd.CategoricalDtype) -> set[str]:
    """The categories that are codes, and so neither another spelling of a number nor a gap."""
    texts = [str(value) for value in dtype.categories.tolist() if isinstance(value, str | Coded)]
    return number_codes(texts) or (set(AMBIGUOUS_MARKS) if are_letter_codes(texts) else set())


def number_codes(texts: Collection[str]) -> set[str]:
    """The texts like 250.0 that are other codes than 250.

    A file joined from two programs' output has both 1 and 1.0, so that alone shows nothing. It
    takes a third spelling, such as 250.00, or a code that is no whole number, such as 250.1.
    """
    padded = set(filter(_WITH_ZERO_FRACTION.fullmatch, texts))
    others = [text for text in texts if text not in padded]
    bare = [text for text in others if text.removeprefix("-").isdigit()]
    spellings = len({text.partition(".")[2] for text in padded}) + bool(bare)
    coded = sum(any(map(str.isdigit, text)) for text in others) > len(bare)
    return padded if spellings > 2 or (spellings == 2 and coded) else set()


def are_letter_codes(texts: Collection[str]) -> bool:
    """Whether NA or NAN stands among a few capitals each, like EU and APAC."""
    others = set(texts) - MISSING_MARKS
    return (
        not AMBIGUOUS_MARKS.isdisjoint(texts)
        and all(re.fullmatch("[A-Z]{2,5}", text) for text in others)
        and (not others or any(len(text) <= 3 and truth(text) is None for text in others))
    )


def gap_marks(labels: Collection[str]) -> frozenset[str]:
    """The marks that mean a gap beside these labels. Among codes like EU and APAC, NA does not."""
    return MISSING_MARKS - AMBIGUOUS_MARKS if are_letter_codes(labels) else MISSING_MARKS


def sort_labels(names: list[str]) -> list[str]:
    """Labels by value if all are numbers, and else by spelling."""
    names = sorted(names)
    return sorted(names, key=float) if all(map(is_number, names)) else names


def read(column: pd.Series, answers: bool = False) -> tuple[Array, Array]:
    """Each cell's value, or NaN, and its `Cell`. Dates count days from 1970; yes is 1.

    A number with a value label is that number, unless its label is yes or no and `answers` is set.
    """
    values, kind = None, Cell.NUMBER
    if is_number_type(column.dtype):
        values = column.to_numpy(float, na_value=np.nan)
    elif column.dtype.kind == "m":
        values = (column / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan)
    elif column.dtype.kind == "M":
        values, kind = dates.days(column), Cell.DATE
    elif isinstance(column.dtype, pd.StringDtype):
        values = plain_numbers(pa.array(column))
    if values is not None:
        return values, np.where(np.isnan(values), np.int8(Cell.MISSING), np.int8(kind))
    if is_coded(column):
        codes = column.cat.codes.to_numpy()
        found = [_coded_meaning(cell, answers) for cell in named_cells(column)]
        plain = column.cat.categories[len(found) :].to_numpy(float)
    else:
        codes, names = labels(column)
        found, plain = list(map(meaning, names)), np.empty(0)
    numbered = np.column_stack([plain, np.full(len(plain), Cell.NUMBER)])
    meanings = np.vstack([np.reshape(found, (-1, 2)), numbered, (np.nan, Cell.MISSING)])
    return meanings[codes, 0], meanings[:, 1].astype(np.int8)[codes]


def _coded_meaning(cell: Any, answers: bool) -> tuple[float, Cell]:
    if not isinstance(cell, Coded):
        text = label(cell)
        return (np.nan, Cell.MISSING) if text in MISSING_MARKS else meaning(text)
    if cell.scheme is None or (answers and truth(cell.label) is not None):
        return meaning(cell.label)
    return cell.code, Cell.NUMBER


def meaning(text: str) -> tuple[float, Cell]:
    """A label's value, or NaN, and the kind of cell that it is."""
    if is_number(text):
        return float(text), Cell.NUMBER
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("−", "-")
        if is_number(text):
            return float(text), Cell.NUMBER
    if (answer := truth(text)) is not None:
        return float(answer), Cell.YES_NO
    if numerals.is_number(text):
        return np.nan, Cell.UNSURE_NUMBER
    if (day := dates.parse(text)) is not None:
        return day, Cell.DATE
    return np.nan, Cell.UNSURE_DATE if dates.is_ambiguous(text) else Cell.WORD


def numbers(column: pd.Series) -> tuple[Array, Array]:
    """The column as floats, NaN where there is no number, and a mask of the cells with words."""
    values, kinds = read(column)
    words = kinds > (Cell.DATE if column.dtype.kind == "M" else Cell.NUMBER)
    return np.where(words, np.nan, values) if words.any() else values, words


def trimmed(text: Any) -> Any:
    """Arrow strings without the spaces around them, and with nulls for the marks of a gap."""
    text = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.is_in(text, pa.array(sorted(MISSING_MARKS))), None, text)


def plain_numbers(text: Any) -> Array | None:
    """Arrow strings as floats, if each is a plain number or missing."""

    def cast(part: Any) -> Any:
        try:
            return pc.cast(part, pa.float64())
        except pa.ArrowInvalid:
            return None

    # A cast that fails is slow, so the first cells are tried alone.
    head = text[:1000]
    floats = cast(head)
    if floats is not None and len(text) > len(head):
        floats = cast(text)
    if floats is None and cast(trimmed(head)) is not None:
        floats = cast(trimmed(text))
    return None if floats is None else np.asarray(floats.to_numpy(zero_copy_only=False))


def is_missing(column: pd.Series) -> Array:
    if is_number_type(column.dtype):
        return np.asarray(column.isna())
    if is_coded(column):
        return np.asarray(read(column)[1] == Cell.MISSING)
    return np.asarray(labels(column)[0] < 0)


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def is_number_type(dtype: Any) -> bool:
    return bool(dtype.kind in "fiub")


def _factorize(values: Any) -> tuple[Array, Array]:
    column = pd.Series(values, copy=False)
    try:
        codes, distinct = pd.factorize(column)
    except (TypeError, NotImplementedError):
        raise DataError(
            f"column {column.name!r} holds lists or other nested values: give each cell one "
            "value, or leave the column out"
        ) from None
    return codes, np.asarray(distinct)


def _recode(
    codes: Array, spellings: list[str], missing: Collection[str]
) -> tuple[Array, list[str]]:
    names = sorted(set(spellings).difference(missing))
    position = {name: number for number, name in enumerate(names)}
    return np.array([*(position.get(text, -1) for text in spellings), -1])[codes], names
