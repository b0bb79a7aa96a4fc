"""A solution in the columns' own units: its coefficients, their covariance, and the fit's facts."""

from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from fedspan.algorithms.convex.quadratic import cholesky
from fedspan.core.errors import DataError
from fedspan.core.types import Array
from fedspan.regression.newton import Solution
from fedspan.regression.start import Problem


@dataclass(frozen=True, eq=False)
class Errors:
    """The covariance of θ, as root @ inner @ rootᵀ. The inverse information is root @ rootᵀ."""

    root: Array
    inner: Array

    @classmethod
    def of(cls, solution: Solution, residual_freedom: int) -> Self:
        sums, model, root = solution.sums, solution.problem.model, inverse_root(solution)
        if "meat" not in sums:
            dispersion = sums["pearson"] / residual_freedom if model.has_dispersion else 1.0
            return cls(root, dispersion * np.eye(root.shape[1]))
        inner = root.T @ sums["meat"] @ root
        if "clusters" in sums and model.small_sample:
            rows = solution.problem.first["rows"]
            inner *= cluster_factor(sums["clusters"], rows, np.asarray(residual_freedom))
        return cls(root, inner)

    def covariance(self, change: Array) -> Array:
        """The covariance of change @ θ."""
        return changed_covariance(change @ self.root, self.inner)


def inverse_root(solution: Solution) -> Array:
    """R, where R Rᵀ is the inverse of the information within the directions that are not flat."""
    information = solution.sums.get("expected information", solution.sums["information"])
    if (directions := solution.directions) is None:
        return np.asarray(np.linalg.inv(cholesky(information)).T)
    axes = directions.vectors[:, ~directions.flat]
    return np.asarray(axes @ np.linalg.inv(cholesky(axes.T @ information @ axes)).T)


def cluster_factor(clusters: Array, rows: Array, residual_freedom: Array) -> Array:
    """The small-sample correction of clustered errors, as in R's vcovCL(type = "HC1")."""
    return np.asarray(clusters / (clusters - 1) * (rows - 1) / residual_freedom)


def changed_covariance(change: Array, covariance: Array) -> Array:
    """The covariance of `change @ x`, unless a variance is beyond floating point."""
    with np.errstate(over="ignore", invalid="ignore"):
        changed = change @ covariance @ change.T
    variances, positive = changed.diagonal(), (change != 0) @ (covariance.diagonal() > 0)
    if np.isinf(variances).any() or (positive & (np.abs(variances) < 1e-305)).any():
        raise DataError(
            "a coefficient's variance is too large or too small to compute with: give the outcome "
            "and the columns in units that are nearer in size"
        )
    return np.asarray(changed)


def estimates(problem: Problem, theta: Array) -> dict[str, Any]:
    """The fields of a `Fit` that describe the model and give its coefficients."""
    reader, outcome = problem.reader, problem.model.outcome
    encoder, layout, wording = reader.encoder, reader.layout, problem.model.wording
    centred = reader.centred(theta)
    if encoder.intercept:
        centred[0] += reader.shift
    columns, first = encoder.feature_names, int(encoder.intercept)
    return {
        "wording": asdict(wording),
        "ratio": wording.ratio,
        "schema": encoder.schema,
        "encoder": encoder,
        "predictors": [asdict(predictor) for predictor in layout.predictors],
        "classes": outcome.classes,
        "event": outcome.event,
        "event_guessed": outcome.guessed,
        "coefficients": layout.uncentred(centred, encoder.centers),
        "baseline": layout.at_centre(centred),
        "estimated": layout.spread([j not in problem.collinear for j in range(len(columns))], True),
        "collinear": {
            columns[column]: [columns[other] for other in others if other >= first]
            for column, others in problem.collinear.items()
        },
        "condition_number": problem.condition_number,
        "n_obs": int(problem.first["rows"]),
        "cell_counts": problem.first.get("tally"),
        "empty_sites": problem.federation.empty_sites,
    }


def inference(solution: Solution, obstacle: str | None = None) -> dict[str, Any]:
    """The fields of a `Fit` for a maximum of the likelihood.

    Args:
        obstacle: Why there can be no standard errors, if the solver knows of a reason.
    """
    problem, sums, theta = solution.problem, solution.sums, solution.theta
    model, fields = problem.model, estimates(problem, theta)
    parameters = len(theta) + model.site_parameters * int(problem.first["sites"])
    freedom = fields["n_obs"] - parameters
    clusters = int(sums.get("clusters", fields["n_obs"])) if "meat" in sums else None
    likelihood = float(sums["log_likelihood"])
    fields |= {
        "df_resid": freedom,
        "clusters": clusters,
        "log_likelihood": likelihood,
        "aic": 2 * (parameters - likelihood),
        "deviance": -2 * likelihood,
        "no_standard_errors": obstacle or _why_no_errors(solution, freedom, clusters),
        **solution.facts,
    }
    if obstacle:
        return fields
    change = problem.reader.in_own_units(np.eye(len(theta)))
    unknown = ~fields["estimated"]
    if directions := solution.directions:
        unknown = unknown | directions.undetermined(change)
        fields["unbounded"] = _by_strength(problem, fields["estimated"] & unknown, theta)
        fields["completely_separated"] = bool(directions.flat.all())
    if fields["no_standard_errors"] is None:
        covariance = Errors.of(solution, freedom).covariance(change)
        covariance[unknown] = covariance[:, unknown] = np.nan
        fields |= {"covariance": covariance, "cov_type": problem.errors}
        fields["approximate_errors"] = bool(sums.get("approximate", False))
    by_t = freedom if model.has_dispersion else None
    if problem.errors == "cluster" and clusters:
        by_t = clusters - 1 if model.small_sample else None
    if by_t is not None:
        fields["freedom"] = np.full(len(change), float(by_t))
        fields["term_freedom"] = dict.fromkeys(problem.reader.layout.terms, by_t)
    return fields


def _why_no_errors(solution: Solution, freedom: int, clusters: int | None) -> str | None:
    model, errors = solution.problem.model, solution.problem.errors
    if solution.directions and solution.directions.flat.all():
        return "the outcome is completely separated"
    if freedom <= 0 and (model.has_dispersion or errors != "classical"):
        return "there are no more rows than coefficients"
    if errors == "cluster" and (clusters or 0) < 2:
        return "only one cluster carries weight"
    return None


def _by_strength(problem: Problem, unbounded: Array, theta: Array) -> list[str]:
    """The names of the infinite coefficients, with those that have gone furthest first."""
    reader, layout = problem.reader, problem.reader.layout
    sizes = np.abs(reader.centred(theta)) * layout.spread(reader.encoder.scales, 1.0)
    sizes = np.where(layout.slopes, sizes, 0)
    # Columns of equal strength keep their order, whatever the rounding.
    order = np.argsort(-np.round(sizes / (sizes.max(initial=0) or 1), 1), kind="stable")
    return [layout.names[place] for place in order if unbounded[place]]
