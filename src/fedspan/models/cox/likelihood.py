"""Cox's partial likelihood with Efron's ties, and its derivatives, for a cohort.

With rᵢ = wᵢ exp(ηᵢ), and Sₑ and x̄ₑ the total and the mean of x under r in event e's risk set:

    ℓ = Σₑ wₑ ηₑ − w̄ₑ log Sₑ,    U = Σₑ wₑ xₑ − w̄ₑ x̄ₑ,    I = Σₑ w̄ₑ Var(x in the risk set)

w̄ is the mean weight of the events tied with e. A risk set lies within a site, so all are sums.

Risks can differ by more than a float holds. And with late entry, a running sum that has once held
a huge risk has lost the small ones. So a site's rows are put in bands of like log risk, each band
is summed by itself, and each event takes its scale from the highest band in its risk set. An
ordinary fit has one band.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, reduce

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.types import Array, Arrays
from fedspan.models.cox.concordance import count_pairs
from fedspan.models.cox.risk_sets import RiskSets
from fedspan.regression.model import Terms
from fedspan.regression.rows import Rows

#: The range of log risks that are added at one scale.
BAND_WIDTH = 16.0


class PartialLikelihood(Terms):
    """The partial likelihood of the events in these risk sets.

    `trend` gives g(t) at the rows that have an event, for the test of proportional hazards.
    """

    def __init__(
        self, rows: Rows, theta: Array, sets: RiskSets, trend: Callable[[Array], Array]
    ) -> None:
        cohort, self._rows, self.sets, self._trend = rows.cohort, rows, sets, trend
        self.X, self.weight = rows.X, rows.weight
        self.predictor = rows.times(rows.X, theta) + rows.offset
        self._band, self._ceilings = _bands(cohort, self.predictor, self.weight > 0)
        site = cohort.site_numbers
        self._event_site = site[sets.events]
        #: Each row's risk, in units of the highest in its band.
        excess = self.predictor - self._ceilings[self._band, site]
        self._risk = self.weight * np.exp(np.minimum(excess, 0))
        highest = self._band[sets.events]
        for band in reversed(range(len(self._ceilings) - 1)):
            members = (self._band == band) & (self.weight > 0)
            highest[(sets.totals(1.0 * members[:, None])[:, 0] > 0) & (highest > band)] = band
        #: The logarithm of the unit in which each event's risk set is summed.
        self._scale = self._ceilings[highest, self._event_site]
        self.event_weight = sets.tied_means(self.weight)
        self._total_risk = self._risk_totals(np.ones((cohort.n_rows, 1)))[:, 0]
        self._hazard = self.event_weight / self._total_risk
        #: (events, columns): the risk-weighted mean of x in each risk set.
        self._means = self._risk_totals(self.X)
        self._means /= self._total_risk[:, None]

    def log_likelihood(self) -> Array:
        events = self.sets.events
        # Tied events share a scale, so it cancels although their weights differ.
        own = self.weight[events] * (self.predictor[events] - self._scale)
        return self._total(own - self.event_weight * np.log(self._total_risk))

    def score(self, factor: Array | None = None) -> Array:
        """Xᵀ(observed − expected events), with each event's term multiplied by any factor."""
        observed = self.weight[self.sets.events] * (1 if factor is None else factor)
        return self._rows.cross(self.X, self._by_row(observed) - self._expected_events(factor))

    def information(self, factor: Array | None = None) -> Array:
        """The information matrix, with each event's term multiplied by any factor."""
        rows, weights = self._rows, self.event_weight * (1 if factor is None else factor)
        squares = rows.gram(self.X, self._expected_events(factor))
        if rows.by_site:
            return np.asarray(squares - rows.gram(*map(self._by_row, (self._means, weights))))
        return np.asarray(squares - rows.gram(self._means, weights))

    def mass(self) -> Array:
        return self._total(self.event_weight)

    def statistics(self) -> Arrays:
        """Concordant pairs, and the derivatives weighted by g(t) (Grambsch and Therneau 1994)."""
        trend = self._trend(self.sets.events)
        return {
            "trend_score": self.score(trend),
            "trend_cross": self.information(trend),
            "trend_information": self.information(trend**2),
            "pairs": count_pairs(self.sets, self.predictor, self.weight),
        }

    def scores(self) -> Array:
        """The score residuals of Lin and Wei (1989)."""
        sets = self.sets
        residuals = self._risk_exposures(self._hazard[:, None] * self._means)
        residuals -= self._expected_events()[:, None] * self.X
        average = sets.tied_means(self._by_row(self._means))
        residuals[sets.events] += self.weight[sets.events, None] * (self.X[sets.events] - average)
        return np.asarray(residuals)

    def jumps(self) -> tuple[Array, Array]:
        """At each event: the step of the baseline's cumulative hazard, and the risk set's mean."""
        return self._hazard * np.exp(-self._scale), self._means

    def _expected_events(self, factor: Array | None = None) -> Array:
        """Each row's expected events, with each event's share multiplied by any factor."""
        if factor is None:
            return self._expected
        return self._risk_exposures((factor * self._hazard)[:, None])[:, 0]

    @cached_property
    def _expected(self) -> Array:
        return self._expected_events(np.ones(1))

    def _total(self, per_event: Array) -> Array:
        return self._rows.total(self._by_row(per_event) if self._rows.by_site else per_event)

    def _by_row(self, per_event: Array) -> Array:
        """Each event's values at its row, and 0 at the other rows."""
        values = np.zeros((len(self.X), *per_event.shape[1:]))
        values[self.sets.events] = per_event
        return values

    def _risk_totals(self, per_row: Array) -> Array:
        """(rows, k) → (events, k): the risk-weighted sum over each event's risk set."""
        if len(self._ceilings) == 1:
            return self.sets.totals(self._risk[:, None] * per_row)
        parts = (units * self.sets.totals(risk * per_row) for risk, units in self._by_band())
        return np.asarray(reduce(np.add, parts))

    def _risk_exposures(self, per_event: Array) -> Array:
        """(events, k) → (rows, k): a row's risk, times the sum over the risk sets that hold it."""
        if len(self._ceilings) == 1:
            return np.asarray(self._risk[:, None] * self.sets.exposures(per_event))
        parts = (risk * self.sets.exposures(units * per_event) for risk, units in self._by_band())
        return np.asarray(reduce(np.add, parts))

    def _by_band(self) -> Iterator[tuple[Array, Array]]:
        """For each band: its rows' risks, and its unit in each event's, or 0 if it is not there."""
        for band, ceilings in enumerate(self._ceilings):
            excess = ceilings[self._event_site] - self._scale
            units = np.exp(np.where(excess > 0, -np.inf, excess))
            yield (self._risk * (self._band == band))[:, None], units[:, None]


def _bands(cohort: Cohort, predictor: Array, weighted: Array) -> tuple[Array, Array]:
    """Each row's band, from 0 for the highest risks, and the (bands, sites) highest log risks."""
    band, remaining = np.zeros(cohort.n_rows, np.intp), weighted
    ceilings: list[Array] = []
    while not ceilings or remaining.any():
        band[remaining] = len(ceilings)
        candidates = np.where(remaining, predictor, -np.inf)
        ceilings.append(np.maximum.reduceat(candidates, cohort.offsets[:-1]))
        remaining = remaining & (predictor < cohort.spread(ceilings[-1]) - BAND_WIDTH)
    return band, np.array(ceilings)
