"""Results go to standard output, and everything else to standard error."""

import json
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedspan.core.errors import FedspanError
from fedspan.report.blocks import Block, Table, format_cell, printable

if TYPE_CHECKING:
    from fedspan.core.studyfolder import StudyRecord

#: A longer table is cut in the terminal, and whole in the report.
MAX_TERMINAL_ROWS = 200


def notify(message: str) -> None:
    print(printable(message), file=sys.stderr)


def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    notify(f"warning: {' '.join(str(message).split())}")


def print_json(value: Any) -> None:
    print(json.dumps(_finite(value), indent=2))


def print_result(as_json: bool, summary: Any, *blocks: Block) -> None:
    """Print the summary for a program, or the blocks for a reader."""
    if as_json:
        print_json(summary)
    else:
        print_blocks(*blocks)


def print_study(study: "StudyRecord", out: Path, as_json: bool) -> None:
    """Print the results of a study or of one run, and fail if any analysis did."""
    from fedspan.core.runfolder import REPORT
    from fedspan.study import report as pages

    if as_json:
        print_json(pages.summary(study, out))
    else:
        page = pages.page(study)
        print_blocks(page.verdict, *page.lead, f"Report: {out / REPORT}")
    if failures := study.failures | study.details.get("outdated", {}):
        raise FedspanError("; ".join(f"{name}: {why}" for name, why in failures.items()))


def print_blocks(*blocks: Block) -> None:
    """Print text and tables, and pass over plots. A long table is cut."""
    from rich import box, table
    from rich.console import Console

    console = Console(markup=False, emoji=False, highlight=False)
    for block in blocks:
        if isinstance(block, str):
            console.print(printable(block), soft_wrap=not console.is_terminal)
        elif isinstance(block, Table):
            block = block.console or block
            cells = [list(map(format_cell, row)) for row in block.rows[:MAX_TERMINAL_ROWS]]
            for part in _parts(block, cells, console.width):
                grid = table.Table(box=box.SIMPLE_HEAD)
                for position in part:
                    justify: Any = "right" if block.is_right_aligned(position) else "left"
                    name = printable(block.columns[position])
                    grid.add_column(name, justify=justify, overflow="fold")
                for row in cells:
                    grid.add_row(*(row[position] for position in part))
                console.print(grid)
            if (more := len(block.rows) - MAX_TERMINAL_ROWS) > 0:
                console.print(f"... and {more:,} more rows in the report.")
            for note in block.notes:
                console.print(printable(note), soft_wrap=not console.is_terminal)


def _parts(block: Table, cells: list[list[str]], width: int) -> list[list[int]]:
    """The columns in groups that fit the terminal, each after the first, so no figure is broken."""
    positions = range(len(block.columns))
    if not all(map(block.is_right_aligned, positions[1:])):
        return [list(positions)]
    needed = [3 + max(len(row[p]) for row in [block.columns, *cells]) for p in positions]
    parts = [[0]]
    for position in positions[1:]:
        if parts[-1][1:] and sum(needed[p] for p in [*parts[-1], position]) >= width:
            parts.append([0])
        parts[-1].append(position)
    return parts


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
