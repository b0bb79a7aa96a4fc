"""A table of new rows for a saved model, with the site of each."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedspan.core.errors import DataError, SettingError
from fedspan.core.runfolder import RunRecord
from fedspan.data.cells import AMBIGUOUS_MARKS, is_missing
from fedspan.data.columns import find_column, match_column, match_columns
from fedspan.data.intake import Intake
from fedspan.data.ratings import read_ids
from fedspan.data.reading import RowNamer, named_columns, number_column
from fedspan.data.schema import Schema
from fedspan.data.selection import check_filter
from fedspan.data.sites import Sites, site_of_file
from fedspan.data.tables import Dialect, Table, read_table
from fedspan.estimators.inputs import derived_in, fitted_columns


@dataclass(frozen=True)
class NewRows:
    table: Table
    frame: pd.DataFrame
    #: A column, if the table or the user says. Else one name that is inferred, or None.
    sites: Any

    def describe_row(self, row: int) -> str:
        return f"row {self.table.lines[row]} of {self.table.path}"

    def column(self, name: str) -> pd.Series:
        return self.frame[find_column(self.frame.columns, name, str(self.table.path))]


def read_rows(
    path: Path,
    record: RunRecord,
    dialect: Dialect,
    site: str | None = None,
    site_name: str | None = None,
    select: bool = False,
) -> NewRows:
    """Read a table as the run's own was read, and find each row's site.

    Sites come from the options, the column used in fitting, the run's own site, or the file.

    With `select`, only the rows that meet the fit's filter are kept.
    """
    is_named = site_name is not None
    if site is not None and is_named:
        raise SettingError("give --site or --site-name, not both")
    if site is None and site_name is None:
        site = record.settings.get("site_column")
    table = read_table(path, dialect)
    fitted = record.training["columns"]
    written = table
    if derived_in(record) or (
        fitted and (fitted.get("codebook") or (select and fitted.get("where")))
    ):
        written, table = _as_fitted(table, record, site, site_name, select)
    names = table.cells.columns
    column: Any = None
    if site is not None:
        column = find_column(names, site, str(path))
    elif site_name is None and fitted and fitted["site"] is not None:
        column = match_column(names, fitted["site"])
    elif site_name is None and fitted and len(record.training["rows"]) > 1:
        own = site_of_file(path, record.training["rows"], fitted.get("named_by_folder", False))
        site_name = record.training.get("site", own)
    site_name = site_name or record.training.get("site")
    frame = _typed(table, record, column)
    if is_named:
        return NewRows(written, frame, pd.Series(site_name, frame.index))
    return NewRows(written, frame, site_name if column is None else frame[column])


def column_names(path: Path) -> list[str]:
    """A table's columns, by which a command knows its own earlier output. Other files have none."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return list(read_table(path).cells.columns)
    except DataError:
        return []


def _as_fitted(
    table: Table, record: RunRecord, site: str | None, site_name: str | None, select: bool
) -> tuple[Table, Table]:
    """The rows as they are written, and with the fit's codebook and derived variables."""
    training = record.training
    fitted = training["columns"] or {"site": None, "target": None, "roles": {}}
    column = None if site_name else match_column(table.cells.columns, site or fitted["site"] or "")
    own = site_of_file(table.path, training["rows"], fitted.get("named_by_folder", False))
    needed = [*fitted_columns(record), *([fitted["target"]] if select and fitted["target"] else [])]
    roles = [fitted["target"], site, fitted["site"], *fitted["roles"].values()]
    used = [*needed, *filter(None, roles)]
    where = fitted.get("where") if select else None
    intake = Intake(
        fitted.get("codebook"), fitted.get("mapping"), where, derived_in(record), needed
    )
    own = site_name or training.get("site") or own
    decoded = intake.take(table, own, column, lambda name: bool(match_column(used, name)))
    if derived_in(record):
        check_filter(intake.tally(column))
    if not (masks := list(intake.unselected().values())):
        return table, decoded
    kept = np.flatnonzero(~np.any(masks, axis=0))
    return table.some_rows(kept), decoded.some_rows(kept)


def _typed(table: Table, record: RunRecord, site: str | None) -> pd.DataFrame:
    """The columns as the fit read them: where they were labels, "007" must not become 7."""
    schema = record.facts.get("schema") or {"columns": [], "target": None}
    columns = [column for column in (*schema["columns"], schema["target"]) if column]
    levels = {c["name"]: c["levels"] for c in columns if c["kind"] == "category"}
    fitted = record.training["columns"] or {"target": None, "roles": {}}

    def present(names: Iterable[str | None]) -> list[str]:
        return [n for n in match_columns(table.cells.columns, filter(None, names)) if n is not None]

    roles = [site, fitted["target"], *fitted["roles"].values()]
    unused = table.unreadable.keys() - present([*(c["name"] for c in columns), *roles])
    coded = present(name for name in levels if AMBIGUOUS_MARKS.intersection(levels[name]))
    frame = table.typed(
        keep_text=present([site, *record.facts.get("label_columns", []), *levels]),
        categorical=coded,
        only=set(table.cells.columns) - unused,
    )
    # With no other code beside it, only the model can tell that NA is a level.
    alone = [name for name in coded if table.quoted is None and is_missing(frame[name]).all()]
    return frame.astype(dict.fromkeys(alone, "category"))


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


def check_test_ratings(path: Path, sites: Sites) -> None:
    """Refuse a faulty table of ratings before the fit, and not after it."""
    assert sites.features and sites.target
    table = read_table(path, sites.dialect)
    user, item = (find_column(table.cells.columns, name, str(path)) for name in sites.features)
    rows = NewRows(table, table.typed(keep_text=[user, item]), None)
    read_ids(rows.frame[user], "user", rows.describe_row)
    read_ids(rows.frame[item], "item", rows.describe_row)
    if np.isnan(number_column(rows.column(sites.target), rows.describe_row)).all():
        raise DataError(f"{path} has no ratings to score on")


def read_test_rows(
    paths: Sequence[str], record: RunRecord, dialect: Dialect
) -> tuple[pd.DataFrame, pd.Series, Any, RowNamer, str]:
    """Several labelled tables as one: features, target, sites, a row's name, and the files'."""
    schema = Schema.from_json(record.facts["schema"])
    assert schema.target is not None
    parts = [read_rows(Path(path), record, dialect, select=True) for path in paths]
    wanted = [*schema.names, schema.target.name]
    frames = [named_columns(part.frame, wanted, str(part.table.path)) for part in parts]
    sites = None
    if len(record.training["rows"]) > 1:
        for part in parts:
            if part.sites is None:
                part.column(record.training["columns"]["site"])  # raises, naming the column
        sites = pd.concat([pd.Series(part.sites, part.frame.index) for part in parts])
    origins = [(part, row) for part in parts for row in range(len(part.frame))]
    frame = pd.concat(frames, ignore_index=True)

    def describe_row(row: int) -> str:
        part, own_row = origins[row]
        return part.describe_row(own_row)

    return frame, frame[schema.target.name], sites, describe_row, ", ".join(paths)
