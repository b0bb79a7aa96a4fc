"""Averaging a site's rare values in small groups, so that no bin of a histogram singles one out."""

import numpy as np

from fedspan.core.types import Array


def microaggregate(values: Array, floor: int) -> Array:
    """One site's values, sorted and without gaps, changed so that `floor` rows share each.

    A value that so many rows hold stays. The others take the means of their runs of `floor`
    (microaggregation), which moves any quantile by fewer than `floor` ranks. If there are too
    few for one run, they join the nearest value that stays, or else are left out.
    """
    values = np.sort(values[~np.isnan(values)])
    if floor <= 1:
        return values
    distinct, counts = np.unique(values, return_counts=True)
    common, is_rare = distinct[counts >= floor], np.repeat(counts < floor, counts)
    rare = values[is_rare]
    if len(rare) >= floor:
        run = np.minimum(np.arange(len(rare)) // floor, len(rare) // floor - 1)
        values[is_rare] = (np.bincount(run, rare) / np.bincount(run))[run]
    elif len(common):
        values[is_rare] = common[np.abs(rare[:, None] - common).argmin(axis=1)]
    else:
        return values[:0]
    return np.sort(values)


def microaggregate_by_group(values: Array, groups: Array, floor: int) -> Array:
    """The values microaggregated within each group, in any order in its rows, padded with NaN."""
    if floor <= 1:
        return values
    result = np.full(len(values), np.nan)
    for group in np.unique(groups):
        rows = np.flatnonzero(groups == group)
        own = microaggregate(values[rows], floor)
        result[rows[: len(own)]] = own
    return result
