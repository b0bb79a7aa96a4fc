"""The rows as the solvers see them: encoded, centred, and in a well-conditioned basis."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from fedspan.algorithms.convex.families import FAMILIES, Family
from fedspan.core.cohort import Cohort
from fedspan.core.types import Array, Arrays
from fedspan.data.encoding import Encoder
from fedspan.estimators.glm.accurate import centred_product
from fedspan.estimators.glm.response import Response, total_offset, weights


@dataclass(frozen=True, eq=False)
class Design:
    """The sites' preparer. "X" is the encoder's standardised matrix times `basis`."""

    encoder: Encoder
    response: Response
    site_effects: bool
    #: Taken from a Gaussian outcome, so that a large mean costs the residuals no digits.
    shift: float = 0.0
    #: None stands for the identity.
    basis: Array | None = None
    #: Whether the basis cancels so much that the product needs extra precision.
    precise: bool = False
    #: FedSplit's matrix or diagonal. It is applied last: folded into the basis, it would round it.
    whitener: Array | None = None
    #: In place of `whitener`, the shape of the one that each site has kept.
    kept_shape: tuple[int, ...] | None = None
    #: With site effects, measure rows from their site's first, which only moves the effects.
    within: bool = True

    threaded: ClassVar[bool] = True

    @property
    def family(self) -> Family:
        return FAMILIES[self.response.family](self.site_effects)

    def rebased(self, change: Array) -> Self:
        """The design whose X is this one's times a matrix."""
        basis = change if self.basis is None else self.basis @ change
        return replace(self, basis=basis)

    @cached_property
    def to_slopes(self) -> Array:
        """From the solvers' x to the coefficients of the centred columns in their own units."""
        return apply(1 / self.encoder.scales, self.basis if self.basis is not None else np.ones(1))

    def prepare(self, cohort: Cohort) -> Arrays:
        rows, describe = cohort.rows, cohort.describe_row
        y = self.response.outcomes(rows["y"], describe)
        weight = weights(rows["weight"], describe) if "weight" in rows else np.ones(len(y))
        offset = total_offset(rows, describe) + np.zeros(len(y))
        if self.response.family == "gaussian":
            y, offset = y - offset - self.shift, np.zeros(len(y))
        prepared = {"X": self._matrix(cohort), "y": y, "weight": weight, "offset": offset}
        if self.site_effects:
            # A site with one outcome has an infinite effect, and says nothing about the slopes.
            sides = cohort.totals(self.family.open_sides(y) * (weight > 0))
            idle = np.abs(sides) == cohort.totals((weight > 0).astype(int))
            prepared["escape"] = cohort.spread(np.sign(sides) * idle) * (weight > 0)
            prepared["weight"] = weight * cohort.spread(~idle)
        return prepared | {"given weight": weight}

    def _matrix(self, cohort: Cohort) -> Array:
        encoder = self._raw_encoder if self.precise else self.encoder
        X = encoder.transform(cohort.rows["X"], cohort.describe_row, f"site {cohort.names[0]!r}")
        if self.precise:
            X = centred_product(X, self.encoder.centers, self.to_slopes)
        elif self.basis is not None:
            X = X @ self.basis
        whitener = self.whitener
        if self.kept_shape is not None:
            whitener = cohort.private("whitener", default=np.zeros(self.kept_shape))[0]
        if whitener is not None:
            X = X @ whitener if whitener.ndim == 2 else X * whitener
        if self.site_effects and self.within:
            X = X - cohort.spread(X[cohort.offsets[:-1]])
        return X

    @cached_property
    def _raw_encoder(self) -> Encoder:
        return replace(self.encoder, center=False, scale=False)


def apply(matrix: Array, right: Array) -> Array:
    """matrix @ right, where a vector on the left stands for a diagonal matrix."""
    return np.asarray(matrix @ right if matrix.ndim == 2 else (matrix * right.T).T)
