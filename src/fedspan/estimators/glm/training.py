"""The coordinator's side of a fit, from the schema to the covariance."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from fedspan.algorithms.convex import AcceleratedFedSplit, ElasticNet, ExactProx, FederatedNewton
from fedspan.algorithms.convex.families import FAMILIES
from fedspan.algorithms.convex.method import ask_all
from fedspan.algorithms.convex.penalty import WhitenedPenalty
from fedspan.algorithms.glm.conditioning import Conditioned, condition
from fedspan.algorithms.glm.estimates import estimate
from fedspan.algorithms.glm.solving import Solver, cheaper_solver
from fedspan.algorithms.glm.steps import GLMSteps
from fedspan.core.errors import DataError, SettingError
from fedspan.core.federation import Federation
from fedspan.core.scope import Scope
from fedspan.core.types import Arrays
from fedspan.data.agreement import TABLE_PARTS, agree_schema
from fedspan.data.levels import find_levels
from fedspan.data.schema import Schema
from fedspan.estimators.base import Trained
from fedspan.estimators.glm.design import TableDesign
from fedspan.estimators.glm.response import Response
from fedspan.estimators.glm.result import FittedGLM
from fedspan.estimators.glm.settings import GLMSettings

#: Beyond this many coefficients no d × d matrix is formed, unless Newton is asked for.
MAX_DENSE_WIDTH = 2_000
MAX_NEWTON_WIDTH = 10_000
#: The default tolerance and number of rounds. Without whitening, the gradient overstates the error.
DENSE_LIMITS = 1e-7, 500
WIDE_LIMITS = 1e-5, 5_000

#: The levels of those columns whose type declares them, in its order.
Orders = Mapping[str, Sequence[str]]


def scope(settings: GLMSettings) -> Scope:
    parts: dict[type, Any] = {
        **TABLE_PARTS,
        TableDesign: {},
        Response: {"family": settings.family},
        FAMILIES[settings.family]: {"site_effects": settings.site_effects},
        GLMSteps: {"cov_type": settings.cov_type},
    }
    solvers = [FederatedNewton] + [AcceleratedFedSplit, ExactProx] * (settings.solver != "newton")
    parts |= {part: {} for part in (*solvers, ElasticNet, WhitenedPenalty)}
    rounds = settings.max_rounds or WIDE_LIMITS[1]
    return Scope(parts, 3 * rounds + 50, unused=["ConvexMethod.count_unknowns"])


def train(
    federation: Federation, settings: GLMSettings, roles: Collection[str], orders: Orders
) -> Trained:
    """`roles` says which of weight, offset and exposure the rows have."""
    if settings.cov_type == "cluster" and federation.size < 2:
        raise SettingError("standard errors clustered by site need at least two sites")
    design = _design(federation, settings, roles, orders)
    width, classes = len(design.encoder.features), design.response.classes
    dense = width <= (MAX_NEWTON_WIDTH if settings.solver == "newton" else MAX_DENSE_WIDTH)
    _check_width(settings, width, dense, federation.n_rows)
    solver = settings.solver if settings.solver != "auto" else cheaper_solver(width)

    steps = GLMSteps(design.family, design.response.average, settings.cov_type, dense)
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
    solution = Solver(federation, steps, start, penalty, *limits, bool(classes)).solve(solver)
    fitted = FittedGLM(
        **vars(estimate(federation, steps, start, solution, penalized=penalty is not None)),
        schema=design.encoder.schema,
        classes=classes,
        solver=solver,
        empty_sites=federation.empty_sites,
        one_outcome=first.facts,
        one_outcome_sites=int(first.total.get("one-outcome sites", 0)),
        per_site=["one_outcome"],
    )
    return Trained(*fitted.stored(), solution.result)


def _design(
    federation: Federation, settings: GLMSettings, roles: Collection[str], orders: Orders
) -> TableDesign:
    categorical, weighted = [*settings.label_columns, *orders], "weight" in roles
    try:
        kind = "category" if settings.family == "binomial" else "number"
        schema = agree_schema(federation, kind, categorical)  # type: ignore[arg-type]
    except DataError:
        if not (settings.family == "binomial" and weighted):
            raise
        # Shares of successes can take more values than a target may have classes.
        schema = agree_schema(federation, "number", categorical)
    assert schema.target is not None
    encoder = settings.encoder(schema, _first_levels(schema, orders))
    response = Response.of(settings.family, schema.target, weighted)
    family = FAMILIES[settings.family](settings.site_effects)
    shift = (
        schema.target.mean if family.quadratic and encoder.center and "offset" not in roles else 0.0
    )
    return TableDesign(encoder=encoder, response=response, family=family, shift=shift)


def _first_levels(schema: Schema, orders: Orders) -> dict[str, str]:
    """Of each column's declared levels, the first that some row has."""
    first = {}
    for column in schema.columns:
        found = find_levels(column.levels, orders[column.name]) if column.name in orders else []
        if present := [column.levels[level] for level in found if level >= 0]:
            first[column.name] = present[0]
    return first


def _check_width(settings: GLMSettings, width: int, dense: bool, rows: int) -> None:
    if width == 0:
        raise DataError("there is no column to fit a coefficient for")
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
