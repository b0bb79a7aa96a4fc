"""Excel's xlsx files."""

import io
import re
import warnings
import zipfile
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedspan.core.errors import DataError, FedspanWarning
from fedspan.data import cells
from fedspan.data.tables.layout import HEAD_ROWS, build_table, find_header
from fedspan.data.tables.table import Table
from fedspan.data.unpacking import check_unpacked_size, reading

MAX_SHEET_CELLS = 50_000_000

#: A formula whose result no spreadsheet has stored. One that gave "" is marked t="str".
_NO_RESULT = re.compile(
    rb'<c r="(\w+)"(?![^>]*t="str")[^>/]*><f(?:[^>]*/>|[^>]*>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>'
)

#: The rows that hold anything, by number.
Sheet = dict[int, list[str]]


def read_workbook(content: bytes, path: Path) -> Table:
    """The visible sheet with the most cells."""
    _check_archive(content, path)
    sheets = sorted(_sheets(content, path).items(), key=lambda item: -_filled(item[1]))
    if not sheets:
        raise DataError(f"{path} is empty")
    (title, sheet), *others = sheets
    number = _header_number(sheet)
    for other_title, other in others:
        if _names(other[_header_number(other)]) == _names(sheet[number]):
            raise DataError(
                f"{path} has the same columns on the sheets {title!r} and {other_title!r}: "
                "put the rows on one sheet, or save each as its own file"
            )
    if any(sum(len(row) > 1 for row in other.values()) > 2 for _, other in others):
        message = f"{path} has tables on several sheets; only the largest, {title!r}, is read"
        warnings.warn(message, FedspanWarning, stacklevel=3)
    lines = [line for line in sheet if line > number]
    width = max(len(sheet[line]) for line in (number, *lines))
    header, *rows = (sheet[line] + [""] * (width - len(sheet[line])) for line in (number, *lines))
    body = [pa.array([row[j] for row in rows], pa.large_string()) for j in range(width)]
    return build_table(path, header, body, np.array(lines, int), None)


def _check_archive(content: bytes, path: Path) -> None:
    with reading(path), zipfile.ZipFile(io.BytesIO(content)) as archive:
        if not any(name.startswith("xl/workbook.xml") for name in archive.namelist()):
            raise DataError(f"{path} is a zip archive but no xlsx file: unpack it, or save as xlsx")
        check_unpacked_size(sum(entry.file_size for entry in archive.infolist()), path)
        for name in archive.namelist():
            if name.startswith("xl/worksheets/") and (
                cell := _NO_RESULT.search(archive.read(name))
            ):
                raise DataError(
                    f"cell {cell[1].decode()} of {path} holds a formula without its result: "
                    "open the file in a spreadsheet and save it"
                )


def _sheets(content: bytes, path: Path) -> dict[str, Sheet]:
    import openpyxl

    try:
        with warnings.catch_warnings():
            # About styles and extensions, which are not read.
            warnings.simplefilter("ignore", UserWarning)
            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            with closing(book):
                visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
                sheets = {sheet.title: _rows(sheet, path) for sheet in visible}
    except DataError:
        raise
    except Exception as error:
        # openpyxl has no error of its own for a malformed file.
        raise DataError(f"{path} is truncated or damaged: {type(error).__name__}") from None
    return {title: sheet for title, sheet in sheets.items() if sheet}


def _rows(sheet: Any, path: Path) -> Sheet:
    # The size that a sheet states for itself is often wrong.
    sheet.reset_dimensions()
    rows: Sheet = {}
    width = 0
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        row = [_text(value) for value in values]
        while row and not row[-1].strip():
            row.pop()
        if row:
            rows[number], width = row, max(width, len(row))
        if max(number, len(rows) * width) > MAX_SHEET_CELLS:
            raise DataError(
                f"{path} has a sheet of more than {MAX_SHEET_CELLS:,} cells, which is the limit: "
                "save it as CSV"
            )
    return rows


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return cells.label(value / timedelta(days=1) if isinstance(value, timedelta) else value)


def _header_number(sheet: Sheet) -> int:
    numbers = list(sheet)[:HEAD_ROWS]
    return numbers[find_header([sheet[number] for number in numbers])]


def _names(row: list[str]) -> set[str]:
    return set(map(cells.fold, row)) - {""}


def _filled(sheet: Sheet) -> int:
    return sum(len(row) - row.count("") for row in sheet.values())
