"""A site's table in the codebook's names, labels and units, and the cells that depart from it."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fedspan.core.errors import DataError, listed
from fedspan.core.types import Array
from fedspan.data import cells
from fedspan.data.cells import Cell
from fedspan.data.codebook.model import Codebook, Field, FieldMapping, SiteMapping, level_of
from fedspan.data.columns import find_column, match_column
from fedspan.data.tables import Table

_DAY = 86_400_000


@dataclass(frozen=True)
class Departure:
    """The rows of one column that break one rule."""

    field: str
    #: The file's own column.
    cells: pd.Series
    rows: Array
    problem: str
    #: "unreadable" cells become gaps, and "outside" ones stay. A "remark" stops no fit.
    kind: str


@dataclass(frozen=True)
class Decoded:
    table: Table
    departures: list[Departure]
    #: The fields that were found, each with the file's own name for it.
    sources: Mapping[str, str]

    def check(self, selected: Array | None = None, tested: Collection[str] = ()) -> None:
        """Refuse any departure in the selected rows.

        A row filter that `tested` a column cannot excuse a cell that it could not read.
        """
        for departure in self.departures:
            rows = departure.rows
            unread = departure.kind == "unreadable" and departure.field in tested
            if selected is not None and not unread:
                rows = rows[selected[rows]]
            if departure.kind != "remark" and len(rows):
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
    groups = list(_by_mapping(table, codebook, own, site, site_column))
    # By column of the file, the fields that it gives.
    made: dict[str, dict[str, pd.Series]] = {}
    departures, sources = [], {}
    for name, field in codebook.fields.items():
        ways = [mapping.get(name, FieldMapping()) for _, mapping in groups]
        found = [_source(table, codebook, field, way, name in wanted) for way in ways]
        if not (named := [source for source in found if source is not None]) or None in found:
            continue
        column, parts = table.cells[named[0]], []
        if name in wanted:
            for (rows, _), way, source in zip(groups, ways, named, strict=True):
                written = table.cells[source]
                if field.kind == "boolean":
                    written = table.binary_codes.get(source, written).rename(source)
                values, broken = _decode_column(table, written, rows, field, way)
                parts.append(values.set_axis(rows))
                departures += [
                    Departure(name, written, rows[mask], *why)
                    for why, mask in broken.items()
                    if mask.any()
                ]
            column = _finished(pd.concat(parts).sort_index(), field).set_axis(table.cells.index)
        made |= {source: made.get(source, {}) for source in named}
        sources[name], made[named[0]][name] = named[0], column
    frame: dict[str, pd.Series] = {}
    for source, column in table.cells.items():
        # A field that the site maps is not also taken from a column of the field's own name.
        frame |= made.get(source, {} if source in sources else {source: column})
    kept = {n: codes for n, codes in table.binary_codes.items() if n not in {*made, *sources}}
    return Decoded(
        replace(table, cells=pd.DataFrame(frame), binary_codes=kept), departures, sources
    )


def _by_mapping(
    table: Table, codebook: Codebook, own: SiteMapping, site: str | None, site_column: str | None
) -> Iterator[tuple[Array, SiteMapping]]:
    """The rows that share each mapping."""
    codes, names = np.zeros(len(table.cells), np.intp), [site or ""]
    if site_column is not None and codebook.sites:
        field = codebook.field_of(site_column)
        name = (field and own.get(field.name, FieldMapping()).name) or site_column
        column = table.cells[find_column(table.cells.columns, name, str(table.path))]
        codes, names = cells.site_labels(column)
        names = [(field and level_of(field, name)) or name for name in names]
    mapped = np.array([*(match_column(codebook.sites, name) or "" for name in names), ""])[codes]
    for name in np.unique(mapped).tolist() or [""]:
        yield np.flatnonzero(mapped == name), {**codebook.sites.get(name, {}), **own}


def _source(
    table: Table, codebook: Codebook, field: Field, written: FieldMapping, needed: bool
) -> str | None:
    known = table.cells.columns
    if written.name is not None:
        found = match_column(known, written.name)
        return find_column(known, written.name, str(table.path)) if needed else found
    if (found := match_column(known, field.name)) is not None:
        return found if found == field.name or found not in codebook.fields else None
    # REDCap can export labels in place of names.
    if field.title in known and codebook.field_of(field.title) is None:
        only = sum(other.title == field.title for other in codebook.fields.values()) == 1
        return field.title if only and field.title else None
    return None


def _decode_column(
    whole: Table, column: pd.Series, rows: Array, field: Field, written: FieldMapping
) -> tuple[pd.Series, dict[tuple[str, str], Array]]:
    """The values in these rows, and masks of the cells that depart, by problem and kind."""
    table = whole
    if len(rows) < len(column):
        table, column = whole.some_rows(rows), column.iloc[rows].reset_index(drop=True)
    codes, distinct = pd.factorize(column)
    declared = {*written.codes, *field.levels, *field.levels.values()}
    texts = [v if v in declared else cells.label(v) for v in distinct.tolist()]
    # A declared code counts even if it is one that usually marks a gap, such as NA for Namibia.
    gaps = {cells.fold(code) for code in (*field.gaps, *written.gaps)}
    gaps -= {cells.fold(code) for code in written.codes}
    is_gap = [
        cells.fold(text) in gaps or (text in cells.MISSING_MARKS and text not in declared)
        for text in texts
    ]
    missing = np.array([*is_gap, True])[codes]
    broken = {}
    if field.kind == "any" or field.is_text:
        values = column.mask(missing) if gaps - {""} else column
    elif field.kind in ("category", "boolean"):
        mapped = {cells.fold(code): meant for code, meant in written.codes.items()}
        meant = (written.codes.get(text, mapped.get(cells.fold(text), text)) for text in texts)
        labels = np.array([*(level_of(field, text) for text in meant), None], object)[codes]
        values = pd.Series(labels, dtype=object).mask(missing)
        wanted = f"one of {listed(list(field.levels))}" if field.kind == "category" else "yes or no"
        broken[f"is not {wanted}", "unreadable"] = ~missing & values.isna().to_numpy()
    else:
        values, missing = _measured(table, column, missing, field, written, broken)
    if field.required:
        broken["is empty, but required", "remark"] = missing
    if field.unique:
        broken["repeats an earlier row's", "remark"] = ~missing & values.duplicated().to_numpy()
    return values, broken


def _measured(
    table: Table,
    column: pd.Series,
    missing: Array,
    field: Field,
    written: FieldMapping,
    broken: dict[tuple[str, str], Array],
) -> tuple[pd.Series, Array]:
    """Numbers in the codebook's unit, or dates as days, and which are gaps."""
    told = {"date_format": written.format or field.format, "decimal": field.decimal}
    if table.dialect.decimal is not None:
        del told["decimal"]
    dialect = replace(table.dialect, **{key: value for key, value in told.items() if value})
    frame = table.cells.copy(deep=False)
    frame[column.name] = column.mask(missing)
    typed = replace(table, cells=frame, dialect=dialect).column(str(column.name))
    values, kinds = cells.read(typed)
    # A code may be written -99,0 or -9.9e1.
    codes = [float(code) for code in (*field.gaps, *written.gaps) if cells.is_number(code)]
    missing = missing | (kinds == Cell.MISSING) | ((kinds == Cell.NUMBER) & np.isin(values, codes))
    is_date = field.kind == "date"
    readable = ~missing & (kinds == (Cell.DATE if is_date else Cell.NUMBER)) & np.isfinite(values)
    unsure = kinds == (Cell.UNSURE_DATE if is_date else Cell.UNSURE_NUMBER)
    option = "--date-format" if is_date else "--decimal"
    broken[f"can be read in two ways, which {option} settles", "unreadable"] = ~missing & unsure
    broken[f"is not a {field.kind}", "unreadable"] = ~missing & ~readable & ~unsure
    values = np.where(readable, values * written.factor + written.offset, np.nan)
    if field.type in ("integer", "year") and written.factor == 1:
        broken["is not a whole number", "outside"] = values % 1 > 0
    days = np.floor(values) if field.type == "date" else values
    for word, limit, beyond in (
        ("below its minimum", field.minimum, days < field.minimum),
        ("above its maximum", field.maximum, days > field.maximum),
    ):
        if beyond.any():
            shown = np.datetime64(int(limit), "D") if is_date else f"{limit:.10g} {field.unit}"
            broken[f"is {word} of {shown}".strip(), "outside"] = beyond
    return pd.Series(values), missing


def _finished(values: pd.Series, field: Field) -> pd.Series:
    if field.kind == "date":
        return pd.to_datetime((values * _DAY).round(), unit="ms")
    if field.kind == "category" and field.levels:
        return pd.Series(pd.Categorical(values, list(field.codes)))
    return values.astype(float) if field.kind == "boolean" else values
