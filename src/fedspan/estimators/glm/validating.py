"""A GLM's validation, on the rows of the fit and on sites that a refit leaves out."""

from dataclasses import replace

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.algorithms.convex import ElasticNet
from fedspan.algorithms.glm.scoring import GLMScoring
from fedspan.algorithms.glm.solving import Solution, Solver
from fedspan.algorithms.validation import summarise
from fedspan.core.checks import check_choice
from fedspan.core.errors import SettingError
from fedspan.core.federation import Federation
from fedspan.core.folds import FoldSteps, site_groups, without_each
from fedspan.core.scope import Parts
from fedspan.core.types import Array, Json
from fedspan.estimators.validation import LEAVE_SITE_OUT

#: A refit stops within this many standard errors, or after this many rounds.
TOLERANCE, MAX_ROUNDS = 1e-5, 40


def check_validate(kind: str | None, site_effects: bool, impute: int) -> None:
    if kind is None:
        return
    check_choice("validate", kind, ["apparent", LEAVE_SITE_OUT])
    if impute:
        raise SettingError("validate scores complete rows, and cannot be combined with impute")
    if kind == LEAVE_SITE_OUT and site_effects:
        raise SettingError(
            "leave-site-out cannot be combined with site_effects: a new site has none"
        )


def validation_parts(kind: str | None) -> Parts:
    parts: Parts = {GLMScoring: {}} if kind else {}
    return {**parts, FoldSteps: {}} if kind == LEAVE_SITE_OUT else parts


def validate(solver: Solver, solution: Solution, kind: str | None) -> dict[str, Json]:
    """Score the fit as `kind` asks, and return the fields of `Validated`."""
    if kind is None:
        return {}
    federation, family = solver.federation, solution.steps.family
    federation.prepare(solver.start.design)
    answer = federation.ask(GLMScoring(family).apparent, x=solution.x)
    overall = summarise(answer.total) | {"rows_from": "training"}
    facts = {"validation": overall, "site_validation": answer.facts}
    if kind != LEAVE_SITE_OUT:
        return facts

    # A faint ridge gives a value to a coefficient that only the sites left out could determine.
    start = solution.steps.point(solution.x)
    faint = np.zeros(len(start))
    faint[: len(solution.x)] = 1e-10 * solution.sums["hessian"].diagonal().mean()

    def refit(others: Federation) -> Array:
        penalty = ElasticNet(l2=faint)
        if solver.penalty:
            # The penalty stands beside a weighted mean over the rows.
            weight = ask_all(others, solver.steps.weigh_columns).total["weight"]
            share = weight / solver.start.sums["weight"]
            penalty = ElasticNet(share * solver.penalty.l1, share * solver.penalty.l2)
        own = replace(solver, federation=others, steps=solution.steps, penalty=penalty, history=[])
        result = own.run(own.newton, start, TOLERANCE, MAX_ROUNDS)
        return own.steps.at(result.state["x" if result.converged else "last"])[1]

    groups = site_groups(federation)
    points = np.array(without_each(federation, groups, refit))
    answer = federation.ask(GLMScoring(family, groups).left_out, points=points)
    overall = summarise(answer.total) | {"folds": len(groups)}
    return facts | {"leave_site_out": overall, "site_leave_out": answer.facts}
