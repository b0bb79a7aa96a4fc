"""Averaging a site's rare values in small groups, so that no bin of a histogram singles one out."""

import numpy as np

from fedspan.core.types import Array

#: A value is far out if it lies this many times the usual distance from its run's median.
FAR_OUT = 20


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
        values[is_rare] = _run_means(rare, floor, _median_distance(distinct))
    elif len(common):
        values[is_rare] = common[np.abs(rare[:, None] - common).argmin(axis=1)]
    else:
        return values[:0]
    return np.sort(values)


def microaggregate_by_group(values: Array, groups: Array, floor: int) -> Array:
    """The values microaggregated within each group. Each row keeps its rank, or becomes NaN."""
    if floor <= 1:
        return values
    result = np.full(len(values), np.nan)
    for group in np.unique(groups):
        rows = np.flatnonzero(groups == group)
        rows = rows[np.argsort(values[rows], kind="stable")]
        own = microaggregate(values[rows], floor)
        result[rows[: len(own)]] = own
    return result


def _run_means(values: Array, floor: int, usual_distance: float) -> Array:
    """For sorted values, the mean of each one's run of `floor`. The last run takes any left over.

    A value that is far out takes no part in the mean, or it would carry its whole run away with
    it, and could be read from the result. More than half of a run always take part.
    """
    run = np.minimum(np.arange(len(values)) // floor, len(values) // floor - 1)
    sizes = np.bincount(run)
    starts = np.cumsum(sizes) - sizes
    distances = np.abs(values - values[starts + (sizes - 1) // 2][run])
    within_run = distances[np.lexsort((distances, run))][starts + sizes // 2]
    is_near = distances <= FAR_OUT * np.maximum(within_run, usual_distance)[run]
    return np.asarray((np.bincount(run, values * is_near) / np.bincount(run, is_near))[run])


def _median_distance(values: Array) -> float:
    """How far sorted values usually lie from their median."""
    middle = (len(values) - 1) // 2
    return float(np.sort(np.abs(values - values[middle]))[middle])
