"""Excel's xlsx files, read by calamine."""

import io
import re
import zipfile
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedspan.core.errors import DataError, warn
from fedspan.data import cells
from fedspan.data.tables.layout import HEAD_ROWS, build_table, column_name, find_header
from fedspan.data.tables.table import Table
from fedspan.data.unpacking import check_unpacked_size, parsing, reading

MAX_SHEET_CELLS = 50_000_000
#: calamine holds all styles, in about four times their size.
MAX_STYLE_BYTES = 64 << 20

#: A formula whose result no spreadsheet has stored. One that gave "" is marked t="str".
_NO_RESULT = re.compile(
    rb'<c r="(\w+)"(?![^>]*t="str")[^>/]*><f(?:[^>]*/>|[^>]*>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>'
)
#: The start of a row or a cell: its name, the letters and digits of its place, and "/" if empty.
_PLACE = re.compile(
    rb"""<(?:\w+:)?(row|c)\b(?:[^<>]*?\sr\s*=\s*["']([A-Za-z]*)(\d+))?[^<>]*?(/?)>"""
)
_ERROR_TYPE = re.compile(rb"""(<(?:\w+:)?c\s[^<>]*?\bt=)["']e["']""")

#: The rows that hold anything, by number.
Sheet = dict[int, list[str]]


class _Fraction(str):
    """The text of a stored number that has a decimal point."""


def read_workbook(content: bytes, path: Path) -> Table:
    """Read the visible sheet with the most cells."""
    with parsing(path):
        sheets = _sheets(_checked(content, path))
    if not sheets:
        raise DataError(f"{path} is empty")
    (title, sheet), *others = sorted(sheets.items(), key=lambda item: -_filled(item[1]))
    number = _header_number(sheet)
    for other_title, other in others:
        if _names(other[_header_number(other)]) == _names(sheet[number]):
            raise DataError(
                f"{path} has the same columns on the sheets {title!r} and {other_title!r}: "
                "put the rows on one sheet, or save each as its own file"
            )
    if any(sum(any(row[1:]) for row in other.values()) > 2 for _, other in others):
        warn(f"{path} has tables on several sheets; only the largest, {title!r}, is read")
    lines = [line for line in sheet if line > number]
    body = [
        pa.array([sheet[line][j] for line in lines], pa.large_string())
        for j in range(len(sheet[number]))
    ]
    stored = {
        column_name(name)
        for j, name in enumerate(sheet[number])
        if any(isinstance(sheet[line][j], _Fraction) for line in lines)
    }
    return replace(
        build_table(path, sheet[number], body, np.array(lines, int), None), stored=stored
    )


def _checked(content: bytes, path: Path) -> bytes:
    """Refuse what calamine would misread, and make errors such as #DIV/0! text, not gaps."""
    with reading(path), zipfile.ZipFile(io.BytesIO(content)) as archive:
        if not any(name.endswith("workbook.xml") for name in archive.namelist()):
            raise DataError(f"{path} is a zip archive but no xlsx file: unpack it, or save as xlsx")
        check_unpacked_size(sum(entry.file_size for entry in archive.infolist()), path)
        changed = {}
        for name in archive.namelist():
            if (
                name.lower().endswith("styles.xml")
                and archive.getinfo(name).file_size > MAX_STYLE_BYTES
            ):
                raise DataError(
                    f"{path} has more than {MAX_STYLE_BYTES >> 20} MiB of cell styles, which is "
                    "the limit: copy the values into a new workbook, or save it as CSV"
                )
            if b"sheetData" not in (part := archive.read(name)):
                continue
            if cell := _NO_RESULT.search(part):
                raise DataError(
                    f"cell {cell[1].decode()} of {path} holds a formula without its result: "
                    "open the file in a spreadsheet and save it"
                )
            _check_extent(part, path)
            if b't="e"' in part or b"t='e'" in part:
                changed[name] = _ERROR_TYPE.sub(rb'\1"str"', part)
        if not changed:
            return content
        with zipfile.ZipFile(copy := io.BytesIO(), "w") as rewritten:
            for name in archive.namelist():
                rewritten.writestr(name, changed.get(name) or archive.read(name))
        return copy.getvalue()


def _check_extent(sheet: bytes, path: Path) -> None:
    """Refuse a sheet that spans too many cells: calamine takes memory for the empty ones too."""
    row = column = height = width = 0
    numbers: dict[bytes, int] = {}
    for place in _PLACE.finditer(sheet):
        name, letters, digits, empty = place.groups()
        if name == b"row":
            row, column = int(digits[:12]) if digits else row + 1, 0
            continue
        if letters and letters not in numbers:
            numbers[letters] = sum((c & 31) * 26**n for n, c in enumerate(letters[:12][::-1]))
        column = numbers[letters] if letters else column + 1
        if not empty:
            height, width = max(height, int(digits[:12]) if digits else row), max(width, column)
            if height * width > MAX_SHEET_CELLS:
                raise DataError(
                    f"{path} has a sheet that spans more than {MAX_SHEET_CELLS:,} cells, which is "
                    "the limit: remove stray cells far from the table, or save it as CSV"
                )


def _sheets(content: bytes) -> dict[str, Sheet]:
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    book = CalamineWorkbook.from_filelike(io.BytesIO(content))
    sheets = {
        about.name: _rows(book.get_sheet_by_name(about.name))
        for about in book.sheets_metadata
        if about.visible == SheetVisibleEnum.Visible and about.typ == SheetTypeEnum.WorkSheet
    }
    return {title: sheet for title, sheet in sheets.items() if sheet}


def _rows(sheet: Any) -> Sheet:
    values = sheet.to_python(skip_empty_area=False)
    rows = {n: list(map(_text, row)) for n, row in enumerate(values, 1) if row.count("") < len(row)}
    rows = {number: row for number, row in rows.items() if any(map(str.strip, row))}
    # A merged cell's value is stored once, and belongs to each of its rows.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        if left < len(first := rows.get(top + 1, ())):
            for number in rows.keys() & range(top + 2, min(bottom + 1, len(values)) + 1):
                rows[number][left] = rows[number][left] or first[left]
    return rows


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, timedelta):
        value /= timedelta(days=1)
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else _Fraction(value)
    return cells.label(value)


def _header_number(sheet: Sheet) -> int:
    numbers = list(sheet)[:HEAD_ROWS]
    return numbers[find_header([sheet[number] for number in numbers])]


def _names(row: list[str]) -> set[str]:
    return set(map(cells.fold, row)) - {""}


def _filled(sheet: Sheet) -> int:
    return sum(len(row) - row.count("") for row in sheet.values())
