"""Maximising a marginal likelihood over the covariance D of the sites' effects.

D is held as U diag(s²) Uᵀ, and moves as ΛΛᵀ with Λ = U (diag(s) + T), for a lower triangular T.
That is a covariance for every T, and smooth where a variance is 0 or a correlation is ±1.

Each exchange carries a few candidates, and the best is kept:

    Newton's step in T, which converges quadratically, on the boundary too
    Fisher scoring in D, kept positive semi-definite, which is near exact from afar when the sites
    are alike in size, and leaves a boundary that is no optimum
    for a linear model, a fixed-point step, which is near exact when D is far too large

The objective is minus the log-likelihood. The residual is Newton's step in standard errors.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedspan.algorithms.convex.method import OBJECTIVE_ROUNDING
from fedspan.algorithms.subspace import eigenpairs
from fedspan.core.errors import DataError
from fedspan.core.federation import Federation
from fedspan.core.host import Workload
from fedspan.core.types import Array, Arrays
from fedspan.regression.collinear import independent

#: One more step follows, which leaves about the square of this.
TOLERANCE = 2e-3
#: In a study, that square is to be under a millionth of a standard error.
STUDY_TOLERANCE = 5e-4
#: Within this many standard errors of the optimum, no other lengths of step are tried.
NEAR = 0.3


@dataclass(frozen=True)
class MixedMethod(Workload, ABC):
    """Fits a mixed model to "X", "y", "weight", "offset" and "Z", which has `size` columns.

    A point has the arrays "x", "basis" (U) and "spread" (s). Expanded, it also has the
    "objective", its "gradient" and "hessian" in the moving part of x and then T, and its "slope"
    and expected curvature, "fisher", in UᵀDU.
    """

    size: int = 1

    threaded = True
    #: The multiples of Newton's step that are tried far from the optimum.
    step_multiples: ClassVar[tuple[float, ...]] = (1, 0.5)

    @abstractmethod
    def start(self, federation: Federation) -> Arrays:
        """A first point, expanded and with its residual, and the mask of the "kept" columns."""

    @abstractmethod
    def expand(self, federation: Federation, points: list[Arrays], state: Arrays) -> list[Arrays]:
        """One exchange: each point, expanded. The sites keep their effects at the first."""

    def candidates(self, state: Arrays) -> list[Arrays]:
        """The points to try in the next round, with Newton's step first."""
        return _candidates(state, self.step_multiples)

    def spread_curvatures(self, state: Arrays) -> Array:
        """The Hessian's diagonal in each entry of the spread."""
        rows, columns = np.tril_indices(len(state["spread"]))
        return np.asarray(state["hessian"].diagonal()[-len(rows) :][rows == columns])

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        expanded = self.expand(federation, self.candidates(state), state)
        best = min(expanded, key=lambda point: float(point["objective"]))
        rounding = OBJECTIVE_ROUNDING * abs(state["objective"])
        if best["objective"] <= state["objective"] + rounding:
            return state | with_residual(best)
        # Near the optimum, a quadrature's error can hide a gain that its gradient shows.
        if (newton := with_residual(expanded[0]))["residual"] < state["residual"] / 2 < NEAR / 2:
            return state | newton
        return state | {"reach": state["reach"] / 8}

    def finish(self, federation: Federation, state: Arrays) -> Arrays:
        """One more exchange, after Newton's last step, at which the sites keep their effects."""
        point = self.candidates(state)[0] if state["residual"] <= TOLERANCE else state
        # A deviation within a thousandth of a standard error of 0 is 0.
        curvature = self.spread_curvatures(state)
        spread = np.where(point["spread"] ** 2 * np.abs(curvature) < 1e-6, 0, point["spread"])
        point = {"x": point["x"], "basis": point["basis"], "spread": spread}
        return state | self.expand(federation, [point], state)[0]


def stacked(points: list[Arrays]) -> Arrays:
    return {name: np.array([point[name] for point in points]) for name in ("x", "basis", "spread")}


def covariance_of(point: Arrays) -> Array:
    return np.asarray((point["basis"] * point["spread"] ** 2) @ point["basis"].T)


def triangle(size: int) -> Array:
    """(entries, size, size): a 1 at each entry of T."""
    return np.eye(size * size).reshape(size, size, size, size)[np.tril_indices(size)]


def directions(spread: Array) -> Array:
    """(entries, size, size): the derivative of UᵀDU in each entry of T."""
    half = triangle(len(spread)) * spread
    return np.asarray(half + half.mT)


def in_triangle(spread: Array, slope: Array, second: Array) -> tuple[Array, Array]:
    """The gradient and Hessian in T, from the slope in D and the curvature along `directions`."""
    entries = triangle(len(spread))
    bend = 2 * np.einsum("kac,ab,lbc->kl", entries, slope, entries)
    return np.einsum("kab,ab->k", directions(spread), slope), second + bend


def fisher_sum(precision: Array) -> Array:
    """½ Σⱼ Gⱼ ⊗ Gⱼ, for G = ZᵀV⁻¹Z. The curvature along E and F is its product with both."""
    return np.asarray(np.einsum("jac,jbd->abcd", precision, precision) / 2)


def with_residual(point: Arrays) -> Arrays:
    """An expanded point with its residual, which is at least 1 where it is no minimum."""
    step, minimum = newton_step(point)
    residual = max(np.sqrt(abs(point["gradient"] @ step)), float(not minimum))
    return point | {"residual": np.asarray(residual), "reach": np.asarray(1.0)}


def newton_step(point: Arrays, radius: float = np.inf) -> tuple[Array, bool]:
    """Newton's step, downhill even at negative curvature, and whether there was none.

    The step is cut to `radius` along each axis of the Hessian, once that has a unit diagonal.
    """
    lengths = np.sqrt(np.maximum(np.abs(point["hessian"].diagonal()), 1e-300))
    values, vectors = np.linalg.eigh(point["hessian"] / np.outer(lengths, lengths))
    along = vectors.T @ (point["gradient"] / lengths) / np.maximum(np.abs(values), 1e-13)
    return -vectors @ along.clip(-radius, radius) / lengths, bool(values[0] > -1e-6)


def _candidates(state: Arrays, step_multiples: Sequence[float]) -> list[Arrays]:
    spread, reach = state["spread"], float(state["reach"])
    entries, step = triangle(len(spread)), newton_step(state)[0]
    moving = len(step) - len(entries)

    def point(change: Array, covariance: Array) -> Arrays:
        x = state["x"].copy()
        x[np.flatnonzero(state["kept"])[:moving]] += change
        variances, turn = eigenpairs(covariance)
        # The root of a variance that is only rounding would differ much between processors.
        variances = np.where(variances > 1e-14 * variances[-1], variances, 0)
        basis = state["basis"] @ turn[:, ::-1]
        return {"x": x, "basis": basis, "spread": np.sqrt(variances[::-1].clip(0))}

    def newton(step: Array) -> Arrays:
        factor = np.diag(spread) + np.tensordot(step[moving:], entries, 1)
        moved = point(step[:moving], factor @ factor.T)
        if "x_slopes" in state:
            moved["x"] += step @ state["x_slopes"]
        return moved

    def toward(covariance: Array, share: float) -> Arrays:
        return point(share * alone, (1 - share) * np.diag(spread**2) + share * covariance)

    alone = -np.linalg.lstsq(state["hessian"][:moving, :moving], state["gradient"][:moving])[0]
    scored = _fisher_scoring(np.diag(spread**2), state["slope"], state["fisher"])
    if state["residual"] < NEAR and reach == 1:
        return [newton(step), toward(scored, 1)]
    # Along a nearly flat axis Newton's step is wild, and spoils every multiple of it.
    cut = [newton_step(state, radius)[0] for radius in (2, 0.4)][: len(step_multiples) // 2]
    steps = [*(share * step for share in step_multiples), *cut]
    last = toward(_fixed_point(state), reach) if "trace" in state else toward(scored, reach / 2)
    return [*(newton(reach * step) for step in steps), toward(scored, reach), last]


def _fixed_point(state: Arrays) -> Array:
    """The covariance D rescaled by the ratio of the effects' scatter to their "trace".

    Twice the slope is that trace less the scatter.
    """
    spread, trace = state["spread"], state["trace"]
    values, vectors = np.linalg.eigh(trace * np.outer(spread, spread))
    root = (vectors / np.sqrt(values.clip(1e-12))) @ vectors.T * np.outer(spread, spread)
    return np.asarray(root @ (trace - 2 * state["slope"]) @ root)


def _fisher_scoring(covariance: Array, slope: Array, fisher: Array) -> Array:
    """The covariance that minimises the quadratic model, by accelerated projected gradients."""
    # In these coordinates the curvature of sites that are alike is the same in every direction.
    scale, scaled = np.eye(len(slope)), fisher
    for _ in range(4):
        values, vectors = np.linalg.eigh(np.einsum("accb->ab", scaled))
        scale = scale @ vectors * np.maximum(values, 1e-14 * values[-1]) ** -0.25
        scaled = np.einsum("abcd,ai,bj,ck,dl->ijkl", fisher, *[scale] * 4, optimize=True)
    curvature, inverse = scaled.reshape(slope.size, -1), np.linalg.inv(scale)
    start, slope = inverse @ covariance @ inverse.T, scale.T @ slope @ scale
    rate = 1 / np.linalg.eigvalsh(curvature)[-1]
    current = ahead = start
    for number in range(200):
        gradient = slope + (curvature @ (ahead - start).ravel()).reshape(slope.shape)
        values, vectors = np.linalg.eigh(ahead - rate * gradient)
        last, current = current, (vectors * values.clip(0)) @ vectors.T
        if np.abs(current - last).max() <= 1e-6 * np.abs(current - start).max():
            break
        ahead = current + number / (number + 3) * (current - last)
    return np.asarray(scale @ current @ scale.T)


def check_identified(fisher: Array) -> None:
    """Refuse effects whose covariance the sites' rows cannot determine."""
    entries = directions(np.ones(len(fisher)))
    information = np.einsum("kab,abcd,lcd->kl", entries, fisher, entries)
    if not independent(information, float(information.diagonal().max())).all():
        raise DataError(
            "the random slopes cannot be told from each other or from the intercept: each needs "
            "a column that varies within sites"
        )
