"""Where something is hidden, exports have the digits of the printed report and no more."""

import math
from dataclasses import replace
from typing import Any

from fedspan.report.blocks import Block, Page, Table

DIGITS = 4


def rounded(value: Any) -> Any:
    """A figure, or all those in nested lists and dictionaries. Whole parts stay whole."""
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(rounded, value))
    if not (isinstance(value, float) and math.isfinite(value)):
        return value
    return float(round(value) if abs(value) >= 10 ** (DIGITS - 1) else f"{value:.{DIGITS}g}")


def rounded_page(page: Page) -> Page:
    sections = [replace(part, blocks=list(map(_block, part.blocks))) for part in page.sections]
    return replace(page, lead=list(map(_block, page.lead)), sections=sections)


def _block(block: Block) -> Block:
    return _table(block) if isinstance(block, Table) else block


def _table(table: Table) -> Table:
    return replace(table, rows=rounded(table.rows), exact=table.exact and _table(table.exact))
