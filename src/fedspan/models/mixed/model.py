"""A mixed model's rows: a generalised linear model's, and the columns whose effect is random."""

from dataclasses import dataclass

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.rows import Design, Prepared
from fedspan.core.types import Array
from fedspan.regression.generalized import GeneralizedLinear
from fedspan.regression.patients import Patients
from fedspan.regression.rows import Rows


@dataclass(frozen=True)
class Mixed(GeneralizedLinear):
    """Its rows also have "Z": ones, and the columns of X at `slopes`.

    The marginal likelihood has solvers of its own. `terms` are those of one site by itself, which
    has no random effects.
    """

    slopes: tuple[int, ...] = ()
    #: If the patients have a random intercept too, or in the place of the sites.
    patients: Patients | None = None

    agreed = ("outcome", "slopes", "patients")
    specials = ("|", "cluster")

    @property
    def random_slopes(self) -> tuple[int, ...]:
        return self.slopes

    def prepare(self, cohort: Cohort, prepared: dict[str, Prepared]) -> dict[str, Prepared]:
        if self.patients and self.quadratic:
            # Only a linear model's sums can be solved for those of the patients of each size.
            prepared = self.patients.prepare(cohort, prepared)
        design = prepared["X"]
        assert isinstance(design, Design)
        Z = np.column_stack([np.ones(cohort.n_rows), design.values[:, list(self.slopes)]])
        names = ["intercept", *(design.names[j] for j in self.slopes)]
        as_read = [0, *(k for k, j in enumerate(self.slopes, 1) if j in design.as_read)]
        return prepared | {"Z": Design(Z, names, as_read=as_read)}

    def at_own_sites(self, rows: Rows, predictors: Array) -> Array:
        effects = rows.cohort.private("effects", np.zeros(len(self.slopes) + 1))
        return np.asarray(predictors + rows.cohort.matmul(rows["Z"], effects)[:, None])
