"""A solution in the user's units: coefficients, their covariance, and the fit's statistics."""

from dataclasses import dataclass, replace
from typing import Any, TypedDict

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.algorithms.convex.quadratic import solve_definite
from fedspan.algorithms.glm.conditioning import Conditioned
from fedspan.algorithms.glm.design import Design, apply
from fedspan.algorithms.glm.negbin import NegativeBinomial
from fedspan.algorithms.glm.separation import Separation
from fedspan.algorithms.glm.solving import Solution
from fedspan.algorithms.glm.steps import GLMSteps
from fedspan.algorithms.units import changed_covariance
from fedspan.core.federation import Federation
from fedspan.core.types import Array, Arrays

COV_TYPES = ("classical", "robust", "cluster")


class Separated(TypedDict):
    complete: bool
    by: list[str]


@dataclass(frozen=True, eq=False, kw_only=True)
class Estimate:
    terms: list[str]
    coefficients: Array
    #: False for a collinear column, whose coefficient is held at 0.
    estimated: Array
    covariance: Array | None = None
    #: The predictor where the columns are at their `centers`; from there no digits are lost.
    baseline: Array
    centers: Array
    shift: float
    link: str
    #: What exp(coefficient) is called, if anything.
    ratio: str | None
    n_obs: int
    df_resid: int
    clusters: int
    #: Of the t distribution; None for the normal.
    degrees_of_freedom: int | None
    cov_type: str | None
    #: Why there are none.
    no_standard_errors: str | None
    deviance: float
    dispersion: float | None
    pearson_ratio: float | None
    log_likelihood: float | None
    aic: float | None
    separation: Separated | None
    collinear: dict[str, list[str]]
    condition_number: float | None
    finished_by: str
    solver_error: float
    #: The score test of a Poisson model against counts that vary more, as a z.
    overdispersion_score: float | None = None
    #: The factor by which Pearson's statistic is too large, if weights count copies of rows.
    copies: float = 1.0
    #: A negative binomial's 1/θ, and its standard error.
    negbin_alpha: float | None = None
    negbin_alpha_error: float | None = None
    #: With imputations: their number, and the covariance of their coefficients.
    imputations: int = 0
    between: Array | None = None


def estimate(
    federation: Federation, start: Conditioned, solution: Solution, penalized: bool
) -> Estimate:
    """A solution's coefficients, covariance and statistics. Sites keep any effects of their own."""
    design, steps, sums, x = start.design, solution.steps, solution.sums, solution.x
    family, imputed = steps.family, solution.imputed
    rows, sites = int(start.sums["rows"]), int(start.sums["sites"])
    parameters = (int(np.count_nonzero(x)) if penalized else len(x)) + sites * family.site_effects
    freedom, clusters = int(rows - parameters), int(sums.get("clusters", sites))
    deviance = max(0.0, 2 * float(sums["objective"]))
    pearson = float(sums["pearson"]) / freedom if freedom > 0 else None
    scale = pearson if family.has_dispersion else 1.0

    withheld = _why_no_errors(steps, penalized, freedom, clusters, solution)
    matrices: Arrays = {}
    if withheld is None and not solution.separation:
        each = [
            _covariance(steps, own, rows, freedom, clusters) for _, own in imputed or [(x, sums)]
        ]
        matrices = {name: np.mean([own[name] for own in each], axis=0) for name in each[0]}

    closing = sums
    if (family.has_dispersion and not imputed) or family.site_effects:
        # As in statsmodels, a Gaussian likelihood takes the variance that maximises it.
        likely = deviance / rows if family.quadratic else scale
        closing = _conclude(federation, design, solution, likely, scale, matrices)
    likelihood = float(closing["likelihood"]) if scale and not imputed else None

    coefficients, baseline = _coefficients(design, x, closing)
    estimated = ~np.isin(np.arange(len(coefficients)), start.left_out)
    separation, covariance, between = None, None, None
    if solution.separation:
        culprits = _culprits(design, solution.separation)
        separation = Separated(complete=solution.separation.complete, by=culprits)
        if withheld is None and (limit := solution.separation.limit):
            covariance = limit.covariance(design.to_coefficients, sums.get("scores"))
            covariance *= _cluster_factor(steps, rows, freedom, clusters)
    if matrices:
        mapping = design.to_coefficients
        covariance = changed_covariance(mapping, matrices["covariance"])
        if imputed:
            between = np.atleast_2d(np.cov([mapping @ own for own, _ in imputed], rowvar=False))
            covariance += (1 + 1 / len(imputed)) * between
    if covariance is not None:
        covariance[~estimated] = covariance[:, ~estimated] = np.nan

    parameters += isinstance(family, NegativeBinomial)
    t_freedom = freedom if family.has_dispersion else None
    return Estimate(
        terms=design.encoder.feature_names,
        coefficients=coefficients,
        estimated=estimated,
        covariance=covariance,
        baseline=np.asarray(baseline),
        centers=design.encoder.centers,
        shift=design.shift,
        link=family.link_name,
        ratio=family.ratio_name,
        n_obs=rows,
        df_resid=freedom,
        clusters=clusters,
        degrees_of_freedom=clusters - 1 if steps.errors == "cluster" else t_freedom,
        cov_type=None if withheld else steps.errors,
        no_standard_errors=withheld,
        deviance=deviance,
        dispersion=scale,
        pearson_ratio=pearson,
        log_likelihood=likelihood,
        aic=None if penalized or likelihood is None else 2 * (parameters - likelihood),
        separation=separation,
        collinear=start.collinear,
        condition_number=start.condition_number,
        finished_by=solution.finished_by,
        solver_error=solution.error,
        imputations=len(imputed),
        between=between,
        **_count_dispersion(solution, float(start.sums["weight"]) / rows),
    )


def _count_dispersion(solution: Solution, mean_weight: float) -> dict[str, Any]:
    """The fields of `Estimate` that only a model of counts has."""
    family, sums = solution.steps.family, solution.sums
    if isinstance(family, NegativeBinomial):
        known = family.alpha > 0 and sums["alpha curvature"] > 0 and not solution.imputed
        error = float(sums["alpha curvature"]) ** -0.5 if known else None
        return {"negbin_alpha": family.alpha, "negbin_alpha_error": error}
    if "excess" not in sums:
        return {}
    rates = int(sums["fractions"] > 0)
    score = sums["excess"][rates] / np.sqrt(sums["excess variance"][rates])
    return {"overdispersion_score": float(score), "copies": 1.0 if rates else mean_weight}


def _covariance(steps: GLMSteps, sums: Arrays, rows: int, freedom: int, clusters: int) -> Arrays:
    """The covariance of x, and the inverse of the information that it was built from."""
    information = sums.get("information", sums["hessian"])
    bread = solve_definite(information, np.eye(len(information)))
    if steps.errors == "classical":
        covariance = bread * (sums["pearson"] / freedom if steps.family.has_dispersion else 1)
    else:
        covariance = bread @ sums["scores"] @ bread
    covariance *= _cluster_factor(steps, rows, freedom, clusters)
    return {"covariance": covariance, "bread": bread}


def _cluster_factor(steps: GLMSteps, rows: int, freedom: int, clusters: int) -> float:
    """The small-sample correction of clustered errors; 1 for other kinds."""
    return clusters / (clusters - 1) * (rows - 1) / freedom if steps.errors == "cluster" else 1


def _why_no_errors(
    steps: GLMSteps, penalized: bool, freedom: int, clusters: int, solution: Solution
) -> str | None:
    needs_residuals = steps.family.has_dispersion or steps.errors != "classical"
    unit = "cluster" if steps.clustered else "site"
    reasons = {
        "a penalty biases the coefficients": penalized,
        "there are too many features to form their covariance matrix": not steps.dense,
        "there are no more rows than coefficients": needs_residuals and freedom <= 0,
        f"only one {unit} carries weight": steps.errors == "cluster" and clusters < 2,
        "the outcome is completely separated": solution.separation and solution.separation.complete,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _conclude(
    federation: Federation,
    design: Design,
    solution: Solution,
    likely: float | None,
    scale: float | None,
    matrices: Arrays,
) -> Arrays:
    steps, message = solution.steps, {}
    if design.family.site_effects:
        federation.prepare(replace(design, within=False))
        # A site is its own cluster, so clustering gives its effect no standard error.
        if matrices and steps.errors != "cluster" and not solution.imputed:
            origin = -design.encoder.centers @ design.to_coefficients
            message = matrices | {"origin": origin, "dispersion": np.asarray(scale)}
    return ask_all(federation, steps.conclude, x=solution.x, scale=likely or 1.0, **message).total


def _coefficients(design: Design, x: Array, closing: Arrays) -> tuple[Array, float]:
    encoder, slopes = design.encoder, apply(design.to_slopes, x)
    baseline = design.shift
    if design.family.site_effects:
        baseline += float(closing["effects"] / closing["weight"])
    elif encoder.intercept:
        baseline += slopes[0]
        slopes[0] = baseline - encoder.centers @ slopes
    return slopes, baseline


def _culprits(design: Design, separation: Separation) -> list[str]:
    """The columns to blame for a separation, strongest first."""
    encoder, first = design.encoder, int(design.encoder.intercept)
    sizes = np.abs(apply(design.to_slopes, separation.direction) * encoder.scales)[first:]
    if separation.limit:
        blamed = separation.limit.undetermined(design.to_coefficients)[first:]
    else:
        blamed = sizes > sizes.max(initial=0) / 4
    # Columns of equal strength keep their order, whatever the rounding.
    order = np.argsort(-np.round(sizes / (sizes.max(initial=0) or 1), 1), kind="stable")
    return [encoder.feature_names[first + k] for k in order if blamed[k]]
