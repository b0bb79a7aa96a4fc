"""Survival curves of all sites together, from counts of rows by time.

Without floors every time is counted, so the curves are Kaplan and Meier's, and Aalen and
Johansen's. Under floors each series of times takes three exchanges:

1. A blurred histogram, in intervals that only the moments of the times have placed.
2. Another, in intervals that now hold a few rows each, and the bounds that make a `grid` safe.
3. Exact counts on that grid, which anchor the curve, and a few sums that shape it between the cuts.

The counts by fine bin are then fitted to all of those; see `series`.

An estimate's doubt, its deviation about the pooled rows' estimate, is added to its error. It is
given if that is at most 0.01, or at most 0.02 and half its sampling error.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.algorithms.summaries.blurring import blur_request, unblurred
from fedspan.core.federation import Federation
from fedspan.core.types import Array, Arrays
from fedspan.models.cox.curves.follow_up import ENTRIES, SERIES, FollowUp
from fedspan.models.cox.curves.grid import Candidates, ruled_out, shapes_of, terms_of
from fedspan.models.cox.curves.group_curve import Curve, GroupCurve
from fedspan.models.cox.curves.log_rank import log_rank_test
from fedspan.models.cox.curves.series import (
    FittedSeries,
    Series,
    Sums,
    even_cuts,
    interval_of,
    spread,
)
from fedspan.models.cox.curves.timeline import Timeline

#: Up to this many rows, and without floors, every distinct time has a bin of its own.
EXACT_ROWS = 10_000
#: The most intervals of a blurred series, the first time and the second, beside tied times.
FIRST_INTERVALS, LATER_INTERVALS = 100, 150
#: Finer intervals would only add noise.
ROWS_AN_INTERVAL = 3
#: Until this many have entered, fewer exits are expected in proportion.
FEW_ENTRIES = 20

#: By group and series.
Key = tuple[int, int]


def least_tied(federation: Federation) -> int:
    """How many of a site's people must share a time for it to be named."""
    return max(federation.floors.level_count, -(-federation.n_rows // EXACT_ROWS))


@dataclass(frozen=True)
class Estimation:
    """The exchanges that follow the survey of the groups."""

    federation: Federation
    steps: FollowUp
    timeline: Timeline
    #: (groups, series): their rows.
    sizes: Array
    #: Whether any weight is not 1.
    weighted: bool
    #: Whether any entry is before time 0.
    early: bool
    #: Each group's weighted time at risk.
    person_time: Array

    def curves(self, robust: bool, anchored: bool) -> tuple[list[Curve], tuple[float, int] | None]:
        """Each group's curve, and their log-rank test. `robust` errors add an exchange.

        Unless they are `anchored`, curves under floors rest on the blurred histograms alone.
        """
        federation, ends = self.federation, self.timeline.ends
        test = {"robust_test": np.array(robust)} if len(self.sizes) > 1 else {}
        series: Mapping[Key, Series]
        if federation.floors.level_count > 1:
            first_cuts = self._first_cuts()
            first, total = self._count(first_cuts, **test)
            series = self._fitted(first_cuts, first, anchored)
        else:
            counts, total = self._count(dict.fromkeys(self._keys, np.ones(len(ends), bool)), **test)
            series = {key: Series(own[0], own[-1]) for key, own in counts.items()}
        log_rank = log_rank_test(total) if test else None
        groups = self._groups(series)
        limits = [group.limit for group in groups]
        variances = [limit.variances() for limit in limits]
        cuts = np.array([group.robust_cuts for group in groups])
        if robust and cuts.any():
            hazards = np.array([[own.at_risk, own.hazard, own.any_hazard] for own in limits])
            message = {"ends": ends, "grids": cuts, "hazards": hazards, **blur_request(federation)}
            total = ask_all(federation, self.steps.sum_influences, **message).total
            squares = _split(total["squares"].T, cuts.sum(axis=1))
            variances = list(map(_robust, variances, cuts, squares))
        return list(map(GroupCurve.curve, groups, variances, self.person_time)), log_rank

    def _groups(self, series: Mapping[Key, Series]) -> list[GroupCurve]:
        nobody = Series(*np.zeros((2, len(self.timeline.ends))))
        floor = self.federation.floors.level_count
        return [
            GroupCurve(self.timeline, [series.get((group, kind), nobody) for kind in SERIES], floor)
            for group in range(len(self.sizes))
        ]

    def _usual(self, kind: int) -> Array:
        """Each bin's share of a series, before anything is counted."""
        timeline = self.timeline
        # An entry may be at time 0, and an exit only if there are no entries and many share it.
        possible = timeline.ends >= 0
        if kind != ENTRIES:
            possible = (timeline.ends > 0) | (timeline.is_tied & ~self.sizes[:, ENTRIES].any())
        widths = timeline.widths + timeline.is_tied / FIRST_INTERVALS
        return np.asarray(widths * (self.early | possible) + 1e-18)

    def _first_cuts(self) -> dict[Key, Array]:
        floor, cuts = self.federation.floors.level_count, {}
        for key in self._keys:
            apart = self.timeline.is_tied & (self.sizes[key] >= floor)
            cuts[key] = even_cuts(self._usual(key[1]), min(self.sizes[key], FIRST_INTERVALS), apart)
        return cuts

    def _guess(self, key: Key, cuts: Array, histogram: Array) -> Array:
        """The rows by bin, from a first histogram, with most of its roughness smoothed away."""
        floor, usual = self.federation.floors.level_count, self._usual(key[1])
        # The noise may have hidden a few rows anywhere.
        rows = spread(unblurred(histogram), cuts, usual) + ROWS_AN_INTERVAL * usual
        wide = even_cuts(rows, max(self.sizes[key] // (2 * floor), 1), rows >= floor)
        rows += 2 * spread(np.bincount(interval_of(wide), rows), wide, usual)
        return np.asarray(rows * self.sizes[key] / rows.sum())

    def _fit(
        self, guesses: Mapping[Key, Array], sums: Mapping[Key, list[Sums]]
    ) -> dict[Key, Series]:
        series: dict[Key, Series] = {}
        # Under plain sums each site adds the whole noise, and the guesses are that much worse.
        dispersion = 1 if self.federation.secure else self.federation.size
        for group, kind in sorted(guesses, reverse=True):  # the entries first
            guess = guesses[group, kind]
            if entries := series.get((group, ENTRIES)):
                # Few can leave while few have entered.
                guess = guess * (np.cumsum(entries.rows) / FEW_ENTRIES).clip(1e-6, 1)
            series[group, kind] = FittedSeries.of(guess, sums[group, kind], dispersion)
        return series

    def _fitted(
        self, first_cuts: Mapping[Key, Array], first: Mapping[Key, Array], anchored: bool
    ) -> dict[Key, Series]:
        """The exchanges after the first histograms, and the series that fit them all."""
        guesses = {key: self._guess(key, first_cuts[key], first[key][0]) for key in first}
        floor, cuts, cells = self.federation.floors.level_count, {}, {}
        for key, guess in guesses.items():
            intervals = np.clip(self.sizes[key] // ROWS_AN_INTERVAL, 1, LATER_INTERVALS)
            cuts[key] = even_cuts(guess, intervals, self.timeline.is_tied & (guess >= 1))
            if anchored and self.sizes[key] >= floor:
                cells[key] = Candidates.of(guess, self.federation)
        caps = {"caps": self._stacked({k: own.caps for k, own in cells.items()})} if cells else {}
        second, total = self._count(cuts, **caps)
        sums = {
            key: [
                Sums.of_histograms(first[key], first_cuts[key]),
                Sums.of_histograms(second[key], cuts[key]),
            ]
            for key in cuts
        }
        series = self._fit(guesses, sums)
        lengths = np.array([len(own.is_shared) for own in cells.values()], int)
        capped = zip(cells, _split(total["capped"], lengths), strict=True) if cells else ()
        grids = {key: grid for key, own in capped if (grid := cells[key].grid(own)).any()}
        if not grids:
            return series

        # A row's effect on a curve is its share of those at risk.
        effects = [1 / group.rows.clip(1) for group in self._groups(series)]
        shapes = {key: shapes_of(grids[key], series[key].rows, effects[key[0]]) for key in grids}
        for key, totals in self._sum_intervals(grids, shapes).items():
            terms, shares = terms_of(grids[key], shapes[key])
            sums[key].append(Sums(terms, totals, np.diag(shares**2), sums[key][0].variances))
            guesses[key] *= np.where(ruled_out(grids[key], shapes[key], totals[0]), 1e-9, 1)
        return self._fit(guesses, sums)

    def _sum_intervals(
        self, grids: Mapping[Key, Array], shapes: Mapping[Key, Array]
    ) -> dict[Key, Array]:
        """One exchange: the sums on each series' grid, of rows and of any weights."""
        message = {"grids": self._stacked(grids), "shapes": np.array([*shapes.values()])}
        total = ask_all(self.federation, self.steps.sum_intervals, **message, **self._message).total
        lengths = np.array([grid.sum() for grid in grids.values()])
        return dict(zip(grids, _split(total["sums"], lengths), strict=True))

    def _count(self, cuts: Mapping[Key, Array], **more: Array) -> tuple[dict[Key, Array], Arrays]:
        """One exchange: each series' histograms of rows and of any weights, and all the totals."""
        message = {"cuts": self._stacked(cuts), **self._message, **more}
        total = ask_all(self.federation, self.steps.count_times, **message).total
        lengths = np.array([own.sum() + ("blur" in message) for own in cuts.values()])
        return dict(zip(cuts, _split(total["histograms"], lengths), strict=True)), total

    def _stacked(self, by_bin: Mapping[Key, Array]) -> Array:
        """(groups, series, bins), with zeros for the series that are left out."""
        nothing = np.zeros_like(next(iter(by_bin.values())))
        groups = range(len(self.sizes))
        return np.array([[by_bin.get((g, kind), nothing) for kind in SERIES] for g in groups])

    @property
    def _message(self) -> Arrays:
        weighted = np.array(self.weighted)
        return {"ends": self.timeline.ends, "weighted": weighted, **blur_request(self.federation)}

    @property
    def _keys(self) -> list[Key]:
        return [(group, kind) for group, kind in np.argwhere(self.sizes).tolist()]


def _robust(variances: Array, cuts: Array, squares: Array) -> Array:
    """Variances that are the robust `squares` at the cuts, and in like proportion between them."""
    usable = variances[:, cuts] > 0
    factors = [
        np.interp(own, own[cuts][known], (robust.clip(0) / own[cuts].clip(1e-300))[known])
        if known.any()
        else np.ones(len(own))
        for own, robust, known in zip(variances, squares, usable, strict=True)
    ]
    return np.asarray(variances * factors)


def _split(flat: Array, sizes: Array) -> list[Array]:
    """An array cut along its last axis into parts of these sizes."""
    return np.split(flat, np.cumsum(sizes)[:-1], axis=-1)
