"""Survival curves of all sites together, from sums on a grid that keeps to the floor.

1. The sites name the times that at least the floor's rows share. Those get exact counts.
2. Smooth curves stand in for all other times; see `timeline`. They give the weight at risk, and a
   grid with enough events in each interval; see `grid`.
3. On that grid the sites sum the events, the person-time, and each event's share of the weight at
   risk. Those shares are the hazard of each interval, and the smooth curve spreads it within.

An estimate is withheld where these sums leave it in doubt. Without floors every time is counted,
so the curves are Kaplan and Meier's, and Aalen and Johansen's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.core.federation import Federation
from fedspan.core.types import Array
from fedspan.models.cox.curves.follow_up import (
    ANY_EVENTS,
    ENTRIES,
    EVENTS,
    EXITS,
    SERIES,
    FollowUp,
)
from fedspan.models.cox.curves.group_curve import Curve, GroupCurve, Series, split_by_sizes
from fedspan.models.cox.curves.timeline import (
    MAX_COSINES,
    ROWS_A_COSINE,
    Smooth,
    Timeline,
    bins_of,
    cosines,
)

#: Up to this many rows, and without floors, every distinct time has a bin of its own.
EXACT_ROWS = 10_000


@dataclass(frozen=True)
class Outline:
    """What is known of a series of times at first: its rows, and at least how many share a time."""

    rows: int
    tied: Mapping[float, int]


def least_tied(federation: Federation) -> int:
    """How many of a site's rows must share a time for it to be named."""
    return max(federation.floors.level_count, -(-federation.n_rows // EXACT_ROWS))


def estimate_curves(
    federation: Federation,
    steps: FollowUp,
    timeline: Timeline,
    outlines: Sequence[Mapping[int, Outline]],
    robust: bool,
) -> list[Curve]:
    """Each group's curve, in two exchanges, or three with `robust` errors."""
    floor, ends = federation.floors.level_count, timeline.ends
    groups = [
        GroupCurve(timeline, own, floor) for own in _smooth(federation, steps, timeline, outlines)
    ]
    grids = np.array([group.grids for group in groups])
    if grids.any():
        at_risk = np.array([group.divisor for group in groups])
        total = ask_all(
            federation, steps.sum_intervals, ends=ends, grids=grids, at_risk=at_risk
        ).total
        sums = np.array([total["events"], total["hazards"], total["person_time"]])
        for group, own in zip(groups, split_by_sizes(sums, grids.sum(axis=(1, 2))), strict=True):
            group.read_intervals(own)
    limits, cuts = [group.product_limit() for group in groups], grids[:, EVENTS]
    variances = [limit.variances() for limit in limits]
    if robust and cuts.any():
        hazards = np.array([[own.at_risk, own.hazard, own.any_hazard] for own in limits])
        answer = ask_all(federation, steps.sum_influences, ends=ends, grids=cuts, hazards=hazards)
        squares = split_by_sizes(answer.total["squares"].T, cuts.sum(axis=1))
        variances = list(map(_robust, variances, cuts, squares))
    return list(map(GroupCurve.curve, groups, limits, variances))


def _smooth(
    federation: Federation,
    steps: FollowUp,
    timeline: Timeline,
    outlines: Sequence[Mapping[int, Outline]],
) -> list[dict[int, Series]]:
    """One exchange: each group's series, by bin."""
    floor, ends, places = federation.floors.level_count, timeline.ends, timeline.places
    counted = np.zeros((len(outlines), len(SERIES), len(ends)), bool)
    orders = np.zeros(counted.shape[:2], np.int64)
    for group, own in enumerate(outlines):
        for series, outline in own.items():
            counted[group, series, bins_of(np.array([*outline.tied]), ends)] = True
            others = outline.rows - sum(outline.tied.values())
            if others and floor == 1:
                counted[group, series] = True
            elif others >= floor:
                orders[group, series] = min(others // ROWS_A_COSINE, MAX_COSINES)
    message = {"ends": ends, "places": places, "counted": counted, "orders": orders}
    total = ask_all(federation, steps.sum_cosines, **message).total
    counts = np.zeros((2, *counted.shape))
    counts[:, counted] = total["counts"]
    sums, found = split_by_sizes(total["cosines"], orders.ravel() + 1), []
    for group, own in enumerate(outlines):
        fitted: dict[int, Series] = {}
        for series in sorted(own, key=(EXITS, ENTRIES, ANY_EVENTS, EVENTS).index):
            # Only with entries can a time be negative.
            guess = (timeline.widths + 1e-12) * ((ends >= 0) | (ENTRIES in own))
            if series in (EVENTS, ANY_EVENTS):
                # Events are exits. But most of the exits at a shared time may be censorings.
                exits = fitted[EXITS]
                guess = exits.smooth_rows.counts + exits.counted_rows.clip(0, floor) + 1e-9 * guess
            guess = np.where(counted[group, series], 0, guess)
            terms = cosines(places, orders[group, series])
            of_rows, of_weight = sums[group * len(SERIES) + series]
            rows = Smooth.of(terms, of_rows, guess)
            unweighted = np.allclose(of_rows, of_weight, rtol=1e-12, atol=1e-12)
            weight = rows if unweighted else Smooth.of(terms, of_weight, guess)
            counted_rows, counted_weight = counts[:, group, series]
            whole = counted_weight.sum() + of_weight[0]
            row_weight = total["squared_weights"][group, series] / whole if whole else 1.0
            fitted[series] = Series(counted_rows, counted_weight, rows, weight, row_weight)
        found.append(fitted)
    return found


def _robust(variances: Array, cuts: Array, squares: Array) -> Array:
    """Variances that are the robust `squares` at the cuts, and in like proportion between them."""
    usable = variances[:, cuts] > 0
    factors = [
        np.interp(own, own[cuts][known], (robust / own[cuts].clip(1e-300))[known])
        if known.any()
        else own
        for own, robust, known in zip(variances, squares, usable, strict=True)
    ]
    return np.asarray(variances * factors)
