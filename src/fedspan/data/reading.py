"""Columns of a frame as checked numbers, with errors that name the row."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from fedspan.core.errors import DataError
from fedspan.core.types import Array
from fedspan.data import cells
from fedspan.data.columns import find_column

#: Squares of larger numbers, summed over many rows, overflow.
MAX_MAGNITUDE = 1e140

RowNamer = Callable[[int], str]


def row_number(row: int) -> str:
    return f"row {row}"


def named_columns(frame: pd.DataFrame, names: Sequence[str], where: str) -> pd.DataFrame:
    """The frame's columns of these names, in this order and spelling."""
    if list(frame.columns) == list(names):
        return frame
    found = [find_column(frame.columns, name, where) for name in names]
    return frame[found].set_axis(list(names), axis=1)


def number_block(frame: pd.DataFrame, describe_row: RowNamer = row_number) -> Array:
    """(rows, columns) floats with NaN where missing. Refuses words and infinities."""
    if all(isinstance(dtype, np.dtype) and cells.is_number_type(dtype) for dtype in frame.dtypes):
        block: Array = frame.to_numpy(float)
    else:
        block = np.empty(frame.shape, order="F")
        for position, (name, column) in enumerate(frame.items()):
            block[:, position], words = cells.numbers(column)
            if words.any():
                row = int(words.argmax())
                raise DataError(
                    f"{describe_row(row)}: column {name!r} holds numbers, but this cell does not",
                    column.iloc[row],
                )
    if (
        block.size
        and max(np.fmax.reduce(block, None), -np.fmin.reduce(block, None)) > MAX_MAGNITUDE
    ):
        row, position = np.argwhere(np.abs(block) > MAX_MAGNITUDE)[0]
        raise DataError(
            f"{describe_row(int(row))}: column {frame.columns[position]!r} holds infinity or a "
            "number too large to compute with",
            block[row, position],
        )
    return block


def number_column(column: pd.Series, describe_row: RowNamer = row_number) -> Array:
    return number_block(column.to_frame(), describe_row)[:, 0]
