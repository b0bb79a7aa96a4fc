"""A grid of times with at least the floor's events in each interval, and the sums on it.

A grid is its cuts. The intervals are (−∞, first cut], and so on to (last cut, ∞).
"""

from itertools import pairwise

import numpy as np

from fedspan.core.types import Array
from fedspan.models.cox.curves.timeline import bins_of

MAX_INTERVALS = 50


def place_cuts(ends: Array, expected: Array, doubt: float, floor: int) -> Array:
    """Cuts among the `ends` of fine bins, given about how many events each bin holds.

    `doubt` is the most standard deviation of their running total, and an interval aims well above
    the floor by that measure. The cuts are placed from the end, where an event moves a curve most.
    """
    least = floor + max(3, 5 * doubt) if floor > 1 else 1
    aim = max(least, expected.sum() / MAX_INTERVALS) - 1e-6
    return np.asarray(ends[len(ends) - 2 - _closings(expected[::-1], aim)[::-1]])


def join_small(events: Array, floor: int) -> Array:
    """For each interval, its number once those under the floor are joined with a neighbour."""
    return np.asarray(np.searchsorted(_closings(events, floor), np.arange(len(events))))


def interval_totals(cuts: Array, times: Array, values: Array) -> Array:
    """The sum of the values whose times lie in each interval."""
    return np.bincount(bins_of(times, np.append(cuts, np.inf)), values, len(cuts) + 1)


def person_time(cuts: Array, start: Array, stop: Array, weight: Array) -> Array:
    """The weighted time that the rows spend at risk in each interval."""
    edges = [-np.inf, *cuts, np.inf]
    return np.array(
        [weight @ (stop.clip(low, high) - start.clip(low, high)) for low, high in pairwise(edges)]
    )


def _closings(counts: Array, least: float) -> Array:
    """The last position of each run that holds `least`. What is left joins the last run."""
    running, closings, reached = np.cumsum(counts), [], 0.0
    while (position := int(np.searchsorted(running, reached + least))) < len(counts):
        closings.append(position)
        reached = running[position]
    return np.array(closings[:-1], np.intp)
