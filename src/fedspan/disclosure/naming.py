"""Columns that name the sites, such as a clinic's name, whose counts are the sites' sizes.

A site knows only that a column does not vary among its own rows. The table of pooled counts shows
whether it varies anywhere, and whether some site has a value to itself. It also shows whether a
category is nested in the sites, as wards are, so that no two sites share a level.
"""

import hashlib
from collections.abc import Iterable, Iterator

import numpy as np

from fedspan.core.errors import Refusal
from fedspan.core.types import Array
from fedspan.disclosure.floors import Count, Pooled, figure
from fedspan.disclosure.footprints import Footprint


def signs(own: Footprint, is_sure: Array) -> Iterator[Count]:
    """The site's entries: that a column varies or else its one value, and a category's levels.

    Values and levels are given by digests, and only from the rows that the site is sure to keep.
    """
    rows = np.flatnonzero(own.used & is_sure)
    for column, value in own.sole_values.items():
        if value is None:
            yield figure(1, "varies", own.analysis, column)
        elif len(rows):
            digest = int.from_bytes(hashlib.sha256(value.encode()).digest()[:2])
            yield figure(digest or 1, "sole value", own.analysis, column)
    for variable in own.categories:
        for level, _ in variable.split(rows):
            # A figure holds only two bytes, so a third goes into its name.
            first, *rest = hashlib.sha256(level.encode()).digest()[:3]
            yield figure(int.from_bytes(rest) or 1, "held", own.analysis, variable.key, str(first))
            yield figure(1, "has levels", own.analysis, variable.key)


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


def held_levels(footprints: Iterable[Footprint]) -> str:
    """A digest of the site's levels. If all sites have the same, no category is nested."""
    held = {
        (own.analysis, variable.key, level)
        for own in footprints
        for variable in own.categories
        for level, _ in variable.split(np.flatnonzero(own.used))
    }
    return hashlib.sha256(repr(sorted(held)).encode()).hexdigest()


def nested_refusals(own: Footprint, pooled: Pooled) -> Iterator[Refusal]:
    for variable, group in own.categories.items():
        name = own.analysis, variable.key
        held = (pooled.sizes(figure(0, "held", *name, str(first))) for first in range(256))
        if (
            pooled.sizes(figure(0, "varies", *name))
            and pooled.total(figure(0, "has levels", *name)) > 1
            and all(holders == 1 for levels in held for holders in levels.values())
        ):
            yield Refusal(
                f"column {variable.name!r} names the sites, since no two of them share a level: "
                f'leave it out, spell its levels alike, or let the plan say per_site = ["{group}"]'
            )
