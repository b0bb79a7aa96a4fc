"""Columns that name the sites, such as a clinic's name, whose counts are the sites' sizes.

A site knows only that a column does not vary among its own rows. The table of pooled counts shows
whether it varies anywhere, and whether some site has a value to itself.
"""

import hashlib
from collections.abc import Iterator

from fedspan.disclosure.floors import Count, Pooled, figure
from fedspan.disclosure.footprints import Footprint


def signs(own: Footprint, has_enough: bool) -> Iterator[Count]:
    """The site's entries: that a column varies or, if enough people share it, its one value."""
    for column, value in own.sole_values.items():
        if value is None:
            yield figure(1, "varies", own.analysis, column)
        elif has_enough:
            digest = int.from_bytes(hashlib.sha256(value.encode()).digest()[:2])
            yield figure(digest or 1, "sole value", own.analysis, column)


def may_name_sites(own: Footprint) -> bool:
    """Whether only the table can tell. The plan's own column for the site needs none."""
    return any(x is not None and n not in own.baselines for n, x in own.sole_values.items())


def naming_columns(own: Footprint, pooled: Pooled) -> Iterator[str]:
    for column in own.sole_values:
        holders = pooled.sizes(figure(0, "sole value", own.analysis, column))
        varies = pooled.sizes(figure(0, "varies", own.analysis, column))
        is_unique = len(holders) > 1 and min(holders.values()) == 1
        if column in own.baselines or (is_unique and not varies):
            yield column
