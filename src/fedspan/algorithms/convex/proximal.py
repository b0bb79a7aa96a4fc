"""Solvers for prox(v) = argmin s·fⱼ(u) + ‖u − v‖²/2, at all sites of a cohort at once.

Both start at the coordinator's x, where the solution lies once FedSplit has converged. An
inexact solve then slows FedSplit down but does not move its fixed points.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedspan.algorithms.convex.expansion import Expansion
from fedspan.algorithms.convex.losses import ConvexLoss
from fedspan.algorithms.convex.method import OBJECTIVE_ROUNDING
from fedspan.core.checks import check_integer, check_number
from fedspan.core.cohort import Cohort
from fedspan.core.types import Array

#: The widest Hessians that a site forms: for each Newton step, and once for a quadratic loss.
MAX_DIRECT_WIDTH = 64
MAX_FACTORISED_WIDTH = 1_000
MAX_NEWTON_STEPS = 50
MAX_HALVINGS = 60
MAX_CONJUGATE_STEPS = 500


@dataclass(frozen=True)
class Subproblem:
    """s·fⱼ(u) + ‖u − v‖²/2 for each site, with the loss already expanded at `start`."""

    loss: ConvexLoss
    cohort: Cohort
    #: (sites,) and (sites, d).
    step: Array
    v: Array
    start: Array
    near: Expansion

    def value(self, u: Array, near: Expansion) -> Array:
        return np.asarray(self.step * near.value + np.vecdot(u - self.v, u - self.v) / 2)

    def gradient(self, u: Array, near: Expansion) -> Array:
        return np.asarray(self.step[:, None] * near.gradient + (u - self.v))

    def hessians(self, near: Expansion) -> Array:
        return np.asarray(self.step[:, None, None] * near.hessians() + np.eye(self.v.shape[1]))


@dataclass(frozen=True)
class GradientProx:
    """An inexact proximal step, as in the FedSplit paper: gradient steps of 1/(1 + s(ℓ + L)/2).

    Args:
        steps: How many a site takes.
        strong_convexity, smoothness: ℓ and L, as `curvature_bounds` gives them.

    Examples:
        >>> method = FedSplit(LeastSquares(), 0.25, prox=GradientProx(10, 1.0, 16.0))
    """

    steps: int
    strong_convexity: float
    smoothness: float

    def __post_init__(self) -> None:
        check_integer("steps", self.steps)
        check_number("strong_convexity", self.strong_convexity, minimum=0)
        check_number("smoothness", self.smoothness, above=0, minimum=self.strong_convexity)

    def site_bytes(self, width: int) -> int:
        return 8 * 4 * width

    def solve(self, problem: Subproblem) -> Array:
        rate = 1 / (1 + problem.step[:, None] * (self.strong_convexity + self.smoothness) / 2)
        u: Array = problem.start - rate * problem.gradient(problem.start, problem.near)
        for _ in range(self.steps - 1):
            u = u - rate * problem.gradient(u, problem.loss.expand(problem.cohort, u))
        return u


@dataclass(frozen=True)
class ExactProx:
    """A proximal step solved by Newton's method at each site.

    Least squares takes one step with (I + sAⱼᵀAⱼ)⁻¹, computed once. Where that matrix would
    dwarf a site's rows, conjugate gradients take its place.

    Args:
        tolerance: Stop once the subproblem's gradient has shrunk by this factor.

    Examples:
        >>> method = FedSplit(Logistic(), 0.25, prox=ExactProx(tolerance=1e-6))
    """

    tolerance: float = 1e-10

    def __post_init__(self) -> None:
        check_number("tolerance", self.tolerance, above=0, below=1)

    def site_bytes(self, width: int) -> int:
        return 8 * width * (8 + 3 * min(width, MAX_DIRECT_WIDTH))

    def solve(self, problem: Subproblem) -> Array:
        cohort, near, width = problem.cohort, problem.near, problem.v.shape[1]
        u = np.broadcast_to(problem.start, problem.v.shape)
        gradient = problem.gradient(u, near)
        affordable = max(MAX_DIRECT_WIDTH, (2 * cohort.sizes).min(initial=MAX_FACTORISED_WIDTH))
        if problem.loss.quadratic and width <= affordable:
            inverses = cohort.cached(
                ("prox", problem.step.tobytes()), lambda: np.linalg.inv(problem.hessians(near))
            )
            return np.asarray(u - (inverses @ gradient[:, :, None])[:, :, 0])

        rounding = 16 * np.finfo(float).eps * (_lengths(u) + _lengths(problem.v))
        goal = np.maximum(self.tolerance * _lengths(gradient), rounding)
        unsolved = _lengths(gradient) > 0
        for _ in range(MAX_NEWTON_STEPS):
            before, length = problem.value(u, near), _lengths(gradient)
            direction = _newton_direction(problem, near, gradient * unsolved[:, None], goal)
            u, near = _line_search(problem, u, direction, before)
            gradient = problem.gradient(u, near)
            flat = problem.value(u, near) >= before - OBJECTIVE_ROUNDING * np.abs(before)
            stalled = flat & (_lengths(gradient) > length / 2)
            unsolved &= (_lengths(gradient) > goal) & ~stalled
            if not unsolved.any():
                break
        return u


ProximalSolver = ExactProx | GradientProx


def _newton_direction(problem: Subproblem, near: Expansion, gradient: Array, goal: Array) -> Array:
    if gradient.shape[1] <= MAX_DIRECT_WIDTH:
        hessians = problem.hessians(near)
        # Far from the solution, huge curvature can swamp the identity.
        diagonals = np.einsum("sii->si", hessians)
        diagonals *= 1 + 1e-13
        return -np.linalg.solve(hessians, gradient[:, :, None])[:, :, 0]
    if not problem.loss.quadratic:
        goal = np.maximum(goal, 1e-2 * _lengths(gradient))
    return _conjugate_gradients(
        lambda vectors: problem.step[:, None] * near.times(vectors) + vectors, -gradient, goal / 2
    )


def _line_search(
    problem: Subproblem, u: Array, direction: Array, before: Array
) -> tuple[Array, Expansion]:
    """Each site halves its step until its subproblem's value does not rise."""
    for _ in range(MAX_HALVINGS):
        trial = u + direction
        near = problem.loss.expand(problem.cohort, trial)
        lower = problem.value(trial, near) <= before + OBJECTIVE_ROUNDING * np.abs(before)
        accepted = lower | (np.vecdot(problem.gradient(trial, near), direction) <= 0)
        if accepted.all():
            break
        direction = np.where(accepted[:, None], direction, direction / 2)
    return trial, near


def _conjugate_gradients(times: Callable[[Array], Array], right: Array, goal: Array) -> Array:
    """Solve one system a site, each until its residual is no longer than its goal."""
    solution, residual, direction = np.zeros_like(right), right.copy(), right.copy()
    squares = np.vecdot(residual, residual)
    for _ in range(MAX_CONJUGATE_STEPS):
        if not (active := squares > goal**2).any():
            break
        image = times(direction)
        length = np.where(active, squares / np.vecdot(direction, image), 0)[:, None]
        solution += length * direction
        residual -= length * image
        squares, previous = np.vecdot(residual, residual), squares
        direction = residual + np.where(active, squares / previous, 0)[:, None] * direction
    return solution


def _lengths(vectors: Array) -> Array:
    return np.asarray(np.sqrt(np.vecdot(vectors, vectors)))
