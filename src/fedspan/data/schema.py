"""The one description of the columns that all sites share."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np
import pandas as pd

from fedspan.core.errors import SettingError, listed
from fedspan.core.types import Array, Json
from fedspan.data import cells
from fedspan.data.checks.profiles import are_two_codes
from fedspan.data.levels import find_levels

Kind = Literal["number", "category"]


@dataclass(frozen=True)
class Column:
    """Pooled facts about one column: moments for a number, levels for a category."""

    name: str
    kind: Kind
    missing: int = 0
    mean: float = 0.0
    #: The population standard deviation; exactly 0 for a constant column.
    scale: float = 0.0
    levels: tuple[str, ...] = ()
    counts: tuple[int, ...] = ()
    #: Whether the numbers are dates, as days from 1970.
    dates: bool = False
    #: Whether the sites' files put the levels in this order, as by the codes of value labels.
    ordered: bool = False
    #: The number that stands for each level in files with value labels, if they all agree on it.
    codes: tuple[str, ...] = ()
    #: Where sites' own estimates are withheld, how its values name sites: it is "constant" within
    #: each and some site has a value to itself, or it is "nested", with each level at one site.
    sites: str = ""

    def find(self, labels: Sequence[str]) -> list[int]:
        """Each label's index among the levels, or -1. A level's code also stands for it."""
        return find_levels(self.levels, labels, self.codes)

    def reference_index(self, level: str | None) -> int:
        """The index of the level that a user named as the reference, or 0 if they named none."""
        if level is None:
            return 0
        # A code such as 250.0 may be a level of its own, beside 250.
        level = level if level in self.levels else cells.label(level)
        if (found := self.find([level])[0]) < 0:
            raise SettingError(
                f"column {self.name!r} has no level {level!r} to take as its reference; it has "
                f"{listed(self.levels, 12) or 'numbers'}"
            )
        return found

    def indices(self, values: pd.Series) -> Array:
        """Each cell's index among the levels, or -1 for a gap or an unknown level."""
        positions, labels = cells.labels(values, self.levels)
        return np.asarray(np.array([*self.find(labels), -1])[positions])

    def in_order(self, levels: Sequence[str]) -> Self:
        """The column with its levels in another order."""
        places = list(map(self.levels.index, levels))
        counts = tuple(self.counts[place] for place in places)
        codes = tuple(self.codes[place] for place in places if self.codes)
        return replace(self, levels=tuple(levels), counts=counts, codes=codes)

    @property
    def form(self) -> str:
        """How a number may be written: as a date, as yes or no if all were 0 or 1, or plainly."""
        if self.dates:
            return "date"
        # The variance of zeros and ones.
        return "binary" if abs(self.scale**2 - self.mean * (1 - self.mean)) < 1e-11 else "plain"

    @property
    def two_codes(self) -> tuple[str, ...]:
        """Its two numbers if they are k and k + 1, as 0 and 1 or 1 and 2 are, and else none."""
        if not (self.scale > 1e-4 and are_two_codes(np.array(self.mean), np.array(self.scale**2))):
            return ()
        return str(math.floor(self.mean)), str(math.ceil(self.mean))

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        listed = {key: tuple(stored[key]) for key in ("levels", "counts")}
        return cls(**stored | listed | {"codes": tuple(stored.get("codes", ()))})


@dataclass(frozen=True)
class Schema:
    """The pooled rows' count, their feature columns and their target."""

    rows: int
    columns: tuple[Column, ...]
    target: Column | None = None

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @cached_property
    def by_name(self) -> dict[str, Column]:
        return {column.name: column for column in self.columns}

    def to_json(self) -> Json:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        target = stored["target"] and Column.from_json(stored["target"])
        return cls(stored["rows"], tuple(map(Column.from_json, stored["columns"])), target)
