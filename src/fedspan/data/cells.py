"""What one cell means: missing, a number, or a label."""

import re
from typing import Any

import numpy as np
import pandas as pd

from fedspan.core.types import Array

MISSING_MARKS = frozenset({"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "?", "."})

_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?)", re.IGNORECASE | re.ASCII)
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9]\d*))\.0+")


def label(value: Any) -> str:
    """The one spelling of a site or level: 7, 7.0 and "7" agree, while "007" is its own."""
    text = str(value).strip()
    whole = _WHOLE_NUMBER.fullmatch(text)
    return whole[1] if whole else text


def site_labels(values: Any) -> tuple[Array, list[str]]:
    """Codes into distinct names, -1 where empty. Any text is a name, even "NA"."""
    return _factorize(values, frozenset({""}))


def labels(values: Any) -> tuple[Array, list[str]]:
    """Codes into distinct labels, -1 where missing."""
    return _factorize(values, MISSING_MARKS)


def numbers(column: pd.Series) -> tuple[Array, Array]:
    """The column as floats, NaN where there is no number, and a mask of the cells with words.

    Dates count days from 1970.
    """
    no_words = np.zeros(len(column), bool)
    if is_number_type(column.dtype):
        return column.to_numpy(float, na_value=np.nan), no_words
    if column.dtype.kind in "Mm":
        span = column if column.dtype.kind == "m" else column - pd.Timestamp(0, tz=column.dt.tz)
        return (span / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan), no_words
    codes, distinct = labels(column)
    parsed = [float(text) if _NUMBER.fullmatch(text) else np.nan for text in distinct]
    values = np.array([*parsed, np.nan])[codes]
    return values, np.isnan(values) & (codes >= 0)


def is_missing(column: pd.Series) -> Array:
    if is_number_type(column.dtype):
        return np.asarray(column.isna())
    return np.asarray(labels(column)[0] < 0)


def is_number_type(dtype: Any) -> bool:
    return bool(dtype.kind in "fiub")


def _factorize(values: Any, missing: frozenset[str]) -> tuple[Array, list[str]]:
    codes, distinct = pd.factorize(pd.Series(values, copy=False))
    spellings = [label(value) for value in np.asarray(distinct)]
    names = sorted(set(spellings) - missing)
    position = {name: number for number, name in enumerate(names)}
    return np.array([*(position.get(text, -1) for text in spellings), -1])[codes], names


def in_order(names: list[str]) -> list[str]:
    """Labels by value if all are numbers, and else by spelling."""
    names = sorted(names)
    return sorted(names, key=float) if all(map(_NUMBER.fullmatch, names)) else names
