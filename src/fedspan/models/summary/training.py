"""The exchanges of a descriptive table, and its assembly."""

import warnings
from dataclasses import dataclass, replace

import numpy as np

from fedspan.algorithms.summaries.blurred_search import BlurredSearch
from fedspan.algorithms.summaries.blurring import blur_request
from fedspan.algorithms.summaries.histograms import EXTRA_EXCHANGES, TOLERANCE, Search, padded
from fedspan.core.aggregate import Answer
from fedspan.core.errors import DataError, FedspanWarning
from fedspan.core.federation import Federation
from fedspan.core.types import Array, Arrays, Json
from fedspan.data.agreement import agree_schema
from fedspan.data.codebook.draft import draft_codebook
from fedspan.data.codebook.model import Codebook, Field
from fedspan.data.formula.encoding import names_sites
from fedspan.data.schema import Column, Kind
from fedspan.data.sites import codebook_of
from fedspan.data.survey import SpreadSurvey
from fedspan.models.summary.cells import Cells, cells_from_moments
from fedspan.models.summary.result import FittedSummary
from fedspan.models.summary.significance import as_shown, group_test
from fedspan.models.summary.steps import Described, HistogramSurvey
from fedspan.models.summary.suppression import hidden_parts
from fedspan.models.summary.tabulation import QUARTILES, Tabulation, level_cell
from fedspan.regression.weighting.balance import assess
from fedspan.regression.weighting.propensity import Propensity

MAX_GROUPS = 20
MAX_COLUMNS = 1_000
#: The first histograms reach as far as the quartiles of a group with this share of the rows can.
SMALL_GROUP = 0.01


@dataclass
class _FirstHistograms:
    """Coarse histograms of the columns, gathered in the second exchange of `agree_schema`."""

    federation: Federation

    def measure(self, survey: SpreadSurvey, means: Array, scales: Array) -> Answer:
        if not 0 < len(survey.numbers) + len(survey.categories) <= MAX_COLUMNS:
            raise DataError(
                f"a table describes 1 to {MAX_COLUMNS:,} columns: name some with --features"
            )
        self.names, federation = survey.numbers, self.federation
        blur = blur_request(federation)
        # The scales come from squares about zero, and so are lost in a large mean.
        moments = means, np.maximum(scales, 1e-8 * abs(means)), federation.n_rows
        self.search = (BlurredSearch if blur else Search).start(QUARTILES, *moments, SMALL_GROUP)
        step = HistogramSurvey(**vars(survey)).measure_and_count
        answer = federation.ask(step, means=means, scales=scales, edges=self.search.edges, **blur)
        self.histograms = answer.total["histograms"]
        return answer

    def of_columns(self, columns: list[Column]) -> tuple[Search, Array]:
        """The quantile search among these columns alone, and their histograms."""
        place = {name: number for number, name in enumerate(self.names)}
        chosen = np.array([place[column.name] for column in columns], int)
        return self.search.of_columns(chosen), self.histograms[chosen]


def describe(
    federation: Federation,
    grouped: bool,
    floor: int,
    weight: str | None,
    propensity: Propensity | None,
    tests: bool,
) -> FittedSummary:
    first = _FirstHistograms(federation)
    target: Kind | None = "category" if grouped else None
    categories = propensity.formula.categorical if propensity else ()
    schema = agree_schema(
        federation, target, categories, first.measure, needs_moments=True, by_target="summaries"
    )
    if schema.target and schema.target.sites:
        why = "its groups would give sites' own means and counts"
        raise names_sites(schema.target.name, why, "summaries")
    by, groups = (schema.target.name, schema.target.levels) if schema.target else (None, ())
    if len(groups) > MAX_GROUPS:
        raise DataError(f"column {by!r} makes {len(groups)} groups, and the limit is {MAX_GROUPS}")
    weights = weighting = None
    if propensity:
        weights = propensity.fit(federation, schema, {}, "classical")
        weighting, weight = (
            assess(federation, weights),
            " × ".join(filter(None, [weight, "propensity"])),
        )
    federation.prepare(described := Described(schema, weights))
    tabulation = Tabulation(
        max(1, len(groups)),
        tuple(column.name for column in described.numbers),
        tuple((name, len(levels)) for name, levels in described.levels.items()),
        weighted=weight is not None,
    )
    answer, pooled = _tabulate(first, tabulation, described.numbers, floor)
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
        if tests:
            cells["test"] = as_shown(group_test(parts), shown.groups)
        columns.append(heading | cells)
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
        blurred=federation.floors.level_count > 1,
        weight=weight,
        weighting=weighting,
        by_site=by_site,
        per_site=["by_site"],
    )


def _tabulate(
    first: _FirstHistograms,
    tabulation: Tabulation,
    columns: list[Column],
    floor: int,
) -> tuple[Answer, dict[str, list[Json]]]:
    """The sites' sums, and each number's cells: by group, and of all.

    One exchange is enough unless huge values have crowded all others into a few bins. The sums
    are then asked for again, with closer bins, until the quartiles are found.
    """
    federation, (start, histograms) = first.federation, first.of_columns(columns)
    edges, blur = start.finer_edges(histograms), blur_request(federation)
    # The sums are taken about the medians. About a mean that one huge cell has moved, those of
    # the other groups would lose all their digits.
    medians = start.narrowed(histograms).quantiles[:, 1]
    parts = tabulation.groups + 1
    start = replace(start, weighted=tabulation.weighted)
    searches = [start.of_columns(np.full(parts, j)) for j in range(len(edges))]
    loose = np.outer([column.scale > 0 for column in columns], [True] * parts).astype(bool)
    for extra in range(EXTRA_EXCHANGES + 1):
        centers = np.nan_to_num(medians)
        answer = federation.ask(tabulation.tabulate, means=centers, edges=edges, **blur)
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
        found = search.clear_quantiles if isinstance(search, BlurredSearch) else search.quantiles
        cells[name] = cells_from_moments(moments[j], centers[j], found)
    return answer, cells


def _level_cells(described: Described, total: Arrays) -> dict[str, list[Json]]:
    """Each category's cells: by group, and of all."""
    sums = [_with_total(total[key]) for key in ("counts", "level_weights") if key in total]
    cells, start = {}, 0
    for name, levels in described.levels.items():
        lines = slice(start, start := start + len(levels) + 1)
        cells[name] = list(map(level_cell, *(each[lines].T.tolist() for each in sums)))
    return cells


def _with_total(by_group: Array) -> Array:
    """The sums by group, along the last axis, followed by their total."""
    return np.concatenate([by_group, by_group.sum(axis=-1, keepdims=True)], axis=-1)
