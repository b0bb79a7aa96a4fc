"""Finding a column by the name that a person typed."""

import difflib
from collections.abc import Iterable

from fedspan.core.errors import DataError, listed
from fedspan.data.cells import fold, label


def match_column(columns: Iterable[str], name: str) -> str | None:
    """The column of that name or, failing that, the only one that differs just in letter case."""
    return name if name in columns else match_columns(columns, [name])[0]


def match_columns(columns: Iterable[str], names: Iterable[str]) -> list[str | None]:
    known = set(columns)
    alike: dict[str, str | None] = {}
    for column in known:
        key = fold(column)
        alike[key] = None if key in alike else column
    return [
        name if name in known else alike.get(fold(name), _as_read(known, name)) for name in names
    ]


def _as_read(known: set[str], name: str) -> str | None:
    """The column whose name is this one tidied, as a header is when it is read."""
    return tidied if (tidied := label(name)) in known else None


def find_column(columns: Iterable[str], name: str, where: str) -> str:
    if (found := match_column(columns, name)) is not None:
        return found
    known = list(columns)
    if close := difflib.get_close_matches(name, known, n=1):
        raise DataError(f"{where} has no column {name!r}; did you mean {close[0]!r}?")
    raise DataError(f"{where} has no column {name!r}; it has {listed(known, 12) or 'none'}")


def find_columns(columns: Iterable[str], names: Iterable[str], where: str) -> list[str]:
    """The column for each name, found in linear time. No column stands for two names."""
    known, names = list(columns), list(names)
    found: dict[str, str] = {}
    columns_found = []
    for name, column in zip(names, match_columns(known, names), strict=True):
        column = find_column(known, name, where) if column is None else column
        if found.setdefault(column, name) != name:
            raise DataError(f"{where} has one column for both {found[column]!r} and {name!r}")
        columns_found.append(column)
    return columns_found
