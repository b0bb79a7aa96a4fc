"""What happens to a file before its columns are chosen: a codebook, and then a row filter."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np

from fedspan.core.checks import nearest
from fedspan.core.errors import DataError, FedspanWarning, SettingError, listed
from fedspan.core.types import Array, Json
from fedspan.data import cells
from fedspan.data.codebook.decoding import decode
from fedspan.data.codebook.model import Codebook
from fedspan.data.selection import Selection
from fedspan.data.tables import Table
from fedspan.data.where import columns_of, parse_where


class Intake:
    """Applies a codebook and a row filter to each file of a `Sites`, whose arguments it takes."""

    def __init__(self, codebook: Json, mapping: Json, where: str | None = None) -> None:
        if mapping is not None and codebook is None:
            raise SettingError("a mapping needs the codebook that it maps onto")
        self.codebook = Codebook({}) if codebook is None else Codebook.from_json(codebook)
        self._mapping = self.codebook.mapping({} if mapping is None else mapping)
        self._clauses = {} if where is None else parse_where(where)
        self._masks: list[dict[str, Array]] = []
        self._sought: dict[tuple[str, str], bool] = {}

    @property
    def text_columns(self) -> list[str]:
        """The codebook's columns of text, which are categories even if they look like numbers."""
        return [name for name, field in self.codebook.fields.items() if field.is_text]

    def take(
        self, table: Table, site: str | None, site_column: str | None, used: Callable[[str], bool]
    ) -> Table:
        """The table with the columns that are `used` in the codebook's terms."""
        named = {cells.fold(n) for clause in self._clauses.values() for n in columns_of(clause)}
        fields = self.codebook.fields
        tested = [name for name in fields if cells.fold(name) in named]
        wanted = [name for name in fields if name in tested or used(name)]
        decoded = decode(table, self.codebook, self._mapping, wanted, site, site_column)
        if fields and not decoded.sources:
            raise DataError(
                f"{table.path} has none of the codebook's fields: {listed(list(fields))}"
            )
        absent = [name for name in fields if name not in decoded.sources]
        for column in decoded.table.cells.columns.difference(list(fields)) if absent else ():
            if column != site_column and used(column) and (hint := nearest(column, absent, 0.8)):
                message = f"column {column!r} is not in the codebook, so no rule applies{hint}"
                warnings.warn(message, FedspanWarning, stacklevel=3)
        codes = {name: fields[name].codes for name in tested if fields[name].kind == "category"}
        masks = Selection(decoded.table, codes, self._sought).failing(self._clauses)
        self._masks.append(masks)
        left_out = np.any([np.zeros(len(table.cells), bool), *masks.values()], axis=0)
        decoded.check(~left_out, tested)
        return decoded.table

    def unselected(self) -> dict[str, Array]:
        """By reason, which rows of all the files fail the filter."""
        for (column, text), found in self._sought.items():
            if not found:
                message = f"where looks for {text!r} in column {column!r}, which no row holds"
                warnings.warn(message, FedspanWarning, stacklevel=3)
        return {why: np.concatenate([m[why] for m in self._masks]) for why in self._masks[0]}


def warn_of_unknown_sites(codebook: Codebook, sites: Sequence[str]) -> None:
    """Warn of a mapping for a site that does not exist, which would silently not be applied."""
    known = set(map(cells.fold, sites))
    for name in codebook.sites:
        if cells.fold(name) not in known:
            message = f"the codebook maps site {name!r}, which is not among the sites"
            warnings.warn(message, FedspanWarning, stacklevel=4)
