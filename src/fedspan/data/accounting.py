"""Why each row that takes no part was left out, counted by site and column."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from fedspan.core.types import Array
from fedspan.data import cells
from fedspan.data.reading import plain_columns

#: The key of `SiteData.dropped` for the rows that a row filter leaves out.
NOT_SELECTED = "not meeting the filter"
#: The reason, and the key, for the rows of a REDCap export that hold none of an analysis's forms.
OTHER_FORM = "belonging to another form or event"
#: The reason, and the key, for the rows of people whom a study's totals would single out.
SINGLED_OUT = "being singled out by the plan"


def missing_reason(column: object) -> str:
    return f"missing {column!r}"


def is_for_a_gap(reason: str) -> bool:
    return reason.startswith("missing ")


def reasons_by_site(
    codes: Array,
    names: Sequence[str],
    usable: Array,
    masks: Mapping[str, Array],
    features: pd.DataFrame,
) -> dict[str, dict[str, int]]:
    """Count each unusable row of a site once: for the first of `masks` that holds it, or else for
    that one of its missing features which the site lacks most often."""
    rows = np.flatnonzero(~usable & (codes >= 0))
    if not len(rows):
        return {}
    sites, why = codes[rows], np.full(len(rows), -1)
    for number, mask in enumerate(masks.values()):
        why[(why < 0) & mask[rows]] = number
    if (left := why < 0).any():
        incomplete, most = features.iloc[rows[left]], np.zeros(left.sum(), int)
        plain, blamed = plain_columns(features), most.copy()
        gappy = ~plain | incomplete.isna().to_numpy(bool).any(axis=0)
        # In order of name, so that ties fall alike in files whose columns stand in another order.
        for position in sorted(np.flatnonzero(gappy), key=lambda j: str(features.columns[j])):
            gap = cells.is_missing(incomplete.iloc[:, position])
            often = gap * np.bincount(sites[left][gap], minlength=len(names))[sites[left]]
            blamed[often > most], most = position, np.maximum(most, often)
        why[left] = len(masks) + blamed
    reasons = [*masks, *map(missing_reason, features.columns)]
    pairs, counts = np.unique(sites * len(reasons) + why, return_counts=True)
    by_site: dict[str, dict[str, int]] = {}
    for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
        own, reason = (
            by_site.setdefault(names[pair // len(reasons)], {}),
            reasons[pair % len(reasons)],
        )
        own[reason] = own.get(reason, 0) + count
    return by_site
