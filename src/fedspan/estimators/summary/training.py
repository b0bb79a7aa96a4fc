"""The three exchanges of a descriptive table, and its assembly."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fedspan.algorithms.summaries.histograms import Search
from fedspan.algorithms.summaries.suppression import hidden_parts
from fedspan.algorithms.summaries.tabulation import Tabulation
from fedspan.core.aggregate import Answer
from fedspan.core.errors import DataError, FedspanWarning
from fedspan.core.federation import Federation
from fedspan.core.types import Array, Arrays, Json
from fedspan.data.agreement import agree_schema
from fedspan.data.codebook.draft import draft_codebook
from fedspan.data.codebook.model import Codebook, Field
from fedspan.data.levels import find_levels
from fedspan.data.schema import Column
from fedspan.data.survey import SpreadSurvey
from fedspan.estimators.summary.cells import Cells, level_cells, number_cells
from fedspan.estimators.summary.fitted import FittedSummary
from fedspan.estimators.summary.steps import Described, HistogramSurvey, first_search

MAX_GROUPS = 20
MAX_COLUMNS = 1_000
FINE_BINS = 2_048


@dataclass
class _FirstHistograms:
    """Coarse histograms of the columns, gathered in the second exchange of `agree_schema`."""

    federation: Federation

    def measure(self, survey: SpreadSurvey, means: Array, scales: Array) -> Answer:
        if not 0 < len(survey.numbers) + len(survey.categories) <= MAX_COLUMNS:
            raise DataError(
                f"a table describes 1 to {MAX_COLUMNS:,} columns: name some with --features"
            )
        self.names, self.search = (
            survey.numbers,
            first_search(means, scales, self.federation.n_rows),
        )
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
                for group, rows in zip(
                    find_levels(target.levels, [*gaps]), gaps.values(), strict=True
                ):
                    values[group] -= rows
                own[:] = hidden_parts(values, floor)
        return joined

    def refined(self, columns: list[Column]) -> tuple[Search, Array]:
        """The quantile search among these columns alone, and the edges of finer histograms."""
        place = {name: number for number, name in enumerate(self.names)}
        chosen = np.array([place[column.name] for column in columns], int)
        search = _of_columns(self.search, chosen)
        return search, search.finer_edges(self.histograms[chosen], FINE_BINS)


def describe(federation: Federation, grouped: bool, floor: int) -> FittedSummary:
    first = _FirstHistograms(federation)
    schema = agree_schema(federation, "category" if grouped else None, measure=first.measure)
    by, groups = (schema.target.name, schema.target.levels) if schema.target else (None, ())
    if len(groups) > MAX_GROUPS:
        raise DataError(f"column {by!r} makes {len(groups)} groups, and the limit is {MAX_GROUPS}")
    federation.prepare(described := Described(schema))
    search, edges = first.refined(described.numbers)
    tabulation = Tabulation(
        max(1, len(groups)),
        tuple(column.name for column in described.numbers),
        tuple((name, len(levels)) for name, levels in described.levels.items()),
    )
    means = np.array([column.mean for column in described.numbers])
    joined = first.joined(described.numbers, schema.target, floor)
    answer = federation.ask(tabulation.tabulate, means=means, edges=edges, joined=joined)
    pooled = dict(_number_cells(described, answer.total, search, edges, joined))
    pooled |= _level_cells(described, answer.total["counts"])

    sizes = answer.total["rows"]
    hidden_groups = hidden_parts(sizes, floor) & grouped
    stored = getattr(federation.source, "codebook", None)
    codebook = Codebook({}) if stored is None else Codebook.from_json(stored)
    columns, by_site = [], {site: dict[str, Json]() for site in answer.facts}
    for column in schema.columns:
        name, (*parts, overall) = column.name, pooled[column.name]
        sites = {site: own[name] for site, own in answer.facts.items() if name in own}
        shown = Cells(overall, parts, sites).suppressed(hidden_groups, floor)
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
        by_site=by_site,
        per_site=["by_site"],
    )


def _number_cells(
    described: Described, total: Arrays, search: Search, edges: Array, joined: Array
) -> Iterator[tuple[str, list[Json]]]:
    """Each column's cells by group, then of the rows not split, then of all."""
    for j, column in enumerate(described.numbers):
        histograms = _with_total(total["histograms"][j].T).T
        each = np.full(len(histograms), j)
        found = _of_columns(search, each).narrowed(histograms, edges[each])
        quartiles = found.quantiles
        spread = quartiles[:, 2] - quartiles[:, 0]
        if (loose := (found.error > 0.01 * spread) & (spread > 0) & (found.counts >= 20)).any():
            warnings.warn(
                f"the quartiles of column {column.name!r} may be off by up to "
                f"{found.error[loose].max():.2g}, since its values lie far apart",
                FedspanWarning,
                stacklevel=2,
            )
        moments = _with_total(total["moments"][j])
        moments[2:, np.flatnonzero(joined[j])] = np.nan
        yield column.name, number_cells(moments, column.mean, quartiles)


def _level_cells(described: Described, counts: Array) -> dict[str, list[Json]]:
    ends = np.cumsum([len(levels) + 1 for levels in described.levels.values()], dtype=int)
    parts = zip(described.levels, np.split(_with_total(counts), ends), strict=False)
    return {name: level_cells(own) for name, own in parts}


def _with_total(by_group: Array) -> Array:
    return np.column_stack([by_group, by_group.sum(axis=1)])


def _of_columns(search: Search, columns: Array) -> Search:
    return replace(search, intervals=search.intervals[columns], brackets=search.brackets[columns])
