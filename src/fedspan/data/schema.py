"""The one description of the columns that all sites share."""

import math
from dataclasses import asdict, dataclass
from typing import Literal, Self

import numpy as np

from fedspan.core.types import Json
from fedspan.data.checks.profiles import are_two_codes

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
        return cls(**stored | {key: tuple(stored[key]) for key in ("levels", "counts")})


@dataclass(frozen=True)
class Schema:
    """The pooled rows' count, their feature columns and their target."""

    rows: int
    columns: tuple[Column, ...]
    target: Column | None = None

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def to_json(self) -> Json:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: Json) -> Self:
        target = stored["target"] and Column.from_json(stored["target"])
        return cls(stored["rows"], tuple(map(Column.from_json, stored["columns"])), target)
