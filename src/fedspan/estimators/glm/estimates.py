"""A solution in the user's units: coefficients, their covariance, and the fit's statistics."""

from dataclasses import replace

import numpy as np

from fedspan.algorithms.convex.method import ask_all
from fedspan.core.federation import Federation
from fedspan.core.types import Array, Arrays, Json
from fedspan.estimators.glm.conditioning import Conditioned
from fedspan.estimators.glm.design import Design, apply
from fedspan.estimators.glm.inference import covariance
from fedspan.estimators.glm.separation import Separation, involved
from fedspan.estimators.glm.solving import Solution
from fedspan.estimators.glm.steps import GLMSteps


def describe(
    federation: Federation, steps: GLMSteps, start: Conditioned, solution: Solution, penalized: bool
) -> tuple[dict[str, Json], Arrays]:
    """The record's facts and shared arrays. Sites with effects are left holding them."""
    design, family, sums, x = start.design, steps.family, solution.sums, solution.x
    rows, sites = int(start.sums["rows"]), int(start.sums["sites"])
    parameters = (int(np.count_nonzero(x)) if penalized else len(x)) + sites * design.site_effects
    freedom = int(rows - parameters)
    deviance = max(0.0, 2 * float(sums["objective"]))
    pearson = float(sums["pearson"]) / freedom if freedom > 0 else None
    scale = pearson if family.has_dispersion else 1.0

    withheld = _why_no_errors(steps, penalized, freedom, sites, solution)
    matrices: Arrays = {}
    if withheld is None:
        assert scale is not None
        both = covariance(sums, steps.cov_type, scale, rows, parameters, sites)
        matrices = dict(zip(("covariance", "bread"), both, strict=True))

    closing = sums
    if family.has_dispersion or design.site_effects:
        # As in statsmodels, a Gaussian likelihood takes the variance that maximises it.
        likely = deviance / rows if family.quadratic else scale
        closing = _conclude(federation, steps, design, solution, likely, scale, matrices)
    likelihood = float(closing["likelihood"]) if scale else None

    shared = _coefficients(design, x, matrices.get("covariance"), closing)
    names = design.encoder.feature_names
    shared["estimated"] = ~np.isin(np.arange(len(names)), start.left_out)
    undetermined, separation = ~shared["estimated"], None
    if solution.separation:
        diverging, culprits = _separated(design, solution.separation)
        undetermined = undetermined | diverging
        separation = {"complete": solution.separation.complete, "by": culprits}
    if "covariance" in shared:
        shared["covariance"][undetermined] = shared["covariance"][:, undetermined] = np.nan

    t_freedom = freedom if family.has_dispersion else None
    facts = {
        "terms": names,
        "ratio": family.ratio_name,
        "link": family.link_name,
        "shift": design.shift,
        "n_obs": rows,
        "df_resid": freedom,
        "clusters": sites,
        "degrees_of_freedom": sites - 1 if steps.cov_type == "cluster" else t_freedom,
        "cov_type": None if withheld else steps.cov_type,
        "no_standard_errors": withheld,
        "deviance": deviance,
        "dispersion": scale,
        "pearson_ratio": pearson,
        "log_likelihood": likelihood,
        "aic": None if penalized or likelihood is None else 2 * (parameters - likelihood),
        "separation": separation,
    }
    return facts, shared


def _why_no_errors(
    steps: GLMSteps, penalized: bool, freedom: int, sites: int, solution: Solution
) -> str | None:
    needs_residuals = steps.family.has_dispersion or steps.cov_type != "classical"
    reasons = {
        "a penalty biases the coefficients": penalized,
        "there are too many features to form their covariance matrix": not steps.dense,
        "there are no more rows than coefficients": needs_residuals and freedom <= 0,
        "only one site carries weight": steps.cov_type == "cluster" and sites < 2,
        "the outcome is completely separated": solution.separation and solution.separation.complete,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _conclude(
    federation: Federation,
    steps: GLMSteps,
    design: Design,
    solution: Solution,
    likely: float | None,
    scale: float | None,
    matrices: Arrays,
) -> Arrays:
    message: Arrays = {}
    if design.site_effects:
        federation.prepare(replace(design, within=False))
        # A site is its own cluster, so clustering gives its effect no standard error.
        if matrices and steps.cov_type != "cluster" and not solution.separation:
            origin = -design.encoder.centers
            slopes = design.to_slopes
            origin = origin @ slopes if slopes.ndim == 2 else origin * slopes
            message = matrices | {"origin": origin, "dispersion": np.asarray(scale)}
    return ask_all(federation, steps.conclude, x=solution.x, scale=likely or 1.0, **message).total


def _coefficients(design: Design, x: Array, spread: Array | None, closing: Arrays) -> Arrays:
    """`baseline` is the predictor at `centers`; predicting from there loses no digits."""
    encoder, slopes = design.encoder, apply(design.to_slopes, x)
    baseline = design.shift
    if design.site_effects:
        baseline += float(closing["effects"] / closing["weight"])
    elif encoder.intercept:
        baseline += slopes[0]
        slopes[0] = baseline - encoder.centers @ slopes
    shared = {"coefficients": slopes, "centers": encoder.centers, "baseline": np.asarray(baseline)}
    if spread is not None:
        mapping = apply(design.to_slopes, np.eye(len(x)))
        if encoder.intercept:
            mapping[0] -= encoder.centers @ mapping
        shared["covariance"] = mapping @ spread @ mapping.T
    return shared


def _separated(design: Design, separation: Separation) -> tuple[Array, list[str]]:
    """Which coefficients diverge, and the names of the columns to blame."""
    encoder, slopes = design.encoder, apply(design.to_slopes, separation.direction)
    if encoder.intercept:
        slopes[0] = 0 if separation.complete else slopes[0] - encoder.centers @ slopes
    sizes = slopes * encoder.scales
    if encoder.intercept and not separation.complete:
        # Far from the origin, the intercept's size says nothing about the others'.
        limit = np.abs(sizes[1:]).max(initial=0) or 1.0
        sizes[0] = np.clip(sizes[0], -limit, limit)
    diverging, culprits = involved(separation, sizes)
    return diverging, [encoder.features[k].name for k in culprits if encoder.features[k].column]
