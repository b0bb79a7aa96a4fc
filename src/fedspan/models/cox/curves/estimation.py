"""Survival curves of all sites together, from counts of rows by time.

Without floors every time is counted, so the curves are Kaplan and Meier's, and Aalen and
Johansen's. Under floors the counts are blurred, and are asked for twice: first in intervals that
only the moments of the times have placed, and then in intervals that hold about equally many.
The two are averaged.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.algorithms.summaries.blurring import blur_request
from fedspan.core.federation import Federation
from fedspan.core.types import Array
from fedspan.models.cox.curves.follow_up import ENTRIES, SERIES, FollowUp
from fedspan.models.cox.curves.group_curve import Curve, GroupCurve, from_here
from fedspan.models.cox.curves.series import AveragedSeries, BlurredSeries, Series, even_cuts
from fedspan.models.cox.curves.timeline import Timeline

#: Up to this many rows, and without floors, every distinct time has a bin of its own.
EXACT_ROWS = 10_000
#: The most intervals of a blurred series, the first time and the second, beside tied times.
FIRST_INTERVALS, LATER_INTERVALS = 100, 300
#: Finer intervals would only add noise.
ROWS_AN_INTERVAL = 3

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

    def curves(self, robust: bool) -> list[Curve]:
        """Each group's curve. Floors and `robust` errors each add an exchange to the one."""
        federation, ends = self.federation, self.timeline.ends
        floor = federation.floors.level_count
        series = self._blurred() if floor > 1 else self._exact()
        nobody = Series(*np.zeros((2, len(ends))))
        groups = [
            GroupCurve(self.timeline, [series.get((group, kind), nobody) for kind in SERIES], floor)
            for group in range(len(self.sizes))
        ]
        limits = [group.limit for group in groups]
        variances = [limit.variances() for limit in limits]
        cuts = np.array([group.robust_cuts for group in groups])
        if robust and cuts.any():
            hazards = np.array([[own.at_risk, own.hazard, own.any_hazard] for own in limits])
            message = {"ends": ends, "grids": cuts, "hazards": hazards, **blur_request(federation)}
            total = ask_all(federation, self.steps.sum_influences, **message).total
            squares = _split(total["squares"].T, cuts.sum(axis=1))
            variances = list(map(_robust, variances, cuts, squares))
        return list(map(GroupCurve.curve, groups, variances, self.person_time))

    def _exact(self) -> dict[Key, Series]:
        every = np.ones(len(self.timeline.ends), bool)
        totals = self._count(dict.fromkeys(self._keys, every))
        return {key: Series(own[0], own[-1]) for key, own in totals.items()}

    def _blurred(self) -> Mapping[Key, Series]:
        timeline, floor = self.timeline, self.federation.floors.level_count
        late, ends = self.sizes[:, ENTRIES].any(), timeline.ends
        # An entry may be at time 0, and an exit only if there are no entries and many share it.
        may_enter = self.early | (ends >= 0)
        may_exit = self.early | (ends > 0) | (timeline.is_tied & ~late)
        possible = {kind: may_enter if kind == ENTRIES else may_exit for kind in SERIES}
        widths = timeline.widths + 1e-9 * timeline.is_tied
        usual = {key: widths * possible[key[1]] + 1e-18 for key in self._keys}

        def estimate(guesses: dict[Key, Array], cuts: dict[Key, Array]) -> dict[Key, BlurredSeries]:
            totals = self._count(cuts)
            return {key: BlurredSeries.of(totals[key], cuts[key], guesses[key]) for key in cuts}

        guesses, cuts = {}, {}
        for key, guess in usual.items():
            apart = timeline.is_tied & (self.sizes[key] >= floor)
            cuts[key] = even_cuts(guess, min(self.sizes[key], FIRST_INTERVALS), apart)
        first = estimate(usual, cuts)
        for (group, kind), own in first.items():
            # The noise may have hidden a few rows anywhere.
            guess = own.rows + ROWS_AN_INTERVAL * usual[group, kind]
            if late and kind != ENTRIES:
                entered = self.sizes[group, ENTRIES] - from_here(first[group, ENTRIES].rows)
                guess *= (entered / (4 * floor)).clip(1e-6, 1)
            intervals = np.clip(self.sizes[group, kind] // ROWS_AN_INTERVAL, 1, LATER_INTERVALS)
            guesses[group, kind] = guess
            cuts[group, kind] = even_cuts(guess, intervals, timeline.is_tied & (guess >= floor))
        second = estimate(guesses, cuts)
        return {key: AveragedSeries.of(first[key], second[key]) for key in first}

    def _count(self, cuts: Mapping[Key, Array]) -> dict[Key, Array]:
        """One exchange: each series' histograms of rows and of any weights, on its own cuts."""
        federation, ends = self.federation, self.timeline.ends
        asked, blur = np.zeros((*self.sizes.shape, len(ends)), bool), blur_request(federation)
        for key, own in cuts.items():
            asked[key] = own
        message = {"ends": ends, "cuts": asked, "weighted": np.array(self.weighted), **blur}
        total = ask_all(federation, self.steps.count_times, **message).total["histograms"]
        lengths = np.array([own.sum() + bool(blur) for own in cuts.values()])
        return dict(zip(cuts, _split(total, lengths), strict=True))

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
