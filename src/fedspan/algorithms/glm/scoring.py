"""Scoring a fitted GLM at each site."""

from dataclasses import dataclass

import numpy as np

from fedspan.algorithms import validation
from fedspan.algorithms.convex.families import MAX_EXPONENT, Binomial, Family
from fedspan.core.cohort import Cohort
from fedspan.core.folds import Groups, fold_of_rows
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import PerSite
from fedspan.core.types import Array


@dataclass(frozen=True)
class GLMScoring:
    family: Family
    groups: Groups = ()

    @site_step("GLMScoring.apparent", sends=validation.SENDS | {"site_validation": PerSite()})
    def apparent(self, cohort: Cohort, x: Array) -> Reply:
        """The model's summed errors on the rows of the fit, and binned risks."""
        predictor = self.family.predictor(cohort, x)
        if self.family.site_effects:  # a site with one outcome has an infinite effect
            signs = cohort.rows["separation sign"]
            predictor = np.where(signs == 0, predictor, signs * MAX_EXPONENT)
        return self._measure(cohort, predictor)

    @site_step("GLMScoring.left_out", sends=validation.SENDS | {"site_leave_out": PerSite()})
    def left_out(self, cohort: Cohort, points: Array) -> Reply:
        """The summed errors, and binned risks, of a refit that has not seen this site."""
        own = points[fold_of_rows(cohort, self.groups)[cohort.offsets[:-1]]]
        return self._measure(cohort, self.family.predictor(cohort, own))

    def _measure(self, cohort: Cohort, predictor: Array) -> Reply:
        expected, y = self.family.mean(predictor)[:, None], cohort.rows["y"][:, None]
        weights, classes = (
            np.asarray(cohort.rows["given weight"]),
            isinstance(self.family, Binomial),
        )
        sums, own = validation.Predictions(cohort, expected, y, weights, classes).measure(
            cohort.floors
        )
        return Reply(send=sums, facts=dict(zip(cohort.names, own, strict=True)))
