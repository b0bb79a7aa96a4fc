"""Writing a table in which a user's text stays text."""

import bz2
import gzip
import io
import lzma
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from fedspan.core.errors import DataError, SettingError
from fedspan.core.storage import write_atomically
from fedspan.data import cells, coded, numerals
from fedspan.data.tables.table import TEXT, Table

_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": lambda content: gzip.compress(content, 6, mtime=0),
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
}
#: These start like a formula, but are harmless.
_SIGNED_NUMBER = rf" *(?:[+-]|(?:[+-] )?{numerals.ANY}) ?%? *$"
_UNWRITTEN = {".xls", ".ods", ".json", ".zip", ".feather", ".dta", ".sav", ".zsav", ".por", ".xpt"}
_UNWRITTEN |= {".sas7bdat", ".rds", ".rda", ".rdata"}
_MAX_SHEET = (1_048_575, 16_384)


def write_table(frame: pd.DataFrame, path: Path, like: Table | None = None) -> None:
    """Write a table in the format of its name. A CSV copy of `like` keeps its semicolons."""
    compress = _COMPRESSORS.get(path.suffix.lower())
    suffix = (path.with_suffix("") if compress else path).suffix.lower()
    if path.is_dir():
        raise SettingError(f"{path} is a folder: name the file to write")
    if suffix in _UNWRITTEN:
        raise SettingError(f"cannot write {path}: name a CSV, TSV, xlsx or Parquet file")
    if labelled := [name for name, column in frame.items() if cells.is_coded(column)]:
        frame = frame.assign(**{name: coded.as_written(frame[name]) for name in labelled})
    content = io.BytesIO()
    if suffix in (".parquet", ".pq"):
        frame.to_parquet(content, index=False)
    elif suffix == ".xlsx":
        _write_workbook(frame, content)
    else:
        separator = ";" if like is not None and like.separator == ";" else ","
        comma = like is not None and _has_decimal_commas(like)
        guarded = pd.DataFrame({n: _guard(column) for n, (_, column) in enumerate(frame.items())})
        guarded.to_csv(
            content,
            sep="\t" if suffix in (".tsv", ".tab") else separator,
            decimal="," if comma else ".",
            header=_guard(pd.Series(frame.columns, dtype=object)).tolist(),
            index=False,
            # Only then is a carriage return in a cell quoted.
            lineterminator="\r\n"
            if any(map(_has_return, dict(guarded.items()).values()))
            else "\n",
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, compress(content.getvalue()) if compress else content.getvalue())


def _guard(column: pd.Series) -> pd.Series:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    if column.dtype.kind in "fiubMm":
        return column
    text = column.astype(TEXT)
    risky = text.str.match(cells.FORMULA, na=False) & ~text.str.match(_SIGNED_NUMBER, na=False)
    return text.mask(risky, "'" + text) if risky.any() else text


def _has_return(column: pd.Series) -> bool:
    return column.dtype == TEXT and bool(column.str.contains("\r", regex=False, na=False).any())


def _has_decimal_commas(table: Table) -> bool:
    if table.separator not in (";", "\t"):
        return False
    marks = [numerals.decimal_mark(cell) for cell in table.cells.head(100).to_numpy().ravel()]
    return marks.count(",") > marks.count(".")


def _write_workbook(frame: pd.DataFrame, content: io.BytesIO) -> None:
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    if any(size > most for size, most in zip(frame.shape, _MAX_SHEET, strict=True)):
        raise DataError("the table is too large for an xlsx sheet: write CSV or Parquet")
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def cell(value: Any) -> Any:
        if value is None or value is pd.NA or value is pd.NaT:
            return None
        if isinstance(value, float):
            return value if abs(value) < float("inf") else cells.label(value)
        text = str(value)
        # Only a number that reads back as the same text: not 007, nor a long id.
        if cells.is_number(text) and len(text.strip("-").replace(".", "")) <= 15:
            number = float(text)
            if cells.label(number) == text and abs(number) < float("inf"):
                return number
        written = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", text))
        written.data_type = "s"
        return written

    for row in (frame.columns, *frame.itertuples(index=False)):
        sheet.append([cell(value) for value in row])
    book.save(content)
