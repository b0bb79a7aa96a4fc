"""The coordinator's side of a fit, from the schema to the covariance."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.algorithms.convex import AcceleratedFedSplit, ElasticNet, ExactProx, FederatedNewton
from fedspan.algorithms.convex.families import Family
from fedspan.algorithms.convex.penalty import WhitenedPenalty
from fedspan.algorithms.glm.alone import FitAlone
from fedspan.algorithms.glm.conditioning import Conditioned, condition
from fedspan.algorithms.glm.estimates import estimate
from fedspan.algorithms.glm.imputed import EachImputation, solve_imputations
from fedspan.algorithms.glm.negbin import NegativeBinomial, NegativeBinomialNewton
from fedspan.algorithms.glm.solving import Solution, Solver, cheaper_solver
from fedspan.algorithms.glm.steps import GLMSteps
from fedspan.algorithms.heterogeneity import heterogeneity
from fedspan.core.errors import DataError, SettingError
from fedspan.core.federation import Federation
from fedspan.core.scope import Scope
from fedspan.core.types import Arrays
from fedspan.data.agreement import TABLE_PARTS, agree_schema
from fedspan.data.formula import FormulaEncoder
from fedspan.data.schema import Column, Kind, Schema
from fedspan.estimators.base import Trained
from fedspan.estimators.by_site import find_coefficients
from fedspan.estimators.declared import Declared
from fedspan.estimators.formulas import FORMULA_EXCHANGES, agree_formula, formula_parts
from fedspan.estimators.glm.design import TableDesign
from fedspan.estimators.glm.imputing import MAX_COEFFICIENTS, Imputer, imputation_parts
from fedspan.estimators.glm.response import Response
from fedspan.estimators.glm.result import FittedGLM
from fedspan.estimators.glm.settings import FAMILIES, GLMSettings
from fedspan.estimators.glm.validating import validate, validation_parts
from fedspan.estimators.validation import LEAVE_SITE_OUT

#: Beyond this many coefficients no d × d matrix is formed, unless Newton is asked for.
MAX_DENSE_WIDTH = 2_000
MAX_NEWTON_WIDTH = 10_000
#: The default tolerance and number of rounds. Without whitening, the gradient overstates the error.
DENSE_LIMITS = 1e-7, 500
WIDE_LIMITS = 1e-5, 5_000


def scope(settings: GLMSettings) -> Scope:
    parts: dict[type, Any] = {
        **TABLE_PARTS,
        TableDesign: {},
        Response: {"family": settings.family},
        FAMILIES[settings.family]: {"site_effects": settings.site_effects},
        GLMSteps: {"cov_type": settings.cov_type},
    }
    unused = ["ConvexMethod.count_unknowns"]
    if settings.family == "negbin":
        parts |= {NegativeBinomialNewton: {}, ElasticNet: {}}
    else:
        splits = settings.solver != "newton" and not settings.impute
        solvers = [FederatedNewton] + [AcceleratedFedSplit, ExactProx] * splits
        parts |= {part: {} for part in (*solvers, ElasticNet, WhitenedPenalty)}
    # A round may be followed by a check and a probe, except in a model too wide for matrices.
    exchanges = 3 * (settings.max_rounds or DENSE_LIMITS[1]) + 50
    if not (settings.max_rounds or settings.solver == "newton" or settings.needs_matrices):
        exchanges = max(exchanges, WIDE_LIMITS[1] + 50)
    if settings.parsed:
        parts |= formula_parts(settings.parsed)
        exchanges += FORMULA_EXCHANGES
    parts |= validation_parts(settings.validate)
    if settings.by_site:
        parts[FitAlone] = {}
    if settings.impute:
        parts |= imputation_parts(Imputer, settings.impute, settings.impute_cycles)
        parts[EachImputation] = {}
        exchanges += settings.impute_cycles * MAX_COEFFICIENTS
    return Scope(parts, exchanges, unused)


def train(federation: Federation, settings: GLMSettings, declared: Declared) -> Trained:
    clustered = "cluster" in declared.roles
    settings.refuse_idle(clustered)
    if settings.cov_type == "cluster" and federation.size < 2 and not clustered:
        raise SettingError("standard errors clustered by site need at least two sites")
    schema = _agree(federation, settings, declared)
    design = _design(federation, settings, declared, schema)
    width, classes = len(design.encoder.features), design.response.classes
    dense = width <= (MAX_NEWTON_WIDTH if settings.solver == "newton" else MAX_DENSE_WIDTH)
    _check_width(settings, width, dense, federation.n_rows, clustered)
    method = settings.solver
    if method == "auto":
        method = (
            "newton" if settings.family == "negbin" or settings.impute else cheaper_solver(width)
        )
    compared = _compared(settings, design)
    if imputer := design.imputer:
        design = replace(design, imputer=imputer.impute(federation))

    steps = GLMSteps(design.family, design.response.average, settings.cov_type, dense, clustered)
    federation.prepare(design)
    first = ask_all(federation, steps.weigh_columns)
    _check_outcomes(design, first.total)
    penalty = _penalty(settings, design, float(first.total["weight"]))
    if dense and penalty is None:
        start = condition(federation, steps, design, first.total)
    else:
        start = Conditioned(design, first.total)
    tolerance, rounds = DENSE_LIMITS if dense else WIDE_LIMITS
    limits = settings.tol or tolerance, settings.max_rounds or rounds
    solver = Solver(federation, steps, start, penalty, *limits, bool(classes))
    solution = solver.solve(method)
    if imputer:
        solution = solve_imputations(solver, solution, imputer.chains)

    fitted = FittedGLM(
        **validate(solver, solution, settings.validate),
        **(_by_site(federation, solver.start, solution, compared) if compared else {}),
        **vars(estimate(federation, solver.start, solution, penalized=penalty is not None)),
        schema=schema,
        formula_encoder=design.encoder if isinstance(design.encoder, FormulaEncoder) else None,
        classes=classes,
        ordered_classes=bool(
            classes and (declared.classes or (schema.target and schema.target.ordered))
        ),
        solver=method,
        empty_sites=federation.empty_sites,
        one_outcome=first.facts,
        one_outcome_sites=int(first.total.get("one-outcome sites", 0)),
        per_site=["one_outcome"]
        + ["site_validation", "site_leave_out"] * bool(settings.validate)
        + ["by_site"] * bool(compared),
    )
    return Trained(*fitted.stored(), solution.result)


def _agree(federation: Federation, settings: GLMSettings, declared: Declared) -> Schema:
    categorical = [*settings.label_columns, *declared.orders]
    kind: Kind = "category" if settings.family == "binomial" else "number"
    try:
        read_as = settings.parsed.target_kind(kind) if settings.parsed else kind
        return agree_schema(federation, read_as, categorical)
    except DataError:
        if not (settings.family == "binomial" and "weight" in declared.roles):
            raise
        # Shares of successes can take more values than a target may have classes.
        return agree_schema(federation, "number", categorical)


def _design(
    federation: Federation, settings: GLMSettings, declared: Declared, schema: Schema
) -> TableDesign:
    usual, formula = declared.first_levels(schema), None
    if settings.parsed:
        formula = agree_formula(
            federation,
            settings.parsed,
            schema,
            intercept=settings.intercept,
            center=settings.centred,
            reference=settings.references(schema, usual),
        )
    target = (formula or schema).target
    assert target is not None
    response = Response.for_fit(settings.family, target, declared, settings.positive)
    imputer = None
    if settings.impute and any(column.missing for column in schema.columns):
        roles = tuple(declared.roles)
        imputer = Imputer(schema, roles, settings.impute, settings.impute_cycles, response, formula)
    family = _family(settings, target)
    offsets = "offset" in declared.roles or (formula and formula.formula.offsets)
    return TableDesign(
        encoder=formula or settings.encoder(schema, usual),
        response=response,
        family=family,
        shift=target.mean if family.quadratic and settings.centred and not offsets else 0.0,
        imputer=imputer,
    )


def _family(settings: GLMSettings, target: Column) -> Family:
    family = FAMILIES[settings.family](settings.site_effects)
    if not isinstance(family, NegativeBinomial) or target.mean <= 0:
        return family
    # The columns will explain some of the counts' excess variance, so α starts at half of it.
    excess = (target.scale**2 - target.mean) / target.mean**2
    return replace(family, alpha=float(np.clip(excess / 2, 0, 10)))


def _compared(settings: GLMSettings, design: TableDesign) -> list[int]:
    """The positions of the coefficients that each site is to estimate alone."""
    encoder = design.encoder
    places = find_coefficients(settings.by_site or (), encoder.feature_names, encoder.terms)
    if encoder.intercept and 0 in places:
        raise SettingError("by_site compares slopes: site_effects gives each site's intercept")
    return places


def _by_site(
    federation: Federation, start: Conditioned, solution: Solution, places: list[int]
) -> dict[str, Any]:
    names = tuple(start.design.encoder.feature_names[place] for place in places)
    contrasts = start.design.to_coefficients[places]
    step = FitAlone(solution.steps, names).estimate
    answer = ask_all(federation, step, x=solution.x, contrasts=contrasts)
    found = heterogeneity(answer.total, names, contrasts @ solution.x)
    return {"by_site": answer.facts, "heterogeneity": found}


def _check_width(
    settings: GLMSettings, width: int, dense: bool, rows: int, clustered: bool
) -> None:
    if width == 0:
        raise DataError("there is no column to fit a coefficient for")
    needy = settings.needs_matrices or settings.chosen_errors(clustered)
    if settings.validate == LEAVE_SITE_OUT:
        needy = LEAVE_SITE_OUT
    if not dense and needy:
        raise SettingError(
            f"{needy} needs the {width:,} × {width:,} Hessian, and its limit is "
            f"{MAX_DENSE_WIDTH:,} coefficients, or {MAX_NEWTON_WIDTH:,} with the solver newton"
        )
    if not dense and settings.solver == "newton":
        raise SettingError(
            f"Newton's method would send {width:,} × {width:,} matrices, and its limit is "
            f"{MAX_NEWTON_WIDTH:,} coefficients: use the solver fedsplit"
        )
    if not dense and settings.alpha == 0 and width >= rows:
        raise DataError(f"{rows:,} rows cannot determine {width:,} coefficients: set alpha above 0")


def _check_outcomes(design: TableDesign, sums: Arrays) -> None:
    if sums["rows"] == 0:
        raise DataError("every weight is zero, so there is nothing to fit")
    if abs(sums["sides"]) == sums["rows"]:
        raise DataError(f"{design.response.name!r} has one outcome in all rows that carry weight")
    if sums["curvature"] == 0:
        raise DataError("every site has only one outcome, so site effects leave nothing to fit")


def _penalty(settings: GLMSettings, design: TableDesign, weight: float) -> ElasticNet | None:
    """glum's penalty, which is on the original columns and beside a mean deviance."""
    if settings.alpha == 0:
        return None
    slopes = design.to_slopes * [f.column is not None for f in design.encoder.features]
    strength = settings.alpha * weight
    return ElasticNet(
        strength * settings.l1_ratio * slopes, strength * (1 - settings.l1_ratio) * slopes**2
    )
