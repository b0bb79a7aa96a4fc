"""Cox's partial likelihood with Efron's ties, and its derivatives, for a cohort.

With rᵢ = wᵢ exp(ηᵢ), and Sₑ and x̄ₑ the total and the mean of x under r in event e's risk set:

    ℓ = Σₑ wₑ ηₑ − w̄ₑ log Sₑ,    U = Σₑ wₑ xₑ − w̄ₑ x̄ₑ,    I = Σₑ w̄ₑ Var(x in the risk set)

w̄ is the mean weight of the events tied with e. A risk set lies within a site, so all are sums.
"""

from functools import cached_property

import numpy as np

from fedspan.algorithms.survival.risk_sets import RiskSets
from fedspan.core.cohort import Cohort
from fedspan.core.types import Array

#: A wild trial step then gives a poor likelihood, and no underflow.
LOWEST_PREDICTOR = -300.0


def within_sites(cohort: Cohort, name: str) -> Array:
    """Codes for the rows of one site that share a prepared code; for the site if it has none."""
    sites = cohort.site_numbers
    if name not in cohort.rows:
        return sites
    return np.asarray(sites * (int(cohort.rows[name].max()) + 1) + cohort.rows[name])


class PartialLikelihood:
    """A cohort's partial likelihood at the coefficients x, or at one row of them for each site.

    The rows are "X", "y" (1 for an event), "time", "weight" and "offset", and may have a
    "start" and a "stratum".
    """

    def __init__(self, cohort: Cohort, x: Array) -> None:
        rows = cohort.rows
        self.sets = sets = cohort.cached("risk sets", lambda: _risk_sets(cohort))
        self.X, self.weight = rows["X"], rows["weight"]
        predictor = (self.X @ x if x.ndim == 1 else cohort.matmul(self.X, x)) + rows["offset"]
        highest = cohort.spread(np.maximum.reduceat(predictor, cohort.offsets[:-1]))
        self.predictor = np.maximum(predictor - highest, LOWEST_PREDICTOR)
        self.risk = self.weight * np.exp(self.predictor)
        self._tied = sets.tied(np.ones(cohort.n_rows))
        self.event_weight = sets.tied(self.weight) / self._tied
        # With late entries a total is a difference, which may round below the event's own risk.
        own = (1 - sets.fraction) * sets.tied(self.risk)
        self.total_risk = np.maximum(sets.totals(self.risk[:, None])[:, 0], own)
        self.hazard = self.event_weight / self.total_risk

    @property
    def terms(self) -> Array:
        """Each event's term of the log partial likelihood."""
        own = (self.weight * self.predictor)[self.sets.events]
        return np.asarray(own - self.event_weight * np.log(self.total_risk))

    @cached_property
    def means(self) -> Array:
        """(events, columns): the risk-weighted mean of x in each event's risk set."""
        return np.asarray(self.sets.totals(self.risk[:, None] * self.X) / self.total_risk[:, None])

    @cached_property
    def schoenfeld(self) -> Array:
        """(events, columns): each event's term of the score."""
        events = self.sets.events
        return np.asarray(
            self.weight[events, None] * self.X[events] - self.event_weight[:, None] * self.means
        )

    def expected(self, factor: Array | float = 1.0) -> Array:
        """Each row's expected events, with each event's share multiplied by its factor."""
        return np.asarray(self.risk * self.sets.exposures((factor * self.hazard)[:, None])[:, 0])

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
        residuals = self.risk[:, None] * sets.exposures(self.hazard[:, None] * self.means)
        residuals -= self.expected()[:, None] * self.X
        average = (sets.ties @ self.means)[sets.slot] / self._tied[:, None]
        residuals[sets.events] += self.weight[sets.events, None] * (self.X[sets.events] - average)
        return np.asarray(residuals)


def _risk_sets(cohort: Cohort) -> RiskSets:
    rows = cohort.rows
    event = (rows["y"] > 0) & (rows["weight"] > 0)
    return RiskSets.of(within_sites(cohort, "stratum"), rows.get("start"), rows["time"], event)
