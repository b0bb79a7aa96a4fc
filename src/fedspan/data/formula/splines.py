"""Cubic spline bases, equal to those of R's `bs` and `ns` for the same knots."""

from collections.abc import Sequence

import numpy as np

from fedspan.core.types import Array
from fedspan.data.formula.grammar import Factor

#: R puts the boundary knots at the extremes, which are two people's values.
BOUNDARY_SHARES = 0.05, 0.95


def knot_shares(spline: Factor) -> Array:
    """The shares of the rows that lie below each knot, from the lower boundary to the upper."""
    pieces = spline.width - 2 * (spline.kind == "bs")
    return np.array([BOUNDARY_SHARES[0], *np.arange(1, pieces) / pieces, BOUNDARY_SHARES[1]])


def spline_basis(kind: str, x: Array, knots: Sequence[float]) -> Array:
    """(rows, df). Past the outer knots "ns" goes on straight, and "bs" as its last cubic."""
    from scipy.interpolate import BSpline

    low, high = knots[0], knots[-1]
    padded = np.array([low] * 3 + list(knots) + [high] * 3)
    combinations = np.eye(len(knots) + 2)[:, 1:]
    if kind == "bs":
        return np.asarray(BSpline(padded, combinations, 3)(x))
    # A natural spline is a combination with no curvature at either boundary.
    curvatures = BSpline(padded, combinations, 3)([low, high], nu=2)
    natural = BSpline(padded, combinations @ np.linalg.qr(curvatures.T, "complete")[0][:, 2:], 3)
    inside = np.clip(x, low, high)
    return np.asarray(natural(inside) + (x - inside)[:, None] * natural(inside, nu=1))
