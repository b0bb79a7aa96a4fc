"""The counts of rows that a site's sums would rest on, each of which is held to a floor."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedspan.core.errors import Refusal
from fedspan.core.release import Floors
from fedspan.core.types import Array, Json
from fedspan.disclosure.singling import MANY, odd_cells, odd_design_cells

#: A row with less than this share of the largest weight adds nothing that hides another.
NEGLIGIBLE_WEIGHT = 1e-6
#: Marks the census's count of a level. Pooled, it leaves out the sites where that column looks
#: like numbers, so it can be lower than the count that a step's tally of levels gives.
AT_CENSUS = "census"
#: By kind of count: what is wrong, and the remedy.
_SHORTFALLS = {
    "rows": "with fewer than {floor:,} usable {rows}",
    "weighted": "with fewer than {floor:,} {rows} of non-zero weight: add rows, or drop the "
    "weights",
    "filled": "because column {column!r} is filled in fewer than {floor:,} {rows}: leave the "
    "column out, or empty those cells",
    "level": "because a level of column {column!r} has fewer than {floor:,} {rows}: group rare "
    "levels or leave the column out",
    "odd": "because column {column!r} has one value in all but fewer than {floor:,} {rows}: leave "
    "out the column, or those rows",
    "value": "because column {column!r} has a value that fewer than {floor:,} {rows} share, and is "
    "otherwise constant: leave the column out",
    "identifier": "because column {column!r} has a different value in nearly every row, like an id "
    "or a name: leave the column out",
}


@dataclass(frozen=True)
class RawColumn:
    """A column of a site's file: numbers, or codes into `levels`, with NaN where it is missing."""

    name: str
    values: Array
    levels: Sequence[str] | None = None


@dataclass(frozen=True)
class Count:
    """The number of a site's rows that some sum would rest on. A count of zero reveals no one."""

    #: What is counted: all "rows", those that are "weighted", those in which a column is "filled",
    #: has one "level" or one "value", or is "odd" in that it lacks its commonest value. The kind
    #: "identifier" marks a column of ids, which counts as one row.
    kind: str
    rows: int
    column: str = ""
    level: str = ""
    #: Tells apart counts of the same column that are taken among other rows, or in another array.
    among: str = ""
    #: For a column with no odd row: the value that it has throughout.
    constant: float | None = None
    #: Whether it follows from the counts of one of the file's own columns.
    as_read: bool = False

    @property
    def key(self) -> int:
        """A number for this count that all sites share, so they can pool it without naming it."""
        text = json.dumps([self.kind, self.among, self.column.casefold(), self.level.casefold()])
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")

    def floor(self, floors: Floors) -> int:
        return floors.rows if self.kind in ("rows", "weighted") else floors.level_count

    def is_under(self, floors: Floors) -> bool:
        if self.kind == "weighted":  # a site whose rows all lack weight cannot take part
            return self.rows < self.floor(floors)
        return 0 < self.rows < self.floor(floors)

    def refusal(self, floors: Floors, pooled: bool = False) -> Refusal:
        """The refusal for this count. If the `pooled` count is at fault, it names no site."""
        who, rows = ("a site", "rows at all sites together") if pooled else ("it", "rows")
        why = _SHORTFALLS[self.kind].format(floor=self.floor(floors), column=self.column, rows=rows)
        detail = f"{self.level!r} has {self.rows:,}" if self.level else f"it has {self.rows:,}"
        if self.kind == "identifier":
            detail = ""
        return Refusal(f"{who} refuses to answer {why}", detail)


def weighted_rows(weights: Array) -> Array:
    """Which rows have more than a negligible weight."""
    return np.asarray(weights > NEGLIGIBLE_WEIGHT * np.nanmax(weights, initial=0))


def raw_counts(columns: Sequence[RawColumn], weighted: Array) -> Iterator[Count]:
    """Count the rows behind each of a file's columns, among all rows and those with weight."""
    if not len(weighted):
        return
    yield Count("rows", len(weighted))
    yield Count("weighted", int(weighted.sum()))
    parts = {"": np.ones_like(weighted)}
    if weighted.any() and not weighted.all():
        parts["weighted"] = weighted
    for among, rows in parts.items():
        for column in columns:
            yield from _column_counts(column, column.values[rows], among)


def design_counts(design: Array, names: Sequence[str], among: str) -> Iterator[Count]:
    """For each column, count the rows that lack its commonest value."""
    odd = odd_design_cells(design).sum(axis=0).tolist()
    for position, name in enumerate(names):
        yield _odd(name, odd[position], design[0, position], among)


def level_counts(tally: Mapping[str, Json]) -> Iterator[Count]:
    """The counts in a tally `{column: {level: rows}}`, where a column may be "number:name"."""
    for key, levels in tally.items():
        number, colon, name = key.partition(":")
        for level, rows in levels.items():
            yield Count("level", rows, name if colon and number.isdigit() else key, level)


def _column_counts(column: RawColumn, values: Array, among: str) -> Iterator[Count]:
    filled = values[~np.isnan(values)]
    if column.levels is None:
        yield Count("filled", len(filled), column.name, among=among)
        if len(filled):
            odd = int(odd_cells(filled[:, None]).sum())
            yield _odd(column.name, odd, filled[0], among)
        return
    sizes = np.bincount(filled.astype(np.intp), minlength=len(column.levels))
    # Nearly every row has a level of its own, as in a column of ids or names.
    if len(filled) >= 20 and np.count_nonzero(sizes) > 0.9 * len(filled):
        yield Count("identifier", 1, column.name)
        return
    for level, rows in zip(column.levels, sizes.tolist(), strict=True):
        yield Count("level", rows, column.name, level, among or AT_CENSUS)


def _odd(column: str, rows: int, first: float, among: str) -> Count:
    return Count("odd", min(rows, MANY), column, among=among, constant=None if rows else first)
