"""The risk by each time that all the rows would have under each arm, from their own baselines.

    μₐ(t) = Σ wᵢ [1 − exp(−Hᵢ(t) exp ηᵢ(a))] / Σ wᵢ

Its variance has a part from the coefficients, by the delta method, and an independent one from the
baselines H: the sum of the squares of each row's influence on them.
"""

from dataclasses import dataclass, replace

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.algorithms.summaries.blurring import Blur, blur_request
from fedspan.core.cohort import Cohort
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import Counts, summed
from fedspan.core.types import Array
from fedspan.models.cox.fit import CoxFit
from fedspan.models.cox.model import is_by
from fedspan.models.cox.risks import OwnBaselines
from fedspan.regression.effects.standardised import delta_covariance
from fedspan.regression.newton import Solution
from fedspan.regression.rows import Rows, cluster_totals


@dataclass(frozen=True)
class ArmRisks(OwnBaselines):
    """Sums the risks, in the exchange in which the sites keep their baselines."""

    errors: str

    def with_risks(self, solution: Solution, fit: CoxFit) -> CoxFit:
        reader, federation = solution.problem.reader, solution.problem.federation
        encoder, names = reader.encoder, reader.encoder.feature_names
        basis = np.eye(reader.width) if reader.basis is None else reader.basis
        values = np.array([[own.get(name, 0.0) for name in names] for own in fit.effect["columns"]])
        message = {"theta": solution.theta, "basis": basis, "arms": values / encoder.scales @ basis}
        total = ask_all(federation, self.sum_risks, **message, **blur_request(federation)).total
        enough = (total["events"] >= federation.floors.level_count).all(axis=0)
        whole = np.tile(np.where(enough, total["weight"], np.nan), len(values))
        known = ~np.isnan(whole)
        gradients = np.where(known[:, None], total["gradients"] / whole[:, None], 1)
        change = reader.in_own_units(np.eye(reader.width))
        covariance = delta_covariance(fit, gradients, change)
        return replace(
            fit,
            effect=fit.effect | {"measure": "risk", "times": list(self.times)},
            standardised=(total["risks"] / whole).reshape(len(values), -1),
            standardised_covariance=covariance + total["squares"] / np.outer(whole, whole),
        )

    @site_step(
        "cox.standardise",
        sends=summed("weight", "risks", "gradients", "squares")
        | {"events": Counts("each arm's events by each time, blurred and capped")},
    )
    def sum_risks(
        self, cohort: Cohort, theta: Array, basis: Array, arms: Array, blur: Array | None = None
    ) -> Reply:
        """The summed risks under each treatment, with their derivatives. It keeps its baseline."""
        rows, times = Rows(cohort), np.array(self.times)
        likelihood, arm = self.model.partial_likelihood(rows, theta), rows["cells 0"]
        (jumps, means), events = likelihood.jumps(), likelihood.sets.events
        # (rows, times): each event's step of the baseline, and each row's influence on that.
        steps, happened = np.zeros((cohort.n_rows, len(times))), is_by(rows["time"][events], times)
        steps[events] = jumps[:, None] * happened
        shares = steps[events] / likelihood.event_weight[:, None]
        influence = -likelihood.sets.exposures(jumps[:, None] * shares)
        influence *= np.exp(likelihood.predictor)[:, None]
        influence[events] += shares
        influence *= rows.weight[:, None]
        at_risk = np.zeros_like(rows.X)
        at_risk[events] = means

        # A site whose follow-up ends before a time has no part in the average.
        followed = cohort.totals(rows.weight[:, None] * is_by(times, rows["time"]).T) > 0
        weight = rows.weight[:, None] * cohort.spread(followed)
        baseline = cohort.spread(cohort.totals(steps))
        risks, gradients, parts = [], [], []
        for own in arms:
            X = rows.X + own - arms[arm]
            relative = np.exp(X @ theta + rows.offset)[:, None]
            risks.append((weight * -np.expm1(-baseline * relative)).sum(axis=0))
            slopes = weight * relative * np.exp(-baseline * relative)
            by_baseline = cohort.spread(cohort.totals(slopes))
            gradients.append((slopes * baseline).T @ X - (by_baseline * steps).T @ at_risk)
            parts.append(by_baseline * influence)
        each = np.hstack(parts)
        each = cluster_totals(rows.clusters(), each) if self.errors == "cluster" else each
        counted = np.eye(len(arms), dtype=int)[arm].T @ ((steps > 0) & (weight > 0))
        if noise := Blur.of(cohort, blur):
            # Exact counts could be subtracted from a curve's, and need only show that the floor is
            # reached. The cap leaves room for the noise of sites that have no events.
            least = [noise.at_most(f"events by {t}", counted[:, k]) for k, t in enumerate(times)]
            counted = np.column_stack(least).clip(max=2 * noise.floor)
        sums = {
            "events": counted,
            "weight": weight.sum(axis=0),
            "risks": np.concatenate(risks),
            "gradients": np.vstack(gradients),
            "squares": each.T @ each,
        }
        return Reply(send=sums, keep=self.keep(cohort, theta, basis).keep)
