"""Columns whose cells look like numbers or gaps, but are codes."""

import re
from collections.abc import Collection, Iterable
from itertools import pairwise
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedspan.data import cells

#: A padded column with more values than this holds numbers if they are small or seldom recur.
MAX_SHORT_CODES = 20

#: Stata's .a to .z, and SAS's .A to .Z and ._
_LETTERED_GAP = r"^\.[a-zA-Z_]$"


def distinct(column: Any) -> list[str]:
    return [text.strip() for text in pc.unique(column).drop_null().to_pylist()]


def holds(column: Any, mark: str) -> bool:
    """Whether any cell has this character in it."""
    return bool(pc.any(pc.greater(pc.find_substring(column, mark), -1)).as_py())


def as_category(column: Any) -> pd.Series:
    """A column of Arrow strings whose nulls are gaps, with its codes as they are written."""
    written = pc.utf8_trim_whitespace(column).to_pandas().astype("category")
    return pd.Series(pd.Categorical.from_codes(*cells.labels(written)))


def without_lettered_gaps(column: Any) -> Any:
    """The column with .a and its like as nulls, unless other cells are such as .py."""
    if not holds(column, "."):
        return column
    text = pc.utf8_trim_whitespace(column)
    dotted = distinct(pc.filter(text, pc.starts_with(text, ".")))
    lettered = [cell for cell in dotted if re.match(r"\.[a-zA-Z_]", cell)]
    if not lettered or not all(re.match(_LETTERED_GAP, cell) for cell in lettered):
        return column
    return pc.if_else(pc.is_in(text, pa.array(lettered, text.type)), None, column)


def are_answer_lists(texts: Collection[str]) -> bool:
    """Whether cells such as 1,3 could list a form's answers: 1 and 3, which also stand alone."""
    texts = set(texts) - cells.MISSING_MARKS
    if not all(re.fullmatch(r"(0|[1-9]\d?)(,[1-9]\d?)*", text) for text in texts):
        return False
    lists = [list(map(int, text.split(","))) for text in texts if "," in text]
    parts = {str(part) for parts in lists for part in parts}
    rising = all(a < b for parts in lists for a, b in pairwise(parts))
    halves = all(parts[1:] == [5] for parts in lists)
    return rising and not halves and 2 * len(parts & texts) >= len(parts)


def are_padded_codes(texts: Iterable[str], rows: int) -> bool:
    """Whether whole numbers, some with leading zeros, are like 02134 and not like a month's 07."""
    digits = {text for text in texts if text.isdigit()}
    values = set(map(float, digits))
    measured = len(values) > MAX_SHORT_CODES and (max(values) < 1000 or 2 * len(values) > rows)
    return not measured and any(text[0] == "0" and len(text) > 2 for text in digits)


def without_grouping(column: Any) -> Any:
    """Ids from a spreadsheet that wrote 999, 1.000 and 1.001 without the points."""
    if not pc.any(pc.ends_with(column, ".000")).as_py():
        return column
    texts = set(distinct(column)) - {""}
    dotted = {text for text in texts if "." in text}
    grouped = all(re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})*", text) for text in texts)
    if grouped and any(not text.endswith(".000") for text in dotted):
        return pc.replace_substring(column, ".", "")
    return column
