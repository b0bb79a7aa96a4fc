"""A stored descriptive table, and what follows from the figures that it shows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Self, cast

import numpy as np
import pandas as pd

from fedspan.core.types import Json
from fedspan.estimators.results import Fitted
from fedspan.models.summary import publishing
from fedspan.models.summary.differences import between_means, between_shares
from fedspan.regression.weighting.publishing import without_hidden_balance
from fedspan.report.blocks import Hidden
from fedspan.report.readers.gate import Gate

TABLE_COLUMNS = ("column", "level", "split", "part", "rows", "missing", "count", "share")
TABLE_COLUMNS += ("mean", "sd", "q1", "median", "q3")  # type: ignore[assignment]


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedSummary(Fitted):
    """A descriptive table as stored. A study's is exact, and any other lacks its small cells."""

    #: Each with its name, title, unit, kind and levels, and its "overall" and "groups" cells.
    #: In an earlier release's, "unsplit" says whether some site's rows are in no group's cell.
    columns: list[Json]
    by: str | None
    groups: list[str]
    group_rows: list[int | None]
    floor: int
    codebook: Json
    #: Whether the quartiles are estimates from counts that the sites blurred.
    blurred: bool = False
    #: The column of weights, if the table is weighted.
    weight: str | None = None
    #: What `weighting.balance.assess` gives, if the weights are a propensity's.
    weighting: Json = None
    #: By site and then by column.
    by_site: dict[str, Json] = field(default_factory=dict)
    per_site: list[str] = field(default_factory=list)

    def published(self, gate: Gate) -> Self:
        shown = replace(self, weighting=without_hidden_balance(self.weighting, gate))
        return cast(Self, publishing.published(shown, gate))

    def site_cells(self, column: Json) -> dict[str, Json]:
        name = column["name"]
        return {site: own[name] for site, own in self.by_site.items() if name in own}

    def table(self, marked: bool = False) -> pd.DataFrame:
        """What is hidden is NaN, or if `marked` keeps its mark."""
        lines = [
            {"column": column["name"], "split": split, "part": part, **line}
            for column in self.columns
            for split, cells in (
                ("overall", {"all": column["overall"]}),
                ("group", dict(zip(self.groups, column["groups"], strict=True))),
                ("site", self.site_cells(column)),
            )
            for part, cell in cells.items()
            for line in _lines(column, cell)
        ]
        names = [*TABLE_COLUMNS, "weighted_count"] if self.weight else list(TABLE_COLUMNS)
        table = pd.DataFrame(lines, columns=names).astype(dict.fromkeys(names[4:], float))
        if marked:
            marks = pd.DataFrame(lines, columns=names, dtype=object).to_numpy()
            is_hidden = np.vectorize(lambda value: isinstance(value, Hidden))(marks)
            shown = np.where(table.notna(), table.to_numpy(object), None)
            table = pd.DataFrame(np.where(is_hidden, marks, shown), columns=names, dtype=object)
        # Each line says so, since an exported table may be read without its report.
        return table.assign(weighted_by=self.weight) if self.weight else table

    def differences(self) -> pd.DataFrame:
        """By column, the largest between two groups, and between a site and all rows."""
        lines = {}
        for column in self.columns:
            sites = [(cell, column["overall"]) for cell in self.site_cells(column).values()]
            among = [difference(*pair) for pair in combinations(column["groups"], 2)]
            known = [d for pair in sites if not np.isnan(d := difference(*pair))]
            found = np.max(among or np.nan), max(known, default=np.nan)
            lines[column["name"]] = column.get("differences", found)
        return pd.DataFrame(list(lines.values()), list(lines), ["groups", "sites"])

    @property
    def with_tests(self) -> bool:
        return "test" in self.columns[0]

    def tests(self) -> pd.DataFrame:
        """By column, the test between the groups and its p-value."""
        lines = {column["name"]: column["test"] for column in self.columns}
        return pd.DataFrame.from_dict(lines, orient="index").astype({"p_value": float})


def difference(first: Json, second: Json) -> float:
    """The standardised difference of two cells, or NaN if it would need a hidden figure."""
    if "counts" in first:
        counts = np.array([cell.get("weighted", cell)["counts"] for cell in (first, second)], float)
        return between_shares(counts) if (counts.sum(axis=1) > 0).all() else np.nan
    means, deviations = (np.array([first[key], second[key]], float) for key in ("mean", "sd"))
    return between_means(means, deviations) if np.isfinite([means, deviations]).all() else np.nan


def shares(cell: Json) -> Sequence[float | None]:
    """Each level's share of the rows with a value, or of all rows if the gaps are hidden."""
    cell = cell.get("weighted", cell)
    rows, missing = (cell[key] if is_shown(cell[key]) else 0 for key in ("rows", "missing"))
    whole = rows - missing
    return [count / whole if is_shown(count) and whole > 0 else None for count in cell["counts"]]


def is_shown(figure: float | None) -> bool:
    return figure is not None and not isinstance(figure, Hidden)


def _lines(column: Json, cell: Json) -> Iterator[Json]:
    sizes = {"rows": cell["rows"], "missing": cell["missing"]}
    if "counts" not in cell:
        quartiles = dict(zip(TABLE_COLUMNS[-3:], cell["quartiles"] or (), strict=False))
        yield sizes | {"mean": cell["mean"], "sd": cell["sd"]} | quartiles
        return
    weights = cell.get("weighted", cell)["counts"]
    figures = zip(column["levels"], cell["counts"], shares(cell), weights, strict=True)
    for level, count, share, weight in figures:
        yield sizes | {"level": level, "count": count, "share": share, "weighted_count": weight}
    if not column["levels"]:
        yield sizes
