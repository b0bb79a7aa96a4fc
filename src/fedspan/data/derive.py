"""Derived variables, such as `years = days / 365.25`: columns that each site computes itself."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from fedspan.core.errors import SettingError
from fedspan.core.types import Array
from fedspan.data import cells, coded
from fedspan.data.expressions import Expression, alternatives, parts
from fedspan.data.selection import Selection
from fedspan.data.tables.table import TEXT
from fedspan.data.where import columns_of, parse_variable

MAX_VARIABLES = 1_000


class Derived:
    """Checked derived variables. Each may read the file's columns, and the variables before it."""

    def __init__(self, texts: Mapping[str, str] | None) -> None:
        texts = {} if texts is None else texts
        if not isinstance(texts, Mapping) or len(texts) > MAX_VARIABLES:
            raise SettingError(
                f"derive takes up to {MAX_VARIABLES:,} names with their expressions, such as "
                '{years = "days / 365.25"}'
            )
        self.texts = dict(texts)
        self.expressions = {name: parse_variable(name, text) for name, text in texts.items()}
        self._sources: dict[str, list[str]] = {}
        if len(later := set(map(cells.fold, texts))) < len(texts):
            raise SettingError("derive has two names that differ only in letter case")
        for name, expression in self.expressions.items():
            read = list(columns_of(expression))
            if early := [column for column in read if cells.fold(column) in later]:
                raise SettingError(
                    f"derive: {name!r} uses {early[0]!r} before it is derived: give each variable "
                    "a new name, and put it after those that it uses"
                )
            found = (source for column in read for source in self.sources(column))
            self._sources[cells.fold(name)] = list(dict.fromkeys(found))
            later.remove(cells.fold(name))

    def __contains__(self, name: str) -> bool:
        return cells.fold(name) in self._sources

    def sources(self, name: str) -> list[str]:
        """The file's columns that a variable is made from. Any other column is its own."""
        return self._sources.get(cells.fold(name), [name])

    def follows(self, name: str, column: str) -> bool:
        """Whether a variable is computed from this column or variable, even through others."""
        steps = self.needed(lambda own: cells.fold(own) == cells.fold(name)).values()
        return any(cells.fold(read) == cells.fold(column) for e in steps for read in columns_of(e))

    def needed(self, wanted: Callable[[str], bool]) -> dict[str, Expression]:
        """The wanted variables, and those that they use, in order."""
        found, read = {}, set[str]()
        for name, expression in reversed(self.expressions.items()):
            if wanted(name) or cells.fold(name) in read:
                found[name] = expression
                read.update(map(cells.fold, columns_of(expression)))
        return dict(reversed(found.items()))


def derived_column(expression: Expression, selection: Selection) -> pd.Series:
    """The variable in the selection's table: numbers, dates, text, or levels in an order."""
    operation, *arguments = expression
    if operation == "factor":
        return derived_column(arguments[0], selection)
    if operation == "column":
        column = selection.column(arguments[0])
        # Text of the file's own type would be read a second time.
        return column.astype(object) if column.dtype == TEXT else column
    values = selection.values(expression)
    if not any(part[0] in ("text", "label", "levels") for part in alternatives(expression)):
        if not selection.gives_date(expression):
            return pd.Series(values)
        seconds = np.where(np.abs(values) < 1e7, np.round(values * 86_400), np.nan)
        return pd.Series(seconds.astype("datetime64[s]"))
    places = np.nan_to_num(values, nan=-1).astype(int)
    if operation != "levels":
        return pd.Series(np.array([*selection.texts, None], object)[places], dtype=object)
    levels = pd.Index(dict.fromkeys(label for _, label in arguments[1:]))
    return coded.factor(levels.get_indexer([*selection.texts, None])[places], list(levels))


def unexplained_rows(expression: Expression, column: pd.Series, selection: Selection) -> Array:
    """A mask of the rows that have no value, though each column that it reads has one."""
    lost = cells.is_missing(column)
    if not lost.any() or any(p[0] == "number" and np.isnan(p[1]) for p in parts(expression)):
        return np.zeros(len(column), bool)
    gaps = [cells.is_missing(selection.column(name)) for name in set(columns_of(expression))]
    return np.asarray(lost & ~np.any(gaps, axis=0))
