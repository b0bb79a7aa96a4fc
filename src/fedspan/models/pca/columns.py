"""What principal components need of a table: numbers in every cell."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd

from fedspan.core.errors import DataError, FedspanWarning, listed
from fedspan.core.types import Array
from fedspan.data import cells
from fedspan.data.reading import RowNamer, named_columns, number_block
from fedspan.data.schema import Column, Schema


def numeric_schema(schema: Schema) -> Schema:
    """The schema with yes and no as 1 and 0. Other categories, and gaps, are refused."""
    schema = replace(schema, columns=tuple(map(_as_number, schema.columns)))
    if not schema.columns:
        raise DataError("there are no columns to find components of")
    if words := [column.name for column in schema.columns if column.kind != "number"]:
        raise DataError(
            f"principal components need numbers, and there are categories in "
            f"{listed(words, 10)}: encode them, or leave them out with --drop"
        )
    if gappy := next((column for column in schema.columns if column.missing), None):
        raise DataError(
            f"column {gappy.name!r} is missing (NaN) in {gappy.missing:,} of {schema.rows:,} rows: "
            "fill them in, or drop those rows, as Sites(complete=True) does"
        )
    if schema.rows < 2:
        raise DataError("principal components need at least two rows, and there is 1 sample")
    return schema


def _as_number(column: Column) -> Column:
    answers = [cells.truth(level) for level in column.levels]
    if not answers or None in answers:
        return column
    share = float(np.average(np.array(answers), weights=column.counts))
    return Column(column.name, "number", column.missing, share, (share * (1 - share)) ** 0.5)


def read_numbers(
    frame: pd.DataFrame,
    schema: Schema,
    describe_row: RowNamer,
    where: str,
    fill: bool = False,
) -> Array:
    """The schema's columns. A gap is refused or, with `fill`, gets the mean and a warning."""
    names, forms = schema.names, {column.name: column.form for column in schema.columns}
    block = number_block(named_columns(frame, names, where), describe_row, forms)
    if not (gaps := np.isnan(block)).any():
        return block
    row, column = np.argwhere(gaps)[0]
    first = f"{describe_row(int(row))}: column {names[column]!r} is missing (NaN)"
    if not fill:
        raise DataError(first)
    message = f"{first}; it takes the pooled mean, as do all {gaps.sum():,} missing cells"
    warnings.warn(message, FedspanWarning, stacklevel=2)
    return np.where(gaps, [column.mean for column in schema.columns], block)
