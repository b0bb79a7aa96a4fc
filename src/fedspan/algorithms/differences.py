"""Comparing a gradient's slopes with central differences."""

from collections.abc import Callable

import numpy as np

from fedspan.core.errors import SettingError
from fedspan.core.types import Array

DIRECTIONS = 5
#: Too long a difference meets curvature and too short a one rounding, so the best one counts.
_DISTANCES = (1e-3, 1e-4, 1e-5, 1e-6, 1e-7)


def central_differences(cost: Callable[[Array], float], directions: Array) -> Array:
    """The slopes of `cost(move)` at no move, by distance and direction."""
    return np.array(
        [[(cost(h * d) - cost(-h * d)) / (2 * h) for d in directions] for h in _DISTANCES]
    )


def compare_slopes(claimed: Array, measured: Array, tolerance: float, advice: str) -> float:
    """The relative error of the claimed slopes. Raises `SettingError` above the tolerance."""
    misses = np.linalg.norm(measured - claimed, axis=1)
    best = measured[misses.argmin()]
    size = max(np.linalg.norm(claimed), np.linalg.norm(best), np.finfo(float).tiny)
    if (error := float(misses.min() / size)) > tolerance:
        worst = np.abs(best - claimed).argmax()
        raise SettingError(
            f"the gradient does not match the cost: along a direction it gives the slope "
            f"{claimed[worst]:.6g} where the cost has {best[worst]:.6g}. {advice}"
        )
    return error
