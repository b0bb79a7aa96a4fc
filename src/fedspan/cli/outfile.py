"""How a command knows a table at --out for an earlier output of its own."""

import warnings
from pathlib import Path

from fedspan.core.errors import DataError
from fedspan.data.tables import read_table


def column_names(path: Path) -> list[str]:
    """A table's columns, or none if the file is no table."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return list(read_table(path).cells.columns)
    except DataError:
        return []
