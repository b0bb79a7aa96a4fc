"""Finding a column by the name that a person typed."""

import difflib
from collections.abc import Iterable

from fedspan.core.errors import DataError


def column_key(name: str) -> str:
    return name.strip().casefold()


def match_column(columns: Iterable[str], name: str) -> str | None:
    """The column of that name or, failing that, the only one that differs just in letter case."""
    if name in columns:
        return name
    alike = [column for column in columns if column_key(column) == column_key(name)]
    return alike[0] if len(alike) == 1 else None


def find_column(columns: Iterable[str], name: str, where: str) -> str:
    if (found := match_column(columns, name)) is not None:
        return found
    known = list(columns)
    if close := difflib.get_close_matches(name, known, n=1):
        raise DataError(f"{where} has no column {name!r}; did you mean {close[0]!r}?")
    listed = ", ".join(map(repr, known[:12])) + (", ..." if len(known) > 12 else "")
    raise DataError(f"{where} has no column {name!r}; it has {listed}")
