"""All of a file's departures from a codebook, for its own site to read."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from fedspan.core.errors import listed
from fedspan.core.types import Json
from fedspan.data import cells
from fedspan.data.codebook import redcap_export
from fedspan.data.codebook.decoding import Decoded, Departure, decode
from fedspan.data.codebook.model import Codebook
from fedspan.data.columns import match_column
from fedspan.data.repeats import Repeats
from fedspan.data.sites import Sites
from fedspan.data.tables import ROW_LABELS, Table, read_table


@dataclass(frozen=True)
class FileDepartures:
    file: str
    rows: int
    #: Each with its row, column, value and problem, in the order of the rows.
    departures: list[Json]
    #: The fields that the file lacks, and its columns that are no field.
    absent: list[str]
    undeclared: list[str]
    #: Whether its columns are as the codebook's `fieldsMatch` asks.
    columns_fit: bool
    #: The codebook's settings that could not be checked.
    unchecked: list[str]


def list_departures(source: Sites) -> list[FileDepartures]:
    files = zip(source.files, source.file_sites, strict=True)
    return [_of_file(source, file, site) for file, site in files]


def _of_file(source: Sites, file: Path, site: str | None) -> FileDepartures:
    codebook, table = Codebook.from_json(source.codebook), read_table(file, source.dialect)
    fields, own = codebook.fields, codebook.mapping(source.mapping or {})
    decoded = decode(table, codebook, own, fields, site, source.site)
    found = [
        *decoded.departures,
        *_empty(table, decoded, codebook, source.site),
        *_repeated(table, decoded, codebook),
    ]
    departures = [
        {"row": line, "column": rule.cells.name, "value": _shown(value), "problem": rule.problem}
        for rule in found
        for line, value in zip(
            table.lines[rule.rows].tolist(), rule.cells.iloc[rule.rows], strict=True
        )
    ]
    order = {column: place for place, column in enumerate(table.cells.columns)}
    departures.sort(key=lambda departure: (departure["row"], order[departure["column"]]))
    known = {*fields, *ROW_LABELS, match_column(table.cells.columns, source.site or "")}
    undeclared = [name for name in decoded.table.cells.columns if name not in known]
    absent = [name for name in fields if name not in decoded.sources]
    if codebook.redcap:
        undeclared = [name for name in undeclared if not redcap_export.is_own_column(name)]
        statuses = {f"{form}_complete" for form in codebook.redcap.forms.values()}
        absent = [name for name in absent if name not in statuses]
    unchecked = [
        f"{what} of {name!r}" for name in decoded.sources for what in fields[name].unapplied
    ]
    unchecked += [f"the foreign key of {name!r}" for name in codebook.foreign]
    places = [order[column] for column in decoded.sources.values()]
    fits = {
        "exact": not (absent or undeclared) and places == sorted(places),
        "equal": not (absent or undeclared),
        "subset": not absent,
        "superset": not undeclared,
        "partial": bool(places),
    }[codebook.match]
    return FileDepartures(
        str(file), len(table.cells), departures, absent, undeclared, fits, unchecked
    )


def _empty(
    table: Table, decoded: Decoded, codebook: Codebook, site: str | None
) -> Iterator[Departure]:
    """The gaps in required fields. REDCap requires a field only where it shows it."""
    repeats = Repeats.of(table, codebook.forms_of(decoded.sources), site)
    codes = {name: f.codes for name, f in codebook.fields.items() if f.kind == "category"}
    for name, column in decoded.sources.items():
        if not codebook.fields[name].constraints.required:
            continue
        empty = np.array(cells.is_missing(decoded.table.cells[name]))
        for departure in decoded.departures:
            empty[departure.rows] &= departure.field != name
        if codebook.redcap:
            # A missing-data code answers the question, by saying why it has no value.
            empty &= cells.is_missing(table.cells[column])
            if logic := codebook.redcap.shown_if.get(name):
                empty &= redcap_export.surely_shown(logic, decoded.table, codes)
        if repeats:
            empty &= repeats.rows_of(column)
        yield Departure(name, table.cells[column], np.flatnonzero(empty), "is empty, but required")


def _repeated(table: Table, decoded: Decoded, codebook: Codebook) -> Iterator[Departure]:
    """The rows that repeat a unique field or a key. As in SQL, a row with a gap repeats none."""
    unique = [(name,) for name, field in codebook.fields.items() if field.constraints.unique]
    for first, *others in dict.fromkeys([*unique, *codebook.keys]):
        if not {first, *others} <= decoded.sources.keys():
            continue
        key = pd.DataFrame({n: cells.labels(decoded.table.cells[n])[0] for n in (first, *others)})
        rows = np.flatnonzero(key.duplicated() & (key >= 0).all(axis=1))
        problem = "repeats an earlier row's" + (
            f", together with {listed(others)}" if others else ""
        )
        yield Departure(first, table.cells[decoded.sources[first]], rows, problem)


def _shown(value: object) -> str:
    return "" if pd.isna(value) else str(value)
