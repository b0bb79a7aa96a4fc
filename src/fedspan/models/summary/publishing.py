"""A study's descriptive table as readers get it."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from fedspan.core.release import OTHER_LEVELS
from fedspan.core.types import Json
from fedspan.models.summary.digits import pattern_for, to_digits
from fedspan.models.summary.significance import as_shown
from fedspan.report.blocks import Hidden
from fedspan.report.readers.gate import Described, Gate
from fedspan.report.readers.people import SITE, Cell, Other

if TYPE_CHECKING:
    from fedspan.models.summary.result import FittedSummary

#: One or two people dominate a spread if the rest have under this share of its squares.
BULK_SHARE = 0.2
#: A group's size heads every line of the table, and an overall count is asked for most.
SIZE_WORTH, OVERALL_WORTH = 5, 2


def published(table: "FittedSummary", gate: Gate) -> "FittedSummary":
    """The table with its small counts hidden. An earlier release stored some as None already."""
    groups: list[Described] = [{table.by or "": group} for group in table.groups]
    people = table.columns[0]["overall"]["rows"] or 0
    sizes = [
        rows and gate.count(group, rows, table.by, people, SIZE_WORTH)
        for group, rows in zip(groups, table.group_rows, strict=True)
    ]
    columns, by_site = [], {site: dict[str, Json]() for site in table.by_site}
    for column in table.columns:
        sites = table.site_cells(column)
        parts = [{}, *groups, *({SITE: site} for site in sites)]
        cells = [column["overall"], *column["groups"], *sites.values()]
        if column["kind"] == "category":
            column, cells = _with_rare_levels_joined(column, cells, gate)
            cells = [_counts(column, *pair, gate) for pair in zip(parts, cells, strict=True)]
        else:
            column = column | {"pattern": pattern_for(column["overall"])}
            cells = [_figures(column, *pair, gate) for pair in zip(parts, cells, strict=True)]
        for site, cell in zip(sites, cells[1 + len(groups) :], strict=True):
            by_site[site][column["name"]] = cell
        if "test" in column:
            test = as_shown(column["test"], cells[1 : 1 + len(groups)], gate.hearing.rounds)
            column = column | {"test": test}
        columns.append(column | {"overall": cells[0], "groups": cells[1 : 1 + len(groups)]})
    shown = replace(table, columns=columns, by_site=by_site, group_rows=sizes, floor=gate.floor)
    return _rounded(shown) if gate.hearing.rounds else shown


def is_dominated(values: int, mean: float, sd: float, quartiles: list[float]) -> bool:
    """Whether one or two people make up nearly all of a spread.

    The quartiles say what the others add to the squares. If k people alike add the rest, the
    deviations' sum, squared, is k times the sum of their squares.
    """
    low, median, high = quartiles
    bulk = (high - low) / 1.349
    if bulk**2 >= BULK_SHARE * sd**2:
        return False
    # Skewed values have a mean off their quartiles' even when no one stands out.
    shift = max(0.0, abs(mean - (low + median + high) / 3) - 0.1 * bulk)
    return values * shift**2 < 2.5 * (sd**2 + shift**2)


def _with_rare_levels_joined(
    column: Json, cells: list[Json], gate: Gate
) -> tuple[Json, list[Json]]:
    """Rare levels that no codebook declares share the last line, which does not name them.

    That line is also there, with 0, where its absence would say that no one has another level.
    """
    name, levels = column["name"], column["levels"]
    field = gate.codebook.field_of(name)
    declared = field.codes if field else {}
    kept = [
        place
        for place, (level, people) in enumerate(zip(levels, cells[0]["counts"], strict=True))
        if level != OTHER_LEVELS and (people is None or people >= gate.floor or level in declared)
    ]
    named = [levels[place] for place in kept]
    absent = [level for level in sorted(gate.levels(name)) if level not in levels]
    is_possible = [not gate.rules_out({name: level}) for level in absent]
    is_possible.append(len(levels) == 1 and not gate.rules_out({name: Other(tuple(named))}))
    if len(kept) == len(levels) and not any(is_possible):
        return column, cells

    def joined(cell: Json) -> Json:
        rare = [people for place, people in enumerate(cell["counts"]) if place not in kept]
        counts = [*(cell["counts"][place] for place in kept), None if None in rare else sum(rare)]
        weighted = {"weighted": joined(cell["weighted"])} if "weighted" in cell else {}
        return cell | {"counts": counts} | weighted

    return column | {"levels": [*named, OTHER_LEVELS]}, list(map(joined, cells))


def _sizes(name: str, who: Described, cell: Json, gate: Gate) -> Json:
    rows, missing = cell["rows"], cell["missing"]
    worth = 1 if who else OVERALL_WORTH
    return {
        "rows": rows and gate.count(who, rows),
        "missing": None
        if missing is None
        else gate.count({**who, name: Cell.MISSING}, missing, worth=worth),
    }


def _counts(column: Json, who: Described, cell: Json, gate: Gate) -> Json:
    name, levels = column["name"], column["levels"]
    among = sum(filter(None, cell["counts"]))
    others = Other(tuple(level for level in levels if level != OTHER_LEVELS))

    def count(level: str, people: int | None) -> int | None:
        own = {**who, name: others if level == OTHER_LEVELS else level}
        worth = 1 if who else OVERALL_WORTH
        return None if people is None else gate.count(own, people, name, among, worth)

    shown = _sizes(name, who, cell, gate) | {"counts": list(map(count, levels, cell["counts"]))}
    if weights := cell.get("weighted"):
        # A sum of weights is hidden with its count, which it nearly gives.
        sizes = {key: _weight(shown[key], weights[key]) for key in ("rows", "missing")}
        shown["weighted"] = sizes | {
            "counts": list(map(_weight, shown["counts"], weights["counts"]))
        }
    return shown


def _weight(people: int | None, weight: float | None) -> float | None:
    return None if isinstance(people, Hidden) else weight


def _figures(column: Json, who: Described, cell: Json, gate: Gate) -> Json:
    shown = cell | _sizes(column["name"], who, cell, gate)
    mean, sd, quartiles = cell["mean"], cell["sd"], cell["quartiles"] or [None] * 3
    missing = gate.floor - 1 if cell["missing"] is None else cell["missing"]
    if mean is None or (values := (cell["rows"] or 0) - missing) <= 0:
        return shown | {"quartiles": None}
    # Blurring leaves a small group no quartiles. Those of all rows stand in, or else zeros.
    known = (own for own in (quartiles, column["overall"]["quartiles"]) if own and None not in own)
    bulk = next(known, [0.0, 0.0, 0.0])
    dominated = sd == 0 or (sd is not None and is_dominated(values, mean, sd, bulk))
    if gate.hides_mean(who, values, column["name"], dominated):
        shown |= {"mean": Hidden(), "sd": Hidden()}
    # A floor's worth of people on each side, and no figure that all of them have.
    enough = [values >= parts * gate.floor and sd != 0 for parts in (4, 2, 4)]
    gate.withhold(not all(enough))
    return shown | {
        "quartiles": [q if ok else Hidden() for q, ok in zip(quartiles, enough, strict=True)]
    }


def _rounded(table: "FittedSummary") -> "FittedSummary":
    """The table with the digits that it prints. The differences are taken first."""
    differences = table.differences().round(2).to_dict("index")
    columns = [
        column
        | {"overall": _rounded_cell(column, column["overall"])}
        | {"groups": [_rounded_cell(column, cell) for cell in column["groups"]]}
        | {"differences": list(differences[column["name"]].values())}
        for column in table.columns
    ]
    named = {column["name"]: column for column in columns}
    by_site = {
        site: {name: _rounded_cell(named[name], cell) for name, cell in own.items()}
        for site, own in table.by_site.items()
    }
    return replace(table, columns=columns, by_site=by_site)


def _rounded_cell(column: Json, cell: Json) -> Json:
    if "counts" in cell:
        return cell

    def figure(value: float | None, is_date: bool = column["kind"] == "date") -> float | None:
        if value is None or isinstance(value, Hidden):
            return value
        return math.floor(value) if is_date else to_digits(value, column["pattern"])

    quartiles = cell["quartiles"] and list(map(figure, cell["quartiles"]))
    return cell | {
        "mean": figure(cell["mean"]),
        "sd": figure(cell["sd"], False),
        "quartiles": quartiles,
    }
