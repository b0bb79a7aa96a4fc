"""Whether the sites' own estimates of an effect differ, from sums.

Each site fits the whole model alone. With its estimate bⱼ and weight wⱼ = 1/variance, over k sites:

    mean = Σwb / Σw,    Cochran's Q = Σw(b − mean)²,    I² = 1 − (k − 1)/Q
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.core.cohort import Cohort
from fedspan.core.host import Workload
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import PerSite, summed
from fedspan.core.types import Array, Arrays
from fedspan.regression.alone import fit_alone, invert
from fedspan.regression.heterogeneity import Heterogeneity
from fedspan.regression.inference import cluster_factor
from fedspan.regression.model import Model, Terms
from fedspan.regression.newton import Solution
from fedspan.regression.rows import Rows, cluster_totals

#: A variance from fewer degrees of freedom is often so small that its site would outweigh all.
MIN_FREEDOM = 10


def compare_sites(
    solution: Solution, places: Sequence[int], fits: "type[SiteFits] | None" = None
) -> dict[str, Any]:
    """One exchange: the fields of a `Fit` on each site's own estimates of these coefficients."""
    problem, theta = solution.problem, solution.theta
    names = tuple(problem.reader.layout.names[place] for place in places)
    contrasts = problem.reader.in_own_units(np.eye(len(theta)))[list(places)]
    if directions := solution.directions:
        # Far along a flat direction, a site could not tell what its own rows determine.
        determined = directions.vectors[:, ~directions.flat]
        theta = determined @ directions.coordinates[~directions.flat] @ theta
    step = (fits or SiteFits)(problem.model, problem.errors, names).estimate
    answer = ask_all(problem.federation, step, theta=theta, contrasts=contrasts)
    found = _heterogeneity(answer.total, contrasts @ theta)
    return {"by_site": answer.facts, "heterogeneity": dict(zip(names, found, strict=True))}


@dataclass(frozen=True)
class SiteFits(Workload):
    """Fits the model at each site alone, from the pooled solution, for the coefficients `names`."""

    model: Model
    errors: str
    names: tuple[str, ...]

    threaded = True

    def site_bytes(self, width: int) -> int:
        return 64 * (width * len(self.model.predictors)) ** 2

    @site_step(
        "regression.by_site",
        sends=summed("sites", "weights", "deviations", "squares")
        | {"by_site": PerSite("its own estimate and standard error", group="effects")},
    )
    def estimate(self, cohort: Cohort, theta: Array, contrasts: Array) -> Reply:
        """The chosen coefficients, with their variances, from a fit to this site's rows alone."""
        estimates, variances = self.fit(cohort, theta, contrasts)
        usable = np.isfinite(estimates) & np.isfinite(variances) & (variances > 0)
        weights = np.where(usable, 1 / variances, 0)
        # Deviations from the pooled estimate cost Q no digits.
        deviations = np.where(usable, estimates - contrasts @ theta, 0)
        sums = {
            "sites": usable.sum(axis=0),
            "weights": weights.sum(axis=0),
            "deviations": (weights * deviations).sum(axis=0),
            "squares": (weights * deviations**2).sum(axis=0),
        }
        pairs = np.stack([estimates, np.sqrt(variances)], axis=2).tolist()
        facts = {
            site: {self.names[k]: pairs[j][k] for k in np.flatnonzero(usable[j]).tolist()}
            for j, site in enumerate(cohort.names)
        }
        return Reply(send=sums, facts=facts)

    def fit(self, cohort: Cohort, theta: Array, contrasts: Array) -> tuple[Array, Array]:
        """(sites, contrasts): the estimates, and their variances or NaN where a site has none."""
        rows = Rows(cohort, by_site=True)
        own = fit_alone(self.model, rows, theta)
        terms = own.terms.expected()
        inverse, null_axes = invert(terms.information(), own.least)
        lost = np.linalg.norm(contrasts @ null_axes, axis=2) / np.linalg.norm(contrasts, axis=1)
        rank = len(theta) - np.count_nonzero(null_axes.any(axis=1), axis=1)
        variances = self._variances(rows, terms, inverse @ contrasts.T, contrasts, rank)
        known = (lost < 1e-5) & self.model.can_fit_alone(rows)[:, None]
        return own.theta @ contrasts.T, np.where(known, variances, np.nan)

    def _variances(
        self, rows: Rows, terms: Terms, influence: Array, contrasts: Array, rank: Array
    ) -> Array:
        """Each site's variances, of the pooled fit's kind; robust for clustered by site."""
        model, n_rows = self.model, rows.total((rows.weight > 0).astype(int))
        freedom = n_rows - rank - model.site_parameters
        freedom = np.where(freedom >= MIN_FREEDOM, freedom, np.nan)
        if self.errors == "classical":
            variances: Array = np.vecdot(influence.mT, contrasts)
            if not model.has_dispersion:
                return variances
            factor = terms.statistics()["pearson"] / freedom
        else:
            effects = shared = rows.times(terms.scores(), influence)
            factor = np.where(np.isnan(freedom), np.nan, 1)
            if "cluster" in rows:
                cluster, counts = rows.clusters(), rows.count_clusters()
                shared = cluster_totals(cluster, effects)[cluster]
                counts = np.where(counts > MIN_FREEDOM, counts, np.nan)
                factor = cluster_factor(counts, n_rows, freedom)
            variances = rows.total(shared * effects)
            if not model.small_sample:
                return variances
        # A site that is fitted exactly has only rounding for residuals.
        exact = np.abs(terms.log_likelihood()) <= 1e-20 * rows.total(rows.weight * rows.y**2)
        return np.asarray(variances * np.where(exact, np.nan, factor)[:, None])


def _heterogeneity(total: Arrays, pooled: Array) -> list[Heterogeneity]:
    sums = (total[name].tolist() for name in ("sites", "weights", "deviations", "squares"))
    return [
        Heterogeneity(
            sites=sites,
            mean=centre + deviation / weight if sites else None,
            std_err=weight**-0.5 if sites else None,
            q=max(0.0, squares - deviation**2 / weight) if sites > 1 else 0.0,
        )
        for centre, sites, weight, deviation, squares in zip(pooled.tolist(), *sums, strict=True)
    ]
