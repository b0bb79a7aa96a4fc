"""Reading and writing one table: CSV, TSV or Parquet."""

import io
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow

from fedspan.core.errors import DataError
from fedspan.core.storage import write_atomically
from fedspan.core.types import Array
from fedspan.data import cells


@dataclass(frozen=True)
class Table:
    path: Path
    #: As the file has them: text for a delimited file, its own types for Parquet.
    cells: pd.DataFrame
    #: The number that a spreadsheet shows beside each row.
    lines: Array

    def typed(self, keep_text: Collection[str] = ()) -> pd.DataFrame:
        """The table with each column that holds only numbers as floats."""
        columns = dict(self.cells.items())
        for name, column in columns.items():
            if name not in keep_text and column.dtype.kind == "O" and column.dtype != "category":
                values, words = cells.numbers(column)
                if not words.any():
                    columns[name] = values
        return pd.DataFrame(columns)


def read_table(path: Path) -> Table:
    if not path.is_file():
        raise DataError(f"{path} is a folder" if path.is_dir() else f"{path} does not exist")
    try:
        if _is_parquet(path):
            frame, first_line = pd.read_parquet(path).reset_index(drop=True), 1
        else:
            text = pd.read_csv(path, sep=_separator(path), dtype=str, na_filter=False, header=None)
            frame, first_line = text[1:].set_axis(text.iloc[0], axis=1).reset_index(drop=True), 2
    except (ValueError, pyarrow.ArrowException) as error:
        raise DataError(f"cannot read {path}: {' '.join(str(error).split())}") from None
    frame.columns = [str(name).strip() for name in frame.columns]
    if frame.columns.has_duplicates:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise DataError(f"{path} has two columns called {twice!r}")
    return Table(path, frame, np.arange(len(frame)) + first_line)


def write_table(frame: pd.DataFrame, path: Path) -> None:
    content = io.BytesIO()
    if _is_parquet(path):
        frame.to_parquet(content, index=False)
    else:
        frame.to_csv(content, sep=_separator(path), index=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content.getvalue())


def table_name(path: Path) -> str:
    """The name of the site that a file stands for."""
    return cells.label(path.stem)


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def _separator(path: Path) -> str:
    return "\t" if path.suffix.lower() in (".tsv", ".tab") else ","
