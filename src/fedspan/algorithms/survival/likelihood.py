"""Cox's partial likelihood with Efron's ties, and its derivatives, for a cohort.

With rᵢ = wᵢ exp(ηᵢ), and Sₑ and x̄ₑ the total and the mean of x under r in event e's risk set:

    ℓ = Σₑ wₑ ηₑ − w̄ₑ log Sₑ,    U = Σₑ wₑ xₑ − w̄ₑ x̄ₑ,    I = Σₑ w̄ₑ Var(x in the risk set)

w̄ is the mean weight of the events tied with e. A risk set lies within a site, so all are sums.

Risks can differ by more than a float holds. And with late entry, a running sum that has once held
a huge risk has lost the small ones. So a site's rows are put in bands of like log risk, each band
is summed by itself, and each event takes its scale from the highest band in its risk set. An
ordinary fit has one band.
"""

from collections.abc import Iterator
from functools import cached_property, reduce

import numpy as np

from fedspan.algorithms.survival.risk_sets import RiskSets
from fedspan.core.cohort import Cohort
from fedspan.core.types import Array

#: The range of log risks that are added at one scale.
BAND_WIDTH = 16.0


def within_sites(cohort: Cohort, name: str) -> Array:
    """Codes for the rows of one site that share a prepared code; for the site if it has none."""
    sites = cohort.site_numbers
    if name not in cohort.rows:
        return sites
    return np.asarray(sites * (int(cohort.rows[name].max(initial=0)) + 1) + cohort.rows[name])


def clusters(cohort: Cohort) -> Array:
    """Each row's cluster, numbered from 0. Without a column of clusters, it is the row's site."""
    return np.asarray(np.unique(within_sites(cohort, "cluster"), return_inverse=True)[1])


def cluster_totals(cluster: Array, per_row: Array) -> Array:
    """(rows, k) → (clusters, k): the sum over each cluster's rows."""
    totals = np.zeros((cluster.max(initial=-1) + 1, per_row.shape[1]))
    np.add.at(totals, cluster, per_row)
    return totals


class PartialLikelihood:
    """A cohort's partial likelihood at the coefficients x, or at one row of them for each site.

    The rows are "X", "y" (1 for an event), "time", "weight" and "offset", and may have a
    "start" and a "stratum".
    """

    def __init__(self, cohort: Cohort, x: Array) -> None:
        rows = cohort.rows
        self.sets = sets = cohort.cached("risk sets", lambda: _risk_sets(cohort))
        self.X, self.weight = rows["X"], rows["weight"]
        self.predictor = self.X @ x if x.ndim == 1 else cohort.matmul(self.X, x)
        self.predictor += rows["offset"]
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
        self._tied = sets.tied(np.ones(cohort.n_rows))
        self.event_weight = sets.tied(self.weight) / self._tied
        self._total_risk = self._risk_totals(np.ones((cohort.n_rows, 1)))[:, 0]
        self._hazard = self.event_weight / self._total_risk

    @property
    def terms(self) -> Array:
        """Each event's term of the log partial likelihood."""
        events = self.sets.events
        # Tied events share a scale, so it cancels although their weights differ.
        own = self.weight[events] * (self.predictor[events] - self._scale)
        return np.asarray(own - self.event_weight * np.log(self._total_risk))

    @cached_property
    def means(self) -> Array:
        """(events, columns): the risk-weighted mean of x in each event's risk set."""
        return np.asarray(self._risk_totals(self.X) / self._total_risk[:, None])

    @cached_property
    def schoenfeld(self) -> Array:
        """(events, columns): each event's term of the score."""
        events = self.sets.events
        return np.asarray(
            self.weight[events, None] * self.X[events] - self.event_weight[:, None] * self.means
        )

    def expected(self, factor: Array | float = 1.0) -> Array:
        """Each row's expected events, with each event's share multiplied by its factor."""
        return self._risk_exposures((factor * self._hazard)[:, None])[:, 0]

    def information(self, factor: Array | float = 1.0) -> Array:
        """The information matrix, with each event's term multiplied by its factor."""
        squares = (self.X.T * self.expected(factor)) @ self.X
        return np.asarray(squares - (self.means.T * (factor * self.event_weight)) @ self.means)

    def by_site(self, cohort: Cohort) -> tuple[Array, Array, Array]:
        """Each site's own log-likelihood, score and information."""
        events, (rows, width) = self.sets.events, self.X.shape
        terms, means = np.zeros((rows, width + 1)), np.zeros((rows, width))
        terms[events] = np.column_stack([self.terms, self.schoenfeld])
        means[events] = np.sqrt(self.event_weight)[:, None] * self.means
        squares, totals = (
            cohort.cross(self.X, self.expected()[:, None] * self.X),
            cohort.totals(terms),
        )
        return totals[:, 0], totals[:, 1:], squares - cohort.cross(means, means)

    def score_residuals(self) -> Array:
        """(rows, columns): each row's part in the score, for a sandwich (Lin and Wei 1989)."""
        sets = self.sets
        residuals = self._risk_exposures(self._hazard[:, None] * self.means)
        residuals -= self.expected()[:, None] * self.X
        average = (sets.ties @ self.means)[sets.slot] / self._tied[:, None]
        residuals[sets.events] += self.weight[sets.events, None] * (self.X[sets.events] - average)
        return np.asarray(residuals)

    def _risk_totals(self, per_row: Array) -> Array:
        """(rows, k) → (events, k): the risk-weighted sum over each event's risk set."""
        parts = (units * self.sets.totals(risk * per_row) for risk, units in self._by_band())
        return np.asarray(reduce(np.add, parts))

    def _risk_exposures(self, per_event: Array) -> Array:
        """(events, k) → (rows, k): a row's risk, times the sum over the risk sets that hold it."""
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


def _risk_sets(cohort: Cohort) -> RiskSets:
    rows = cohort.rows
    event = (rows["y"] > 0) & (rows["weight"] > 0)
    return RiskSets.of(within_sites(cohort, "stratum"), rows.get("start"), rows["time"], event)
