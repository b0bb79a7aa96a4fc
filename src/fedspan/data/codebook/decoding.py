"""A site's table in the codebook's names, labels and units, and the cells that depart from it."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fedspan.core.errors import DataError
from fedspan.core.types import Array
from fedspan.data import cells
from fedspan.data.codebook import redcap_export
from fedspan.data.codebook.model import Codebook, Field, FieldMapping, SiteMapping
from fedspan.data.codebook.values import ColumnReader, finished
from fedspan.data.columns import find_column, match_column, match_columns
from fedspan.data.repeats import Repeats
from fedspan.data.tables import Table


@dataclass(frozen=True)
class Departure:
    """The rows of one column that break one rule."""

    field: str
    #: The file's own column.
    cells: pd.Series
    rows: Array
    problem: str
    #: Whether the cells could not be read, and so became gaps. Those out of range stay.
    unreadable: bool = False


@dataclass(frozen=True)
class Decoded:
    table: Table
    departures: list[Departure]
    #: The fields that were found, each with the file's own name for it.
    sources: Mapping[str, str]

    def check(self, selected: Array, tested: Collection[str], copied: Mapping[str, Array]) -> None:
        """Refuse any departure in the selected rows, or in those that a column is `copied` from.

        A row filter that `tested` a column cannot excuse a cell that it could not read.
        """
        for departure in self.departures:
            rows = departure.rows
            if not (departure.unreadable and departure.field in tested):
                used = copied.get(departure.field, np.arange(len(selected)))[selected]
                rows = rows[np.isin(rows, used)]
            if len(rows):
                raise DataError(
                    f"row {self.table.lines[rows[0]]} of {self.table.path}: column "
                    f"{departure.cells.name!r} {departure.problem}. Correct it or map it; "
                    "`fedspan check` lists every departure from the codebook",
                    departure.cells.iloc[rows[0]],
                )


def decode(
    table: Table,
    codebook: Codebook,
    own: SiteMapping,
    wanted: Collection[str],
    site: str | None = None,
    site_column: str | None = None,
) -> Decoded:
    """Rewrite a table in the codebook's terms, and find the cells that depart from it.

    The rows are `site`'s, or those of the sites that a column names.

    What `own` maps replaces what the codebook maps for the site. Fields that are not `wanted`
    only take their names, and other columns stay as they are.
    """
    if not codebook.fields:
        return Decoded(table, [], {})
    columns = table.cells.columns.tolist()
    usual, labelled = _usual_columns(columns, codebook)
    groups = list(_by_mapping(table, codebook, own, usual, site, site_column))
    gap_boxes = redcap_export.gap_boxes(columns, codebook) if codebook.redcap else {}
    # By column of the file, the fields that it gives.
    made: dict[str, dict[str, pd.Series]] = {column: {} for column in gap_boxes}
    departures, sources = [], {}
    for place, (name, field) in enumerate(codebook.fields.items()):
        ways = [mapping.get(name, FieldMapping()) for _, mapping in groups]
        found = [_source(table, way, usual.get(name), name in wanted) for way in ways]
        if not (named := [source for source in found if source is not None]) or None in found:
            continue
        column, parts = table.cells[named[0]], []
        if name in wanted:
            # The first field is the record's id, which may be any text.
            if codebook.redcap and (place or field.kind != "any"):
                field = replace(field, gaps=(*field.gaps, *redcap_export.gap_codes(field)))
            for (rows, _), way, source in zip(groups, ways, named, strict=True):
                own_rows = table if len(rows) == len(column) else table.some_rows(rows)
                reader = ColumnReader(own_rows, source, field, way, labelled)
                parts.append(reader.read().set_axis(rows))
                departures += [
                    Departure(name, table.cells[source], rows[mask], *why)
                    for why, mask in reader.broken.items()
                    if mask.any()
                ]
            values = finished(pd.concat(parts).sort_index(), field).set_axis(column.index)
            for mark in (mark for mark, boxes in gap_boxes.items() if name in boxes):
                values = values.mask(cells.read(table.cells[mark], answers=True)[0] == 1)
            column = column.mask(values.isna()) if _keeps_labels(column, field, ways) else values
        made |= {source: made.get(source, {}) for source in named}
        sources[name], made[named[0]][name] = named[0], column
    frame: dict[str, pd.Series] = {}
    for source, column in table.cells.items():
        # A field that the site maps is not also taken from a column of the field's own name.
        frame |= made.get(source, {} if source in sources else {source: column})
    unreadable = {name: e for name, e in table.unreadable.items() if name not in sources}
    unreadable |= {n: table.unreadable[s] for n, s in sources.items() if s in table.unreadable}
    decoded = replace(table, cells=pd.DataFrame(frame), unreadable=unreadable)
    return Decoded(decoded, departures, sources)


def _keeps_labels(column: pd.Series, field: Field, ways: list[FieldMapping]) -> bool:
    """Whether a boolean has value labels, such as dead and alive, that nothing declares.

    Another site may give them the opposite codes, so the sites must still compare them.
    """
    if field.type != "boolean" or field.levels or any(way.codes for way in ways):
        return False
    return cells.is_coded(column) and any(
        cells.truth(label) is None for label in cells.labels(column)[1]
    )


def _usual_columns(columns: list[str], codebook: Codebook) -> tuple[dict[str, str], bool]:
    """By field, the column that has its name or title; and whether REDCap exported labels."""
    fields = codebook.fields
    by_name = {
        name: column
        for name, column in zip(fields, match_columns(columns, fields), strict=True)
        if column is not None and (column == name or column not in fields)
    }
    by_title = redcap_export.columns_by_title(columns, codebook)
    exact = sum(name == column for name, column in by_name.items())
    if labelled := codebook.redcap is not None and len(by_title) > exact:
        # One field's label may be another's name, but for its capital.
        titles = {cells.fold(field.title) for field in fields.values()}
        by_name = {n: c for n, c in by_name.items() if cells.fold(c) not in titles}
    taken = set(by_name.values())
    return {n: c for n, c in by_title.items() if c not in taken} | by_name, labelled


def _by_mapping(
    table: Table,
    codebook: Codebook,
    own: SiteMapping,
    usual: Mapping[str, str],
    site: str | None,
    site_column: str | None,
) -> Iterator[tuple[Array, SiteMapping]]:
    """The rows that share each mapping."""
    codes, names = np.zeros(len(table.cells), np.intp), [site or ""]
    if site_column is not None and codebook.sites:
        field = codebook.field_of(site_column)
        name = field and (own.get(field.name, FieldMapping()).name or usual.get(field.name))
        column = find_column(table.cells.columns, name or site_column, str(table.path))
        codes, names = cells.site_labels(table.cells[column])
        names = [(field and field.level_of(name)) or name for name in names]
        # A REDCap record names its site in one of its rows.
        if repeats := Repeats.of(table, codebook.forms_of(usual), column):
            codes = pd.Series(codes).groupby(repeats.record).transform("max").to_numpy()
    mapped = np.array([*(match_column(codebook.sites, name) or "" for name in names), ""])[codes]
    for name in np.unique(mapped).tolist() or [""]:
        yield np.flatnonzero(mapped == name), {**codebook.sites.get(name, {}), **own}


def _source(table: Table, written: FieldMapping, usual: str | None, needed: bool) -> str | None:
    if written.name is None:
        return usual
    if needed:
        return find_column(table.cells.columns, written.name, str(table.path))
    return match_column(table.cells.columns, written.name)
