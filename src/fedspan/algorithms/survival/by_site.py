"""Each site's own Cox model, for a test of heterogeneity."""

from dataclasses import dataclass

import numpy as np

from fedspan.algorithms.heterogeneity import SENDS, site_estimates
from fedspan.algorithms.survival.likelihood import PartialLikelihood, cluster_totals, clusters
from fedspan.core.cohort import Cohort
from fedspan.core.messages import Reply, site_step
from fedspan.core.types import Array

MAX_STEPS = 30


@dataclass(frozen=True)
class CoxBySite:
    """Fits the Cox model at each site alone, for the coefficients `names`.

    With `robust`, the errors are a sandwich.
    """

    names: tuple[str, ...]
    robust: bool = False

    @site_step("CoxBySite.fit_alone", sends=SENDS)
    def fit_alone(self, cohort: Cohort, x: Array, places: Array, scales: Array) -> Reply:
        """Some coefficients of the model fitted to the site's own rows, and their weights."""
        events = cohort.totals(cohort.rows["y"] * cohort.rows["weight"])
        own, step = np.tile(x, (len(cohort), 1)), np.zeros((len(cohort), len(x)))
        best = np.full(len(cohort), -np.inf)
        for _ in range(MAX_STEPS):
            likelihood = PartialLikelihood(cohort, own + step)
            value, score, information = likelihood.by_site(cohort)
            inverse, determined = _inverse(information, events)
            better = value >= best - 1e-10 * np.abs(value)
            own, best = own + better[:, None] * step, np.where(better, value, best)
            step = np.where(better[:, None], (inverse @ score[:, :, None])[:, :, 0], step / 2)
            step /= np.maximum(1, np.abs(step).max(axis=1, keepdims=True) / 5)
            if np.abs(step).max(initial=0) < 1e-12:
                break
        variances = np.einsum("jii->ji", inverse)
        if self.robust or "cluster" in cohort.rows:
            variances = _sandwich(cohort, cohort.matmul(likelihood.score_residuals(), inverse))
        # An estimate that is still moving is infinite.
        usable = determined & (np.abs(step) < 1e-4) & (variances < 1e6)
        usable &= (cohort.totals(cohort.rows["y"]) >= cohort.floors.level_count)[:, None]
        estimates = np.where(usable, own, np.nan)[:, places] / scales
        variances = variances[:, places] / scales**2
        return site_estimates(cohort, self.names, estimates, variances, x[places] / scales)


def _inverse(information: Array, events: Array) -> tuple[Array, Array]:
    """Each site's pseudo-inverse, and which of its coefficients the information determines."""
    values, vectors = np.linalg.eigh(information)
    informed = values > 1e-9 * np.maximum(events[:, None], values[:, -1:])
    inverse = (vectors * np.where(informed, 1 / values, 0)[:, None]) @ vectors.mT
    return inverse, (vectors**2 * ~informed[:, None]).sum(axis=2) < 1e-8


def _sandwich(cohort: Cohort, influence: Array) -> Array:
    """(sites, columns): the sum of squares of each cluster's influence on its site's estimates."""
    if "cluster" not in cohort.rows:
        return cohort.totals(influence**2)
    cluster = clusters(cohort)
    shared = cluster_totals(cluster, influence)[cluster]
    return cohort.totals(shared * influence)
