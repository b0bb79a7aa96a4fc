"""What principal components need of a table: numbers in every cell."""

import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedspan.core.errors import DataError, FedspanWarning
from fedspan.core.types import Array
from fedspan.data.reading import RowNamer, named_columns, number_block
from fedspan.data.schema import Schema


def check_numeric(schema: Schema) -> None:
    if not schema.columns:
        raise DataError("there are no columns to find components of")
    if words := [column.name for column in schema.columns if column.kind != "number"]:
        raise DataError(
            f"principal components need numbers, and there are categories in "
            f"{', '.join(map(repr, words[:10]))}: encode them, or leave them out with --drop"
        )
    if gappy := next((column for column in schema.columns if column.missing), None):
        raise DataError(
            f"column {gappy.name!r} is missing (NaN) in {gappy.missing:,} of {schema.rows:,} rows: "
            "fill the gaps, or drop those rows, as Sites(complete=True) does"
        )
    if schema.rows < 2:
        raise DataError("principal components need at least two rows, and there is 1 sample")


def read_numbers(
    frame: pd.DataFrame,
    names: Sequence[str],
    describe_row: RowNamer,
    where: str,
    means: Array | None = None,
) -> Array:
    """The named columns. A gap is refused or, given `means`, filled with a warning."""
    block = number_block(named_columns(frame, names, where), describe_row)
    if not (gaps := np.isnan(block)).any():
        return block
    row, column = np.argwhere(gaps)[0]
    first = f"{describe_row(int(row))}: column {names[column]!r} is missing (NaN)"
    if means is None:
        raise DataError(first)
    message = f"{first}; it takes the pooled mean, as do all {gaps.sum():,} missing cells"
    warnings.warn(message, FedspanWarning, stacklevel=2)
    return np.where(gaps, means, block)
