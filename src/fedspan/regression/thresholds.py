"""Keeping a model's thresholds in order, since crossed ones give a class a negative probability."""

from collections.abc import Sequence

import numpy as np

from fedspan.algorithms.convex.quadratic import cholesky, solve_definite
from fedspan.core.types import Array
from fedspan.regression.model import Predictor, blocks

#: One step may close the gap between two thresholds by this share of it.
MOST_CLOSED = 0.9
#: A gap is not closed below this, so that rounding cannot turn it round.
LEAST_GAP = 1e-12


def gap_matrix(predictors: Sequence[Predictor], columns: int) -> Array:
    """The matrix that turns the parameters into the gaps between neighbouring thresholds."""
    parts = blocks(predictors, columns)
    places = [part.start for each, part in zip(predictors, parts, strict=True) if each.threshold]
    return np.diff(np.equal.outer(places, np.arange(parts[-1].stop)).astype(float), axis=0)


def keep_in_order(step: Array, theta: Array, information: Array, gaps: Array) -> Array:
    """The step nearest to Newton's, in the norm of the information, that closes no gap too far.

    The other parameters still move all the way. So where a class has no rows, the thresholds
    around it come together, and the rest reach the fit without that class.
    """
    excess = -gaps @ step - MOST_CLOSED * (gaps @ theta - LEAST_GAP)
    if not (excess > 0).any():
        return step
    from scipy.optimize import nnls

    # The constraints' Lagrange multipliers λ ≥ 0 minimise λᵀ G I⁻¹ Gᵀ λ / 2 − λᵀ excess.
    pushes = solve_definite(information, gaps.T)
    root = cholesky(gaps @ pushes)
    return np.asarray(step + pushes @ nnls(root.T, np.linalg.solve(root, excess))[0])
