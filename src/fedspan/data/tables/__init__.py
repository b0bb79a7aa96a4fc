"""Reading and writing one table: delimited text, xlsx, Parquet, Stata, SPSS, SAS or R."""

from dataclasses import replace
from pathlib import Path

from fedspan.core.errors import DataError
from fedspan.data import cells
from fedspan.data.tables.delimited import read_delimited
from fedspan.data.tables.dialect import Dialect
from fedspan.data.tables.parquet import read_parquet
from fedspan.data.tables.r_files import is_r_file, read_r_file
from fedspan.data.tables.statistical import is_statistical, read_statistical
from fedspan.data.tables.table import ROW_LABELS, Table
from fedspan.data.tables.workbook import read_workbook
from fedspan.data.tables.writing import write_table
from fedspan.data.unpacking import COMPRESSED_SUFFIXES, read_bytes

__all__ = ["ROW_LABELS", "Dialect", "Table", "read_table", "table_name", "write_table"]

_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel file",
    b"%PDF-": "a PDF file",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"ARROW1": "a Feather file",
    b"SQLite format": "a database",
    b"\x93NUMPY": "a NumPy file",
}


def read_table(path: Path, dialect: Dialect | None = None) -> Table:
    """Read a table. Its format is told from the content, whatever the file's name."""
    dialect = dialect or Dialect()
    return replace(_read_any(read_bytes(path), path, dialect), dialect=dialect)


def _read_any(content: bytes, path: Path, dialect: Dialect) -> Table:
    if content.startswith(b"PAR1") and (content.endswith(b"PAR1") or b"\0" in content[:100]):
        return read_parquet(content, path)
    if content.startswith(b"PK\x03\x04"):
        return read_workbook(content, path)
    if is_statistical(content):
        return read_statistical(content, path, dialect.encoding)
    if is_r_file(content):
        return read_r_file(content, path, dialect.encoding)
    for magic, name in _OTHER_FORMATS.items():
        if content.startswith(magic):
            raise DataError(f"{path} is {name}: save it as CSV, xlsx or Parquet")
    return read_delimited(content, path, dialect)


def table_name(path: Path) -> str:
    """The name of the site that a file stands for."""
    if path.suffix.lower() in COMPRESSED_SUFFIXES:
        path = path.with_suffix("")
    return cells.identifier(path.stem)
