"""A table as its file has it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from fedspan.core.errors import DataError
from fedspan.core.types import Array
from fedspan.data.tables.dialect import Dialect
from fedspan.data.tables.marks import AmbiguousNumbers, resolve_decimal_marks
from fedspan.data.tables.notation import Notation

#: What R and pandas call a column of row labels, which is a feature only if asked for.
ROW_LABELS = ("", "Unnamed: 0")
#: pandas' type for text that Arrow holds.
TEXT = pd.StringDtype("pyarrow")


@dataclass(frozen=True)
class Table:
    path: Path
    #: As the file has them: text, except that Parquet and statistical files have types.
    cells: pd.DataFrame
    #: The number that a spreadsheet shows beside each row.
    lines: Array
    #: Of a delimited file.
    separator: str | None = None
    dialect: Dialect = field(default_factory=Dialect)
    #: If quotes tell text from gaps in this file: by column, the `lines` of a quoted NA or NAN.
    quoted: Mapping[str, Array] | None = None
    #: The columns of a workbook in which it stores fractions as numbers, and not as text.
    stored: Collection[str] = ()
    #: The columns that cannot be read, each with the error for whoever uses it.
    unreadable: Mapping[str, DataError] = field(default_factory=dict)

    def typed(
        self,
        keep_text: Collection[str] = (),
        only: Collection[str] | None = None,
        categorical: Collection[str] = (),
    ) -> pd.DataFrame:
        """The table, or `only` some columns, with those of numbers and of dates converted.

        Columns in `keep_text` hold ids, and those in `categorical` levels.
        """
        frame, ambiguous = self.convert(keep_text, only, categorical)
        resolve_decimal_marks([frame], [ambiguous])
        return frame

    def some_rows(self, rows: Array) -> "Table":
        cells = self.cells.iloc[rows].reset_index(drop=True)
        return replace(self, cells=cells, lines=self.lines[rows])

    def column(self, name: str) -> pd.Series:
        """One column as `typed` gives it. An ambiguous decimal mark is refused, and not guessed."""
        frame, ambiguous = self.convert((), {name}, ())
        resolve_decimal_marks([frame], [ambiguous], guess=False)
        return frame[name]

    def convert(
        self,
        keep_text: Collection[str],
        only: Collection[str] | None,
        categorical: Collection[str],
    ) -> tuple[pd.DataFrame, dict[str, AmbiguousNumbers]]:
        """The converted columns, and those left as text because their decimal mark is unclear."""
        columns = dict(self.cells.items())
        text = {name: pa.array(column) for name, column in columns.items() if column.dtype == TEXT}
        quoted = self.quoted and {n: np.isin(self.lines, lines) for n, lines in self.quoted.items()}
        notation = Notation(self.path, text, self.separator, self.dialect, quoted, self.stored)
        if only is not None:
            columns = {name: column for name, column in columns.items() if name in only}
        ambiguous = {}
        for name in columns:
            if name in self.unreadable:
                raise self.unreadable[name]
            if name not in text:
                continue
            is_label = name in keep_text or name in categorical
            read = (
                notation.labels(name, name in categorical) if is_label else notation.convert(name)
            )
            if isinstance(read, AmbiguousNumbers):
                ambiguous[name] = read
            elif not isinstance(read, pa.Array | pa.ChunkedArray):
                columns[name] = read
            elif read is not text[name]:
                columns[name] = pd.array(read, TEXT)
        return pd.DataFrame(columns, index=self.cells.index), ambiguous


def as_frame(table: pa.Table) -> pd.DataFrame:
    """An Arrow table as a frame. Text is not copied, and whole numbers with gaps stay exact."""
    types = {pa.string(): TEXT, pa.large_string(): TEXT}
    return table.to_pandas(types_mapper=types.get, ignore_metadata=True, integer_object_nulls=True)
