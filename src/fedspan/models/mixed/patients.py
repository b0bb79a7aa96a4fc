"""A random intercept for each patient, and none for the site.

It is the sites' own method, with each site's patients in the place of the sites. A patient's effect
is integrated out at their site, and is not kept.
"""

import copy
from dataclasses import dataclass

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.messages import Reply, site_step, steps_of
from fedspan.core.ragged import Ragged
from fedspan.core.types import Array
from fedspan.models.mixed.generalized import GeneralizedMixed
from fedspan.models.mixed.linear import LinearMixed
from fedspan.regression.rows import Rows


def by_patient(cohort: Cohort) -> Cohort:
    """The cohort with each patient as a site. "Z" is what their random intercept multiplies."""
    patient = cohort.cached("patients", Rows(cohort).clusters)
    sizes = np.bincount(patient)
    order = cohort.cached("by patient", lambda: np.lexsort((patient, sizes[patient])))
    view = copy.copy(cohort)
    for of_sites in ("_runs", "row_numbers"):
        vars(view).pop(of_sites, None)
    Ragged.__init__(view, np.sort(sizes))
    rows = {name: cohort.rows[name][order] for name in ("X", "y", "weight", "offset")}
    view.rows = rows | {"Z": np.sqrt(stretch(cohort, patient))[patient[order], None]}
    return view


def stretch(cohort: Cohort, patient: Array) -> Array:
    """By patient, the factor on their variance that weighs them as their "size" says."""
    if "size" not in cohort.rows:
        return np.ones(patient.max(initial=-1) + 1)
    used = cohort.rows["weight"] > 0
    sizes = np.bincount(patient, used).clip(1)
    return np.asarray(np.bincount(patient, cohort.rows["size"] * used) / sizes**2)


@dataclass(frozen=True)
class LinearByPatient(LinearMixed):
    @site_step("LinearByPatient.survey", sends=steps_of(LinearMixed)["survey"].sends)
    def survey(self, cohort: Cohort, spread: Array) -> Reply:
        """The rows and weights, and the columns' products under a few variances."""
        return super().survey(by_patient(cohort), spread)

    @site_step("LinearByPatient.differentiate", sends=steps_of(LinearMixed)["differentiate"].sends)
    def differentiate(self, cohort: Cohort, x: Array, basis: Array, spread: Array) -> Reply:
        """The columns' products under a few variances between patients, and their derivatives."""
        return Reply(send=self._sums(by_patient(cohort), basis, spread))


@dataclass(frozen=True)
class GeneralizedByPatient(GeneralizedMixed):
    @site_step(
        "GeneralizedByPatient.differentiate",
        sends=steps_of(GeneralizedMixed)["differentiate"].sends,
    )
    def differentiate(
        self, cohort: Cohort, x: Array, basis: Array, spread: Array, blur: Array | None = None
    ) -> Reply:
        """The patients' marginal likelihood, its gradient and its Hessian at a few points."""
        return Reply(send=super().differentiate(by_patient(cohort), x, basis, spread, blur).send)
