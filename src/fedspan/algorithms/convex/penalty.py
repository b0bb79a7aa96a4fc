"""Penalties, which only the coordinator evaluates."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedspan.algorithms.convex.quadratic import solve_lasso
from fedspan.core.errors import SettingError
from fedspan.core.types import Array


@dataclass(frozen=True, eq=False)
class ElasticNet:
    """The penalty g(x) = Σₖ l1ₖ|xₖ| + l2ₖxₖ²/2.

    Args:
        l1, l2: The lasso's and the ridge's strength: one number, or one for each coordinate.

    Examples:
        >>> ElasticNet(l1=1.0, l2=2.0).value(np.array([3.0, -1.0]))
        14.0
    """

    l1: Array | float = 0.0
    l2: Array | float = 0.0

    def __post_init__(self) -> None:
        if not all((np.isfinite(s) & (np.asarray(s) >= 0)).all() for s in (self.l1, self.l2)):
            raise SettingError("the strengths l1 and l2 must be finite and at least 0")

    def value(self, x: Array) -> float:
        l1, l2 = self._strengths(x)
        return float(np.sum(l1 * np.abs(x) + l2 * x**2 / 2))

    def prox(self, v: Array, step: float, guess: Array) -> Array:
        """argmin step·g(u) + ‖u − v‖²/2, which needs no guess."""
        l1, l2 = self._strengths(v)
        return np.asarray(np.sign(v) * np.maximum(np.abs(v) - step * l1, 0) / (1 + step * l2))

    def minimize(self, hessian: Array, gradient: Array, x: Array) -> Array:
        """The minimiser of g plus the quadratic that has this gradient and Hessian at x."""
        l1, l2 = self._strengths(x)
        return solve_lasso(hessian + np.diag(l2), gradient + l2 * x, x, l1)

    def _strengths(self, x: Array) -> tuple[Array, Array]:
        try:
            return np.broadcast_to(self.l1, x.shape), np.broadcast_to(self.l2, x.shape)
        except ValueError:
            raise SettingError(
                f"l1 and l2 must each be one number, or one for each of the {len(x)} coefficients"
            ) from None


@dataclass(frozen=True, eq=False)
class WhitenedPenalty:
    """g(Wθ) as a function of θ. Its prox is solved for x = Wθ, where g is separable."""

    penalty: ElasticNet
    whitener: Array

    def value(self, theta: Array) -> float:
        return self.penalty.value(self.whitener @ theta)

    def prox(self, v: Array, step: float, guess: Array) -> Array:
        x = self.unwhiten(guess)
        gradient = self._root.T @ (self._root @ x - v) / step
        return np.asarray(self._root @ self.penalty.minimize(self._metric / step, gradient, x))

    def unwhiten(self, theta: Array) -> Array:
        """Wθ, with the zeros that rounding has blurred made exact again."""
        x = self.whitener @ theta
        return np.where(np.abs(x) > 1e-12 * (np.abs(self.whitener) @ np.abs(theta)), x, 0)

    @cached_property
    def _root(self) -> Array:
        return np.linalg.inv(self.whitener)

    @cached_property
    def _metric(self) -> Array:
        return np.asarray(self._root.T @ self._root)
