"""Tables from statistical files, in which a column that cannot be read fails only if it is used."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import pandas as pd

from fedspan.core.errors import DataError
from fedspan.data.tables.layout import check_names
from fedspan.data.tables.table import Table

Stored = TypeVar("Stored")


class Unreadable(DataError):
    """Why a column cannot be read, in words that follow its name."""


def typed_table(
    path: Path,
    names: Sequence[str],
    stored: Sequence[Stored],
    convert: Callable[[Stored], pd.Series],
    rows: int,
) -> Table:
    """A table of the converted columns. One that is `Unreadable` is empty, and keeps its error."""
    check_names(names, path)
    columns, unreadable = {}, {}
    for name, column in zip(names, stored, strict=True):
        try:
            columns[name] = convert(column)
        except Unreadable as why:
            columns[name] = pd.Series(np.full(rows, np.nan))
            unreadable[name] = DataError(f"column {name!r} of {path} {why.message}", why.value)
    return Table(path, pd.DataFrame(columns), np.arange(rows) + 1, unreadable=unreadable)


def decoded(text: bytes, encoding: str) -> str:
    try:
        return text.decode("ascii" if text.isascii() else encoding)
    except (UnicodeError, LookupError):
        problem = f"has text that cannot be read as {encoding}: give the file's --encoding"
        raise Unreadable(problem, text) from None
