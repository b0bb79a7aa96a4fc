"""What the sites are asked so that all of them encode a formula alike."""

from dataclasses import dataclass

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.host import COHORT_BYTES, Workload
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import summed
from fedspan.core.rows import Design, Prepared, Variable
from fedspan.core.types import Array
from fedspan.data.formula.encoding import FormulaEncoder
from fedspan.data.formula.grammar import Factor


@dataclass(frozen=True)
class FormulaSurvey(Workload):
    """Measures a formula's columns, or with `splines` the splines' arguments, prepared as "X".

    "y" is the outcome, where the formula computes one.
    """

    encoder: FormulaEncoder
    splines: bool = False

    @property
    def unplaced(self) -> list[Factor]:
        """The splines that still need knots."""
        splines = (f for f in self.encoder.formula.factors if f.kind in ("ns", "bs"))
        return [f for f in splines if f.knots is None or f.boundary is None]

    @property
    def cohort_bytes(self) -> int:
        return COHORT_BYTES if self.splines else self.encoder.cohort_bytes

    def prepare(self, cohort: Cohort) -> dict[str, Prepared]:
        encoder, describe = self.encoder, cohort.describe_row
        if self.splines:
            where = cohort.describe_site()
            arguments = encoder.arguments(self.unplaced, cohort.rows["X"], describe, where)
            return {"X": Design(arguments, [factor.label for factor in self.unplaced])}
        rows = encoder.prepare(cohort)
        if self._with_outcome:
            outcome = encoder.outcome(cohort.rows["y"], describe).to_numpy(float)
            rows["y"] = Variable(outcome, "the outcome")
        return rows

    def moments(self, federation: Federation, near: Array) -> tuple[Array, Array]:
        """The pooled means and deviations of X and then y. `near` guesses the means."""
        federation.prepare(self)
        total = federation.sum(self.measure_terms, near=near)
        shifts, scales = moments_from_sums(total["deviations"], total["squares"], federation.n_rows)
        return near + shifts, scales

    @site_step("FormulaSurvey.measure_terms", sends=summed("deviations", "squares"))
    def measure_terms(self, cohort: Cohort, near: Array) -> Reply:
        """The sum and the sum of squares of each column that the formula computes."""
        columns = [cohort.rows["X"], *([cohort.rows["y"]] if self._with_outcome else [])]
        deviations = np.column_stack(columns) - near
        squares = np.einsum("ij,ij->j", deviations, deviations)
        return Reply(send={"deviations": deviations.sum(axis=0), "squares": squares})

    @property
    def _with_outcome(self) -> bool:
        return self.encoder.formula.computes_outcome and not self.splines


def moments_from_sums(deviations: Array, squares: Array, rows: int) -> tuple[Array, Array]:
    """From sums about some point: how far the means are from it, and the standard deviations."""
    shifts = deviations / rows
    variances = squares / rows - shifts**2
    return shifts, np.sqrt(np.where(variances > 1e-14 * shifts**2, variances, 0))
