"""The counts of rows that a site's sums would rest on, each of which is held to a floor."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedspan.core.errors import Refusal
from fedspan.core.release import Floors
from fedspan.core.singling import MANY, odd_cells, odd_design_cells
from fedspan.core.types import Array, Json

#: A row with less than this share of the largest weight adds nothing that hides another.
NEGLIGIBLE_WEIGHT = 1e-6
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
    """The number of a site's rows that some sum would rest on. None at all is harmless."""

    kind: str
    rows: int
    column: str = ""
    level: str = ""
    #: Tells apart the same column among other rows, or in another design.
    among: str = ""
    #: For the count of a column's odd rows: its value, if it has only one.
    constant: float | None = None

    @property
    def key(self) -> int:
        """The same at every site, so that a secure study can add the counts without their names."""
        text = json.dumps([self.kind, self.among, self.column.casefold(), self.level.casefold()])
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")

    def floor(self, floors: Floors) -> int:
        return floors.rows if self.kind in ("rows", "weighted") else floors.level_count

    def is_under(self, floors: Floors) -> bool:
        return (self.rows > 0 or self.kind == "weighted") and self.rows < self.floor(floors)

    def refusal(self, floors: Floors, pooled: bool = False) -> Refusal:
        """With `pooled`, the words do not say which site refuses."""
        who, rows = ("a site", "rows at all sites together") if pooled else ("it", "rows")
        why = _SHORTFALLS[self.kind].format(floor=self.floor(floors), column=self.column, rows=rows)
        detail = f"{self.level!r} has {self.rows:,}" if self.level else f"it has {self.rows:,}"
        return Refusal(f"{who} refuses to answer {why}", detail * (self.kind != "identifier"))


def weighted_rows(weights: Array) -> Array:
    return np.asarray(weights > NEGLIGIBLE_WEIGHT * np.nanmax(weights, initial=0))


def raw_counts(columns: Sequence[RawColumn], weighted: Array) -> Iterator[Count]:
    """What the sums over a file's own columns rest on, among all rows and those with weight."""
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
    odd = odd_design_cells(design).sum(axis=0).tolist()
    for position, name in enumerate(names):
        yield _odd(name, odd[position], design[0, position], among)


def level_counts(tally: Mapping[str, Json]) -> Iterator[Count]:
    """From `{column: {level: rows}}`. A column's key may start with its number and a colon."""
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
    if len(filled) >= 20 and np.count_nonzero(sizes) > 0.9 * len(filled):
        yield Count("identifier", 1, column.name)
        return
    for level, rows in zip(column.levels, sizes.tolist(), strict=True):
        yield Count("level", rows, column.name, level, among)


def _odd(column: str, rows: int, first: float, among: str) -> Count:
    return Count("odd", min(rows, MANY), column, among=among, constant=None if rows else first)
