"""Columns of a frame as checked numbers, with errors that name the row."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NoReturn

import numpy as np
import pandas as pd

from fedspan.core.errors import DataError
from fedspan.core.types import Array
from fedspan.data import cells
from fedspan.data.cells import Cell
from fedspan.data.columns import find_columns

#: Squares of larger numbers, summed over many rows, overflow.
MAX_MAGNITUDE = 1e140
#: Squares of smaller numbers vanish, so a column of nothing larger would seem constant.
MIN_MAGNITUDE = 1e-140
#: Work on a block goes piece by piece, each of which stays in the processor's cache.
_PIECE_VALUES = 1 << 15

RowNamer = Callable[[int], str]

_ACCEPTED = {
    "plain": [Cell.MISSING, Cell.NUMBER],
    "binary": [Cell.MISSING, Cell.NUMBER, Cell.YES_NO],
    "date": [Cell.MISSING, Cell.DATE],
}


def row_number(row: int) -> str:
    return f"row {row}"


def named_columns(frame: pd.DataFrame, names: Sequence[str], where: str) -> pd.DataFrame:
    """The frame's columns of these names, in this order and spelling."""
    columns = frame.columns.tolist()
    if columns == list(names):
        return frame
    return frame[find_columns(columns, names, where)].set_axis(list(names), axis=1)


def number_block(
    frame: pd.DataFrame, describe_row: RowNamer = row_number, forms: Mapping[str, str] | None = None
) -> Array:
    """(rows, columns) floats with NaN where missing. Refuses words and infinities.

    `forms` names the columns that hold dates ("date") or may say yes and no ("binary").
    """
    block = unchecked_block(frame, describe_row, forms or {})
    check_magnitudes(block, frame.columns, describe_row)
    return np.asarray(block, float)


def number_column(
    column: pd.Series, describe_row: RowNamer = row_number, form: str = "plain"
) -> Array:
    frame = column.to_frame()
    return number_block(frame, describe_row, {frame.columns[0]: form})[:, 0]


def weights(column: pd.Series, describe_row: RowNamer) -> Array:
    values = number_column(column, describe_row)
    refuse_rows(values < 0, column, describe_row, "a weight cannot be negative")
    return values


def refuse_rows(bad: Array, column: pd.Series, describe_row: RowNamer, problem: str) -> None:
    """Raise for the first row that is `bad`, if there is one."""
    if bad.any():
        row = int(bad.argmax())
        raise DataError(f"{describe_row(row)}: {problem}", column.iloc[row])


def unchecked_block(frame: pd.DataFrame, describe_row: RowNamer, forms: Mapping[str, str]) -> Array:
    """The frame as a matrix of any numeric type, to save a copy, with infinities left in."""
    plain = plain_columns(frame)
    if "date" in forms.values():
        plain &= [forms.get(name) != "date" for name in frame.columns]
    if plain.all():
        return plain_block(frame)
    block = np.empty(frame.shape, order="F")
    block[:, plain] = frame.iloc[:, plain].to_numpy(float)
    for position in np.flatnonzero(~plain):
        column = frame.iloc[:, position]
        form = forms.get(column.name, "plain")
        block[:, position], kinds = cells.read(column, answers=form == "binary")
        if (wrong := ~np.isin(kinds, _ACCEPTED[form])).any():
            _refuse_cell(column, form, kinds, wrong, describe_row)
    return block


def plain_columns(frame: pd.DataFrame) -> Array:
    """A mask of the columns that NumPy holds as numbers."""
    return np.array(
        [isinstance(t, np.dtype) and cells.is_number_type(t) for t in frame.dtypes.tolist()], bool
    )


def plain_block(frame: pd.DataFrame) -> Array:
    uniform = len(set(frame.dtypes.tolist())) == 1
    return np.asarray(frame.to_numpy(None if uniform else float))


def pieces(block: Array) -> Iterator[slice]:
    """Slices of rows that fit the cache. They depend on the shape alone, so sums repeat exactly."""
    step = max(16 if block.ndim == 2 else 1, _PIECE_VALUES // max(1, block[:1].size))
    return (slice(start, start + step) for start in range(0, len(block), step))


def check_magnitudes(block: Array, names: Sequence[str], describe_row: RowNamer) -> None:
    if block.dtype.kind != "f" or not block.size:
        return
    largest = max(float(np.fmax.reduce(block, None)), -float(np.fmin.reduce(block, None)))
    if largest > MAX_MAGNITUDE:
        row, position = np.argwhere(np.abs(block, dtype=float) > MAX_MAGNITUDE)[0]
        raise DataError(
            f"{describe_row(int(row))}: column {names[position]!r} holds infinity or a "
            "number too large to compute with",
            block[row, position],
        )


def refuse_small(name: str) -> NoReturn:
    raise DataError(
        f"all the numbers of {name!r} are too small to compute with: give them in a smaller unit"
    )


def _refuse_cell(
    column: pd.Series, form: str, kinds: Array, wrong: Array, describe_row: RowNamer
) -> NoReturn:
    unsure = Cell.UNSURE_DATE if form == "date" else Cell.UNSURE_NUMBER
    certain = wrong & (kinds != unsure)
    row = int((certain if certain.any() else wrong).argmax())
    if certain.any():
        problem = (
            f"holds {'dates' if form == 'date' else 'numbers'}, but this cell does not: correct "
            "or empty it, or for fit and glm list a feature of categories with --categorical"
        )
    elif form == "date":
        problem = (
            "does not show whether the day or the month comes first: give --date-format dmy or "
            "mdy, or write 2024-01-31"
        )
    else:
        problem = (
            "does not show what its commas and points mean: give --decimal point or comma, and "
            "write all its numbers in that way"
        )
    raise DataError(f"{describe_row(row)}: column {column.name!r} {problem}", column.iloc[row])
