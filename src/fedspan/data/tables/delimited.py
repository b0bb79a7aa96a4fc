"""CSV and its relatives. The first rows decide the layout, and Arrow reads the rest."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedspan.core.errors import DataError
from fedspan.core.types import Array
from fedspan.data import numerals
from fedspan.data.cells import AMBIGUOUS_MARKS
from fedspan.data.tables import spacing
from fedspan.data.tables.dialect import Dialect
from fedspan.data.tables.layout import (
    HEAD_ROWS,
    build_table,
    check_width,
    column_name,
    find_header,
    is_numeral,
)
from fedspan.data.tables.table import Table
from fedspan.data.tables.text import to_utf8

#: Of two that fit equally well the earlier wins, since commas also stand inside numbers.
SEPARATORS = "\t;|,"
MAX_ROW_BYTES = 16 << 20

_HEAD_BYTES = 1 << 20
_REMARK = re.compile(r"#([ #!]|[^,;\t|]*$)|```|\x1a")


def read_delimited(content: bytes, path: Path, dialect: Dialect) -> Table:
    content = to_utf8(content, path, dialect.encoding)
    _check_lines(content, path)
    head = _head(content)
    if not head.strip():
        raise DataError(f"{path} is empty")
    if re.match(r"\s*(<(\?xml|!doctype|html|table)|\{\s*\"|\[\s*[\[{])", head, re.IGNORECASE):
        raise DataError(f"{path} holds JSON, XML or HTML: save it as CSV, xlsx or Parquet")
    separator = dialect.separator or _find_separator(head, path)
    if separator == " " and (gap := _find_gap(head)) is not None:
        content, separator = spacing.with_tabs(content, gap), "\t"
        head = _head(content)
    records = list(islice(_records(head, separator), HEAD_ROWS))
    rows = [row for row, _ in records]
    width = _usual_width(rows)
    check_width(width, path)
    number = _header_number(rows, width)
    header, start = rows[number], len(head[: records[number][1]].encode())
    below = [row for row in rows[number + 1 :] if _has_cells(row)]
    labelled = content.startswith(b'"', start) or (separator in " \t" and _are_numbered(below))
    header = _fit_header(header, below, width, labelled)
    if separator != " " and f'{separator} "' in head and f"{separator} " in head[:start]:
        # Arrow takes a quote after a space for part of the cell.
        spaced = re.escape(separator.encode()) + rb' +"(?!")'
        content = content[:start] + re.sub(spaced, separator.encode() + b'"', content[start:])
    body, lines = _read_body(content, start, separator, len(header), number + 2, path)
    _check_rows(body, lines, len(content), path)
    table = build_table(path, header, body, lines, separator)
    # As R does, a file that quotes text but not numbers tells the code "NA" from a gap.
    first_rows = head[records[number][1] :]
    if not re.search(rf"(^|{re.escape(separator)})-?\d", re.sub('"[^"]*"', '""', first_rows), re.M):
        return table
    if not any(f'"{code}"'.encode() in content for code in AMBIGUOUS_MARKS):
        return replace(table, quoted={}) if f'"{header[-1]}"' in head else table
    marked = re.sub(b'"NAN?"', b'"\x01"', content[start:])
    body, _ = _read_body(marked, 0, separator, len(header), number + 2, path)
    found = (lines[pc.equal(column, "\x01").to_numpy()] for column in body)
    quoted = zip(map(column_name, header), found, strict=True)
    return replace(table, quoted={name: rows for name, rows in quoted if len(rows)})


def _check_lines(content: bytes, path: Path) -> None:
    """Refuse a line past the limit before any of it is parsed."""
    start = 0
    while len(content) - start > MAX_ROW_BYTES:
        last = max(content.rfind(end, start, start + MAX_ROW_BYTES + 1) for end in (b"\n", b"\r"))
        if last < 0:
            raise _too_long(path, 1 + max(content.count(end, 0, start) for end in (b"\n", b"\r")))
        start = last + 1


def _check_rows(body: list[Any], lines: Array, size: int, path: Path) -> None:
    """Refuse a row past the limit that quotes have spread over many lines."""
    if size > MAX_ROW_BYTES and len(lines):
        lengths = sum(pc.binary_length(column).to_numpy() for column in body)
        if np.max(lengths) > MAX_ROW_BYTES:
            raise _too_long(path, lines[np.argmax(lengths)])


def _too_long(path: Path, line: int | None = None) -> DataError:
    row = "a row" if line is None else f"row {line}"
    return DataError(f"{row} of {path} is longer than {MAX_ROW_BYTES >> 20} MiB, the limit")


def _head(content: bytes) -> str:
    """The first whole lines."""
    for size in (_HEAD_BYTES // 16, _HEAD_BYTES, MAX_ROW_BYTES + 1):
        head = content[:size]
        if len(content) <= size:
            return head.decode()
        if max(head.count(b"\n"), head.count(b"\r")) >= 20:
            break
    end = max(head.rfind(b"\n"), head.rfind(b"\r")) + 1
    return content[: end + (content[end - 1 : end + 1] == b"\r\n")].decode()


def _records(text: str, separator: str, strict: bool = False) -> Iterator[tuple[list[str], int]]:
    """Each row, and where it ends in the text."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_BYTES))
    stream = io.StringIO(text, newline="")
    skip = separator != " "
    for row in csv.reader(stream, delimiter=separator, skipinitialspace=skip, strict=strict):
        yield row, stream.tell()


def _find_separator(head: str, path: Path) -> str:
    """The separator that gives the most rows the same number of cells."""
    if told := re.match(r'"?sep=([ -~\t])"?[,;]*[\r\n]', head, re.IGNORECASE):
        return told[1] if told[1] != '"' else ","
    scores = {
        separator: _agreement(head, separator) for separator in SEPARATORS if separator in head
    }
    others = max(scores.values(), default=0)
    # Single spaces in a .csv file are more likely a column of words.
    spaced = path.suffix.lower() != ".csv" or "  " in head.strip().partition("\n")[0]
    if spaced and others < 0.6 <= max(_spaced_agreements(head).values()):
        return " "
    if any(scores.values()):
        return max(scores, key=scores.__getitem__)
    return "," if "," in head.partition("\n")[0] or "," not in head else "\t"


def _find_gap(head: str) -> bytes | None:
    """Which of `spacing.GAPS` parts the cells, or None if each single space does."""
    scores = _spaced_agreements(head)
    return max(scores, key=scores.__getitem__)


def _spaced_agreements(head: str) -> dict[bytes | None, float]:
    """For each way to split at spaces, the share of rows that agree. The earlier wins a tie."""
    if not re.search("  |^ | $", head, re.MULTILINE):
        return {None: _agreement(head, " ")}
    gaps = {gap: spacing.with_tabs(head.encode(), gap).decode() for gap in spacing.GAPS}
    return {gap: _agreement(text, "\t") for gap, text in gaps.items()} | {
        None: _agreement(head, " ")
    }


def _agreement(head: str, separator: str) -> float:
    """The share of rows that have the usual number of cells, if that is two or more."""
    rows = [row for row, _ in islice(_records(head, separator), HEAD_ROWS) if _has_cells(row)]
    width = _usual_width(rows)
    if width < 2 or not rows:
        return 0
    # Numbers like 1,5 under a one-word header are one column.
    if separator == "," and len(rows[0]) == 1 and _are_decimal_commas(rows[1:]):
        return 0
    return sum(len(row) == width for row in rows) / len(rows)


def _are_decimal_commas(rows: list[list[str]]) -> bool:
    return all(numerals.is_number(",".join(row)) for row in rows)


def _usual_width(rows: list[list[str]]) -> int:
    widths = Counter(len(row) for row in rows if _has_cells(row))
    return max(widths, key=lambda width: (widths[width] * min(width, 2), width), default=1)


def _header_number(rows: list[list[str]], width: int) -> int:
    """Which row is the header. Notes above it have another width, or `find_header` tells them."""
    candidates = [
        number
        for number, row in enumerate(rows)
        if any(map(str.strip, row))
        and (len(row) == width or _has_cells(row))
        and len(row) >= max(width - 1, min(width, 2))
        and not row[0].lower().startswith("sep=")
    ]
    if not candidates:
        return 0
    # R leaves out the name of its row labels.
    aligned = [[""] * (width - len(rows[number])) + rows[number] for number in candidates]
    number = candidates[find_header(aligned)]
    # Numbers right under names are a row with too many cells, not a header under a title.
    above = rows[number - 1] if number else []
    if len(above) > 1 and not any(map(is_numeral, above)) and len(above) < len(rows[number]):
        return number - (2 * sum(map(is_numeral, rows[number])) > len(rows[number]))
    return number


def _fit_header(header: list[str], below: list[list[str]], width: int, labelled: bool) -> list[str]:
    """Make up for a separator at the end of each row, and for R's row labels."""
    while len(header) > width and not header[-1].strip():
        header = header[:-1]
    if below and all(len(row) == len(header) + 1 for row in below):
        if not any(row[-1].strip() for row in below):
            return [*header, ""]
        # R quotes or numbers them. Else a decimal comma would move every name along by one.
        if labelled and len({row[0] for row in below}) == len(below):
            return ["", *header]
    return header


def _are_numbered(rows: list[list[str]]) -> bool:
    return all(row[0] == str(number) for number, row in enumerate(rows, 1))


def _has_cells(row: list[str]) -> bool:
    return any(map(str.strip, row)) and not _REMARK.match(",".join(row[:2]))


def _read_body(
    content: bytes, start: int, separator: str, width: int, first_line: int, path: Path
) -> tuple[list[Any], Array]:
    """The columns as Arrow strings, and the number of each row."""
    if start == len(content):
        return [pa.array([], pa.large_string())] * width, np.zeros(0, int)
    skipped: list[int] = []
    ragged: list[Any] = []

    def on_odd_row(row: Any) -> str:
        if row.text.strip(f'{separator}" \t\xa0') and not _REMARK.match(row.text):
            ragged.append(row)
            return "error"
        skipped.append(row.number - 1)
        return "skip"

    names = [str(number) for number in range(width)]
    try:
        grid = pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(content)[start:]),
            # Only without threads does Arrow number the odd rows.
            pyarrow.csv.ReadOptions(
                column_names=names, use_threads=False, block_size=MAX_ROW_BYTES + 2
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_odd_row,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False
            ),
        )
    except pa.ArrowInvalid:
        _check_quotes(content[start:], separator, first_line, path)
        if not ragged:
            raise _too_long(path) from None
        row = ragged[0]
        advice = f"put quotes around text that holds {separator!r}"
        if row.actual_columns < width:
            advice = "the file may be cut short, or the row may be a note to remove"
        found = "1 cell" if row.actual_columns == 1 else f"{row.actual_columns} cells"
        raise DataError(
            f"row {first_line + row.number - 1} of {path} has {found}, "
            f"but the header has {width}: {advice}",
            row.text,
        ) from None
    count = grid.num_rows + len(skipped)
    if content.find(b'"', start) >= 0:
        ends = max(content.count(end, start) for end in (b"\n", b"\r"))
        if ends + (not content.endswith((b"\n", b"\r"))) != count or _ends_open(grid, content):
            _check_quotes(content[start:], separator, first_line, path)
    return grid.columns, np.delete(np.arange(count), skipped) + first_line


def _ends_open(grid: pa.Table, content: bytes) -> bool:
    """Whether the last cell began with a quote that the end of the file cut off."""
    last = grid.columns[-1][-1].as_py() if grid.num_rows else ""
    return bool(last) and content.endswith(b'"' + last.encode())


def _check_quotes(body: bytes, separator: str, first_line: int, path: Path) -> None:
    """Refuse a quote that is never closed, which Arrow would let swallow the rows after it."""
    line = first_line
    try:
        for _ in _records(body.decode(), separator, strict=True):
            line += 1
    except csv.Error:
        raise DataError(
            f"row {line} of {path} has a quote that is not closed at the end of its cell: "
            "close it, or double it"
        ) from None
