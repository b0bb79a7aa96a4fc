"""The report of a `FederatedSummary`."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Json
from fedspan.models.summary.digits import pattern_for
from fedspan.models.summary.result import FittedSummary, is_shown, shares
from fedspan.regression.tables import rounded_p
from fedspan.regression.weighting import report as weights
from fedspan.report import sections
from fedspan.report.blocks import (
    Aside,
    Block,
    Hidden,
    Page,
    Plot,
    Section,
    Table,
    counted,
    plot_label,
)
from fedspan.report.titles import Titles

HIDDEN = "*"
#: The table by site has a column for each of the largest, and a plot a line.
MAX_TABLED_SITES = 12
MAX_PLOTTED_SITES = 30
MAX_PLOTS = 40
MAX_PLOTTED_LEVELS = 8


def summary(record: RunRecord) -> dict[str, Any]:
    fitted = FittedSummary.of(record)
    return {
        "by": fitted.by,
        "groups": dict(zip(fitted.groups, fitted.group_rows, strict=True)),
        "weight": fitted.weight,
        "min_level_count": fitted.floor,
        "table": fitted.table().to_dict("records"),
        "differences": fitted.differences().to_dict("index"),
        **({"tests": fitted.tests().to_dict("index")} if fitted.with_tests else {}),
        **weights.summary(fitted.weighting),
    }


def page(record: RunRecord) -> Page:
    fitted, titles = FittedSummary.of(record), Titles.of(record)
    differences, exact = fitted.differences(), fitted.table(marked=True)
    verdict = f"Described {counted(len(fitted.columns), 'column')}"
    verdict += f" in {counted(len(fitted.groups), 'group')} of {fitted.by!r}" if fitted.by else ""
    verdict += f", weighted by {fitted.weight!r}." if fitted.weight else "."
    if 0 < (size := differences["groups"].max()) < math.inf:
        most = differences["groups"].idxmax()
        verdict += f" They differ most in {most!r}, with a standardised difference of {size:.2f}."

    sizes = zip(fitted.groups, fitted.group_rows, strict=True)
    people = fitted.columns[0]["overall"]["rows"]
    heads = [_head("All", people), *(_head(titles.group(str(fitted.by), g), n) for g, n in sizes)]
    cells = {c["name"]: [c["overall"], *c["groups"]] for c in fitted.columns}
    among = differences["groups"] if len(fitted.groups) > 1 else None
    main = _table(fitted, heads, cells, among, exact[exact["split"] != "site"], "Characteristics")
    main = _with_tests(fitted, main) if fitted.with_tests else main
    lead: list[Block] = [
        replace(main, notes=list(_notes(fitted, main, "readers" in record.training))),
        *map(Aside, weights.sentences(fitted.weighting)),
        *(Aside(f"Warning: {message}.") for message in weights.cautions(fitted.weighting)),
        Aside(sections.data_sentence(record)),
    ]
    methods = (
        "Numbers are summarised by their mean, standard deviation, median and quartiles, the last "
        "from summed histograms, and categories by their counts and shares."
    )
    if fitted.weight:
        methods += f" All but the counts are weighted by {fitted.weight!r}."
    if fitted.weighting:
        methods += f" {weights.methods(fitted.weighting, titles)}"
    if fitted.with_tests:
        methods += (
            " P-values are from Welch's test for numbers, and for categories from Pearson's χ² "
            "test, or Fisher's exact test for a 2 × 2 table with an expected count under 5."
        )
    if among is not None:
        methods += " Groups are compared by standardised mean differences."
    if fitted.floor > 1 and "readers" not in record.training:
        methods += f" Cells of fewer than {fitted.floor} rows were suppressed."
    blocks = _by_site(record, fitted, differences["sites"], exact[exact["split"] == "site"])
    parts = [
        *weights.sections(fitted.weighting, titles),
        Section("By site", blocks),
        sections.traffic_section(record),
    ]
    return Page("Descriptive table", Aside(verdict), lead, parts, methods)


def _with_tests(fitted: FittedSummary, table: Table) -> Table:
    """The table with each column's p-value on its first line, which alone is not indented."""
    p_values, exact = fitted.tests()["p_value"], table.exact
    assert exact is not None
    texts = map(rounded_p, p_values)
    rows = [[*row, "" if str(row[0]).startswith("\u2003") else next(texts)] for row in table.rows]
    whole = Table([*exact.columns, "p_value"], [[*row, p_values[row[0]]] for row in exact.rows])
    return Table([*table.columns, "p"], rows, [*table.right, "p"], whole, table.caption)


def _notes(fitted: FittedSummary, table: Table, is_a_studys: bool) -> Iterator[str]:
    if fitted.weight:
        yield (
            f"Means, SDs, quartiles, percentages and SMDs are weighted by {fitted.weight!r}. "
            "Counts are of people, less any whose weight is 0."
        )
    texts = [str(text) for row in [table.columns, *table.rows] for text in row[1:]]
    if is_a_studys and any(HIDDEN in text or f"<{fitted.floor}" in text for text in texts):
        yield (
            f"<{fitted.floor}: fewer than {fitted.floor} people, or none. {HIDDEN}: hidden, since "
            "it rests on too few people or would give such a figure away. Shares are of those with "
            "a value, or of all where the number missing is hidden."
        )
    elif HIDDEN in texts:
        yield (
            f"{HIDDEN} Fewer than {fitted.floor} rows, or a cell from which such a one could be "
            "worked out. Shares are of the rows with a value, or of all where the number "
            "missing is hidden."
        )
    if fitted.blurred:
        yield (
            "Medians and quartiles are approximate, since the sites blurred their counts so that "
            "no person's value could be told."
        )
    if len(fitted.groups) > 2:
        yield "SMD is the largest standardised mean difference between two groups."
    elif "SMD" in table.columns:
        yield "SMD is the standardised mean difference."
    if any(column.get("unsplit") for column in fitted.columns):
        yield (
            "† The groups leave out some site's rows, since one of its own cells would be under "
            "its floor. The first column has them, and so would the groups with secure sums."
        )


def _by_site(record: RunRecord, fitted: FittedSummary, differences: Any, exact: Any) -> list[Block]:
    if not fitted.by_site:
        text = (
            "With secure sums each site's figures are only in its own report, unless the plan has "
            'per_site = ["summaries"].'
        )
        return [Aside(text)]
    rows = {
        s: max((c["rows"] for c in own.values()), default=0) for s, own in fitted.by_site.items()
    }
    largest = sorted(rows, key=lambda site: -rows[site])
    tabled, plotted = sorted(largest[:MAX_TABLED_SITES]), sorted(largest[:MAX_PLOTTED_SITES])
    cells = {c["name"]: [fitted.by_site[s].get(c["name"]) for s in tabled] for c in fitted.columns}
    heads = [_head(site, rows[site]) for site in tabled]
    text = "SMD is the largest standardised mean difference between a site and all rows."
    if len(tabled) < len(rows):
        text += (
            f" Of {len(rows):,} sites, the table has the largest {len(tabled)} and the plots "
            f"{len(plotted)}. An export as CSV or Excel has all."
        )
    table = _table(fitted, heads, cells, differences, exact, "Characteristics by site")
    plots = [_plot(c, fitted.site_cells(c), plotted) for c in fitted.columns[:MAX_PLOTS]]
    more = [Aside(f"Only the first {MAX_PLOTS} columns are plotted.")]
    return [replace(table, notes=[text]), *plots, *(more if fitted.columns[MAX_PLOTS:] else [])]


def _table(
    fitted: FittedSummary,
    heads: list[str],
    cells: Mapping[str, list[Json]],
    differences: Any,
    exact: Any,
    caption: str,
) -> Table:
    rows = []
    for column in fitted.columns:
        name = column["name"]
        label = _label(column)
        if column.get("unsplit") and heads[0].startswith("All ("):
            label += " †"
        lines = list(_lines(label, column, cells[name], fitted.weight is not None))
        if differences is not None:
            lines = [[*line, ""] for line in lines]
            lines[0][-1] = "–" if np.isnan(size := differences[name]) else f"{size:.2f}"
        rows += lines
    if differences is not None:
        heads = [*heads, "SMD"]
    whole = Table(list(exact.columns), exact.to_numpy().tolist())
    if fitted.weight:
        caption += f", weighted by {fitted.weight}"
    return Table(["Characteristic", *heads], rows, heads, whole, caption)


def _lines(label: str, column: Json, cells: list[Json], weighted: bool) -> Iterator[list[str]]:
    how = "weighted " if weighted else ""

    def line(title: str, show: Any) -> list[str]:
        return [title, *(HIDDEN if cell is None else show(cell) for cell in cells)]

    def figures(cell: Json, pattern: str, values: Any) -> str:
        if cell["mean"] is None:
            return "–" if cell["rows"] == cell["missing"] is not None else HIDDEN
        texts = list(values(cell))
        return HIDDEN if set(texts) <= {HIDDEN} else pattern.format(*texts)

    if column["kind"] == "category":
        yield [f"{label}, n ({how}%)", *[""] * len(cells)]
        for j, level in enumerate(column["levels"]):
            yield line(
                f"\u2003{level}", lambda cell, j=j: _count(cell["counts"][j], shares(cell)[j])
            )
    else:
        pattern = column.get("pattern") or pattern_for(column["overall"])

        def show(value: float | None, is_date: bool = column["kind"] == "date") -> str:
            if value is None or isinstance(value, Hidden):
                return "–" if value is None else HIDDEN
            return str(np.datetime64(math.floor(value), "D")) if is_date else format(value, pattern)

        def moments(cell: Json) -> tuple[str, str]:
            unit = " days" if column["kind"] == "date" and is_shown(cell["sd"]) else ""
            return show(cell["mean"]), show(cell["sd"], False) + unit

        yield line(f"{label}, {how}mean (SD)", lambda cell: figures(cell, "{} ({})", moments))
        yield line(
            f"\u2003{how}median [quartiles]",
            lambda cell: figures(cell, "{1} [{0}, {2}]", lambda c: map(show, c["quartiles"] or ())),
        )
    if any(cell is not None and cell["missing"] != 0 for cell in cells):
        yield line("\u2003missing", lambda cell: _count(cell["missing"]))


def _count(count: int | None, share: float | None = None) -> str:
    return HIDDEN if count is None else f"{count:,}" + ("" if share is None else f" ({share:.1%})")


def _head(name: str, rows: int | None) -> str:
    return f"{name} (n = {_count(rows)})"


def _label(column: Json) -> str:
    unit = f" ({column['unit']})" if column["unit"] else ""
    return f"{column['title'] or column['name']}{unit}"


def _plot(column: Json, by_site: Mapping[str, Json], sites: list[str]) -> Plot:
    names = ["All", *(site for site in sites if site in by_site)]
    cells = [column["overall"], *(by_site[site] for site in names[1:])]

    def draw(figure: Any) -> None:
        axes = figure.subplots()
        (_draw_shares if column["kind"] == "category" else _draw_quartiles)(axes, column, cells)
        axes.set_yticks(range(len(names)), [plot_label(name) for name in names])
        axes.set_ylim(len(names) - 0.4, -0.6)
        axes.grid(axis="y", visible=False)

    what = "median and quartiles (bar), and mean ± SD (line)"
    if column["kind"] == "category":
        what = "the share of each level; hidden cells leave a bar short"
    return Plot(
        f"{_label(column)} by site: {what}.", draw, (7.5, max(1.7, 0.8 + 0.24 * len(names)))
    )


def _draw_quartiles(axes: Any, column: Json, cells: list[Json]) -> None:
    figures = [[c["mean"], c["sd"], *(c["quartiles"] or [None] * 3)] for c in cells]
    (mean, sd, low, median, high), places = np.array(figures, float).T, np.arange(len(cells))
    axes.barh(places, high - low, 0.6, low, color=["C6", *["C0"] * len(cells[1:])], alpha=0.35)
    axes.vlines(median, places - 0.3, places + 0.3, color="C7", linewidth=2)
    axes.errorbar(mean, places, xerr=sd, fmt="o", color="C1", markersize=3, linewidth=1)
    axes.use_sticky_edges = False
    axes.set_xlabel(plot_label(_label(column), 60))
    if column["kind"] == "date":
        axes.xaxis_date()


def _draw_shares(axes: Any, column: Json, cells: list[Json]) -> None:
    table = 100 * np.nan_to_num(np.array([shares(cell) for cell in cells], float))
    levels = list(column["levels"])
    if len(levels) > MAX_PLOTTED_LEVELS:
        kept = np.sort(np.argsort(-table[0], kind="stable")[: MAX_PLOTTED_LEVELS - 1])
        table = np.column_stack([table[:, kept], table.sum(axis=1) - table[:, kept].sum(axis=1)])
        levels = [*(levels[j] for j in kept), "others"]
    starts = table.cumsum(axis=1) - table
    bars = [
        axes.barh(range(len(cells)), width, 0.7, left)
        for width, left in zip(table.T, starts.T, strict=True)
    ]
    labels = [plot_label(level, 20) for level in levels]
    axes.figure.legend(bars, labels, loc="outside right upper", ncols=1 + (len(levels) > 4))
    axes.set(xlim=(0, 100), xlabel=f"{plot_label(_label(column), 60)}, %")
