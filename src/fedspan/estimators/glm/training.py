"""The coordinator's side of a fit, from the schema to the covariance."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedspan.algorithms.convex import AcceleratedFedSplit, ElasticNet, ExactProx, FederatedNewton
from fedspan.algorithms.convex.families import FAMILIES
from fedspan.algorithms.convex.method import ask_all
from fedspan.algorithms.convex.penalty import WhitenedPenalty
from fedspan.core.checks import check_choice, check_integer, check_number
from fedspan.core.errors import DataError, SettingError
from fedspan.core.federation import Federation
from fedspan.core.scope import Scope
from fedspan.core.types import Arrays
from fedspan.data.agreement import TABLE_PARTS, agree_schema
from fedspan.data.columns import find_column
from fedspan.data.encoding import Encoder
from fedspan.data.levels import find_levels
from fedspan.data.schema import Schema
from fedspan.estimators.base import Trained
from fedspan.estimators.glm.conditioning import Conditioned, condition
from fedspan.estimators.glm.design import Design
from fedspan.estimators.glm.estimates import describe
from fedspan.estimators.glm.inference import COV_TYPES
from fedspan.estimators.glm.response import Response
from fedspan.estimators.glm.solving import Solver, cheaper_solver
from fedspan.estimators.glm.steps import GLMSteps

#: Beyond this many coefficients no d × d matrix is formed, unless Newton is asked for.
MAX_DENSE_WIDTH = 2_000
MAX_NEWTON_WIDTH = 10_000
#: The default tolerance and number of rounds. Without whitening, the gradient overstates the error.
DENSE_LIMITS = 1e-7, 500
WIDE_LIMITS = 1e-5, 5_000

#: The levels of those columns whose type declares them, in its order.
Orders = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Plan:
    """The checked settings of `FederatedGLM`."""

    family: str
    alpha: float
    l1_ratio: float
    fit_intercept: bool
    categorical: Collection[str] | None
    reference: Mapping[str, str] | None
    site_effects: bool
    cov_type: str
    solver: str
    tol: float | None
    max_rounds: int | None

    def __post_init__(self) -> None:
        check_choice("family", self.family, FAMILIES)
        check_number("alpha", self.alpha, minimum=0)
        check_number("l1_ratio", self.l1_ratio, minimum=0, maximum=1)
        check_choice("cov_type", self.cov_type, COV_TYPES)
        check_choice("solver", self.solver, ("auto", "fedsplit", "newton"))
        if self.tol is not None:
            check_number("tol", self.tol, above=0, below=1)
        if self.max_rounds is not None:
            check_integer("max_rounds", self.max_rounds)
        for name in ("fit_intercept", "site_effects"):
            if not isinstance(value := getattr(self, name), bool | np.bool_):
                raise SettingError(f"{name} must be True or False, not {value!r}")
        if not isinstance(self.reference, Mapping | None):
            raise SettingError(f"reference must map columns to levels, not be {self.reference!r}")
        if not isinstance(self.categorical, Collection | None):
            raise SettingError(f"categorical must list columns, not be {self.categorical!r}")
        if odd := [name for name in self.label_columns if not isinstance(name, str)]:
            raise SettingError(
                f"categorical and reference take column names, not {odd[0]!r}; an array's columns "
                "are called x0, x1 and so on"
            )

    @property
    def label_columns(self) -> list[str]:
        """The columns that are categories even if they hold numbers."""
        named = [self.categorical] if isinstance(self.categorical, str) else self.categorical
        return [*(() if named is None else named), *(self.reference or ())]

    def scope(self) -> Scope:
        parts: dict[type, Any] = {
            **TABLE_PARTS,
            Design: {"site_effects": self.site_effects},
            Response: {"family": self.family},
            FAMILIES[self.family]: {},
            GLMSteps: {"cov_type": self.cov_type},
        }
        solvers = [FederatedNewton] + [AcceleratedFedSplit, ExactProx] * (self.solver != "newton")
        parts |= {part: {} for part in (*solvers, ElasticNet, WhitenedPenalty)}
        rounds = self.max_rounds or WIDE_LIMITS[1]
        return Scope(parts, 3 * rounds + 50, unused=["ConvexMethod.count_unknowns"])

    def encoder(self, schema: Schema, usual: Mapping[str, str]) -> Encoder:
        """`usual` holds reference levels for columns that `reference` does not name."""
        reference = dict(usual) | {
            find_column(schema.names, name, "the data"): level
            for name, level in (self.reference or {}).items()
        }
        return Encoder(
            schema,
            intercept=self.fit_intercept and not self.site_effects,
            center=bool(self.fit_intercept or self.site_effects),
            reference=reference,
        )


def train(federation: Federation, plan: Plan, roles: Collection[str], orders: Orders) -> Trained:
    """`roles` says which of weight, offset and exposure the rows have."""
    if plan.cov_type == "cluster" and federation.size < 2:
        raise SettingError("standard errors clustered by site need at least two sites")
    design = _design(federation, plan, roles, orders)
    width = len(design.encoder.features)
    dense = width <= (MAX_NEWTON_WIDTH if plan.solver == "newton" else MAX_DENSE_WIDTH)
    _check_width(plan, width, dense, federation.n_rows)
    solver = plan.solver if plan.solver != "auto" else cheaper_solver(width)

    steps = GLMSteps(design.family, design.response.average, plan.cov_type, dense)
    federation.prepare(design)
    first = ask_all(federation, steps.weigh_columns)
    _check_outcomes(design, first.total)
    penalty = _penalty(plan, design, float(first.total["weight"]))
    if dense and penalty is None:
        start = condition(federation, steps, design, first.total)
    else:
        start = Conditioned(design, first.total)
    tolerance, rounds = DENSE_LIMITS if dense else WIDE_LIMITS
    limits = plan.tol or tolerance, plan.max_rounds or rounds
    solution = Solver(federation, steps, start, penalty, *limits).solve(solver)

    facts, shared = describe(federation, steps, start, solution, penalized=penalty is not None)
    facts |= {
        "schema": design.encoder.schema.to_json(),
        "classes": design.response.classes,
        "solver": solver,
        "finished_by": solution.finished_by,
        "solver_error": solution.error,
        "collinear": start.collinear,
        "condition_number": start.condition_number,
        "empty_sites": federation.empty_sites,
        "one_outcome": first.facts,
        "per_site": ["one_outcome"],
    }
    return Trained(facts, shared, solution.result)


def _design(federation: Federation, plan: Plan, roles: Collection[str], orders: Orders) -> Design:
    categorical, weighted = [*plan.label_columns, *orders], "weight" in roles
    try:
        kind = "category" if plan.family == "binomial" else "number"
        schema = agree_schema(federation, kind, categorical)  # type: ignore[arg-type]
    except DataError:
        if not (plan.family == "binomial" and weighted):
            raise
        # Shares of successes can take more values than a target may have classes.
        schema = agree_schema(federation, "number", categorical)
    assert schema.target is not None
    encoder = plan.encoder(schema, _first_levels(schema, orders))
    design = Design(encoder, Response.of(plan.family, schema.target, weighted), plan.site_effects)
    if plan.family == "gaussian" and encoder.center and "offset" not in roles:
        return replace(design, shift=schema.target.mean)
    return design


def _first_levels(schema: Schema, orders: Orders) -> dict[str, str]:
    """Of each column's declared levels, the first that some row has."""
    first = {}
    for column in schema.columns:
        found = find_levels(column.levels, orders[column.name]) if column.name in orders else []
        if present := [column.levels[level] for level in found if level >= 0]:
            first[column.name] = present[0]
    return first


def _check_width(plan: Plan, width: int, dense: bool, rows: int) -> None:
    if width == 0:
        raise DataError("there is no column to fit a coefficient for")
    if not dense and plan.solver == "newton":
        raise SettingError(
            f"Newton's method would send {width:,} × {width:,} matrices, and its limit is "
            f"{MAX_NEWTON_WIDTH:,} coefficients: use the solver fedsplit"
        )
    if not dense and plan.alpha == 0 and width >= rows:
        raise DataError(f"{rows:,} rows cannot determine {width:,} coefficients: set alpha above 0")


def _check_outcomes(design: Design, sums: Arrays) -> None:
    if sums["rows"] == 0:
        raise DataError("every weight is zero, so there is nothing to fit")
    if abs(sums["sides"]) == sums["rows"]:
        raise DataError(f"{design.response.name!r} has one outcome in all rows that carry weight")
    if sums["curvature"] == 0:
        raise DataError("every site has only one outcome, so site effects leave nothing to fit")


def _penalty(plan: Plan, design: Design, weight: float) -> ElasticNet | None:
    """glum's penalty, which is on the original columns and beside a mean deviance."""
    if plan.alpha == 0:
        return None
    slopes = design.to_slopes * [f.column is not None for f in design.encoder.features]
    strength = plan.alpha * weight
    return ElasticNet(strength * plan.l1_ratio * slopes, strength * (1 - plan.l1_ratio) * slopes**2)
