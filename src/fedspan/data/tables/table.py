"""A table as its file has it."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import pyarrow as pa

from fedspan.core.types import Array
from fedspan.data.tables.dialect import Dialect
from fedspan.data.tables.notation import convert_columns

#: What R and pandas call a column of row labels, which is a feature only if asked for.
ROW_LABELS = ("", "Unnamed: 0")
#: pandas' type for text that Arrow holds.
TEXT = pd.StringDtype("pyarrow")


@dataclass(frozen=True)
class Table:
    path: Path
    #: As the file has them: text, except that Parquet has its own types.
    cells: pd.DataFrame
    #: The number that a spreadsheet shows beside each row.
    lines: Array
    #: Of a delimited file.
    separator: str | None = None
    dialect: Dialect = field(default_factory=Dialect)

    def typed(
        self, keep_text: Collection[str] = (), only: Collection[str] | None = None
    ) -> pd.DataFrame:
        """The table, or `only` some columns, with those of numbers and of dates converted."""
        columns = dict(self.cells.items())
        text = {name: pa.array(column) for name, column in columns.items() if column.dtype == TEXT}
        if only is not None:
            columns = {name: column for name, column in columns.items() if name in only}
        wanted = (text.keys() & columns.keys()) - set(keep_text)
        converted = convert_columns(text, wanted, self.separator, self.dialect, str(self.path))
        return pd.DataFrame(columns | converted, index=self.cells.index)


def as_frame(table: pa.Table) -> pd.DataFrame:
    """Text stays in Arrow's memory, and whole numbers with gaps stay exact."""
    types = {pa.string(): TEXT, pa.large_string(): TEXT}
    return table.to_pandas(types_mapper=types.get, ignore_metadata=True, integer_object_nulls=True)
