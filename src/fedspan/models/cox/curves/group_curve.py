"""One group's curve, worked out at the coordinator from its series of times."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedspan.core.types import Array, Arrays
from fedspan.models.cox.curves import grid
from fedspan.models.cox.curves.product_limit import ProductLimit, ratio
from fedspan.models.cox.curves.series import Series
from fedspan.models.cox.curves.timeline import Timeline

#: An estimate's doubt is the standard deviation that the counts leave it, about the estimate that
#: the pooled rows would give. Up to the first it is always given, and above the second never.
SMALL_DOUBT, MAX_DOUBT = 0.01, 0.02
#: Nor is a curve given from where its logarithm is in this much doubt, since the estimate that
#: measures the doubt may then be far too low.
MAX_RELATIVE_DOUBT = 0.35
MAX_INTERVALS = 50
#: An error in the number at risk lasts for about this many events.
LASTING_EVENTS = 8
#: Under floors, the most times at which robust errors are computed.
MAX_ROBUST_TIMES = 5


@dataclass(frozen=True)
class Curve:
    """One group's curve. NaN stands for what is withheld."""

    #: At each "time" where it changes: the rows "at_risk" after it, its "events" and "exits",
    #: "survival" and "incidence", and the errors of their logarithms.
    steps: Arrays
    #: A grid of times: each interval's "end", "events" and "person_time".
    intervals: Arrays
    #: The time of the last step at which enough are at risk.
    reach: float


class GroupCurve:
    """One group's `SERIES`, and the hazards that are worked out from them."""

    def __init__(self, timeline: Timeline, series: Sequence[Series], floor: int) -> None:
        self.timeline, self.floor = timeline, floor
        censorings, self.events, others, self.entries = series
        events, entries = self.events, self.entries
        self._series = series
        self.exits = exits = Series(
            censorings.rows + events.rows + others.rows,
            censorings.weight + events.weight + others.weight,
        )
        #: The rows at risk in each bin.
        self.rows = from_here(exits.rows - entries.rows)
        at_risk = from_here(exits.weight - entries.weight)
        # Those who enter inside a bin are at risk for half of it, net of any whom they replace.
        at_risk += timeline.is_wide * (entries.weight - exits.weight + events.weight).clip(0) / 2
        # Estimated counts may leave less at risk than an event's own weight.
        row_weight = exits.weight.sum() / max(exits.rows.sum(), 1) or 1.0
        at_risk = np.maximum(at_risk, row_weight * (1 if floor > 1 else 1e-12))
        hazards = np.array([events.weight, events.weight + others.weight]) / at_risk
        self.limit = ProductLimit(at_risk, *np.where(hazards > 1 - 1e-9, 1, hazards))
        self.has_few_events = 0 < round(events.rows.sum()) < floor

    @cached_property
    def hazard_variance(self) -> Array:
        """The variance of the cumulative hazard about that of the pooled rows."""
        limit, unsure = self.limit, np.sum([own.variance() for own in self._series], axis=0)
        errors = limit.hazard * np.sqrt(np.append(0, unsure[:-1])) / limit.at_risk
        run = (np.cumsum(self.events.rows) // LASTING_EVENTS).astype(int)
        whole = np.bincount(run, errors)
        within = np.cumsum(errors) - (np.cumsum(whole) - whole)[run]
        from_at_risk = (np.cumsum(whole**2) - whole**2)[run] + within**2
        return np.asarray(self.events.variance(1 / limit.at_risk) + from_at_risk)

    @property
    def closings(self) -> Array:
        """The last bin of each reported interval. An estimated one aims at twice the floor."""
        events = self.events.rows
        if self.has_few_events or not events.any():
            return np.zeros(0, np.intp)
        least = 2 * self.floor if self.floor > 1 else 1
        aim = max(least, events.sum() / MAX_INTERVALS) - 1e-6
        # They are placed from the end, where an event moves a curve most.
        return np.append(len(events) - 2 - grid.closings(events[::-1], aim)[::-1], len(events) - 1)

    @property
    def robust_cuts(self) -> Array:
        """A mask of the bins at which to compute robust errors."""
        chosen = self.closings
        if self.floor > 1 and len(chosen):
            # Only where enough are at risk, or the last few would show.
            enough = np.flatnonzero(self.rows >= 2 * self.floor).max(initial=0)
            chosen = np.unique(chosen.clip(max=enough))
            chosen = chosen[:: -len(chosen) // MAX_ROBUST_TIMES]
        return np.isin(np.arange(len(self.rows)), chosen)

    def curve(self, variances: Array, person_time: float) -> Curve:
        """The estimates that are known well enough, with errors from `variances` and the doubt."""
        limit, is_exact = self.limit, self.floor == 1
        enough = from_here(self.rows.round() >= self.floor) > 0
        # Once every row has had an event, the curves stay where they are.
        known = (enough | (is_exact & (limit.event_free == 0))) & (not self.has_few_events)
        reached = known.copy()
        known &= np.maximum.accumulate(self.hazard_variance) <= MAX_RELATIVE_DOUBT**2
        # A time inside a bin may come before or after that bin's events.
        inside = self.timeline.is_wide * limit.hazard / 2
        doubt = np.where(known, np.sqrt(self.hazard_variance + inside**2), np.nan)
        before = np.concatenate([[1.0], limit.survival[:-1]])
        survival, survival_error = _if_known(
            limit.survival, limit.survival * np.sqrt(variances[0]), before * doubt
        )
        incidence, incidence_error = _if_known(
            limit.incidence, np.sqrt(variances[1]), limit.event_free * doubt
        )
        remaining = np.append(self.rows[1:], 0).round().clip(0)
        exits, unknown = self.exits.rows, np.full(len(known), np.nan)
        # One event has a relative error of 1, which an estimated part of one would exceed.
        relative_error = ratio(incidence_error, incidence).clip(max=1)
        steps = {
            "time": self.timeline.steps,
            "at_risk": np.where((remaining > 0) & (remaining < self.floor), unknown, remaining),
            "events": self.events.rows if is_exact else unknown,
            "exits": exits if is_exact else unknown,
            "survival": survival,
            "survival_error": np.where(survival > 0, ratio(survival_error, survival), unknown),
            "incidence": incidence,
            "incidence_error": np.where(incidence >= 0, relative_error, unknown),
        }
        changes = (exits > 1e-6) | (np.abs(np.diff(self.rows, append=0)) > 1e-6)
        # The first bin says what holds before any change, and the first with too few left, after.
        kept = (changes & enough) | np.diff(enough, prepend=False)
        kept[0] = True
        steps = {name: values[kept] for name, values in steps.items()}
        reach = self.timeline.steps[kept & reached].max(initial=0)
        return Curve(steps, self._intervals(person_time), float(reach))

    def _intervals(self, person_time: float) -> Arrays:
        timeline, closings = self.timeline, self.closings
        ends = np.where(closings < len(self.rows) - 1, timeline.ends[closings], np.inf)
        # The time lived up to each end, by those who have left less those who have yet to enter.
        times, lived = (timeline.steps + timeline.ends) / 2, np.zeros(len(ends))
        for weight in (self.exits.weight, -self.entries.weight):
            lived += np.minimum(times, ends[:, None]) @ weight
        lived = np.where(np.isfinite(ends), lived.clip(0, person_time), person_time)
        events = np.cumsum(self.events.rows)[closings].round()
        return {
            "end": ends,
            "events": np.diff(events, prepend=0),
            "person_time": np.diff(lived, prepend=0),
        }


def _if_known(estimate: Array, sampling_error: Array, doubt: Array) -> tuple[Array, Array]:
    """The estimate, which is NaN if in too much doubt, and its error with the doubt added.

    A doubt of half the sampling error widens an interval by only 12%, so little is lost by it.
    """
    is_known = doubt <= (sampling_error / 2).clip(SMALL_DOUBT, MAX_DOUBT)
    return np.where(is_known, estimate, np.nan), np.hypot(sampling_error, doubt)


def from_here(counts: Array) -> Array:
    """The total of each bin and those after it."""
    return np.cumsum(counts[::-1])[::-1]
