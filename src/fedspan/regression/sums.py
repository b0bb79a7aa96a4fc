"""What the sites send for a regression: once at the start, and then in each round."""

from dataclasses import dataclass

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.host import Workload
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import Sends, Sum, summed
from fedspan.core.types import Array, Arrays
from fedspan.regression.alone import fit_alone
from fedspan.regression.model import Model
from fedspan.regression.rows import Rows, cluster_totals

#: Stands before the name of each sum that only this model has.
_OWN = "model/"
_ALWAYS = summed("log_likelihood", "score", "information") | {
    f"{_OWN}*": Sum("the model's own, such as its events or Pearson's statistic")
}
START_SENDS = _ALWAYS | summed(
    "rows", "weight", "sites", "mass", "own score", "own information", "deviations", "squares"
)
_TERMS_SENDS = _ALWAYS | summed("expected information", "meat", "clusters")
#: A site's own fit is pulled toward no effect as by this many rows, which keeps it finite.
PRIOR_ROWS = 2.0


@dataclass(frozen=True)
class LikelihoodSums(Workload):
    """The steps of a regression. `errors` is "classical", "robust" or "cluster"."""

    model: Model
    errors: str = "classical"

    threaded = True

    def evaluate(self, federation: Federation, theta: Array, final: bool) -> Arrays:
        """One exchange: the pooled `terms`."""
        return unlabelled(ask_all(federation, self.terms, theta=theta, final=final).total)

    @site_step("regression.start", sends=START_SENDS)
    def start(self, cohort: Cohort, theta: Array, own_fit: Array, moments: Array) -> Reply:
        """Counts, the columns' sums, and the likelihood's derivatives at 0 and at its own fit."""
        rows = Rows(cohort)
        sums = self.model.first_sums(rows, theta) | counts(rows)
        if own_fit:
            # With Hⱼ and gⱼ at its own bⱼ, the pooled start is (ΣHⱼ)⁻¹ Σ(Hⱼbⱼ + gⱼ).
            own = fit_alone(self.model, Rows(cohort, by_site=True), theta, PRIOR_ROWS, 1e-4)
            information = own.terms.information()
            score = own.terms.score() + np.vecdot(information, (own.theta - theta)[:, None])
            sums |= {"own score": score.sum(axis=0), "own information": information.sum(axis=0)}
        if moments:
            sums |= {"deviations": rows.X.sum(axis=0), "squares": np.vecdot(rows.X.T, rows.X.T)}
        return Reply(send=labelled(sums, START_SENDS))

    @site_step("regression.terms", sends=_TERMS_SENDS)
    def terms(self, cohort: Cohort, theta: Array, final: Array) -> Reply:
        """The likelihood's derivatives at the shared point, and the sums for errors and tests."""
        rows = Rows(cohort)
        terms = self.model.terms(rows, theta)
        sums = terms.derivatives()
        if final:
            sums |= terms.statistics()
            if (expected := terms.expected()) is not terms:
                sums["expected information"] = expected.information()
            if self.errors != "classical":
                scores = expected.scores()
                if self.errors == "cluster":
                    scores = cluster_totals(rows.clusters(), scores)
                    sums["clusters"] = rows.count_clusters()
                sums["meat"] = scores.T @ scores
        return Reply(send=labelled(sums, _TERMS_SENDS))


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
