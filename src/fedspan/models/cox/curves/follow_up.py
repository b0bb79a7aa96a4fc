"""What the sites sum for survival curves: four series of times for each group.

The series are the rows' exits, whatever the status; their entries; their events; and their events
of any kind. There is no series of censorings. Those at risk are the entries less the exits.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import summed
from fedspan.core.types import Array, Json
from fedspan.models.cox.curves import grid
from fedspan.models.cox.curves.product_limit import ProductLimit
from fedspan.models.cox.curves.timeline import bins_of, cosines
from fedspan.regression.rows import Rows, cluster_totals

SERIES = EXITS, ENTRIES, EVENTS, ANY_EVENTS = range(4)
_CAUTION = (
    "its survival curves may count a single row in an interval of its own sums, which shows when "
    "that person had the event or was last seen, unless the sums are secure. Even the totals show "
    "roughly when the last few people left"
)


@dataclass(frozen=True)
class FollowUp:
    """Sums the follow-up of the rows that have any weight, for survival curves.

    The rows are "status" (0 for a censoring, 1 for the event, 2 for another event), "time",
    "weight" and "group", and may have a "start" and a "cluster".

    Args:
        competing: Whether there are other events.
        by_site: Without a "cluster", whether robust errors are clustered by site, or else by row.
    """

    competing: bool = False
    by_site: bool = False

    def outline(self, cohort: Cohort, group: Array, least: int) -> dict[int, Json]:
        """By group and series: its "rows", and the rows at each time that `least` share at a site.

        `least` is raised to the site's floor. A step sends this as a tally.
        """
        least, found = max(least, cohort.floors.level_count), {}
        for number in np.unique(group).tolist():
            found[number] = {
                str(series): {
                    "rows": len(times),
                    "tied": _tied(cohort.site_numbers[rows], times, least),
                }
                for series, (rows, times) in self._series(cohort, group == number).items()
            }
        return found

    @site_step("FollowUp.sum_cosines", sends=summed("counts", "cosines", "squared_weights"))
    def sum_cosines(
        self, cohort: Cohort, ends: Array, places: Array, counted: Array, orders: Array
    ) -> Reply:
        """By group: the rows at times that many share, and cosines summed over the other times."""
        weight = cohort.rows["weight"]
        # Rows and their weights, by group, series and bin.
        counts, squares = np.zeros((2, *counted.shape)), np.zeros(orders.shape)
        for group in range(len(counted)):
            for series, (rows, times) in self._series(
                cohort, cohort.rows["group"] == group
            ).items():
                bins = bins_of(times, ends)
                counts[:, group, series] = [
                    np.bincount(bins, values, len(ends)) for values in (None, weight[rows])
                ]
                squares[group, series] = weight[rows] @ weight[rows]
        sums = np.where(counted, 0, counts) @ cosines(places, orders.max())
        wanted = np.arange(orders.max() + 1) <= orders[..., None]
        return Reply(
            send={
                "counts": counts[:, counted],
                "cosines": sums[:, wanted],
                "squared_weights": squares,
            }
        )

    @site_step(
        "FollowUp.sum_intervals", sends=summed("events", "hazards", "person_time"), caution=_CAUTION
    )
    def sum_intervals(self, cohort: Cohort, ends: Array, grids: Array, at_risk: Array) -> Reply:
        """On grids of times: the events, their shares of all at risk, and the person-time."""
        rows, sums = cohort.rows, []
        start = rows.get("start", np.zeros(cohort.n_rows))
        for group, series in zip(*np.nonzero(grids.any(axis=2)), strict=True):
            members, cuts = rows["group"] == group, ends[grids[group, series]][:-1]
            events, times = self._series(cohort, members)[series]
            shares = rows["weight"][events] / at_risk[group, bins_of(times, ends)]
            spans = start[members], rows["time"][members], rows["weight"][members]
            sums.append(
                [
                    grid.interval_totals(cuts, times, np.ones(len(times))),
                    grid.interval_totals(cuts, times, shares),
                    grid.person_time(cuts, *spans),
                ]
            )
        return Reply(
            send=dict(zip(("events", "hazards", "person_time"), np.hstack(sums), strict=True))
        )

    @site_step("FollowUp.sum_influences", sends=summed("squares"))
    def sum_influences(self, cohort: Cohort, ends: Array, grids: Array, hazards: Array) -> Reply:
        """For robust intervals: the squared influences on each curve, at the cuts of its grid."""
        rows, squares = cohort.rows, []
        clustered = self.by_site or "cluster" in rows
        unit = Rows(cohort).groups("cluster") if clustered else np.arange(cohort.n_rows)
        exit = bins_of(rows["time"], ends)
        entry = bins_of(rows["start"], ends) if "start" in rows else np.full(cohort.n_rows, -1)
        for group, cuts in enumerate(grids):
            members, curve = rows["group"] == group, ProductLimit(*hazards[group])
            cluster = np.unique(unit[members], return_inverse=True)[1]
            own = entry[members], exit[members], rows["status"][members]
            for last in np.flatnonzero(cuts).tolist():
                influence = rows["weight"][members, None] * curve.influence(last, *own)
                squares.append((cluster_totals(cluster, influence) ** 2).sum(axis=0))
        return Reply(send={"squares": np.array(squares)})

    def _series(self, cohort: Cohort, members: Array) -> dict[int, tuple[Array, Array]]:
        """For each series that the analysis has: a mask of its rows, and their times."""
        rows = cohort.rows
        members = members & (rows["weight"] > 0)
        masks = {EXITS: members, EVENTS: members & (rows["status"] == 1)}
        if self.competing:
            masks[ANY_EVENTS] = members & (rows["status"] > 0)
        series = {number: (mask, rows["time"][mask]) for number, mask in masks.items()}
        if "start" in rows:
            series[ENTRIES] = members, rows["start"][members]
        return series


def _tied(sites: Array, times: Array, least: int) -> dict[str, int]:
    """The rows at each time, counting only the sites at which `least` rows share it."""
    distinct, ranks = np.unique(times, return_inverse=True)
    keys, counts = np.unique(sites * len(distinct) + ranks, return_counts=True)
    tied: Counter[str] = Counter()
    for key, count in zip(keys[counts >= least], counts[counts >= least].tolist(), strict=True):
        tied[f"{distinct[key % len(distinct)]:.12g}"] += count
    return dict(tied)
