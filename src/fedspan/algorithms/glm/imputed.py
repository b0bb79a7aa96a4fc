"""One GLM for each imputation, all in the same exchanges.

The first imputation is fitted as any table is. Its basis then serves the others, and its solution
starts Newton's method close to theirs.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.algorithms.convex.newton import FederatedNewton, newton_step
from fedspan.algorithms.glm.design import completions
from fedspan.algorithms.glm.separation import has_flattened
from fedspan.algorithms.glm.solving import Solution, Solver
from fedspan.algorithms.glm.steps import INFERENCE_SUMS, GLMSteps
from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, as_arrays, site_step
from fedspan.core.release import summed
from fedspan.core.types import Array, Arrays

_SEPARATED = (
    "once the gaps are filled, some columns predict outcomes perfectly (separation), and such "
    "fits cannot be pooled: a fit without imputation names the columns"
)


@dataclass(frozen=True)
class EachImputation:
    """Newton's method on all imputations at once, which lie along every array's first axis."""

    method: FederatedNewton
    steps: GLMSteps

    threaded: ClassVar[bool] = True

    def start(self, federation: Federation) -> Arrays:
        raise NotImplementedError("it starts from the first imputation's solution")

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        total = ask_all(federation, self.differentiate, x=state["x"]).total
        return _stack(map(self.method.advance, _unstack(state), _unstack(total)))

    @site_step("EachImputation.differentiate", sends=summed("hessian", "objective", "gradient"))
    def differentiate(self, cohort: Cohort, x: Array) -> Reply:
        """For each imputation, the site's loss, gradient and Hessian."""
        replies = map(self.method.differentiate, completions(cohort), x)
        return Reply(send=_stack(as_arrays(reply.send) for reply in replies))

    @site_step("EachImputation.inform", sends=INFERENCE_SUMS)
    def inform(self, cohort: Cohort, x: Array) -> Reply:
        """For each imputation, the deviance, likelihood, gradient, information and scores."""
        fits = zip(completions(cohort), map(self.steps.at, x), strict=True)
        return Reply(send=_stack(as_arrays(s.inform(own, at).send) for own, (s, at) in fits))


def solve_imputations(solver: Solver, first: Solution, count: int) -> Solution:
    """Fit all `count` imputations, which `solver.start.design` holds from then on."""
    if first.separation:
        raise DataError(_SEPARATED)
    solver.start = replace(solver.start, design=replace(solver.start.design, imputations=count))
    solver.max_rounds += len(solver.history)
    solver.federation.prepare(solver.start.design)
    each = EachImputation(solver.newton, solver.steps)
    points = np.tile(solver.steps.point(first.x), (count, 1))
    while True:
        result = solver.run(each, points, solver.tolerance, solver.max_rounds)
        points = result.state["x" if result.converged else "last"]
        total = ask_all(solver.federation, each.inform, x=points).total
        fits = [(solver.steps.at(p)[1], s) for p, s in zip(points, _unstack(total), strict=True)]
        error = max(_error(solver, x, sums) for x, sums in fits)
        # The rounds stop on a forecast of the error, which can be a little too low.
        if error <= solver.tolerance or len(solver.history) >= solver.max_rounds:
            break
    solver.steps, x = solver.steps.at(points.mean(axis=0))
    means = {name: array.mean(axis=0) for name, array in total.items()}
    return replace(solver.solution(x, means, error, "newton", None), imputed=fits)


def _error(solver: Solver, x: Array, sums: Arrays) -> float:
    """One imputation's distance from its optimum, in standard errors."""
    target, decrement = newton_step(sums["hessian"], sums["gradient"], x, None)
    if solver.may_separate and has_flattened(solver.start.sums, sums["hessian"], target - x):
        raise DataError(_SEPARATED)
    return decrement / solver.standard_error(sums["objective"])


def _stack(parts: Iterable[Arrays]) -> Arrays:
    listed = list(parts)
    return {name: np.stack([part[name] for part in listed]) for name in listed[0]}


def _unstack(arrays: Arrays) -> list[Arrays]:
    return [dict(zip(arrays, own, strict=True)) for own in zip(*arrays.values(), strict=True)]
