"""Single-precision numbers as they were typed, so that a cell of 0.7 meets a cut-off of 0.7."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa


def as_typed(column: pd.Series) -> pd.Series:
    """A column of single or half precision as its shortest decimals: 0.7, and not 0.699999988.

    Any other column is returned as it is.
    """
    if column.dtype.kind != "f" or column.dtype.itemsize >= 8:
        return column
    stored = column.to_numpy(f"f{column.dtype.itemsize}", na_value=np.nan)
    # Arrow is much the faster, but writes a half-precision number with all its binary digits.
    decimals = pa.array(stored if stored.dtype == np.float32 else stored.astype(str))
    numbers = decimals.cast(pa.string()).cast(pa.float64())
    return pd.Series(numbers.to_numpy(zero_copy_only=False), column.index, name=column.name)


def with_typed_columns(frame: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    """The frame with these columns `as_typed`. The given one is not changed."""
    frame = frame.copy(deep=False)
    for name in names:
        column = frame[name]
        if (typed := as_typed(column)) is not column:
            frame[name] = typed
    return frame
