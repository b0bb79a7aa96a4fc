"""A fitted personalised model, linear or not, in the one form that scoring and intervals use."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedspan.core.types import Array, Arrays
from fedspan.models.personal.nonlinear.terms import Ramps, Terms
from fedspan.models.personal.shrunk.model import Shared

#: No row's noise is taken to be under this share of the usual.
LEAST_NOISE = 0.4
#: The terms are many times as wide as X, so new rows are scored this many at a time.
PIECE_ROWS = 4096


@dataclass(frozen=True)
class Predictor:
    """Site i scores a row as φ(x)·γ + z(x)·uᵢ, and its head uᵢ has the covariance D² + BBᵀ.

    In a linear model φ(x) = z(x) = x. For a regression, D and B are in units of the noise.
    """

    #: γ, (terms, outputs).
    coefficients: Array
    #: The diagonal of D, and B.
    scales: Array
    basis: Array
    terms: Terms | None = None
    #: The terms that make up z. None means all.
    head_terms: Array | None = None
    #: How fast a regression's noise grows with the shared score.
    noise_slope: float = 0.0

    @classmethod
    def linear(cls, shared: Shared) -> Self:
        return cls(shared.mean, np.full(len(shared.mean), shared.residual_spread), shared.factors)

    def features(self, X: Array) -> Array:
        return X if self.terms is None else self.terms.matrix(X)

    def split(self, features: Array) -> tuple[Array, Array]:
        """Return the shared scores φ·γ, and the features z that the heads multiply."""
        scores = features @ self.coefficients
        return scores, features if self.head_terms is None else features[:, self.head_terms]

    def shared_scores(self, X: Array) -> Array:
        """φ(x)·γ: the scores at a site that has no head."""
        return np.vstack([self.features(X[rows]) @ self.coefficients for rows in pieces(X)])

    def noise_scales(self, scores: Array) -> Array:
        """Each row's noise, relative to that of a row whose score is the target's mean."""
        return np.asarray(np.maximum(1 + self.noise_slope * scores, LEAST_NOISE))

    def loadings(self, Z: Array) -> Array:
        """Z[D, B]: how the scores depend on a head's standard normal coordinates."""
        return np.hstack([Z * self.scales, Z @ self.basis])

    def heads(self, coordinates: Array) -> Array:
        """[D, B]v for each v along the last axis."""
        own, along = np.split(coordinates, [len(self.scales)], axis=-1)
        return np.asarray(own * self.scales + along @ self.basis.T)

    def to_arrays(self, prefix: str = "") -> Arrays:
        arrays = {"coefficients": self.coefficients, "scales": self.scales, "basis": self.basis}
        if self.terms is not None and self.head_terms is not None:
            terms = self.terms.compact()
            arrays |= {"ramps": terms.ramps.table, "factors": terms.factors}
            arrays |= {"head_terms": self.head_terms, "noise_slope": np.array(self.noise_slope)}
        return {prefix + name: array for name, array in arrays.items()}

    @classmethod
    def from_arrays(cls, arrays: Arrays, prefix: str = "") -> Self:
        own = {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}
        linear = own["coefficients"], own["scales"], own["basis"]
        if "ramps" not in own:
            return cls(*linear)
        terms = Terms(Ramps(own["ramps"]), own["factors"])
        return cls(*linear, terms, own["head_terms"], float(own["noise_slope"]))


def pieces(X: Array) -> Iterator[slice]:
    return (slice(start, start + PIECE_ROWS) for start in range(0, len(X), PIECE_ROWS))
