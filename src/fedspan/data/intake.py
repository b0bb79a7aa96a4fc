"""What happens to a file before its columns are chosen: a codebook, REDCap's repeats, derived
variables and a filter.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from fedspan.core.aggregate import add_tally
from fedspan.core.checks import nearest
from fedspan.core.errors import DataError, SettingError, listed, warn
from fedspan.core.types import Array, Json
from fedspan.data import cells
from fedspan.data.accounting import OTHER_FORM
from fedspan.data.codebook.decoding import Decoded, decode
from fedspan.data.codebook.model import Codebook
from fedspan.data.columns import find_column, match_column
from fedspan.data.derive import Derived, derived_column, unexplained_rows
from fedspan.data.expressions import Expression
from fedspan.data.repeats import Arrangement, Repeats
from fedspan.data.selection import Selection
from fedspan.data.spellings import Spellings
from fedspan.data.tables import Table
from fedspan.data.tables.layout import check_names, header_of
from fedspan.data.where import columns_of, parse_where


class Intake:
    """Applies a codebook, derived variables and a row filter to each file in turn.

    Args:
        codebook, mapping, where, derive: As in `Sites`.
        for_model: For new rows, the columns that the fitted model needs. They may come with a
            derived variable in place of its columns, and may lack those of any other.
    """

    def __init__(
        self,
        codebook: Json,
        mapping: Json,
        where: str | None = None,
        derive: Mapping[str, str] | None = None,
        for_model: Sequence[str] | None = None,
    ) -> None:
        if mapping is not None and codebook is None:
            raise SettingError("a mapping needs the codebook that it maps onto")
        self.codebook = Codebook({}) if codebook is None else Codebook.from_json(codebook)
        self._mapping = self.codebook.mapping({} if mapping is None else mapping)
        self._clauses = {} if where is None else parse_where(where)
        self.derived, self._for_model, self._spellings = Derived(derive), for_model, Spellings()
        #: For each file, its number of rows and the masks of those that are left out.
        self._masks: list[tuple[int, dict[str, Array]]] = []
        self._sought: dict[tuple[str, str], bool] = {}
        #: By column and by value that the filter looks for: the files of each coding.
        self.codings: Json = {}
        #: See `Selection.tested_labels`.
        self.tested_labels: Json = {}

    @property
    def text_columns(self) -> list[str]:
        """The columns that are categories even if they look like numbers."""
        factors = [name for name, own in self.derived.expressions.items() if own[0] == "factor"]
        return [name for name, field in self.codebook.fields.items() if field.is_text] + factors

    def take(
        self, table: Table, site: str | None, site_column: str | None, chosen: Callable[[str], bool]
    ) -> Table:
        """One file's table, with the `chosen` columns in the codebook's names, labels and units.

        No row is removed. Those to leave out are noted, and `unselected` gives them.
        """
        filtered = {cells.fold(n) for clause in self._clauses.values() for n in columns_of(clause)}
        derived = self.derived.needed(lambda name: chosen(name) or cells.fold(name) in filtered)
        named = {cells.fold(n) for name in filtered for n in self.derived.sources(name)}
        carried = {
            cells.fold(n) for name in derived if chosen(name) for n in self.derived.sources(name)
        }

        def is_tested(column: str) -> bool:
            return cells.fold(column) in named

        def used(column: str) -> bool:
            return chosen(column) or cells.fold(column) in carried

        fields = self.codebook.fields
        wanted = [name for name in fields if is_tested(name) or used(name)]
        decoded = decode(table, self.codebook, self._mapping, wanted, site, site_column)
        taken = _without_repeated_names(decoded.table, lambda c: used(c) or is_tested(c))
        self._check_fields(decoded, [n for n in wanted if n in decoded.sources], used, site_column)
        tested = list(filter(is_tested, taken.cells.columns))
        arranged = self._arranged(table, decoded, site_column, used, tested)
        copied = arranged.sources if arranged else {}
        if copied or derived:
            taken = replace(taken, cells=taken.cells.copy(deep=False))
        for name, rows in copied.items():
            taken.cells[name] = taken.cells[name].array.take(rows, allow_fill=True)
        codes = {n: fields[n].codes for n in wanted if fields[n].kind == "category"}
        selection = Selection(taken, codes, self._sought, self.tested_labels)
        lost = self._derive(derived, selection, filtered)
        masks = selection.failing(self._clauses)
        self._spellings.note(selection, site or str(table.path), site_column)
        for (name, value), coding in sorted(selection.codings.items()):
            add_tally(self.codings, {cells.fold(name): {value: {coding: 1}}})
        left_out = np.any([np.zeros(len(table.cells), bool), *masks.values()], axis=0)
        if arranged:
            masks = {OTHER_FORM: arranged.left_out(left_out)} | masks
            left_out = left_out | masks[OTHER_FORM]
            arranged.warn_of_several_rows(~left_out)
        self._masks.append((len(table.cells), masks))
        decoded.check(~left_out, tested, copied)
        for name, mask in lost.items():
            if len(rows := np.flatnonzero(mask & ~left_out)):
                warn(
                    f"the derived {name!r} has no value in row {table.lines[rows[0]]} of "
                    f"{table.path}, though its columns have: a value is undefined there, or "
                    "outside its breaks or levels. Such rows count as missing"
                )
        return taken

    def tally(self, site_column: str | None = None) -> Json:
        """How the files write the columns that were tested, for `check_filter`."""
        # One site may have a number for a name, and another a word.
        site = cells.fold(site_column or "")
        codings = {name: own for name, own in self.codings.items() if name != site}
        return {"labels": self.tested_labels, "codings": codings}

    def _derive(
        self, derived: Mapping[str, Expression], selection: Selection, filtered: set[str]
    ) -> dict[str, Array]:
        """Add these variables to the selection's table. Returns their `unexplained_rows`."""
        table, lost = selection.table, {}
        needed = self.derived.needed(
            lambda name: (
                cells.fold(name) in filtered
                or (bool(match_column(self._for_model or (), name)) and self._lacks(table, name))
            )
        )
        for name, expression in derived.items():
            own = match_column(table.cells.columns, name)
            absent = [n for n in self.derived.sources(name) if self._lacks(table, n)]
            if self._for_model is None and own is not None:
                raise DataError(
                    f"{table.path} already has a column {own!r}: give the derived variable "
                    "another name"
                )
            if self._for_model is not None and absent and (own or name not in needed):
                continue
            for source in columns_of(expression):
                find_column(table.cells.columns, source, f"{table.path}, read to derive {name!r},")
            column = derived_column(expression, selection)
            table.cells[own or name] = column.set_axis(table.cells.index)
            lost[name] = unexplained_rows(expression, column, selection)
        return lost

    @staticmethod
    def _lacks(table: Table, name: str) -> bool:
        return match_column(table.cells.columns, name) is None

    def unselected(self) -> dict[str, Array]:
        """By reason, which rows of all the files fail the filter or belong to other forms."""
        self._spellings.check()
        # A few new rows need not hold every level.
        for (column, text), found in self._sought.items():
            if not found and (self._for_model is None or self._clauses):
                warn(f"a condition looks for {text!r} in column {column!r}, which no row holds")
        reasons = dict.fromkeys(why for _, masks in self._masks for why in masks)
        return {
            why: np.concatenate([masks.get(why, np.zeros(n, bool)) for n, masks in self._masks])
            for why in sorted(reasons, key=lambda why: why != OTHER_FORM)
        }

    def _check_fields(
        self, decoded: Decoded, wanted: list[str], used: Callable[[str], bool], site: str | None
    ) -> None:
        fields, table = self.codebook.fields, decoded.table
        if fields and not decoded.sources:
            raise DataError(
                f"{table.path} has none of the codebook's fields: {listed(list(fields))}"
            )
        if unusable := [fields[name] for name in wanted if fields[name].unapplied]:
            raise SettingError(
                f"field {unusable[0].name!r} of the codebook has {unusable[0].unapplied[0]}, which "
                "cannot be applied: correct or remove that, or leave the column out"
            )
        absent = [name for name in fields if name not in decoded.sources]
        for column in table.cells.columns.difference(list(fields)) if absent else ():
            if column != site and used(column) and (hint := nearest(column, absent, 0.8)):
                warn(f"column {column!r} is not in the codebook, so no rule applies{hint}")

    def _arranged(
        self,
        table: Table,
        decoded: Decoded,
        site: str | None,
        used: Callable[[str], bool],
        tested: list[str],
    ) -> Arrangement | None:
        """The analysis's rows if this is a REDCap export with repeats, by the decoded columns."""
        site = site and decoded.sources.get(match_column(decoded.sources, site) or "", site)
        if (repeats := Repeats.of(table, self.codebook.forms_of(decoded.sources), site)) is None:
            return None
        written = {name: decoded.sources.get(name, name) for name in decoded.table.cells.columns}
        written = {n: column for n, column in written.items() if header_of(n) == n}
        used_columns = [column for name, column in written.items() if used(name)]
        arranged = repeats.arrange(used_columns, [written[name] for name in tested])
        sources = {n: arranged.sources[c] for n, c in written.items() if c in arranged.sources}
        return replace(arranged, sources=sources)


def _without_repeated_names(table: Table, used: Callable[[str], bool]) -> Table:
    """The table with one column for each name in its header. A repeated name may not be used."""
    columns = table.cells.columns.tolist()
    headers = [header_of(column) for column in columns]
    uses = Counter(header for header, c in zip(headers, columns, strict=True) if header != c)
    repeated = {header for header, count in uses.items() if count > 1}
    if not repeated:
        return table
    check_names([header for header in headers if header in repeated and used(header)], table.path)
    names = pd.Index([h if h in repeated else c for h, c in zip(headers, columns, strict=True)])
    return replace(table, cells=table.cells.set_axis(names, axis=1).loc[:, ~names.duplicated()])


def warn_of_unknown_sites(codebook: Codebook, sites: Sequence[str]) -> None:
    """Warn of a mapping for a site that does not exist, which would silently not be applied."""
    known = set(map(cells.fold, sites))
    for name in codebook.sites:
        if cells.fold(name) not in known:
            warn(f"the codebook maps site {name!r}, which is not among the sites")
