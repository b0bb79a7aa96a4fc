"""L-BFGS, one step at a time: it proposes one point a round and is told the value there.

SciPy's version owns its loop, so it could neither be checkpointed nor run several problems
in the same exchanges.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import ClassVar

import numpy as np

from fedspan.core.types import Array, Arrays

MEMORY = 30


@dataclass(frozen=True)
class LBFGS:
    #: Stands for progress not yet seen; the round loop refuses infinity.
    UNKNOWN: ClassVar[float] = 1e30

    #: The point to evaluate next.
    trial: Array
    #: The best point so far, its value (empty before the first) and its gradient.
    point: Array
    value: Array
    gradient: Array
    #: Past steps and the changes of the gradient over them, oldest first.
    steps: Array
    changes: Array
    #: The last decreases of the value, then the one expected of the trial.
    progress: Array

    @classmethod
    def starting_at(cls, point: Array) -> "LBFGS":
        none = np.empty((0, len(point)))
        progress = np.full(3, cls.UNKNOWN)
        return cls(point, point, np.empty(0), np.zeros_like(point), none, none, progress)

    @property
    def recent_gain(self) -> float:
        """Roughly how much the value is still falling by in a round."""
        return float(self.progress.max())

    def update(
        self,
        value: float,
        gradient: Array,
        precondition: Callable[[Array], Array],
        reset_above: float,
    ) -> "LBFGS":
        """Take in the trial's outcome. `precondition` approximates the inverse Hessian there.

        A decrease of more than `reset_above` clears the memory.
        """
        step, change = self.trial - self.point, gradient - self.gradient
        slope = self.gradient @ step
        steps, changes, decrease = self.steps, self.changes, self.UNKNOWN
        if self.value.size:
            decrease = self.value[0] - value
            if decrease < -1e-4 * slope:
                shorter = np.clip(slope / (2 * (decrease + slope)), 0.1, 0.5)
                progress = np.minimum(self.progress, -100 * slope)
                return replace(self, trial=self.point + shorter * step, progress=progress)
            if decrease > reset_above:
                steps, changes = steps[:0], changes[:0]
            elif step @ change > -1e-3 * slope:
                steps = np.vstack([steps, step])[-MEMORY:]
                changes = np.vstack([changes, change])[-MEMORY:]
        direction = -_inverse_hessian_times(gradient, steps, changes, precondition)
        if steps is self.steps and gradient @ step < 0:
            # The value is concave along the last step, so go further that way.
            direction = direction + step
        progress = np.array([self.progress[1], decrease, -(gradient @ direction) / 2])
        here = self.trial
        return LBFGS(here + direction, here, np.array([value]), gradient, steps, changes, progress)

    def stopped(self) -> "LBFGS":
        return replace(self, progress=np.zeros(3))

    def to_arrays(self, prefix: str) -> Arrays:
        return {f"{prefix}/{field.name}": getattr(self, field.name) for field in fields(self)}

    @classmethod
    def from_arrays(cls, arrays: Arrays, prefix: str) -> "LBFGS":
        return cls(**{field.name: arrays[f"{prefix}/{field.name}"] for field in fields(cls)})


def _inverse_hessian_times(
    vector: Array, steps: Array, changes: Array, precondition: Callable[[Array], Array]
) -> Array:
    """The two-loop recursion (Nocedal and Wright, Algorithm 7.4)."""
    curvatures = np.einsum("ij,ij->i", steps, changes)
    weights = np.zeros(len(steps))
    for i in reversed(range(len(steps))):
        weights[i] = steps[i] @ vector / curvatures[i]
        vector = vector - weights[i] * changes[i]
    vector = precondition(vector)
    if len(steps):
        vector = vector * curvatures[-1] / (changes[-1] @ precondition(changes[-1]))
    for i in range(len(steps)):
        vector = vector + (weights[i] - changes[i] @ vector / curvatures[i]) * steps[i]
    return vector
