"""The tables and figures that draw on a plan's analyses: those that it lists, or the usual ones.

The study has passed the gate for readers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fedspan.core.errors import SettingError
from fedspan.core.runfolder import RunRecord
from fedspan.core.studyfolder import StudyRecord
from fedspan.core.types import Json
from fedspan.models.summary.result import FittedSummary
from fedspan.regression.estimates import (
    MAX_ABREAST,
    Estimates,
    estimates_plot,
    estimates_table,
    with_terms,
)
from fedspan.regression.estimator import stored_fit
from fedspan.regression.nesting import nested_tests
from fedspan.regression.tables import rounded_p
from fedspan.report.blocks import INDENT, Aside, Block, Page, Plot, Section, Table, gathered
from fedspan.report.export.contents import Item, numbered
from fedspan.report.flow import flow_diagram
from fedspan.report.titles import Titles

_SUMMARY = "FederatedSummary"
_NO_PLOT = Plot("", lambda figure: None, (7.5, 0.2))


def regressions(study: StudyRecord) -> dict[str, Estimates]:
    fits = {name: stored_fit(run) for name, run in study.runs.items()}
    return {name: Estimates(study.runs[name], fit) for name, fit in fits.items() if fit}


def comparable(models: Mapping[str, Estimates]) -> list[dict[str, Estimates]]:
    """The sets of two or more models that have one outcome and one measure."""
    groups: dict[object, dict[str, Estimates]] = {}
    for name, own in models.items():
        if own.terms:
            groups.setdefault((own.subject, own.fit.roles.get("time")), {})[name] = own
    return [group for group in groups.values() if len(group) > 1]


def side_by_side(models: Mapping[str, Estimates]) -> Section:
    """Comparable models in as few tables as fit the page, and the tests of those that nest."""
    names, count = list(models), -(-len(models) // MAX_ABREAST)
    blocks: list[Block] = []
    for part in range(count):
        own = names[part * len(names) // count : (part + 1) * len(names) // count]
        table = estimates_table({name: models[name] for name in own})
        which = f" ({part + 1} of {count})" if count > 1 else ""
        blocks.append(replace(table, caption=f"{table.caption}: the models side by side{which}"))
    return Section("The models side by side", blocks + _nested(models))


def usual_flow(study: StudyRecord) -> list[Section]:
    """The flow diagram of the first regression, or else of the first descriptive table."""
    tables = [name for name, run in study.runs.items() if run.kind == _SUMMARY]
    for name in [*regressions(study), *tables][:1]:
        plot = _flow(study.runs[name])
        caption = plot.caption if study.single else f"{name}: {plot.caption}"
        return [Section("Flow diagram", [replace(plot, caption=caption)])]
    return []


def listed_items(study: StudyRecord, pages: Mapping[str, Page]) -> tuple[list[Block], list[Aside]]:
    """The tables and figures that the plan lists, and a warning for each that cannot be made.

    Such a one leaves a note in its place, so that the others keep their numbers.
    """
    blocks: list[Block] = []
    warnings, contents = [], study.details.get("contents", {})
    for noun, kind in (("table", Table), ("figure", Plot)):
        for number, entry in enumerate(contents.get(noun, ()), 1):
            try:
                block = _item(study, pages, kind, entry)
            except SettingError as error:
                warnings.append(Aside(f"Warning: {noun} {number} is missing: {error}."))
                block = Table(["Missing"], []) if kind is Table else _NO_PLOT
                block = replace(block, caption="Missing", notes=[f"It is missing: {error}."])
            blocks.append(replace(block, caption=entry.get("title") or block.caption))
    return blocks, warnings


def _item(study: StudyRecord, pages: Mapping[str, Page], kind: Any, entry: Json) -> Any:
    names, words = entry["analyses"], entry.get("show", "").casefold()
    if failed := [name for name in names if name not in pages]:
        raise SettingError(f"the analysis {failed[0]!r} failed")
    fitted = regressions(study)
    models = {name: fitted[name] for name in names if name in fitted}
    if not words and models.keys() == set(names):
        models = with_terms(models, entry.get("terms", ()))
        return estimates_table(models) if kind is Table else estimates_plot(models)
    if entry.get("terms"):
        raise SettingError("only regressions have `terms`")
    if kind is Plot and len(names) > 1:
        raise SettingError("only a forest plot of regressions can show several analyses")
    if kind is Plot and words == "flow":
        return _flow(study.runs[names[0]])
    if kind is Table and words == "nested":
        tests, *_ = [*_nested(models), "none of these models is nested in another"]
        if isinstance(tests, str):
            raise SettingError(tests.removesuffix("."))
        return tests
    found = {name: _first(numbered(pages[name], kind), words, name) for name in names}
    return _stacked(found) if len(found) > 1 else found[names[0]]


def _first(items: Sequence[Item[Any]], words: str, name: str) -> Any:
    for item in items:
        if words in item.caption.casefold():
            return replace(item.block, caption=item.caption)
    captions = "; ".join(item.caption[:60] for item in items) or "none"
    raise SettingError(f"no caption of {name!r} has the words {words!r}. It has: {captions}")


def _stacked(tables: Mapping[str, Table]) -> Table:
    """Like tables of several analyses as one, each under its analysis's name."""
    first = next(iter(tables.values()))
    if any(list(table.columns) != list(first.columns) for table in tables.values()):
        raise SettingError("these analyses' tables have different columns: list each by itself")
    rows: list[Sequence[object]] = []
    for name, table in tables.items():
        rows.append([name, *[""] * (len(first.columns) - 1)])
        rows += [[f"{INDENT}{label}", *cells] for label, *cells in table.rows]
    whole = {name: table.exact or table for name, table in tables.items()}
    heads = {tuple(table.columns) for table in whole.values()}
    numbers = [[name, *row] for name, table in whole.items() for row in table.rows]
    exact = Table(["analysis", *heads.pop()], numbers) if len(heads) == 1 else None
    notes = gathered({name: table.notes for name, table in tables.items()})
    return replace(first, rows=rows, exact=exact, notes=notes, footer=0)


def _nested(models: Mapping[str, Estimates]) -> list[Block]:
    tests, notes = nested_tests({name: own.record for name, own in models.items()})
    if not len(tests):
        return list(map(Aside, notes))
    numbers = Table(list(tests.columns), tests.to_numpy().tolist())
    rows = []
    for small, large, added, statistic, df, p in tests.itertuples(index=False):
        terms = ", ".join(map(models[large].titles.name, added.split(", ")))
        rows.append((small, large, terms, statistic, df, rounded_p(p)))
    columns = ("Smaller model", "Larger model", "Added terms", "χ²", "df", "p")
    table = Table(columns, rows, ["p"], numbers, "Likelihood-ratio tests of nested models")
    return [table, *map(Aside, notes)]


def _flow(run: RunRecord) -> Plot:
    column, arms, sizes, people = "", [], [], 0
    if fit := stored_fit(run):
        people = fit.people
        if own := fit.effect or fit.weighting:
            column, arms, sizes = own["treatment"], own["arms"], own["people"]
    elif run.kind == _SUMMARY and (table := FittedSummary.of(run)).by:
        column, arms, sizes = table.by, list(table.groups), list(table.group_rows)
    title = Titles.of(run).name(column)
    groups = {f"{title}: {arm}": n for arm, n in zip(arms, sizes, strict=True) if n is not None}
    return flow_diagram(run, groups if len(groups) == len(arms) else {}, people)
