"""Minimising a convex quadratic at the coordinator, alone or with an ℓ₁ term."""

import numpy as np

from fedspan.core.types import Array


def solve_definite(matrix: Array, right: Array) -> Array:
    """matrix⁻¹ right. A singular matrix gets just enough added to its diagonal to be solved."""
    from scipy.linalg import cho_solve  # slow to import, and sites never need it

    if not len(matrix):
        return np.zeros_like(right)
    return np.asarray(cho_solve((cholesky(matrix), True), right, check_finite=False))


def cholesky(matrix: Array) -> Array:
    """The lower factor of a positive semi-definite matrix, shifted if rounding demands it."""
    diagonal = np.diag(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1.0))
    for shift in (0.0, *np.logspace(-14, 0, 8)):
        try:
            return np.linalg.cholesky(matrix + shift * diagonal)
        except np.linalg.LinAlgError:
            continue
    raise np.linalg.LinAlgError("the Hessian is not positive semi-definite: is the loss convex?")


def solve_lasso(hessian: Array, gradient: Array, x: Array, l1: Array) -> Array:
    """argmin over u of gᵀ(u − x) + (u − x)ᵀH(u − x)/2 + Σₖ l1ₖ|uₖ|, with exact zeros.

    An active-set method: solve for the coordinates that are not zero with their signs fixed,
    stop at the first that would change sign, and free more once none does. Unlike coordinate
    descent, it is not slowed by correlated columns.
    """
    u, signs = x.astype(float), np.sign(x)
    active = (x != 0) | (l1 == 0)
    for _ in range(100 + 20 * len(x)):
        slope = gradient + hessian @ (u - x) + l1 * signs
        move = np.zeros_like(u)
        move[active] = -solve_definite(hessian[np.ix_(active, active)], slope[active])
        crossing = np.flatnonzero((l1 > 0) & (signs * (u + move) < 0))
        if len(crossing):
            reach = -u[crossing] / move[crossing]
            u += reach.min() * move
            stopped = crossing[reach == reach.min()]
            u[stopped], signs[stopped], active[stopped] = 0, 0, False
            continue
        u += move
        slope = gradient + hessian @ (u - x)
        rounding = 1e-12 * (l1 + np.abs(gradient))
        excess = np.where(active, 0, np.abs(slope) - l1 - rounding)
        if not (excess > 0).any():
            break
        worst = np.argsort(-excess)[: min((excess > 0).sum(), 4 + active.sum() // 4)]
        signs[worst], active[worst] = -np.sign(slope[worst]), True
    return u
