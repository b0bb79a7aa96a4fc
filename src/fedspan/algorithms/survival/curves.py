"""Survival curves by group, from counts on a grid of times that all sites share.

    S(tₖ) = Π (1 − events in (tⱼ₋₁, tⱼ] / rows at risk in it),  over j ≤ k

A row that is censored, or enters, strictly inside an interval counts as half at risk in it. That is
the life table, and it is Kaplan and Meier's estimate where all times lie on the grid.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import Counts
from fedspan.core.types import Array

#: The kinds of count in each interval of the grid.
KINDS = ("events", "censored inside", "censored at the end", "entered inside", "entered at the end")
MAX_GRID = 500
#: Roughly the intervals of a grid that is not given.
USUAL_GRID = 50


def usual_grid(mean: float, deviation: float) -> Array:
    """Round times from 0, to well past most follow-up."""
    end = max(mean + 5 * deviation, 1e-300)
    unit = 10 ** np.floor(np.log10(end / USUAL_GRID))
    step = next(size * unit for size in (1, 2, 5, 10) if size * unit * USUAL_GRID * 1.5 >= end)
    return np.array([float(f"{k * step:.12g}") for k in range(1, int(end / step) + 2)])


@dataclass(frozen=True)
class Curves:
    """Counts events and censorings on a grid of times, for survival curves.

    The rows are "y" (1 for an event), "time" and "group", and may have a "start".
    """

    grid: tuple[float, ...]
    groups: int = 1

    caution: ClassVar[str] = (
        "its survival curves may count a single row in an interval, which shows roughly when that "
        "person had the event or was last seen"
    )

    @site_step("Curves.count_by_time", sends={"counts": Counts()})
    def count_by_time(self, cohort: Cohort) -> Reply:
        """By group, the events, censorings and entries in each interval; a count may be 1."""
        rows = cohort.rows
        grid, event = np.array(self.grid), rows["y"] > 0
        counts = _count(grid, self.groups, rows["group"], rows.get("start"), rows["time"], event)
        return Reply(send={"counts": counts})


def _count(
    grid: Array, groups: int, group: Array, start: Array | None, stop: Array, event: Array
) -> Array:
    """(groups, kinds, times + 1). The first place is for time 0; later times are not counted."""
    edges = np.concatenate([[0], grid])

    def place(times: Array) -> tuple[Array, Array]:
        places = np.searchsorted(edges * (1 + 1e-10), times)
        at_end = times >= np.append(edges, np.inf)[places] * (1 - 1e-10)
        return places, at_end | (places == 0)

    counts = np.zeros((groups, len(KINDS), len(edges) + 1), np.int64)
    places, at_end = place(stop)
    np.add.at(counts, (group, np.where(event, 0, 1 + at_end), places), 1)
    places, at_end = place(np.zeros(len(stop)) if start is None else start)
    np.add.at(counts, (group, 3 + at_end, places), 1)
    return counts[..., :-1]


def life_table(counts: Array, level: float = 0.95) -> dict[str, Array]:
    """One group's life table, at time 0 and each time of the grid.

    Errors are Greenwood's, and intervals are on the logarithm, as R's `survfit` has them.
    """
    from scipy import stats

    events, censored, censored_last, entered, entered_last = counts
    remaining = np.cumsum(entered + entered_last - events - censored - censored_last)
    # A row that ends and goes on as another row within an interval adds a half and loses one.
    exposed = np.concatenate([entered_last[:1], remaining[:-1] + (entered - censored)[1:] / 2])
    exposed = np.maximum(exposed, events)
    with np.errstate(all="ignore"):
        survival = np.cumprod(np.where(events > 0, 1 - events / exposed, 1))
        spread = np.sqrt(np.cumsum(np.where(events > 0, events / exposed / (exposed - events), 0)))
        spread[survival == 0] = np.nan
        reach = np.exp(stats.norm.isf((1 - level) / 2) * spread)
    return {
        "at_risk": remaining,
        "events": events,
        "censored": censored + censored_last,
        "survival": survival,
        "std_err": survival * spread,
        "ci_low": survival / reach,
        "ci_high": np.minimum(survival * reach, 1),
    }
