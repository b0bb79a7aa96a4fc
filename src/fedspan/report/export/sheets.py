"""Tables for a spreadsheet: numbers in full, and text that is never taken for a formula."""

import csv
import io
import math
import re
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from fedspan.core.errors import SettingError
from fedspan.report.blocks import Hidden, Page, Table, format_cell, printable
from fedspan.report.export.contents import Item

MAX_SHEET_ROWS, MAX_SHEET_COLUMNS = 1_048_000, 16_384
#: A figure such as -0.5 or "-0.52 (-0.9 to 0.1)", which a spreadsheet cannot evaluate.
_FIGURE = re.compile(r"[-+][\d.,]+(e[-+]\d+)?%?( (to |\()([-+\d.,e%) ]|to)+)?")


def as_csv(table: Table) -> bytes:
    text = io.StringIO()
    rows = (map(_as_plain_text, row) for row in _grid(table.exact or table))
    csv.writer(text, lineterminator="\n").writerows(rows)
    # Without a byte order mark Excel reads the rest as the system's own code page.
    return text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig")


def as_workbook(page: Page, tables: Sequence[Item[Table]]) -> bytes:
    """A sheet for each table, and one for their captions and the methods."""
    from openpyxl import Workbook

    book = Workbook()
    book.remove(book.active)
    for name, table in (sheet for item in tables for sheet in _sheets(item).items()):
        if len(table.rows) > MAX_SHEET_ROWS or len(table.columns) > MAX_SHEET_COLUMNS:
            raise SettingError(f"{name} is too large for a worksheet: write it as .csv")
        _fill(book.create_sheet(name), table)
        book[name].freeze_panes = "B2"
    notes = [
        [page.title, ""],
        *([item.label, text] for item in tables for text in (item.caption, *item.block.notes)),
        *(["Methods", paragraph] for paragraph in page.methods.split("\n\n") if paragraph),
        ["Origin", page.provenance],
    ]
    _fill(book.create_sheet("About"), Table(notes[0], notes[1:]), widest=100)
    book.properties.creator = "fedspan"
    book.save(content := io.BytesIO())
    return content.getvalue()


def _sheets(item: Item[Table]) -> dict[str, Table]:
    """An item's sheets: its exact figures, and the printed table too if its rows differ."""
    printed, exact = item.block, item.block.exact
    if exact and printed.console:
        return {item.label: exact, f"{item.label} as printed": printed}
    if exact is None or (len(exact.rows) == len(printed.rows) and not printed.footer):
        return {item.label: exact or printed}
    return {item.label: printed, f"{item.label} in full": exact}


def _grid(table: Table) -> list[list[float | str | None]]:
    return [list(map(_value, row)) for row in (table.columns, *table.rows)]


def _value(cell: Any) -> float | str | None:
    if isinstance(cell, Hidden):
        return str(cell)
    if cell is None or cell != cell:
        return None
    if isinstance(cell, bool) or not isinstance(cell, Real) or math.isinf(cell):
        return printable(format_cell(cell))
    return int(cell) if isinstance(cell, Integral) else float(cell)


def _as_plain_text(value: float | str | None) -> float | str | None:
    """The value, with a leading apostrophe if a spreadsheet would take it for a formula."""
    if not isinstance(value, str) or _FIGURE.fullmatch(value) or value == "-inf":
        return value
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value


def _fill(sheet: Any, table: Table, widest: int = 50) -> None:
    from openpyxl.styles import Alignment, Font

    for position, values in enumerate(zip(*_grid(table), strict=True)):
        side = "right" if table.is_right_aligned(position) else "left"
        alignment = Alignment(horizontal=side, vertical="top", wrap_text=True)
        for row, value in enumerate(values, 1):
            cell = sheet.cell(row, position + 1, value)
            cell.alignment = alignment
            if isinstance(value, str):
                cell.data_type, cell.quotePrefix = "s", value.startswith(("=", "+", "-", "@"))
        head = sheet.cell(1, position + 1)
        head.font = Font(name=head.font.name, bold=True)
        width = max(len(value) if isinstance(value, str) else 10 for value in values)
        sheet.column_dimensions[head.column_letter].width = min(width + 3, widest)
