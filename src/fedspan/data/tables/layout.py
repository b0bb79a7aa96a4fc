"""Where the table lies in a grid of text: under titles, among empty rows, above a total."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc

from fedspan.core.errors import DataError, warn
from fedspan.core.types import Array
from fedspan.data import cells, dates, numerals
from fedspan.data.tables.table import Table, as_frame

MAX_COLUMNS = 1_000_000
#: The header is looked for among this many rows.
HEAD_ROWS = 100

_TOTAL = re.compile(
    r"((grand|sub) ?)?(totals?|sum|summe|gesamt|insgesamt|totaal|totale|mean|average|median|sd):?",
    re.IGNORECASE,
)


def check_width(columns: int, path: Path) -> None:
    if columns > MAX_COLUMNS:
        raise DataError(f"{path} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}")


def check_memory(size: int, path: Path) -> None:
    if size > psutil.virtual_memory().total:
        raise DataError(
            f"{path} unpacks to {size / 2**30:,.0f} GiB, which is more than this machine's "
            "memory: keep fewer rows or columns"
        )


def is_numeral(cell: str) -> bool:
    """Whether the cell is a number, or a date like 31.01.2024."""
    text = cell.strip()
    return numerals.is_number(text) or (text.replace(".", "").isdigit() and dates.is_date(text))


def find_header(rows: Sequence[Sequence[str]]) -> int:
    """Of the rows above the first with data, the one that names the most columns."""
    filled = [{j for j, cell in enumerate(row) if cell.strip()} for row in rows]
    used = set().union(*filled)
    best, most = 0, -1
    for number, row in enumerate(rows):
        is_full = len(filled[number]) > max(len(used) / 2, min(2, len(used) - 1))
        if is_full and any(map(is_numeral, row)):
            # Names may be numbers too, such as years.
            return best if 2 * (most + 1) > len(used) and most > 0 else _top(filled, number)
        # The first column may hold row labels, which have no name.
        names = len({row[j].strip() for j in filled[number] - {min(used, default=0)}})
        if names > most and filled[number]:
            best, most = number, names
    return best


def build_table(
    path: Path, header: Sequence[str], body: Sequence[Any], lines: Array, separator: str | None
) -> Table:
    """A table from its header and columns of Arrow strings, less empty rows and totals.

    Columns that share a name each have their place added to it, so that neither passes for it.
    """
    names = [column_name(cell) for cell in header]
    kept = [j for j, name in enumerate(names) if name or _filled(body[j]).any()]
    if unnamed := [j for j in kept[1:] if not names[j]]:
        row = lines[_filled(body[unnamed[0]]).argmax()]
        raise DataError(
            f"column {unnamed[0] + 1} of {path} has a value in row {row} but no name: "
            "name it in the header, or remove it"
        )
    names = [names[j] for j in kept]
    if not names:
        raise DataError(f"{path} is empty")
    if _looks_like_data([header[j].strip() for j in kept], [body[j] for j in kept]):
        warn(
            f"{path} seems to have no header: its first row looks like data, but is read as the "
            "column names; if so, add a row of names"
        )
    uses = Counter(names)
    names = [
        n if uses[n] == 1 else f"{n} (column {j + 1})" for j, n in zip(kept, names, strict=True)
    ]
    check_names(names, path)
    grid = pa.table([body[j] for j in kept], names=names)
    empty = np.arange(len(lines))
    for column in grid.columns:
        if len(empty):
            empty = empty[~_filled(column if len(empty) == len(lines) else column.take(empty))]
    rows = np.delete(np.arange(len(lines)), empty)
    while len(rows) > 2 and _is_total(grid, int(rows[-1])):
        warn(f"row {lines[rows[-1]]} of {path} is a total or another summary, and is left out")
        rows = rows[:-1]
    grid = grid[: len(rows)] if not len(rows) or rows[-1] == len(rows) - 1 else grid.take(rows)
    return Table(path, as_frame(grid), lines[rows], separator)


def header_of(column: str) -> str:
    """A column's name as its file has it, even if another column has it too."""
    return re.sub(r" \(column \d+\)$", "", column)


def check_names(names: Sequence[str], path: Path) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(
            f"{path} has two columns called {twice[0]!r}: its first row must name each column once"
        )


def _looks_like_data(header: Sequence[str], body: Sequence[Any]) -> bool:
    """Whether most names are numbers, dates or gaps, or recur in their own columns."""
    names = header[:HEAD_ROWS]
    numbers = [int(name) for name in names if name.isascii() and name.isdigit() and len(name) < 9]
    # Names may count, as 0, 1, 2 and as years do.
    counting = len(numbers) > 1 and len({b - a for a, b in pairwise(numbers)}) == 1
    counting = counting and (numbers[1] - numbers[0] == 1 or len(numbers) > 3 or numbers[0] > 1900)
    values = 0
    for name, column in zip(names, body, strict=False):
        if is_numeral(name) or dates.is_date(name):
            values += not (counting and name.isdigit())
        elif name:
            values += name in cells.MISSING_MARKS or pc.index(column[:1000], name).as_py() >= 0
    return 2 * values >= len(names)


def _top(filled: list[set[int]], number: int) -> int:
    """The header's row, or for a one-column table its first filled row, since it has no title."""
    return number if len(filled[number]) > 1 else next(i for i, row in enumerate(filled) if row)


def column_name(cell: str) -> str:
    name = " ".join(cell.replace("\ufeff", "").split())
    return name if cells.is_number(name) else cells.label(name)


def _filled(column: Any) -> Array:
    lengths = pc.binary_length(pc.utf8_trim_whitespace(column))
    return np.asarray(lengths.to_numpy(zero_copy_only=False) > 0)


def _is_total(grid: pa.Table, row: int) -> bool:
    """Whether the row begins with a word such as Total that its column has nowhere else."""
    for column in grid.columns:
        if (cell := column[row].as_py()).strip():
            return bool(_TOTAL.fullmatch(cell.strip())) and pc.index(column, cell).as_py() == row
    return False
