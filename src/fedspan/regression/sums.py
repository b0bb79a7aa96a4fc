"""What the sites send for a regression: once at the start, and then in each round."""

from dataclasses import dataclass

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.host import Workload
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import Sends, Sum, summed
from fedspan.core.types import Array, Arrays
from fedspan.regression import leverage, small_cells
from fedspan.regression.alone import fit_alone
from fedspan.regression.model import Model, Separable, Terms
from fedspan.regression.reader import RowReader
from fedspan.regression.rows import Rows, cluster_totals
from fedspan.regression.tally import TALLY_SENDS, tally

#: Stands before the name of each sum that only this model has.
_OWN = "model/"
_ALWAYS = summed("log_likelihood", "score", "information") | {
    f"{_OWN}*": Sum("the model's own, such as its events or Pearson's statistic")
}
START_SENDS = (
    _ALWAYS
    | summed(
        "rows", "weight", "sites", "mass", "own score", "own information", "deviations", "squares"
    )
    | {
        **small_cells.CELL_SENDS,
        **TALLY_SENDS,
        "products": Sum("with secure sums, those of each two columns"),
    }
)
_TERMS_SENDS = (
    _ALWAYS
    | summed("expected information", "meat", "clusters", "approximate")
    | {"singling": Sum("with secure sums, the columns that single out a row of all sites'")}
)
#: A site's own fit is pulled toward no effect as by this many rows, which keeps it finite.
PRIOR_ROWS = 2.0


@dataclass(frozen=True)
class LikelihoodSums(Workload):
    """The steps of a regression. `errors` is "classical", "robust" or "cluster"."""

    model: Model
    errors: str = "classical"

    threaded = True

    @site_step("regression.start", sends=START_SENDS)
    def start(
        self, cohort: Cohort, theta: Array, own_fit: Array, moments: Array, marks: Array
    ) -> Reply:
        """Counts, the columns' sums, and the likelihood's derivatives at 0 and at its own fit."""
        rows = Rows(cohort)
        sums = self.model.first_sums(rows, theta) | counts(rows) | tally(cohort)
        if own_fit:
            # With Hⱼ and gⱼ at its own bⱼ, the pooled start is (ΣHⱼ)⁻¹ Σ(Hⱼbⱼ + gⱼ).
            alone = Rows(cohort, by_site=True)
            own = fit_alone(self.model, alone, theta, PRIOR_ROWS, 1e-4)
            shown = own.terms
            if small_cells.own_small_cells(cohort).any():
                shown = small_cells.blurred(self.model, shown.outcome_free(), alone, own.theta)
            information = shown.information()
            score = own.terms.score() + np.vecdot(information, (own.theta - theta)[:, None])
            sums |= {"own score": score.sum(axis=0), "own information": information.sum(axis=0)}
        if moments:
            sums |= {"deviations": rows.X.sum(axis=0), "squares": np.vecdot(rows.X.T, rows.X.T)}
        if marks:
            sums["cells"] = small_cells.cell_counts(cohort, int(marks))
        if cohort.secure:
            sums["products"] = leverage.products(rows)
        return Reply(send=labelled(sums, START_SENDS))

    @site_step("regression.terms", sends=_TERMS_SENDS)
    def terms(
        self,
        cohort: Cohort,
        theta: Array,
        final: Array,
        cells: Array | None = None,
        blur: Array | None = None,
        **pooled_design: Array,
    ) -> Reply:
        """The likelihood's derivatives at the shared point, and the sums for errors and tests."""
        rows = Rows(cohort)
        terms = self.model.terms(rows, theta)
        sums = terms.derivatives() | (terms.statistics() if final else {})
        if blur is not None:
            shown = terms if cells is None else terms.outcome_free()
            shown = small_cells.blurred(self.model, shown, rows, theta, float(blur))
            matrices = [name for name, value in sums.items() if np.ndim(value) == 2]
            others = shown.statistics() if len(matrices) > 1 else {}
            sums |= {name: others[name] for name in matrices if name in others}
            sums["information"] = shown.information()
        elif final and (shown := terms.expected()) is not terms:
            sums["expected information"] = shown.information()
        # A cluster that is a whole site hides its people.
        by_person = self.errors == "robust" or "cluster" in rows
        is_modelled = by_person and isinstance(terms, Separable)
        if cells is not None:
            is_inexact = self.model.outcome_in_information and terms.expected() is terms
            sums["approximate"] = np.asarray(int(is_modelled or is_inexact))
        if final and self.errors != "classical":
            sums["meat"] = self._meat(rows, shown, cells if is_modelled else None)
            if self.errors == "cluster":
                sums["clusters"] = rows.count_clusters()
        if pooled_design:
            sums["singling"] = leverage.singling_columns(rows, **pooled_design)
        return Reply(send=labelled(sums, _TERMS_SENDS))

    def _meat(self, rows: Rows, terms: Terms, cells: Array | None) -> Array:
        clusters = rows.clusters() if self.errors == "cluster" else None
        if cells is not None and isinstance(terms, Separable) and "marks" in rows:
            reader, variance = rows.cohort.preparer, 1.0
            if self.model.quadratic and isinstance(reader, RowReader) and reader.encoder.target:
                variance = reader.encoder.target.scale**2
            units = np.arange(len(rows.y)) if clusters is None else clusters
            return small_cells.modelled_meat(rows, terms, units, cells, variance)
        scores = terms.scores() if clusters is None else cluster_totals(clusters, terms.scores())
        return np.asarray(scores.T @ scores)


def counts(rows: Rows) -> Arrays:
    """The rows and the sites that carry weight, and the total weight."""
    return {
        "rows": np.asarray(np.count_nonzero(rows.weight)),
        "sites": np.asarray(np.count_nonzero(rows.cohort.totals(rows.weight))),
        "weight": rows.total(rows.weight),
    }


def labelled(sums: Arrays, sends: Sends) -> Arrays:
    """The sums, with those that the step does not list marked as the model's own."""
    return {name if name in sends else _OWN + name: value for name, value in sums.items()}


def unlabelled(total: Arrays) -> Arrays:
    return {name.removeprefix(_OWN): value for name, value in total.items()}
