"""The random problems of the FedSplit paper, with their pooled answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedspan.algorithms.convex import (
    ConvexLoss,
    FederatedNewton,
    LeastSquares,
    Logistic,
    curvature_bounds,
)
from fedspan.core.loop import Algorithm, Result, run
from fedspan.core.sitedata import SiteData
from fedspan.core.types import Array
from fedspan.engines import connect


@dataclass(frozen=True)
class Problem:
    loss: ConvexLoss
    #: (sites, rows, d) and (sites, rows).
    A: Array
    b: Array

    @cached_property
    def sites(self) -> SiteData:
        pairs = enumerate(zip(self.A, self.b, strict=True))
        return SiteData.from_sites({f"site {j}": {"X": A, "y": b} for j, (A, b) in pairs})

    @cached_property
    def grams(self) -> Array:
        return np.asarray(self.A.mT @ self.A)

    @cached_property
    def optimum(self) -> Array:
        with connect(self.sites) as federation:
            return run(FederatedNewton(self.loss), federation, rounds=50, tolerance=1e-9).state["x"]

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """ℓ at the optimum, and L at zero, where the logistic loss is most curved."""
        with connect(self.sites) as federation:
            at_optimum = curvature_bounds(federation, self.loss, self.optimum)
            return at_optimum[0], curvature_bounds(federation, self.loss)[1]

    def gap(self, x: Array) -> float:
        """F(x) − F*. For least squares it is free of the cancellation in that difference."""
        if self.loss.quadratic:
            return float((x - self.optimum) @ self._pooled_gram @ (x - self.optimum) / 2)
        return float(np.sum(self._logistic_losses(x) - self._best_losses))

    def solve(self, algorithm: Algorithm, rounds: int, tolerance: float | None = None) -> Result:
        """Run from zero, with the gap after each round in the history."""
        with connect(self.sites) as federation:
            return run(
                algorithm,
                federation,
                rounds=rounds,
                tolerance=tolerance,
                criterion="gap",
                monitor=lambda _, state: {"gap": self.gap(state["x"])},
            )

    def biased_point(self, filters: Sequence[Array] | Array) -> Array:
        """The x with Σⱼ Sⱼ(AⱼᵀAⱼx − Aⱼᵀbⱼ) = 0, for one matrix Sⱼ a site."""
        moments = self.A.mT @ self.b[:, :, None]
        return np.linalg.solve((filters @ self.grams).sum(0), (filters @ moments).sum(0))[:, 0]

    def fedgd_limit(self, step: float, epochs: int) -> Array:
        contraction = np.eye(self.A.shape[2]) - step * self.grams
        powers = [np.linalg.matrix_power(contraction, k) for k in range(epochs)]
        return self.biased_point(np.sum(powers, axis=0))

    def fedprox_limit(self, step: float) -> Array:
        return self.biased_point(np.linalg.inv(np.eye(self.A.shape[2]) + step * self.grams))

    def best_gradient_step(self) -> float:
        """The fixed step at which FedGD with e = 1 is fastest on least squares."""
        eigenvalues = np.linalg.eigvalsh(self.grams.mean(axis=0))
        return float(2 / (eigenvalues[0] + eigenvalues[-1]))

    @cached_property
    def _pooled_gram(self) -> Array:
        return np.asarray(self.grams.sum(axis=0))

    @cached_property
    def _best_losses(self) -> Array:
        return self._logistic_losses(self.optimum)

    def _logistic_losses(self, x: Array) -> Array:
        return np.asarray(np.logaddexp(0, -self.b * (self.A @ x)))


def isotropic(sites: int, rows: int, width: int, seed: int) -> Problem:
    generator = np.random.default_rng(seed)
    return _least_squares(generator.normal(size=(sites, rows, width)), generator)


def spiked(sites: int, rows: int, width: int, kappa: float, seed: int) -> Problem:
    """Aⱼ = UⱼΛVⱼ, with Haar Uⱼ and Vⱼ, and Λ = diag(√κ, 1, …, 1)."""
    generator = np.random.default_rng(seed)

    def haar(height: int) -> Array:
        q, r = np.linalg.qr(generator.normal(size=(sites, height, width)))
        return np.asarray(q * np.sign(np.diagonal(r, axis1=1, axis2=2))[:, None, :])

    singular_values = np.append(np.sqrt(kappa), np.ones(width - 1))
    return _least_squares(haar(rows) * singular_values @ haar(width), generator)


def logistic(sites: int, rows: int, width: int, seed: int) -> Problem:
    generator = np.random.default_rng(seed)
    A = generator.normal(size=(sites, rows, width))
    margins = A @ generator.normal(size=width) + generator.logistic(size=(sites, rows))
    return Problem(Logistic(), A, np.sign(margins))


def _least_squares(A: Array, generator: np.random.Generator) -> Problem:
    truth = generator.normal(size=A.shape[2])
    return Problem(LeastSquares(), A, A @ truth + generator.normal(size=A.shape[:2]))
