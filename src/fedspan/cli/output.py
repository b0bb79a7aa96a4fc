"""Results go to standard output, and everything else to standard error."""

import json
import math
import sys
from typing import Any

from fedspan.report.blocks import Block, Table, format_cell, printable

#: A longer table is cut in the terminal, and whole in the report.
MAX_TERMINAL_ROWS = 200


def notify(message: str) -> None:
    print(printable(message), file=sys.stderr)


def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    notify(f"warning: {' '.join(str(message).split())}")


def print_json(value: Any) -> None:
    print(json.dumps(_finite(value), indent=2))


def print_blocks(*blocks: Block) -> None:
    """Print text and tables, and pass over plots."""
    from rich import box, table
    from rich.console import Console

    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    for block in blocks:
        if isinstance(block, str):
            console.print(printable(block), soft_wrap=not console.is_terminal)
        elif isinstance(block, Table):
            grid = table.Table(box=box.SIMPLE_HEAD)
            for position, name in enumerate(block.columns):
                justify: Any = "right" if block.is_right_aligned(position) else "left"
                grid.add_column(printable(name), justify=justify, overflow="fold")
            for row in block.rows[:MAX_TERMINAL_ROWS]:
                grid.add_row(*map(format_cell, row))
            console.print(grid)
            if (more := len(block.rows) - MAX_TERMINAL_ROWS) > 0:
                console.print(f"... and {more:,} more rows in the report.")


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
