"""How the coordinator settles one schema with the sites, in two exchanges."""

from collections import Counter
from collections.abc import Collection
from typing import NoReturn

import numpy as np
import pandas as pd

from fedspan.core.errors import DataError
from fedspan.core.federation import Federation
from fedspan.core.types import Json
from fedspan.data import cells
from fedspan.data.columns import column_key, find_column
from fedspan.data.schema import Column, Kind, Schema
from fedspan.data.survey import CellSurvey, SpreadSurvey

MAX_LEVELS = 2_000
MAX_CLASSES = 200
#: In a column of numbers, up to this share of words are mistakes rather than categories.
STRAY_SHARE = 0.05
#: A column that mixes words with more distinct numbers than this is a measurement.
MAX_NUMBERS_AMONG_WORDS = 20

CellCounts = Counter[str]


def agree_schema(
    federation: Federation, target: Kind | None = None, categorical: Collection[str] = ()
) -> Schema:
    """Match the sites' columns by name, and pool their levels, means and scales.

    The sites' rows must be as `group_table` leaves them. `target` is the kind of "y".
    """
    federation.prepare(None)
    tally = federation.ask(CellSurvey().count_cells).tally
    counted = _merge_spellings(tally.get("columns", {}))
    declared = {find_column(counted, name, "the data") for name in categorical}
    entries = [
        (name, counts, "category" if name in declared else _kind(name, counts))
        for name, counts in counted.items()
    ]
    survey = SpreadSurvey(
        numbers=tuple(name for name, _, kind in entries if kind == "number"),
        categories=tuple(name for name, _, kind in entries if kind == "category"),
        target_kind=target,
    )
    if target is not None:
        if "target" not in tally:
            raise DataError("no target column is given")
        entries.append((*next(iter(_merge_spellings(tally["target"]).items())), target))

    means = [c["sum"] / max(1, c["numbers"]) for _, c, kind in entries if kind == "number"]
    answer = federation.ask(survey.measure_spread, means=np.array(means, float))
    moments = zip(means, answer.total["deviations"], answer.total["squares"], strict=True)
    tallies = answer.tally.get("levels", {})
    levels = (tallies[str(number)] for number in range(len(tallies)))
    columns = [
        _number_column(name, counts, *next(moments))
        if kind == "number"
        else _category_column(name, counts, next(levels))
        for name, counts, kind in entries
    ]
    schema = Schema(
        federation.n_rows, tuple(columns[: len(counted)]), columns[-1] if target else None
    )
    for column in schema.columns:
        chosen = column.name in declared or counted[column.name]["declared"] > 0
        _check_levels(federation, column, chosen)
    if schema.target is not None and len(schema.target.levels) > MAX_CLASSES:
        raise DataError(
            f"the target {schema.target.name!r} has {len(schema.target.levels):,} classes, and "
            f"the limit is {MAX_CLASSES}: if it is a measurement, fit a regression"
        )
    return schema


def _merge_spellings(tally: Json) -> dict[str, CellCounts]:
    """Join columns that only some sites have and that differ just in case; order by position."""
    rows = max((counts["rows"] for counts in tally.values()), default=0)
    groups: dict[str, list[str]] = {}
    for name in sorted(tally):
        groups.setdefault(column_key(name), []).append(name)
    merged: dict[str, CellCounts] = {}
    for names in groups.values():
        apart = all(tally[name]["rows"] == rows for name in names)
        for name in names:
            merged.setdefault(name if apart else names[0], Counter()).update(tally[name])
    return dict(sorted(merged.items(), key=lambda item: item[1]["position"] / item[1]["rows"]))


def _kind(name: str, counts: CellCounts) -> Kind:
    if counts["declared"]:
        return "category"
    strays = max(1, STRAY_SHARE * counts["numbers"])
    if not counts["words"] or (counts["words"] <= strays and counts["numbers"] > 2):
        return "number"
    # Refused before the labels, which may be people's names, leave their sites.
    if counts["distinct"] > 0.9 * counts["sampled"] > 0:
        _refuse_identifier(name)
    return "category"


def _number_column(
    name: str, counts: CellCounts, guess: float, deviations: float, squares: float
) -> Column:
    present = max(1, counts["numbers"])
    # The deviations repair the rounding of the first sum.
    shift = deviations / present
    mean, scale = guess + shift, np.sqrt(max(0.0, squares / present - shift**2))
    constant = scale <= 2 * np.finfo(float).eps * abs(mean)
    missing = counts["rows"] - counts["numbers"]
    return Column(name, "number", missing, float(mean), 0.0 if constant else float(scale))


def _category_column(name: str, counts: CellCounts, tally: dict[str, int]) -> Column:
    names = sorted(tally)
    values, words = cells.numbers(pd.Series(names, dtype=object))
    levels = names if words.any() else [names[i] for i in np.argsort(values, kind="stable")]
    missing = counts["rows"] - sum(tally.values())
    return Column(
        name, "category", missing, levels=tuple(levels), counts=tuple(tally[x] for x in levels)
    )


def _check_levels(federation: Federation, column: Column, chosen: bool) -> None:
    present = sum(column.counts)
    words = cells.numbers(pd.Series(column.levels, dtype=object))[1]
    if not chosen and (~words).sum() > MAX_NUMBERS_AMONG_WORDS and words.sum() < (~words).sum():
        # Asking for it as numbers makes the site that holds a word name its row.
        federation.ask(SpreadSurvey((column.name,), (), None).measure_spread, means=np.zeros(1))
    if present >= 20 and len(column.levels) > (0.9 if chosen else 0.6) * present:
        _refuse_identifier(column.name)
    if len(column.levels) > MAX_LEVELS:
        raise DataError(
            f"column {column.name!r} has {len(column.levels):,} levels, and the limit is "
            f"{MAX_LEVELS:,}: group its rare levels, or leave it out with --drop"
        )


def _refuse_identifier(name: str) -> NoReturn:
    raise DataError(
        f"column {name!r} has a different value in nearly every row, like an id or a name: "
        "leave it out with --drop"
    )
