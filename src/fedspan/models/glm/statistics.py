"""What a GLM reports beside its coefficients: its likelihood, dispersion, and site effects."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.algorithms.convex.expansion import LinearExpansion
from fedspan.core.aggregate import Answer
from fedspan.core.cohort import Cohort
from fedspan.core.host import Workload
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import PerSite, summed
from fedspan.core.types import Array, Arrays
from fedspan.models.glm.model import GLM
from fedspan.regression.inference import Errors
from fedspan.regression.newton import Solution
from fedspan.regression.rows import Rows

#: The private array that holds the sign of an infinite site effect, as run folders name it.
SEPARATION_SIGN = "escape"


def glm_statistics(solution: Solution, fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `GLMFit` that its family decides, given those of `inference`."""
    problem, sums = solution.problem, solution.sums
    model, rows, freedom = problem.model, fields["n_obs"], fields["df_resid"]
    assert isinstance(model, GLM)
    deviance = max(0.0, fields["deviance"])
    pearson = float(sums["pearson"]) / freedom if freedom > 0 else None
    dispersion = pearson if model.has_dispersion else 1.0
    own = {"deviance": deviance, "dispersion": dispersion, "pearson_ratio": pearson}

    # As in statsmodels, a Gaussian likelihood takes the variance that maximises it.
    scale = (deviance / rows if model.family == "gaussian" else dispersion) or 1.0
    saturated = float(problem.first["saturated"]) - rows / 2 * np.log(scale)
    if model.family == "gamma" or model.site_effects:
        closing = _conclude(solution, fields, scale)
        saturated = float(closing.total["saturated"])
    likelihood = float(sums.get("likelihood", saturated - deviance / scale / 2))
    parameters = rows - freedom + (model.family == "negbin")
    own["log_likelihood"] = likelihood if dispersion else None
    own["aic"] = 2 * (parameters - likelihood) if dispersion else None

    if model.site_effects:
        average = closing.total["effects"] / closing.total["weight"]
        own |= {
            "baseline": np.array([problem.reader.shift + average]),
            "shift": problem.reader.shift,
            "one_outcome": closing.facts,
            "one_outcome_sites": int(closing.total["one-outcome sites"]),
        }
    if model.family == "negbin":
        information = float(sums["alpha information"][0])
        error = information**-0.5 if model.alpha > 0 and information > 0 else None
        own |= {"negbin_alpha": model.alpha, "negbin_alpha_error": error}
    elif "excess" in sums:
        rates = int(sums["fractions"] > 0)
        score = sums["excess"][rates] / np.sqrt(sums["excess variance"][rates])
        copies = 1.0 if rates else float(problem.first["weight"]) / rows
        own |= {"overdispersion_score": float(score), "copies": copies}
    return own


def _conclude(solution: Solution, fields: dict[str, Any], scale: float) -> Answer:
    problem, matrices = solution.problem, {}
    model = problem.model
    assert isinstance(model, GLM)
    if model.site_effects:
        reader = problem.reader
        problem.federation.prepare(replace(reader, model=replace(model, within=False)))
        # A site is its own cluster, so clustering gives its effect no standard error.
        if fields.get("cov_type") in ("classical", "robust") and not solution.directions:
            errors, axes = Errors.of(solution, fields["df_resid"]), np.eye(len(solution.theta))
            matrices = {
                "covariance": errors.covariance(axes),
                "bread": errors.root @ errors.root.T,
                "origin": -reader.encoder.centers @ reader.centred(axes),
                "dispersion": errors.inner[0, 0],
            }
    step = Conclusion(model, problem.errors).conclude
    return ask_all(problem.federation, step, theta=solution.theta, scale=scale, **matrices)


@dataclass(frozen=True)
class Conclusion(Workload):
    """The last step of a gamma model, or of one with site effects."""

    model: GLM
    errors: str

    threaded = True

    @site_step(
        "glm.conclude",
        sends=summed("saturated", "effects", "weight", "one-outcome sites")
        | {"one_outcome": PerSite("whether all its rows have one outcome", group="effects")},
    )
    def conclude(self, cohort: Cohort, theta: Array, scale: Array, **matrices: Array) -> Reply:
        """A constant of the likelihood and, with site effects, its weight and effect × weight."""
        rows, loss = Rows(cohort), self.model.loss
        used = rows.weight > 0
        sums = {"saturated": loss.saturated(rows.y[used], rows.weight[used], float(scale)).sum()}
        if not self.model.site_effects:
            return Reply(send=sums)
        effects = loss.effects(cohort, rows.X @ theta + rows.offset)
        weights, signs = cohort.totals(loss.weights(cohort)), cohort.totals(rows["separation sign"])
        keep = {"effect": effects, SEPARATION_SIGN: np.sign(signs), "weighed": weights > 0}
        if matrices:
            near = self.model.terms(rows, theta).expected().near
            keep["variance"] = np.where(weights > 0, self._variances(near, matrices), 0)
        infinite = {cohort.names[site]: True for site in np.flatnonzero(signs)}
        sums |= {"effects": weights @ effects, "weight": weights.sum()}
        return Reply(send=sums | {"one-outcome sites": len(infinite)}, keep=keep, facts=infinite)

    def _variances(self, near: LinearExpansion, matrices: Arrays) -> Array:
        """The variance of each site's effect: its mean residual less its mean row's prediction.

        The rows are measured from the pooled centre, and `origin` is where the columns are zero.
        """
        cohort = near.cohort
        total = np.maximum(cohort.totals(near.curvature), 1e-100)
        means = near.site_means - matrices["origin"]
        inherited = np.vecdot(means @ matrices["covariance"], means)
        if self.errors == "classical":
            return np.asarray(matrices["dispersion"] / total + inherited)
        squares = near.slope**2
        overlap = np.vecdot(means @ matrices["bread"], cohort.cross(near.design, squares))
        return np.asarray(cohort.totals(squares) / total**2 - 2 * overlap / total + inherited)
