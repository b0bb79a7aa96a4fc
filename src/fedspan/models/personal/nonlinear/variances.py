"""Prior variances that are learned from the rows, each shrunk towards those of its like."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import cholesky, lapack

from fedspan.core.types import Array
from fedspan.models.personal.shrunk.evidence import NOISE_FLOOR, WIDE_SQUARES

#: In degrees of freedom: how firmly a term is held to its group, and a group to its kind.
TERM_WEIGHT, GROUP_WEIGHT = 6.0, 2.0
LIMITS = (1e-9, 1e7)


@dataclass(frozen=True)
class Variances:
    """Terms lie in groups, and groups in kinds. Each level has a Student t about the one above."""

    #: (3, terms): each term's own variance, its group's and its kind's, as multiples of `units`.
    levels: Array
    units: Array
    #: Labels by term.
    groups: Array
    kinds: Array

    @classmethod
    def starting_at(cls, values: Array, units: Array, groups: Array, kinds: Array) -> Self:
        return cls(np.tile(values, (3, 1)), units, groups, kinds)

    @property
    def values(self) -> Array:
        return np.asarray(self.levels[0] * self.units)

    def updated(self, squares: Array, freedom: Array, doubt: Array | bool = False) -> "Variances":
        """MacKay's update, Σγ² / Σ(degrees of freedom), in which outliers count for less.

        A kind in `doubt` is charged up to one more degree of freedom, so chance seldom keeps it.
        """
        squares, (_, group, kind) = squares / self.units, self.levels
        _, first, groups = np.unique(self.groups, return_index=True, return_inverse=True)
        kinds, kind = self.kinds[first], kind[first]
        doubt = np.broadcast_to(doubt, squares.shape)[first]
        for _ in range(3):
            share = (TERM_WEIGHT + freedom) / (TERM_WEIGHT + squares / group)
            share /= 1 + freedom / TERM_WEIGHT
            S, F = np.bincount(groups, share * squares), np.bincount(groups, share * freedom)
            share = 1 / (GROUP_WEIGHT + S / kind)
            total = np.bincount(kinds, share * F)[kinds] + 1e-300
            pooled = np.bincount(kinds, share * S)[kinds] / (total + doubt * total / (1 + total))
            kind = np.clip(pooled, *LIMITS)
            group = ((S + GROUP_WEIGHT * kind) / (F + GROUP_WEIGHT))[groups]
        own = (squares + TERM_WEIGHT * group) / (freedom + TERM_WEIGHT)
        levels = np.clip([own, group, kind[groups]], *LIMITS)
        return Variances(levels, self.units, self.groups, self.kinds)

    def at_least(self, values: Array) -> "Variances":
        return Variances(np.maximum(self.levels, values), self.units, self.groups, self.kinds)

    def select(self, terms: Array) -> "Variances":
        return Variances.from_array(self.to_array()[:, terms])

    def join(self, other: "Variances") -> "Variances":
        return Variances.from_array(np.hstack([self.to_array(), other.to_array()]))

    def to_array(self) -> Array:
        return np.vstack([self.levels, self.units, self.groups, self.kinds])

    @classmethod
    def from_array(cls, array: Array) -> Self:
        return cls(array[:3], array[3], *array[4:].astype(np.int64))


@dataclass(frozen=True)
class Ridge:
    """The posterior of γ, by output, given cross products and a prior variance for each term."""

    coefficients: Array
    #: By term, over all outputs: how far the rows determine it, from 0 to 1 for each.
    freedom: Array
    #: (outputs, terms, terms): F with the posterior covariance FFᵀ, in units of the noise.
    roots: Array

    @classmethod
    def solve(cls, grams: Array, moments: Array, variances: Array) -> Self:
        # The cap keeps the factorisation accurate where terms repeat one another.
        largest = np.einsum("cjj->cj", grams).max(axis=0)
        spreads = np.sqrt(np.minimum(variances, 1e10 / (largest + 1e-30)))
        coefficients, roots, freedom = [], [], np.zeros(len(spreads))
        for gram, moment in zip(grams, moments.T, strict=True):
            precision = spreads[:, None] * gram * spreads + np.eye(len(gram))
            factor = cholesky(precision, check_finite=False)
            inverse, bound = lapack.dtrtri(factor)[0], spreads**2 * gram.diagonal()
            # 1 − ‖row‖², without the 1 that would swamp it for a term that its prior pins down.
            above, beside = np.triu(factor, 1), np.triu(inverse, 1)
            own = (bound - np.vecdot(above.T, above.T)) * inverse.diagonal() ** 2
            least = 1e-6 * bound / (1 + bound) ** 2
            freedom += np.clip(own - np.vecdot(beside, beside), least, bound)
            roots.append(root := spreads[:, None] * inverse)
            coefficients.append(root @ (root.T @ moment))
        return cls(np.array(coefficients).T, freedom, np.array(roots))


def noise_variance(misfit: float, rows: float, freedom: float) -> float:
    """The residual variance, kept above 0 where the terms could nearly fit every row."""
    squares = max(misfit, 0.0) + WIDE_SQUARES * (freedom > rows / 2)
    return squares / max(rows - freedom, 0.05 * rows) + NOISE_FLOOR
