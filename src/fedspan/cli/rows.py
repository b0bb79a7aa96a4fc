"""A table of new rows for a saved model, with the site of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from fedspan.core.errors import SettingError
from fedspan.core.runfolder import RunRecord
from fedspan.data.columns import find_column, match_column
from fedspan.data.reading import RowNamer, named_columns
from fedspan.data.schema import Schema
from fedspan.data.sites import Sites, site_of_file
from fedspan.data.tables import Dialect, Table, read_table


@dataclass(frozen=True)
class NewRows:
    table: Table
    frame: pd.DataFrame
    #: A column, one name for all rows, or None if the table does not say.
    sites: Any

    def describe_row(self, row: int) -> str:
        return f"row {self.table.lines[row]} of {self.table.path}"


def read_rows(
    path: Path,
    record: RunRecord,
    dialect: Dialect,
    site: str | None = None,
    site_name: str | None = None,
) -> NewRows:
    """Sites come from the options, the column used in fitting, the run's own site, or the file."""
    if site is not None and site_name is not None:
        raise SettingError("give --site or --site-name, not both")
    table = read_table(path, dialect)
    names = table.cells.columns
    fitted = record.training["columns"]
    column: Any = None
    if site is not None:
        column = find_column(names, site, str(path))
    elif site_name is None and fitted and fitted["site"] is not None:
        column = match_column(names, fitted["site"])
    elif site_name is None and fitted and len(record.training["rows"]) > 1:
        own = site_of_file(path, record.training["rows"], fitted.get("named_by_folder", False))
        site_name = record.training.get("site", own)
    site_name = site_name or record.training.get("site")
    frame = table.typed(keep_text=[column, *_label_columns(record, names)])
    return NewRows(table, frame, site_name if column is None else frame[column])


def _label_columns(record: RunRecord, names: Any) -> list[Any]:
    """The columns whose cells are labels, so that "007" must not become 7."""
    labels = record.facts.get("label_columns", [])
    if schema := record.facts.get("schema"):
        columns = [*schema["columns"], schema["target"]]
        labels = [*labels, *(c["name"] for c in columns if c and c["kind"] == "category")]
    return [match_column(names, name) for name in labels]


def check_test_files(paths: Sequence[str], sites: Sites) -> None:
    """Refuse before the training what would otherwise show only after it."""
    if missing := [path for path in paths if not Path(path).is_file()]:
        raise SettingError(f"the test file {missing[0]} does not exist")
    if paths and len(known := sites.site_files()) > 1:
        names = [site_of_file(Path(path), known, sites.named_by_folder) for path in paths]
        if not known.keys() & names:
            raise SettingError(
                f"each file is a site, and the test file {paths[0]} stands for {names[0]!r}, which "
                f"has no training file: name it after its site, such as {next(iter(known))!r}, or "
                "give every file a site column and --site"
            )


def read_test_rows(
    paths: Sequence[str], record: RunRecord, dialect: Dialect
) -> tuple[pd.DataFrame, pd.Series, Any, RowNamer, str]:
    """Several labelled tables as one: features, target, sites, a row's name, and the files'."""
    schema = Schema.from_json(record.facts["schema"])
    assert schema.target is not None
    parts = [read_rows(Path(path), record, dialect) for path in paths]
    wanted = [*schema.names, schema.target.name]
    frames = [named_columns(part.frame, wanted, str(part.table.path)) for part in parts]
    sites = None
    if len(record.training["rows"]) > 1:
        for part in parts:
            if part.sites is None:
                find_column(
                    part.frame.columns, record.training["columns"]["site"], str(part.table.path)
                )
        sites = pd.concat([pd.Series(part.sites, part.frame.index) for part in parts])
    origins = [(part, row) for part in parts for row in range(len(part.frame))]
    frame = pd.concat(frames, ignore_index=True)

    def describe_row(row: int) -> str:
        part, own_row = origins[row]
        return part.describe_row(own_row)

    return frame, frame[schema.target.name], sites, describe_row, ", ".join(paths)
