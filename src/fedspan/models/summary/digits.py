"""The digits with which a descriptive table prints a column."""

import math

from fedspan.core.types import Json


def pattern_for(cell: Json) -> str:
    """A format that shows a column's spread to two or three digits."""
    low, _, high = cell["quartiles"] or [None] * 3
    spread = min(filter(None, [cell["sd"], (high or 0) - (low or 0)]), default=cell["mean"] or 1)
    digits = 2 - math.floor(math.log10(abs(spread) * 2))
    return f",.{max(0, digits)}f" if abs(digits) <= 12 else ".3g"


def to_digits(value: float, pattern: str) -> float:
    return float(format(value, pattern).replace(",", ""))
