"""One group's curve, worked out at the coordinator from its series of times."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedspan.core.types import Array, Arrays
from fedspan.models.cox.curves.product_limit import ProductLimit, ratio
from fedspan.models.cox.curves.series import Series
from fedspan.models.cox.curves.timeline import Timeline

#: An estimate's doubt is the standard deviation that the counts leave it, about the estimate that
#: the pooled rows would give. Above this it is withheld.
MAX_DOUBT = 0.05
#: Nor is a curve given from where its logarithm is in this much doubt, since the estimate that
#: measures the doubt may then be far too low.
MAX_RELATIVE_DOUBT = 0.35
MAX_INTERVALS = 50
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


class GroupCurve:
    """One group's `SERIES`, and the hazards that are worked out from them."""

    def __init__(self, timeline: Timeline, series: Sequence[Series], floor: int) -> None:
        self.timeline, self.floor = timeline, floor
        censorings, self.events, others, self.entries = series
        events, entries = self.events, self.entries
        self.exits = exits = Series(
            censorings.rows + events.rows + others.rows,
            censorings.weight + events.weight + others.weight,
        )
        #: The rows at risk in each bin.
        self.rows = from_here(exits.rows - entries.rows)
        at_risk = from_here(exits.weight - entries.weight)
        # Those who enter inside a bin are at risk for half of it, net of any whom they replace.
        at_risk += timeline.is_wide * (entries.weight - exits.weight + events.weight).clip(0) / 2
        # Blurred counts cannot tell fewer than the floor from none.
        row_weight = exits.weight.sum() / max(exits.rows.sum(), 1) or 1.0
        at_risk = np.maximum(at_risk, row_weight * (floor if floor > 1 else 1e-12))
        hazards = np.array([events.weight, events.weight + others.weight]) / at_risk
        self.limit = ProductLimit(at_risk, *np.where(hazards > 1 - 1e-9, 1, hazards))
        # An error in the number at risk lasts a while, so about half of its effect accumulates.
        unsure = np.sqrt(sum(own.variance() for own in (censorings, others, entries)))
        lasting = np.cumsum(self.limit.hazard * unsure / at_risk) / 2
        self.hazard_variance = events.variance(1 / at_risk) + lasting**2
        self.has_few_events = 0 < round(events.rows.sum()) < floor

    @property
    def closings(self) -> Array:
        """The last bin of each interval of the grid. An estimated one aims at twice the floor."""
        running = np.cumsum(self.events.rows[::-1])
        if self.has_few_events or not running[-1]:
            return np.zeros(0, np.intp)
        least = 2 * self.floor if self.floor > 1 else 1
        aim, reached, found = max(least, running[-1] / MAX_INTERVALS) - 1e-6, 0.0, []
        # They are placed from the end, where an event moves a curve most.
        while (position := int(np.searchsorted(running, reached + aim))) < len(running):
            found.append(len(running) - 2 - position)
            reached = running[position]
        return np.array([*found[:-1][::-1], len(running) - 1])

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
        return Curve(steps, self._intervals(person_time))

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
    """The estimate, which is NaN if in too much doubt, and its error with the doubt added."""
    return np.where(doubt <= MAX_DOUBT, estimate, np.nan), np.hypot(sampling_error, doubt)


def from_here(counts: Array) -> Array:
    """The total of each bin and those after it."""
    return np.cumsum(counts[::-1])[::-1]
