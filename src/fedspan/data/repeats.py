"""REDCap exports in which a record has several rows: one for each event and each repeated form.

A row holds only the forms that were filled in then. So an analysis takes the rows of its own
forms, and copies into them what the record answered just once.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pandas as pd

from fedspan.core.errors import DataError, listed, warn
from fedspan.core.types import Array
from fedspan.data import cells
from fedspan.data.columns import match_column
from fedspan.data.tables import Table

#: The columns that say which row of its record a row is, as `_plain` spells their names or labels.
_POSITIONS = ("event_name", "repeat_instrument", "repeat_instance")


def is_position(column: str) -> bool:
    return _plain(column) in _POSITIONS


@dataclass(frozen=True)
class Arrangement:
    """Which rows an analysis takes, and what is copied into them."""

    repeats: "Repeats"
    rows: Array
    #: By column, the row from which each row takes its value, or -1 for none.
    sources: Mapping[str, Array]
    #: What one row is, if a record may have several.
    unit: str | None = None
    #: Otherwise only one counts of the rows that share a number here, and `rows` are preferred.
    groups: Array | None = None

    def left_out(self, unselected: Array) -> Array:
        """The rows that belong to other forms, given those that fail the row filter."""
        if self.groups is None:
            return ~self.rows
        preferred = np.lexsort((~self.rows, unselected))
        left_out = np.ones(len(self.rows), bool)
        left_out[preferred[np.unique(self.groups[preferred], return_index=True)[1]]] = False
        return left_out

    def warn_of_several_rows(self, selected: Array) -> None:
        """Say so where an analysis's rows are not its people."""
        records = self.repeats.record[selected]
        if self.unit is None or pd.Index(records).is_unique:
            return
        message = f"each row of {self.repeats.table.path} is {self.unit}, and not one record"
        if self.sources:
            message += f", so {listed(list(self.sources))} counts again in each of a record's rows"
        advice = "give a regression the record's id as --cluster, or choose one row with --where"
        warn(f"{message}: {advice}")


@dataclass(frozen=True)
class Repeats:
    """Each row's record, event and repeating form, as numbers; -1 where it has none."""

    table: Table
    #: The form of each column for which a dictionary names one.
    forms: Mapping[str, str]
    record_column: str
    record: Array
    event: Array
    instrument: Array
    instrument_names: Sequence[str]
    is_instance: Array
    _rows_by_form: dict[str, Array] = field(default_factory=dict)

    @classmethod
    def of(cls, table: Table, forms: Mapping[str, str], site: str | None = None) -> Self | None:
        """None for any other table. Without `forms`, nothing shows which form an event has."""
        columns = table.cells.columns.tolist()
        found = {_plain(column): column for column in columns if is_position(column)}
        if not ("repeat_instrument" in found or (forms and found)):
            return None
        absent: tuple[Array, list[str]] = np.full(len(table.cells), -1), []
        (event, _), (instrument, names), (instance, _) = (
            cells.labels(table.cells[found[key]]) if key in found else absent for key in _POSITIONS
        )
        if not (forms or names):
            return None
        # The record's id is the dictionary's first field, and stands just before these columns.
        candidates = [*list(forms)[:1], *(c for c in columns if _plain(c) == "record_id")]
        candidates += columns[: min(map(columns.index, found.values()))][-1:]
        # Sites' exports that are joined in one file may use the same ids.
        site = site and match_column(columns, site)
        sites = cells.site_labels(table.cells[site])[0] if site else absent[0]
        for column in candidates:
            ids = cells.site_labels(table.cells[column])[0]
            record = _numbered(ids, sites) if (sites >= 0).all() else ids
            places = _numbered(record, event, instance)[instrument < 0]
            if (ids >= 0).all() and pd.Index(places).is_unique:
                return cls(table, forms, column, record, event, instrument, names, instance >= 0)
        raise DataError(
            f"{table.path} has a row for each event or repeating form, but no id that tells its "
            "records apart: export the record's id too, as the first column, and name any column "
            "of sites with --site"
        )

    def rows_of(self, column: str) -> Array:
        """The rows in which a column's form is asked: all of each event or repeat that has it."""
        if column == self.record_column or is_position(column):
            return np.ones(len(self.record), bool)
        if (form := self.forms.get(column)) is None:
            return self._rows_with([column], None)
        if form not in self._rows_by_form:
            columns = [name for name in self.forms if self.forms[name] == form]
            self._rows_by_form[form] = self._rows_with(columns, form)
        return self._rows_by_form[form]

    def _rows_with(self, columns: Sequence[str], form: str | None) -> Array:
        # A labelled export has "Blood Pressure" for the form blood_pressure.
        named = [_plain(name) == form for name in self.instrument_names]
        filled = np.array([*named, False])[self.instrument]
        for name in columns:
            if name != self.record_column:
                filled |= ~cells.is_missing(self.table.cells[name])
        kinds = _numbered(self.instrument, self.event) if form else self.instrument
        return np.isin(kinds, kinds[filled])

    def arrange(self, used: Collection[str], tested: Collection[str]) -> Arrangement:
        """The rows for an analysis of the `used` columns, whose filter has `tested` others."""
        by_form: dict[str, Array] = {}
        # The columns of no form, such as the id and the event, have a value in any row.
        form_of, everywhere = {}, []
        for column in dict.fromkeys([*used, *tested]):
            form, rows = self.forms.get(column, column), self.rows_of(column)
            if rows.all() and (column not in self.forms or column == self.record_column):
                everywhere.append(column)
            elif rows.any():
                by_form[form], form_of[column] = rows, form
        once = {form: rows for form, rows in by_form.items() if self._is_asked_once(rows)}
        several = {form: rows for form, rows in by_form.items() if form not in once}
        sources = {form: _first_rows(self.record, rows) for form, rows in once.items()}
        unit = groups = None
        if several:
            rows, unit = self._shared_rows(several)
            # An analysis that takes the id, but not every column, already groups rows by it.
            if self.record_column in used and not any(map(is_position, used)):
                unit = None
            visit = _numbered(self.record, self.event)
            # A repeated form takes the other forms' answers from its own event.
            for form, own in several.items():
                if (self.instrument[rows] >= 0).any() and (self.instrument[own] < 0).all():
                    sources[form] = _first_rows(visit, own)
        elif once:
            rows = np.any(list(once.values()), axis=0)
            apart = (cells.labels(self.table.cells[c])[0] for c in everywhere if c in used)
            groups = _numbered(self.record, *apart)
        else:
            rows = np.ones(len(self.record), bool)
        copied = {column: sources[form] for column, form in form_of.items() if form in sources}
        return Arrangement(self, rows, copied, unit, groups)

    def _is_asked_once(self, rows: Array) -> bool:
        return not self.is_instance[rows].any() and pd.Index(self.record[rows]).is_unique

    def _shared_rows(self, forms: Mapping[str, Array]) -> tuple[Array, str]:
        """The rows of forms that a record may have several times, and what one such row is."""
        repeated = [rows for rows in forms.values() if (self.instrument[rows] >= 0).any()]
        rows = np.any(repeated or list(forms.values()), axis=0)
        names = [self.instrument_names[k] for k in np.unique(self.instrument[rows]) if k >= 0]
        advice = "analyse one at a time, and choose its columns with --features or a formula"
        if len(names) > 1 and not np.all(repeated, axis=0).any():
            raise DataError(
                f"{self.table.path} has the repeating forms {listed(names)}, whose rows cannot be "
                f"paired: {advice}"
            )
        if not set.intersection(*(set(self.event[own].tolist()) for own in forms.values())):
            raise DataError(
                f"{self.table.path} has the forms {listed(list(forms))}, which repeat but share no "
                f"event, so that their rows cannot be paired: {advice}"
            )
        return rows, f"one instance of the repeating form {listed(names)}" if names else "one event"


def _plain(name: str) -> str:
    """One spelling for "Repeat Instance" and redcap_repeat_instance."""
    return re.sub(r"\W+", "_", name.lower()).removeprefix("redcap_")


def _numbered(*codes: Array) -> Array:
    """A number for each combination of these codes."""
    return np.asarray(np.unique(codes, axis=1, return_inverse=True)[1].ravel())


def _first_rows(groups: Array, rows: Array) -> Array:
    """For each row, the first of `rows` that is in its group, or -1."""
    candidates = np.flatnonzero(rows)
    found, first = np.unique(groups[candidates], return_index=True)
    return np.asarray(np.append(candidates[first], -1)[pd.Index(found).get_indexer(groups)])
