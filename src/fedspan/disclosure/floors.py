"""Counts of the people that a sum would rest on, and when other sites' people make up for a few.

Under secure sums a site with too few people in some cell may still answer, if the cell has enough
people outside any one site, since each site can subtract its own term from a total. To find that
out, the sites add up a table of how many of them have which count. A count that reaches its floor
is blurred there, so that the table says little more than that.
"""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedspan.core.errors import Refusal
from fedspan.core.types import Array

#: A row with less than this share of the largest weight adds nothing that hides another.
NEGLIGIBLE_WEIGHT = 1e-6
#: An entry of the table has a count's key in its upper bits, and the blurred count in these.
_SIZE_BITS = 16
#: By kind of count: what is wrong, and the remedy.
_SHORTFALLS = {
    "rows": "there are fewer than {floor:,} usable {people}",
    "weighted": "there are fewer than {floor:,} {people} of non-zero weight: add rows, or drop the "
    "weights",
    "coefficients": "the model needs {floor:,} {people}, three for each coefficient, or its sums "
    "would give each row away: use fewer terms",
    "people": "its sums would rest on fewer than {floor:,} {people}",
    "filled": "column {column!r} is filled in fewer than {floor:,} {people}: leave the column out, "
    "or empty those cells",
    "level": "a level of column {column!r} has fewer than {floor:,} {people}: group rare levels or "
    "leave the column out",
    "label": "a level of column {column!r} has fewer than {floor:,} {people}, and its name might "
    "point to them: declare the level in a codebook",
    "odd": "column {column!r} has one value in all but fewer than {floor:,} {people}: leave out "
    "the column, or those rows",
    "value": "column {column!r} has a value that fewer than {floor:,} {people} share, and is "
    "otherwise constant: leave the column out",
    "interaction": "a cell of {column!r} has fewer than {floor:,} {people}: group rare "
    "levels, or leave out a term that crosses these columns. Subgroups are crossed with the "
    "treatment, and a propensity's terms with all others",
    "pair": "{column} agree in all but fewer than {floor:,} {people}: use only one of them",
    "pattern": "fewer than {floor:,} {people} are in just the analyses {column}: impute the "
    "missing values, or give the analyses the same columns",
    "combination": "{column} together single out fewer than {floor:,} {people}: leave out one of "
    "these columns, or those rows",
}
#: The kinds for which the count of all sites together is enough, whoever holds the people.
_IN_ALL = ("rows", "weighted", "coefficients", "label")


@dataclass(frozen=True)
class Count:
    """The number of a site's people that some sum would rest on. A count of zero reveals no one."""

    #: What is counted; see `_SHORTFALLS`.
    kind: str
    people: int
    floor: int
    #: With the kind, this says which count it is, in words that are the same at every site.
    name: tuple[str, ...] = ()
    #: For messages: the columns, the level, and "rows" if the plan does not name people.
    column: str = ""
    level: str = ""
    unit: str = "rows"

    @cached_property
    def key(self) -> int:
        """A number under which the sites pool this count without naming it."""
        text = json.dumps(["level" if self.kind == "value" else self.kind, *self.name])
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6])

    @property
    def is_small(self) -> bool:
        return 0 < self.people < self.floor

    @property
    def blurred(self) -> int:
        """The count if it is under the floor, and else one, two or four times the floor."""
        steps = [times * self.floor for times in (1, 2, 4) if times * self.floor <= self.people]
        return min(max(steps, default=self.people), (1 << _SIZE_BITS) - 1)

    def shortfall(self, pooled: "Pooled | None" = None) -> str:
        """What is wrong and its remedy, here or in the `pooled` counts. It names no level."""
        people = self.unit
        if pooled is not None:
            is_enough = pooled.total(self) >= self.floor
            people += " outside one site" if is_enough else " at all sites together"
        return _SHORTFALLS[self.kind].format(floor=self.floor, column=self.column, people=people)

    def refusal(self, pooled: "Pooled | None" = None) -> Refusal:
        """The refusal for this count. If the `pooled` count is at fault, it names no site."""
        detail = f"{self.level!r} has {self.people:,}" if self.level else f"it has {self.people:,}"
        who = "it" if pooled is None else "a site"
        return Refusal(f"{who} refuses to answer because {self.shortfall(pooled)}", detail)


def figure(number: int, kind: str, *name: str) -> Count:
    """An entry of the table that counts no people, and so is not blurred. It holds 16 bits."""
    return Count(kind, number, 1 << _SIZE_BITS, name)


def table_of(counts: Iterable[Count]) -> dict[int, int]:
    """A site's term of the table of pooled counts."""
    return Counter({(count.key << _SIZE_BITS) | count.blurred for count in counts})


def sizes_in(table: Mapping[int, int]) -> list[int]:
    """The blurred counts of a site's table, for its log."""
    return sorted(entry % (1 << _SIZE_BITS) for entry in table)


class Pooled:
    """The sum of all sites' tables: for each count, how many sites have which blurred number."""

    def __init__(self, table: Mapping[int, int]) -> None:
        self._sizes: dict[int, Counter[int]] = defaultdict(Counter)
        for entry, sites in table.items():
            key, size = divmod(entry, 1 << _SIZE_BITS)
            self._sizes[key][size] = sites

    def __bool__(self) -> bool:
        return bool(self._sizes)

    def sizes(self, count: Count) -> Counter[int]:
        return self._sizes.get(count.key, Counter())

    def total(self, count: Count) -> int:
        """All sites together have at least this many people."""
        return sum(size * sites for size, sites in self.sizes(count).items())

    def spare(self, count: Count) -> int:
        """By how much the floor is exceeded even without the site that has the most."""
        largest = 0 if count.kind in _IN_ALL else max(self.sizes(count), default=0)
        return self.total(count) - largest - count.floor

    def hides(self, count: Count) -> bool:
        return self.spare(count) >= 0

    def small_share(self, count: Count) -> float:
        """The share of the people who are at sites that do not reach the floor alone."""
        small = sum(size * sites for size, sites in self.sizes(count).items() if size < count.floor)
        return small / total if (total := self.total(count)) else 1.0

    def large_sites(self, count: Count) -> int:
        """How many sites reach the floor alone."""
        return sum(sites for size, sites in self.sizes(count).items() if size >= count.floor)


def weighted_rows(weights: Array) -> Array:
    """Which rows have more than a negligible weight."""
    return np.asarray(weights > NEGLIGIBLE_WEIGHT * np.nanmax(weights, initial=0))
