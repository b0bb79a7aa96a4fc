"""One group's curve, worked out at the coordinator from its smooth series and its grid's sums."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedspan.core.types import Array, Arrays
from fedspan.models.cox.curves import grid
from fedspan.models.cox.curves.follow_up import ANY_EVENTS, ENTRIES, EVENTS, EXITS, SERIES
from fedspan.models.cox.curves.product_limit import ProductLimit, ratio
from fedspan.models.cox.curves.timeline import Smooth, Timeline

#: An estimate's doubt is the standard deviation that the sums leave it, about the estimate that
#: the pooled rows would give. Up to the first it is always given, and above the second never.
SMALL_DOUBT, MAX_DOUBT = 0.01, 0.02


@dataclass(frozen=True)
class Curve:
    """One group's curve. NaN stands for what is withheld."""

    #: At each "time" where it changes: the rows "at_risk" after it, its "events" and "exits",
    #: "survival" and "incidence", and the errors of their logarithms.
    steps: Arrays
    #: The grid: each interval's "end", "events" and "person_time".
    intervals: Arrays


@dataclass(frozen=True, eq=False)
class Series:
    """A series' rows and their weight by bin: those counted, and the smooth rest."""

    counted_rows: Array
    counted_weight: Array
    smooth_rows: Smooth
    smooth_weight: Smooth
    #: Σw²/Σw, which is the weight of a row for the purpose of a variance.
    row_weight: float

    @property
    def rows(self) -> Array:
        return np.asarray(self.counted_rows + self.smooth_rows.counts)

    @property
    def weight(self) -> Array:
        return np.asarray(self.counted_weight + self.smooth_weight.counts)


class GroupCurve:
    """One group's series, and the hazards that are worked out from them."""

    def __init__(self, timeline: Timeline, series: Mapping[int, Series], floor: int) -> None:
        self.timeline, self.series, self.floor = timeline, series, floor
        exits, entries, bins = series[EXITS], series.get(ENTRIES), len(timeline.ends)
        #: The rows at risk in each bin, and their weight with its variance.
        self.rows, self.at_risk = _from_here(exits.rows), _from_here(exits.weight)
        self.at_risk_variance = exits.row_weight * exits.smooth_weight.variance()
        if entries is not None:
            self.rows -= _from_here(entries.rows)
            self.at_risk -= _from_here(entries.weight)
            # Those who enter inside a bin are at risk for half of it, net of any whom they replace.
            arrivals = entries.weight - exits.weight + series[EVENTS].weight
            self.at_risk += timeline.is_wide * arrivals.clip(0) / 2
            self.at_risk_variance += entries.row_weight * entries.smooth_weight.variance()
        #: The weight at risk as an event sees it. A smooth curve may fall below the event's own.
        least = exits.row_weight * np.where(self.rows > 1 - 1e-9, 1e-12, 0.5)
        self.divisor = np.maximum(self.at_risk, least)
        #: By series of events: a mask of the bins that end its grid's intervals.
        self.grids = np.zeros((len(SERIES), bins), bool)
        self.hazards = {EVENTS: np.zeros(bins)}
        self.hazard_variance = np.zeros(bins)
        self.intervals = {name: np.zeros(0) for name in ("end", "events", "person_time")}
        self.has_few_events = 0 < round(series[EVENTS].rows.sum()) < floor
        for kind in sorted(series.keys() & {EVENTS, ANY_EVENTS}):
            if round(series[kind].rows.sum()) >= floor and not self.has_few_events:
                doubt = series[kind].smooth_rows.variance().max() ** 0.5
                cuts = grid.place_cuts(timeline.ends, series[kind].rows, doubt, floor)
                self.grids[kind, [*np.searchsorted(timeline.ends, cuts), -1]] = True

    def read_intervals(self, sums: Array) -> None:
        """Take the (3, intervals) events, hazards and person-time on the group's grids."""
        for kind, own in enumerate(split_by_sizes(sums, self.grids.sum(axis=1))):
            if not own.size:
                continue
            closing = np.flatnonzero(self.grids[kind])
            joined = grid.join_small(own[0], self.floor)
            events, hazards, person_time = (np.bincount(joined, values) for values in own)
            closing = closing[np.diff(joined, append=len(joined)) > 0]
            interval = np.searchsorted(closing, np.arange(len(self.divisor)))
            self.hazards[kind], variance = self._spread(
                self.series[kind], interval, events, hazards
            )
            if kind == EVENTS:
                ends = np.append(self.timeline.ends[closing[:-1]], np.inf)
                self.intervals = {"end": ends, "events": events, "person_time": person_time}
                self.hazard_variance = variance + self._variance_from_at_risk(interval)

    def product_limit(self) -> ProductLimit:
        hazard = self.hazards[EVENTS]
        return ProductLimit(self.divisor, hazard, self.hazards.get(ANY_EVENTS, hazard))

    def curve(self, limit: ProductLimit, variances: Array) -> Curve:
        """The estimates that are known well enough, with errors from `variances` and the doubt."""
        enough = _from_here(self.rows.round() >= self.floor) > 0
        # Once every row has had an event, the curves stay where they are.
        known = (enough | (limit.event_free == 0)) & (not self.has_few_events)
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
        exits, unknown = self.series[EXITS].rows, np.full(len(known), np.nan)
        # One event has a relative error of 1, which a smooth curve's part of one would exceed.
        relative_error = ratio(incidence_error, incidence).clip(max=1)
        steps = {
            "time": self.timeline.steps,
            "at_risk": np.where((remaining > 0) & (remaining < self.floor), unknown, remaining),
            "events": self.series[EVENTS].rows if self.floor == 1 else unknown,
            "exits": exits if self.floor == 1 else unknown,
            "survival": survival,
            "survival_error": np.where(survival > 0, ratio(survival_error, survival), unknown),
            "incidence": incidence,
            "incidence_error": np.where(incidence >= 0, relative_error, unknown),
        }
        changes = (exits > 1e-6) | (np.abs(np.diff(self.rows, append=0)) > 1e-6)
        # The first bin says what holds before any change, and the first with too few left, after.
        kept = (changes & enough) | np.diff(enough, prepend=False)
        kept[0] = True
        return Curve({name: values[kept] for name, values in steps.items()}, self.intervals)

    def _spread(
        self, series: Series, interval: Array, events: Array, hazards: Array
    ) -> tuple[Array, Array]:
        """Each bin's hazard, given the intervals' sums, and the variance of its running total."""
        smooth, variance = series.smooth_weight, np.zeros(len(interval))
        if total := smooth.counts.sum():
            # The intervals' sums are further sums for the smooth curve to meet.
            inside = 1.0 * (interval[:, None] == np.arange(len(hazards)))
            terms, sums = inside / self.divisor[:, None], hazards
            if smooth is series.smooth_rows:
                terms, sums = np.hstack([terms, inside]), np.concatenate([sums, events])
            sums = (sums - series.counted_weight @ terms).clip(0)
            # Each term is scaled to be about 1 where it is not 0.
            counts = smooth.counts + 1e-9 * total
            sizes = (counts @ terms) / (counts @ (terms > 0))
            sums = np.concatenate([smooth.counts @ smooth.terms, sums / sizes])
            smooth = Smooth.of(np.hstack([smooth.terms, terms / sizes]), sums, smooth.counts)
            variance = series.row_weight * smooth.variance(1 / self.divisor)
        # Before its first hundredth of an event, a smooth curve has not begun.
        begun = np.cumsum(smooth.counts) > series.row_weight / 100
        hazard = (series.counted_weight + begun * smooth.counts) / self.divisor
        return np.where(hazard > 1 - 1e-9, 1, hazard), variance

    def _variance_from_at_risk(self, interval: Array) -> Array:
        """What doubt about those at risk adds, if they are off one way throughout an interval."""
        deviation = np.sqrt(np.concatenate([[0], self.at_risk_variance[:-1]]))
        errors = self.hazards[EVENTS] * deviation / self.divisor
        whole = np.bincount(interval, errors)
        within = np.cumsum(errors) - (np.cumsum(whole) - whole)[interval]
        return np.asarray((np.cumsum(whole**2) - whole**2)[interval] + within**2)


def _if_known(estimate: Array, sampling_error: Array, doubt: Array) -> tuple[Array, Array]:
    """The estimate, which is NaN if in too much doubt, and its error with the doubt added.

    A doubt of half the sampling error widens an interval by only 12%, so little is lost by it.
    """
    is_known = doubt <= (sampling_error / 2).clip(SMALL_DOUBT, MAX_DOUBT)
    return np.where(is_known, estimate, np.nan), np.hypot(sampling_error, doubt)


def _from_here(counts: Array) -> Array:
    """The total of each bin and those after it."""
    return np.cumsum(counts[::-1])[::-1]


def split_by_sizes(flat: Array, sizes: Array) -> list[Array]:
    """An array cut along its last axis into parts of these sizes."""
    return np.split(flat, np.cumsum(sizes)[:-1], axis=-1)
