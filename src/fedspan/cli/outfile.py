"""What a command may replace when --out names a file."""

import warnings
from collections.abc import Callable
from pathlib import Path

from fedspan.core.errors import DataError, SettingError
from fedspan.data.tables import read_table


def check_replaceable(out: Path, overwrite: bool, is_earlier: Callable[[Path], bool]) -> None:
    """Refuse to replace a file that is neither empty nor an earlier output, unless told to."""
    if out.is_file() and out.stat().st_size and not overwrite and not is_earlier(out):
        raise SettingError(
            f"{out} exists, and is not an earlier output of this command: choose another --out, "
            "or replace it with --overwrite"
        )


def column_names(path: Path) -> list[str]:
    """A table's columns, or none if the file is no table."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return list(read_table(path).cells.columns)
    except DataError:
        return []
