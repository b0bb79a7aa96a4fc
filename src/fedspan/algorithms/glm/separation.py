"""Telling when the likelihood has no maximum, because some columns predict rows perfectly.

Newton's step then keeps its length while the gradient vanishes, and moves every row that it
moves at all towards that row's outcome.
"""

from dataclasses import dataclass

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.algorithms.glm.steps import PROBE_POWER, GLMSteps
from fedspan.algorithms.limit import Limit
from fedspan.core.federation import Federation
from fedspan.core.types import Array, Arrays

#: On its way past a far outlier, Newton's step is one-sided too, but never as short as this.
FLAT = 1e-5


@dataclass(frozen=True)
class Separation:
    #: Along this the likelihood rises for ever.
    direction: Array
    #: What the rows that are not predicted perfectly determine; None if there are no such rows.
    limit: Limit | None

    @property
    def complete(self) -> bool:
        return self.limit is None


@dataclass(frozen=True)
class Probe:
    """What the rows say of a point, and of a direction from it."""

    #: Whether every row is on its outcome's side.
    complete: bool
    #: The furthest that the direction moves a row's predictor towards its outcome, and against it.
    towards: float
    against: float


def probe(federation: Federation, steps: GLMSteps, x: Array, direction: Array) -> Probe:
    total = ask_all(federation, steps.probe, x=x, step=direction).total
    towards, against = (float(total[name]) ** (1 / PROBE_POWER) for name in ("with", "against"))
    return Probe(bool(total["unseparated"] == 0), towards, against)


def has_flattened(first: Arrays, hessian: Array, step: Array) -> bool:
    """Whether the step is long, and the loss has lost nearly all its curvature along it."""
    at_start = step @ first["gram"] @ step
    one_row = first["curvature"] / first["rows"]
    return bool(at_start > 1e3 * (step @ hessian @ step) and at_start > 1e-8 * one_row)


def find_separation(
    federation: Federation,
    steps: GLMSteps,
    first: Arrays,
    sums: Arrays,
    x: Array,
    step: Array,
    error: float,
) -> Separation | None:
    """The separation that Newton's step from x shows, if any.

    `first` and `sums` are the sites' sums at the start and at x. `error` is the step's length in
    standard errors.
    """
    moves = probe(federation, steps, x, step)
    if moves.complete:
        return Separation(x, None)
    if error > FLAT:
        return None
    gram, information = first["gram"], sums.get("information", sums["hessian"])
    direction = step
    one_sided = moves.against <= 1e-6 * moves.towards
    if not (moves.towards > 0.3 and (one_sided or error <= FLAT / 100)):
        # With many rows, the separated ones' curvature sinks below the Hessian's rounding, and the
        # step is noise. The way that x has already gone in those directions is not.
        lost = Limit.of(information, gram, faded=0).flat
        if not lost.size:
            return None
        direction = lost @ np.linalg.solve(lost.T @ gram @ lost, lost.T @ gram @ x)
        moves = probe(federation, steps, x, direction)
        if moves.against > 1e-6 * max(moves.towards, 1):
            return None
    # The separated rows' curvature adds up to about the square of the error. Other directions
    # than the one found may rest on a single such row.
    of_one_row = error**2 * max(1, float(first["weight"] / first["curvature"]))
    of_direction = float(direction @ information @ direction / (direction @ gram @ direction))
    return Separation(direction, Limit.of(information, gram, 10 * max(of_one_row, of_direction)))
