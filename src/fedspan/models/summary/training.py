"""The exchanges of a descriptive table, and its assembly."""

import warnings
from dataclasses import dataclass, replace

import numpy as np

from fedspan.algorithms.summaries.histograms import EXTRA_EXCHANGES, TOLERANCE, Search, padded
from fedspan.core.aggregate import Answer
from fedspan.core.errors import DataError, FedspanWarning
from fedspan.core.federation import Federation
from fedspan.core.types import Array, Arrays, Json
from fedspan.data.agreement import agree_schema
from fedspan.data.codebook.draft import draft_codebook
from fedspan.data.codebook.model import Codebook, Field
from fedspan.data.schema import Column, Kind
from fedspan.data.sites import codebook_of
from fedspan.data.survey import SpreadSurvey
from fedspan.models.summary.cells import Cells, cells_from_moments
from fedspan.models.summary.result import FittedSummary
from fedspan.models.summary.steps import Described, HistogramSurvey, first_search
from fedspan.models.summary.suppression import hidden_parts
from fedspan.models.summary.tabulation import Tabulation, level_cell

MAX_GROUPS = 20
MAX_COLUMNS = 1_000


@dataclass
class _FirstHistograms:
    """Coarse histograms of the columns, gathered in the second exchange of `agree_schema`."""

    federation: Federation

    def measure(self, survey: SpreadSurvey, means: Array, scales: Array) -> Answer:
        if not 0 < len(survey.numbers) + len(survey.categories) <= MAX_COLUMNS:
            raise DataError(
                f"a table describes 1 to {MAX_COLUMNS:,} columns: name some with --features"
            )
        self.names = survey.numbers
        self.search = first_search(means, scales, self.federation.n_rows)
        step = HistogramSurvey(**vars(survey)).measure_and_count
        answer = self.federation.ask(
            step, means=means, scales=scales, intervals=self.search.intervals
        )
        self.histograms, self.gaps = answer.total["histograms"], answer.tally.get("gaps", {})
        return answer

    def joined(self, columns: list[Column], target: Column | None, floor: int) -> Array:
        """A (columns, groups) mask of the groups to sum as one, so that no total is too small.

        Sites that send plain sums hold their own to the floor.
        """
        joined = np.zeros((len(columns), len(target.levels) if target else 1), bool)
        if target is not None and self.federation.secure:
            for own, column in zip(joined, columns, strict=True):
                gaps = self.gaps.get(column.name, {})
                values = np.array(target.counts)
                for group, rows in zip(target.find([*gaps]), gaps.values(), strict=True):
                    values[group] -= rows
                own[:] = hidden_parts(values, floor)
        return joined

    def of_columns(self, columns: list[Column]) -> tuple[Search, Array]:
        """The quantile search among these columns alone, and their histograms."""
        place = {name: number for number, name in enumerate(self.names)}
        chosen = np.array([place[column.name] for column in columns], int)
        return self.search.of_columns(chosen), self.histograms[chosen]


def describe(
    federation: Federation, grouped: bool, floor: int, weight: str | None
) -> FittedSummary:
    first = _FirstHistograms(federation)
    target: Kind | None = "category" if grouped else None
    schema = agree_schema(federation, target, measure=first.measure, needs_moments=True)
    by, groups = (schema.target.name, schema.target.levels) if schema.target else (None, ())
    if len(groups) > MAX_GROUPS:
        raise DataError(f"column {by!r} makes {len(groups)} groups, and the limit is {MAX_GROUPS}")
    federation.prepare(described := Described(schema))
    tabulation = Tabulation(
        max(1, len(groups)),
        tuple(column.name for column in described.numbers),
        tuple((name, len(levels)) for name, levels in described.levels.items()),
        weighted=weight is not None,
    )
    joined = first.joined(described.numbers, schema.target, floor)
    answer, pooled = _tabulate(first, tabulation, described.numbers, joined, floor)
    pooled |= _level_cells(described, answer.total)

    sizes = answer.total["rows"]
    if not sizes.any():
        raise DataError(f"the weight {weight!r} is 0 in every row, so there is nothing to describe")
    # A study's table is stored exact, since the gate for readers needs all of the plan's counts.
    is_exact = federation.costly_exchanges
    hidden_groups = hidden_parts(sizes, floor) & (grouped and not is_exact)
    codebook = codebook_of(federation.source) or Codebook({})
    columns, by_site = [], {site: dict[str, Json]() for site in answer.facts}
    for column in schema.columns:
        name, (*parts, overall) = column.name, pooled[column.name]
        sites = {site: own[name] for site, own in answer.facts.items() if name in own}
        shown = Cells(overall, parts, sites)
        shown = shown if is_exact else shown.suppressed(hidden_groups, floor)
        for site, cell in shown.sites.items():
            by_site[site][name] = cell
        field = codebook.field_of(name) or Field(name)
        heading = {"name": name, "title": field.title, "unit": field.unit}
        kind = "category" if name in described.levels else "date" if column.dates else "number"
        heading |= {"kind": kind, "levels": described.levels.get(name, ())}  # type: ignore[dict-item]
        cells = {"overall": shown.overall, "groups": shown.groups[: len(groups)]}
        columns.append(heading | cells | {"unsplit": grouped and parts[-1]["rows"] > 0})
    group_rows = [
        None if h else rows for rows, h in zip(sizes.tolist(), hidden_groups, strict=True)
    ]
    return FittedSummary(
        columns=columns,
        by=by,
        groups=list(groups),
        group_rows=group_rows[: len(groups)],
        floor=floor,
        codebook=draft_codebook(schema),
        blurred=federation.floors.level_count > 1 and not federation.secure,
        weight=weight,
        by_site=by_site,
        per_site=["by_site"],
    )


def _tabulate(
    first: _FirstHistograms,
    tabulation: Tabulation,
    columns: list[Column],
    joined: Array,
    floor: int,
) -> tuple[Answer, dict[str, list[Json]]]:
    """The sites' sums, and each number's cells: by group, of the rows not split, and of all.

    One exchange is enough unless huge values have crowded all others into a few bins. The sums
    are then asked for again, with closer bins, until the quartiles are found.
    """
    federation, (start, histograms) = first.federation, first.of_columns(columns)
    edges = start.finer_edges(histograms)
    # The sums are taken about the medians. About a mean that one huge cell has moved, those of
    # the other groups would lose all their digits.
    medians = start.narrowed(histograms).quantiles[:, 1]
    parts = tabulation.groups + 2
    start = replace(start, weighted=tabulation.weighted)
    searches = [start.of_columns(np.full(parts, j)) for j in range(len(edges))]
    loose = np.outer([column.scale > 0 for column in columns], [True] * parts).astype(bool)
    loose[:, -2] = False  # The rows that were not split are not shown.
    for extra in range(EXTRA_EXCHANGES + 1):
        centers = np.nan_to_num(medians)
        answer = federation.ask(tabulation.tabulate, means=centers, edges=edges, joined=joined)
        moments = _with_total(answer.total["moments"])
        by_group = answer.total["bin_weights" if tabulation.weighted else "histograms"]
        for j, own in enumerate(by_group):
            searches[j] = searches[j].narrowed(_with_total(own.T).T, edges[[j] * parts])
            # A search that had to go on is taken further, since it may rest on few bins yet.
            loose[j] &= searches[j].loose(TOLERANCE**2 if extra else TOLERANCE)
        loose &= moments[:, 1] >= floor
        if not loose.any():
            break
        edges = padded([s.closer_edges(own) for s, own in zip(searches, loose, strict=True)])
        medians = np.array([search.quantiles[-1, 1] for search in searches])

    cells = {}
    for j, (name, search) in enumerate(zip(tabulation.numbers, searches, strict=True)):
        if (unsettled := loose[j] & search.loose()).any():
            warnings.warn(
                f"the quartiles of column {name!r} may be off by up to "
                f"{search.errors[unsettled].max():.2g}, since its values lie far apart",
                FedspanWarning,
                stacklevel=2,
            )
        moments[j][2:, np.flatnonzero(joined[j])] = np.nan
        cells[name] = cells_from_moments(moments[j], centers[j], search.quantiles)
    return answer, cells


def _level_cells(described: Described, total: Arrays) -> dict[str, list[Json]]:
    """Each category's cells: by group, of the rows not split, and of all."""
    sums = [_with_total(total[key]) for key in ("counts", "level_weights") if key in total]
    cells, start = {}, 0
    for name, levels in described.levels.items():
        lines = slice(start, start := start + len(levels) + 1)
        cells[name] = list(map(level_cell, *(each[lines].T.tolist() for each in sums)))
    return cells


def _with_total(by_group: Array) -> Array:
    """The sums by group, along the last axis, followed by their total."""
    return np.concatenate([by_group, by_group.sum(axis=-1, keepdims=True)], axis=-1)
