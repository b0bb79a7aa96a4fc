"""All of a file's departures from a codebook, for its own site to read."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fedspan.core.types import Json
from fedspan.data.codebook.decoding import decode
from fedspan.data.codebook.model import Codebook
from fedspan.data.columns import match_column
from fedspan.data.sites import Sites
from fedspan.data.tables import ROW_LABELS, read_table


@dataclass(frozen=True)
class FileDepartures:
    file: str
    rows: int
    #: Each with its row, column, value and problem, in the order of the rows.
    departures: list[Json]
    #: The fields that the file lacks, and its columns that are no field.
    absent: list[str]
    undeclared: list[str]


def list_departures(source: Sites) -> list[FileDepartures]:
    files = zip(source.files, source.file_sites, strict=True)
    return [_of_file(source, file, site) for file, site in files]


def _of_file(source: Sites, file: Path, site: str | None) -> FileDepartures:
    codebook, table = Codebook.from_json(source.codebook), read_table(file, source.dialect)
    own = codebook.mapping(source.mapping or {})
    decoded = decode(table, codebook, own, codebook.fields, site, source.site)
    departures = [
        {"row": line, "column": found.cells.name, "value": _shown(value), "problem": found.problem}
        for found in decoded.departures
        for line, value in zip(
            table.lines[found.rows].tolist(), found.cells.iloc[found.rows], strict=True
        )
    ]
    columns = table.cells.columns
    known = {*decoded.sources.values(), *ROW_LABELS, match_column(columns, source.site or "")}
    return FileDepartures(
        str(file),
        len(table.cells),
        sorted(departures, key=lambda departure: departure["row"]),
        [name for name in codebook.fields if name not in decoded.sources],
        [name for name in columns if name not in known],
    )


def _shown(value: object) -> str:
    return "" if pd.isna(value) else str(value)
