"""What the sites count for survival curves: four series of times for each group.

A row ends in a censoring, the event or another event, and may have an entry. Those at risk are the
entries less the exits.
"""

import hashlib
from collections import Counter
from dataclasses import dataclass

import numpy as np

from fedspan.algorithms.summaries.blurring import Blur
from fedspan.core.cohort import Cohort
from fedspan.core.errors import Refusal
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import GRID_STEP, Counts, Sum, summed
from fedspan.core.types import Array, Arrays, Json
from fedspan.disclosure.floors import weighted_rows
from fedspan.models.cox.curves.grid import terms_of
from fedspan.models.cox.curves.log_rank import LOG_RANK_SUMS, log_rank_sums
from fedspan.models.cox.curves.product_limit import ProductLimit
from fedspan.models.cox.curves.series import interval_of
from fedspan.models.cox.curves.timeline import bins_of
from fedspan.regression.rows import Rows, cluster_totals

#: The first three are the rows' statuses.
SERIES = CENSORINGS, EVENTS, OTHER_EVENTS, ENTRIES = range(4)


@dataclass(frozen=True)
class FollowUp:
    """Counts the follow-up of the rows that have any weight, for survival curves.

    The rows are "status", "time", "weight" and "group", and may have a "start" and a "cluster".

    Args:
        by_site: Without a "cluster", whether robust errors are clustered by site, or else by row.
    """

    by_site: bool = False

    @site_step(
        "FollowUp.count_times",
        sends={
            "histograms": Counts(),
            "capped": Counts("blurred lower bounds of the people in wide cells of time"),
            **LOG_RANK_SUMS,
        },
    )
    def count_times(
        self,
        cohort: Cohort,
        ends: Array,
        cuts: Array,
        weighted: Array,
        blur: Array | None = None,
        caps: Array | None = None,
        robust_test: Array | None = None,
    ) -> Reply:
        """By group: blurred histograms of the times of events, censorings and entries."""
        noise, measures, found = Blur.of(cohort, blur), _measures(cohort, weighted), []
        for group, series in np.argwhere(cuts.any(axis=2)).tolist():
            members, bins = _members_and_bins(cohort, group, series, ends)
            if noise is None:
                found.append([np.bincount(bins, members * own, len(ends)) for own in measures])
                continue
            edges = np.flatnonzero(cuts[group, series])[:-1] + 1
            bins = np.where(members, bins, np.nan)
            labelled = ((f"{group} {series} {k}", own) for k, own in enumerate(measures))
            found.append([noise.histogram(label, edges, bins, own) for label, own in labelled])
        send: Arrays = {"histograms": np.hstack(found, dtype=float)}
        # These two ride here to save an exchange each.
        if noise is not None and caps is not None:
            send["capped"] = _capped_counts(cohort, ends, caps, noise)
        if robust_test is not None:
            send |= log_rank_sums(cohort, len(cuts), bool(robust_test), self.by_site)
        return Reply(send=send)

    @site_step(
        GRID_STEP,
        sends={"sums": Sum("each interval's exact count, and a few noisy sums of its times")},
    )
    def sum_intervals(
        self, cohort: Cohort, ends: Array, grids: Array, shapes: Array, weighted: Array, blur: Array
    ) -> Reply:
        """Events, censorings and entries, in intervals that are known to reach the floor."""
        noise, found = Blur.of(cohort, blur), []
        assert noise is not None
        for (group, series), own in zip(np.argwhere(grids.any(axis=2)), shapes, strict=True):
            members, bins = _members_and_bins(cohort, group, series, ends)
            if not cohort.secure:
                _require_floor(cohort, members, interval_of(grids[group, series] > 0)[bins])
            terms, shares = terms_of(grids[group, series], own)
            label, sums = f"{group} {series} {_digest(grids[group, series], own)}", []
            for k, measure in enumerate(_measures(cohort, weighted)):
                draws = noise.draws(f"shape {label} {k}", len(shares))
                exact = np.bincount(bins, members * measure, len(ends)) @ terms
                sums.append(exact + noise.scale(members, measure) * shares * draws)
            found.append(sums)
        return Reply(send={"sums": np.hstack(found)})

    @site_step("FollowUp.sum_influences", sends=summed("squares"))
    def sum_influences(
        self, cohort: Cohort, ends: Array, grids: Array, hazards: Array, blur: Array | None = None
    ) -> Reply:
        """For robust intervals: the squared influences on each curve at a few times, blurred."""
        rows, noise, squares = cohort.rows, Blur.of(cohort, blur), []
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
                total = (cluster_totals(cluster, influence) ** 2).sum(axis=0)
                if noise is not None:
                    # Each event adds about this much, so exact sums would count them.
                    each = (np.array([1, curve.event_free[last]]) / curve.at_risk[last]) ** 2
                    scale = noise.scale(members & (rows["status"] == EVENTS), rows["weight"] ** 2)
                    total = total + each * scale * noise.draws(f"influence {group} {last}", 1)
                squares.append(total)
        return Reply(send={"squares": np.array(squares)})


def series_sizes(cohort: Cohort, group: Array) -> dict[int, Json]:
    """By group: the rows of each series, and its "person_time". A step sends this as a tally."""
    rows = cohort.rows
    lived = np.bincount(group, rows["weight"] * (rows["time"] - rows.get("start", 0))).tolist()
    found: dict[int, Json] = {n: {"person_time": lived[n]} for n in np.unique(group).tolist()}
    for series in SERIES:
        for number, count in Counter(group[_in_series(cohort, series)].tolist()).items():
            found[number][str(series)] = count
    return found


def tied_times(cohort: Cohort, least: int) -> dict[str, int]:
    """The times of exit or entry that `least` people share at a site, with how many times over.

    `least` is raised to the site's floor. A step sends this as a tally.
    """
    least, rows = max(least, cohort.floors.level_count), cohort.rows
    used, tied = rows["weight"] > 0, Counter[str]()
    for name in rows.keys() & {"time", "start"}:
        distinct, ranks = np.unique(rows[name][used], return_inverse=True)
        keys = cohort.site_numbers[used] * len(distinct) + ranks
        if cohort.floors.level_count > 1:
            keys = np.unique(np.column_stack([keys, cohort.people[used]]), axis=0)[:, 0]
        keys, counts = np.unique(keys, return_counts=True)
        for key, count in zip(keys[counts >= least], counts[counts >= least].tolist(), strict=True):
            tied[f"{distinct[key % len(distinct)]:.12g}"] += count // least
    return dict(tied)


def _capped_counts(cohort: Cohort, ends: Array, caps: Array, noise: Blur) -> Array:
    """For each series' cells in turn: at most the site's people there, and at most the cap."""
    found, order = [], noise.generator("order").permutation(cohort.n_rows)
    for group, series in np.argwhere(caps.any(axis=2)).tolist():
        members, bins = _members_and_bins(cohort, group, series, ends)
        # Each person counts in one cell only, so that the bounds of cells can be added.
        rows = order[(members & weighted_rows(cohort.rows["weight"]))[order]]
        rows = rows[np.unique(cohort.people[rows], return_index=True)[1]]
        own = caps[group, series]
        people = np.bincount(interval_of(own > 0)[bins[rows]], minlength=np.count_nonzero(own))
        label = f"capped {group} {series} {_digest(own)}"
        found.append(noise.at_most(label, np.minimum(people, own[own > 0])))
    return np.concatenate(found, dtype=float)


def _require_floor(cohort: Cohort, members: Array, interval: Array) -> None:
    """Refuse plain sums on a grid that the site's own people do not fill."""
    pairs = np.unique(np.column_stack([interval, cohort.people])[members], axis=0)
    if (np.unique(pairs[:, 0], return_counts=True)[1] < cohort.floors.level_count).any():
        raise Refusal("it refuses to count an interval of time that holds too few of its people")


def _digest(*arrays: Array) -> str:
    """Other sums get other noise, or it would cancel between two analyses."""
    return hashlib.sha256(np.vstack(arrays).astype(np.float32).tobytes()).hexdigest()


def _measures(cohort: Cohort, weighted: Array) -> list[Array]:
    return [np.ones(cohort.n_rows), cohort.rows["weight"]][: 1 + int(weighted)]


def _members_and_bins(cohort: Cohort, group: int, series: int, ends: Array) -> tuple[Array, Array]:
    members = _in_series(cohort, series) & (cohort.rows["group"] == group)
    return members, bins_of(cohort.rows["start" if series == ENTRIES else "time"], ends)


def _in_series(cohort: Cohort, series: int) -> Array:
    rows = cohort.rows
    chosen = "start" in rows if series == ENTRIES else rows["status"] == series
    return np.asarray(chosen & (rows["weight"] > 0))
