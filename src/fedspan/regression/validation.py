"""Scoring a regression on the rows of the fit, and on sites that a refit leaves out."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fedspan.algorithms import validation
from fedspan.algorithms.summaries.blurring import Blur, blur_request
from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.folds import Groups, fold_of_rows, site_groups, without_each
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import PerSite
from fedspan.core.types import Array, Json
from fedspan.estimators.validation import LEAVE_SITE_OUT
from fedspan.regression.model import Model
from fedspan.regression.newton import Solution
from fedspan.regression.rows import Rows


def validate(
    solution: Solution, kind: str, refit: Callable[[Federation], Array]
) -> dict[str, Json]:
    """The fields of `Validated`. `refit` gives the parameters for the sites that it is handed."""
    problem = solution.problem
    federation, scoring = problem.federation, Scoring(problem.model, problem.errors)
    blur = blur_request(federation)
    answer = federation.ask(scoring.apparent, theta=solution.theta, **blur)
    overall = validation.summarise(answer.total) | {"rows_from": "training"}
    fields = {"validation": overall, "site_validation": answer.facts}
    if kind == LEAVE_SITE_OUT:
        groups = site_groups(federation)
        points = np.array(without_each(federation, groups, refit))
        answer = federation.ask(replace(scoring, groups=groups).left_out, points=points, **blur)
        overall = validation.summarise(answer.total) | {"folds": len(groups)}
        fields |= {"leave_site_out": overall, "site_leave_out": answer.facts}
    return fields


def one_persons_weight(model: Model, rows: Rows, errors: str) -> Array | None:
    """Under classical errors a weight counts people. None if rows are not independent."""
    if errors == "cluster" or "cluster" in rows:
        return None
    if errors == "classical":
        return np.ones(len(rows.y))
    return np.asarray(rows.weight / model.replicates(rows, errors).clip(1e-300))


@dataclass(frozen=True)
class Scoring:
    model: Model
    errors: str
    #: The sites that each refit has left out.
    groups: Groups = ()

    @site_step("regression.apparent", sends=validation.SENDS | {"site_validation": PerSite()})
    def apparent(self, cohort: Cohort, theta: Array, blur: Array | None = None) -> Reply:
        """The model's summed errors on the rows of the fit, and blurred bins of risk."""
        rows = Rows(cohort)
        predictors = self.model.linear_predictors(rows, theta)
        return self._measure(rows, self.model.at_own_sites(rows, predictors), blur)

    @site_step("regression.left_out", sends=validation.SENDS | {"site_leave_out": PerSite()})
    def left_out(self, cohort: Cohort, points: Array, blur: Array | None = None) -> Reply:
        """The summed errors, and blurred bins of risk, of a refit that has not seen this site."""
        rows = Rows(cohort, by_site=True)
        own = points[fold_of_rows(cohort, self.groups)[cohort.offsets[:-1]]]
        return self._measure(rows, self.model.linear_predictors(rows, own), blur)

    def _measure(self, rows: Rows, predictors: Array, blur: Array | None) -> Reply:
        cohort, outcome = rows.cohort, self.model.outcome
        targets = outcome.targets(rows.y)
        expected = self.model.predict(predictors).reshape(targets.shape)
        classes = outcome.kind == "category"
        units = one_persons_weight(self.model, rows, self.errors)
        scored = validation.Predictions(cohort, expected, targets, rows.weight, classes, units)
        sums, own = scored.measure(Blur.of(cohort, blur))
        return Reply(send=sums, facts=dict(zip(cohort.names, own, strict=True)))
