"""Smooth convex losses: the two of the FedSplit paper, and the bases for a user's own."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from fedspan.algorithms.convex.expansion import DifferencedExpansion, Expansion, LinearExpansion
from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError
from fedspan.core.types import Array

Terms = tuple[Array, Array, Array]


class ConvexLoss(ABC):
    """The base of any smooth convex loss of a site's rows. A subclass writes `value_and_gradient`.

    Examples:
        >>> class SquaredDistance(ConvexLoss):
        ...     def value_and_gradient(self, cohort, x):
        ...         gaps = cohort.spread(x) - cohort.rows["X"]
        ...         return cohort.totals((gaps**2).sum(axis=1)), cohort.totals(2 * gaps)
    """

    #: Whether several cohorts may be evaluated at once.
    thread_safe: ClassVar[bool] = False

    @property
    def quadratic(self) -> bool:
        """Whether the Hessian is the same everywhere, so that it can be factorised once."""
        return False

    def width(self, cohort: Cohort) -> int:
        """The length d of x."""
        return int(cohort.rows["X"].shape[1])

    @abstractmethod
    def value_and_gradient(self, cohort: Cohort, x: Array) -> tuple[Array, Array]:
        """Each site's loss (sites,) and gradient (sites, d) at its own row of x (sites, d)."""

    def expand(self, cohort: Cohort, x: Array) -> Expansion:
        """The losses near x, which is one point (d,) or one for each site."""
        points = np.broadcast_to(x, (len(cohort), x.shape[-1]))
        return DifferencedExpansion(points, partial(self.value_and_gradient, cohort))


class LinearLoss(ConvexLoss):
    """The base of a loss Σᵢ wᵢ ℓ(aᵢᵀx + oᵢ, yᵢ) over a site's rows. A subclass writes `terms`.

    The rows hold "X" and "y", and may hold "weight" and "offset".

    Examples:
        >>> class PoissonLoss(LinearLoss):
        ...     def terms(self, predictor, y):
        ...         mean = np.exp(predictor)
        ...         return mean - y * predictor, mean - y, mean
    """

    profiled: ClassVar[bool] = False

    @abstractmethod
    def terms(self, predictor: Array, y: Array) -> Terms:
        """For each row: ℓ, and its first and second derivatives in the predictor."""

    def predictor(self, cohort: Cohort, x: Array) -> Array:
        X = cohort.rows["X"]
        product: Array = X @ x if x.ndim == 1 else cohort.matmul(X, x)
        return product + cohort.rows["offset"] if "offset" in cohort.rows else product

    def weights(self, cohort: Cohort) -> Array | None:
        return cohort.rows.get("weight")

    def value_and_gradient(self, cohort: Cohort, x: Array) -> tuple[Array, Array]:
        near = self.expand(cohort, x)
        return near.value, near.gradient

    def expand(self, cohort: Cohort, x: Array) -> LinearExpansion:
        predictor = self.predictor(cohort, x)
        value, slope, curvature = self.terms(predictor, cohort.rows["y"])
        if slope.shape != predictor.shape:
            raise DataError("the loss must give one number for each row: is y a flat array?")
        if (weight := self.weights(cohort)) is not None:
            value, slope, curvature = (weight * term for term in (value, slope, curvature))
        return LinearExpansion(cohort, predictor, value, slope, curvature, self.profiled)


@dataclass(frozen=True)
class LeastSquares(LinearLoss):
    """The loss ‖Xx − y‖²/2 of a site's rows "X" and "y".

    Examples:
        >>> method = FederatedNewton(LeastSquares())
    """

    thread_safe = True

    @property
    def quadratic(self) -> bool:
        return True

    def terms(self, predictor: Array, y: Array) -> Terms:
        residual = predictor - y
        return residual**2 / 2, residual, np.ones_like(residual)


@dataclass(frozen=True)
class Logistic(LinearLoss):
    """The logistic loss of a site's rows "X", with labels "y" of 0 and 1, or of −1 and 1.

    It is Σᵢ log(1 + exp(−bᵢaᵢᵀx)), where bᵢ is 1 for the label 1, and else −1.

    Examples:
        >>> method = FederatedNewton(Logistic())
    """

    thread_safe = True

    def terms(self, predictor: Array, y: Array) -> Terms:
        if ((y != 0) & (np.abs(y) != 1)).any():
            raise DataError("the logistic loss needs the labels 0 and 1, or −1 and 1")
        return logistic_terms(predictor, (y > 0).astype(float))


def logistic_terms(predictor: Array, share: Array) -> Terms:
    """The cross-entropy of shares in [0, 1], without cancellation far into either tail."""
    margin = np.abs(predictor)
    odds = np.exp(-margin)
    likely = 1 / (1 + odds)
    # Signs select by arithmetic, which is faster than np.where on outcomes in random order.
    sign = np.copysign(1.0, predictor)
    against = (1 + sign) / 2 - sign * share
    unlikely = odds * likely
    return np.log1p(odds) + against * margin, sign * (against - unlikely), unlikely * likely
