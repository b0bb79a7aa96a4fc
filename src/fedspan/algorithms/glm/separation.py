"""Telling when the likelihood has no maximum, because some columns predict rows perfectly.

Newton's step then keeps its length while the gradient vanishes, and moves every row that it
moves at all towards that row's outcome.
"""

from dataclasses import dataclass

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.algorithms.glm.steps import PROBE_POWER, GLMSteps
from fedspan.core.federation import Federation
from fedspan.core.types import Array, Arrays

#: On its way past a far outlier, Newton's step is one-sided too, but never as short as this.
FLAT = 1e-5


@dataclass(frozen=True)
class Separation:
    #: Whether every row is predicted perfectly.
    complete: bool
    #: Along this the likelihood rises for ever.
    direction: Array


def has_flattened(first: Arrays, hessian: Array, step: Array) -> bool:
    """Whether the step is long, and the loss has lost nearly all its curvature along it."""
    at_start = step @ first["gram"] @ step
    one_row = first["curvature"] / first["rows"]
    return bool(at_start > 1e3 * (step @ hessian @ step) and at_start > 1e-8 * one_row)


def find_separation(
    federation: Federation, steps: GLMSteps, x: Array, step: Array, error: float
) -> Separation | None:
    """The separation that Newton's step shows, if any. `error` is its length in standard errors."""
    answer = ask_all(federation, steps.probe, x=x, step=step)
    if answer.total["unseparated"] == 0:
        return Separation(True, x)
    # Older checkpoints hold the maxima themselves.
    moves = answer.high or {
        name: power ** (1 / PROBE_POWER) for name, power in answer.total.items()
    }
    towards, against = float(moves["with"]), float(moves["against"])
    one_sided = error <= FLAT and against <= 1e-6 * towards
    if towards > 0.3 and (one_sided or error <= FLAT / 100):
        return Separation(False, step)
    return None


def involved(separation: Separation, standardised: Array) -> tuple[Array, Array]:
    """The features that have no finite estimate, and those most to blame, strongest first."""
    sizes = np.abs(standardised) / np.abs(standardised).max()
    order = np.argsort(-sizes, kind="stable")
    diverging = np.full(len(sizes), True) if separation.complete else sizes > 1e-4
    return diverging, order[sizes[order] > (0.25 if separation.complete else 1e-4)]
