"""The model fitted at each site alone, to compare an effect across the sites."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedspan.algorithms.convex.expansion import LinearExpansion
from fedspan.algorithms.convex.method import OBJECTIVE_ROUNDING
from fedspan.algorithms.glm.design import completions
from fedspan.algorithms.glm.steps import GLMSteps, count_clusters
from fedspan.algorithms.heterogeneity import SENDS, site_estimates
from fedspan.core.cohort import Cohort
from fedspan.core.messages import Reply, site_step
from fedspan.core.types import Array

#: A direction with less than this share of a site's largest curvature at the start is one that
#: its rows do not determine: its columns are collinear there, or separate its outcomes.
UNDETERMINED = 1e-10
MAX_STEPS = 100
#: A variance from fewer degrees of freedom is often so small that its site would outweigh all.
MIN_FREEDOM = 10


@dataclass(frozen=True)
class FitAlone:
    """Fits the GLM at each site alone, by Newton's method from the pooled solution.

    A site moves only in the directions that its own rows determine.
    """

    steps: GLMSteps
    names: tuple[str, ...]

    threaded: ClassVar[bool] = True

    def site_bytes(self, width: int) -> int:
        return 32 * width**2

    @site_step("FitAlone.estimate", sends=SENDS)
    def estimate(self, cohort: Cohort, x: Array, contrasts: Array) -> Reply:
        """The chosen coefficients, with their variances, from a fit to this site's rows alone."""
        fits = np.array([self._fit(own, x, contrasts) for own in completions(cohort)])
        estimates, variances = fits.mean(axis=0)
        if len(fits) > 1:  # Rubin's rules
            variances += (1 + 1 / len(fits)) * fits[:, 0].var(axis=0, ddof=1)
        return site_estimates(cohort, self.names, estimates, variances, contrasts @ x)

    def _fit(self, cohort: Cohort, start: Array, contrasts: Array) -> tuple[Array, Array]:
        family, x = self.steps.family, np.tile(start, (len(cohort), 1))
        near = family.expand(cohort, x)
        least = UNDETERMINED * np.linalg.eigvalsh(near.hessians())[:, -1:]
        for _ in range(MAX_STEPS):
            step = -np.vecdot(_invert(near.hessians(), least)[0], near.gradient[:, None])
            before = near.value
            moving = -np.vecdot(step, near.gradient) > 1e-18 * before
            if not moving.any():
                break
            step[~moving] = 0
            for _ in range(MAX_STEPS):
                near = family.expand(cohort, x + step)
                if not (worse := near.value > before + OBJECTIVE_ROUNDING * (1 + before)).any():
                    break
                step[worse] /= 2
            x += step
            if family.quadratic:
                break

        near = self.steps.expected(near)
        inverse, null_axes = _invert(near.hessians(), least)
        undetermined_share = np.linalg.norm(contrasts @ null_axes, axis=2) / np.linalg.norm(
            contrasts, axis=1
        )
        rank = len(start) - np.count_nonzero(null_axes.any(axis=1), axis=1)
        variances = self._variances(near, inverse @ contrasts.T, contrasts, rank)
        return x @ contrasts.T, np.where(undetermined_share < 1e-5, variances, np.nan)

    def _variances(
        self, near: LinearExpansion, influence: Array, contrasts: Array, rank: Array
    ) -> Array:
        """Each site's variances, of the pooled fit's kind. Robust stands in for by site."""
        steps, cohort = self.steps, near.cohort
        rows = cohort.totals((cohort.rows["weight"] > 0).astype(int))
        freedom = rows - rank - steps.family.site_effects
        freedom = np.where(freedom >= MIN_FREEDOM, freedom, np.nan)
        if steps.errors == "classical":
            variances: Array = np.vecdot(influence.mT, contrasts)
            if not steps.family.has_dispersion:
                return variances
            squares = near.slope**2 / np.maximum(near.curvature, 1e-100)
            factor = cohort.totals(squares) / freedom
        else:
            variances = cohort.totals(cohort.matmul(steps.scores(near), influence) ** 2)
            factor = np.where(np.isnan(freedom), np.nan, 1)
            if steps.clustered:
                clusters = count_clusters(cohort)
                clusters = np.where(clusters > MIN_FREEDOM, clusters, np.nan)
                factor = clusters / (clusters - 1) * (rows - 1) / freedom
        # A site that is fitted exactly has only rounding for residuals.
        exact = near.value <= 1e-20 * cohort.totals(cohort.rows["weight"] * cohort.rows["y"] ** 2)
        return np.asarray(variances * np.where(exact, np.nan, factor)[:, None])


def _invert(hessians: Array, least: Array) -> tuple[Array, Array]:
    """Each site's pseudo-inverse, and as columns the axes that it leaves undetermined."""
    values, axes = np.linalg.eigh(hessians)
    determined = values > least
    inverse = (axes * np.where(determined, 1 / values, 0)[:, None]) @ axes.mT
    return inverse, axes * ~determined[:, None]
