"""The order of an outcome's classes, where their labels leave no doubt about it."""

import math
import re
from collections.abc import Sequence
from itertools import pairwise
from string import ascii_lowercase

from fedspan.data import cells
from fedspan.data.levels import is_yes_no

# A number such as 1.000 or 1,000 is left out, since it may mean one or a thousand.
_NUMBER = r"0\.\d+|\d+(?:\.\d\d?)?"
_BAND = re.compile(
    rf"(?P<sign>[<>]=?|[≤≥])?\s*(?P<low>{_NUMBER})(?:\s*(?:-|–|to)\s*(?P<high>{_NUMBER}))?"
    r"(?P<plus>\s*\+)?\s*(?P<unit>%|[^\W\d_]*)"
)


def evident_order(labels: Sequence[str]) -> list[str] | None:
    """The labels from the lowest, or None if their order would be a guess.

    It is evident for no and yes, numbers, the letters from A on, and bands in one unit that do
    not overlap, such as "<5", "5-9" and "10+".
    """
    if is_yes_no(labels):
        return sorted(labels, key=lambda label: bool(cells.truth(label)))
    if all(map(cells.is_number, labels)):
        return sorted(labels, key=float)
    if sorted(map(str.lower, labels)) == list(ascii_lowercase[: len(labels)]):
        return sorted(labels, key=str.lower)
    bands = [band for label in labels if (band := _BAND.fullmatch(label))]
    if len(bands) < len(labels) or len({band["unit"] for band in bands}) > 1:
        return None
    bands.sort(key=_ends)
    ends = [_ends(band) for band in bands]
    in_line = all(a <= b for a, b in pairwise(end for pair in ends for end in pair))
    return [band.string for band in bands] if in_line and len(set(ends)) == len(ends) else None


def _ends(band: re.Match[str]) -> tuple[float, float]:
    low, high = float(band["low"]), float(band["high"] or band["low"])
    if band["sign"] in ("<", "<=", "≤"):
        return -math.inf, high
    return low, (math.inf if band["sign"] or band["plus"] else high)
