"""The rows as the solvers see them: encoded, centred, and in a well-conditioned basis."""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Protocol, Self

import numpy as np

from fedspan.algorithms.convex.families import Family
from fedspan.algorithms.glm.accurate import centred_product
from fedspan.core.cohort import Cohort
from fedspan.core.types import Array, Arrays

#: The prepared arrays that may differ between imputations.
_IMPUTED = ("X", "y", "offset")


class Columns(Protocol):
    """The model's columns, each held as (value − center) / scale. An intercept comes first."""

    @property
    def intercept(self) -> bool: ...
    @property
    def feature_names(self) -> list[str]: ...
    @property
    def centers(self) -> Array: ...
    @property
    def scales(self) -> Array: ...


@dataclass(frozen=True, eq=False, kw_only=True)
class Design(ABC):
    """Prepares a GLM's rows. "X" is the standardised matrix times `basis`."""

    encoder: Columns
    family: Family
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
    #: How many completed copies of the rows to prepare, if they have gaps; see `completions`.
    imputations: int = 1

    threaded: ClassVar[bool] = True

    @abstractmethod
    def read(self, cohort: Cohort) -> Iterator[Arrays]:
        """For each imputation: "y", "weight", "offset", perhaps "cluster", and "X".

        X is standardised unless `precise`. A cluster is named by its first row within its site.
        """

    @property
    @abstractmethod
    def magnitudes(self) -> Array:
        """The size of each column's cells before centring, which sets their rounding."""

    @property
    def feature_names(self) -> list[str]:
        names = self.encoder.feature_names
        if self.basis is None and self.whitener is None and self.kept_shape is None:
            return names
        return [f"a combination of {len(names)} columns"] * self.to_slopes.shape[-1]

    def rebased(self, change: Array) -> Self:
        """The design whose X is this one's times a matrix."""
        basis = change if self.basis is None else self.basis @ change
        return replace(self, basis=basis)

    @cached_property
    def to_slopes(self) -> Array:
        """The map from the solvers' x to the centred columns' coefficients, in their own units."""
        return apply(1 / self.encoder.scales, self.basis if self.basis is not None else np.ones(1))

    @property
    def to_coefficients(self) -> Array:
        """The matrix from the solvers' x to the coefficients of the uncentred columns."""
        mapping = apply(self.to_slopes, np.eye(self.to_slopes.shape[-1]))
        if self.encoder.intercept:
            mapping[0] -= self.encoder.centers @ mapping
        return mapping

    def prepare(self, cohort: Cohort) -> Arrays:
        copies = [self._prepare(cohort, rows) for rows in self.read(cohort)]
        if len(copies) == 1:
            return copies[0]
        stacked = {f"each {name}": np.stack([c[name] for c in copies], axis=1) for name in _IMPUTED}
        return copies[0] | stacked

    def _prepare(self, cohort: Cohort, rows: Arrays) -> Arrays:
        y, weight = rows["y"], rows["weight"]
        prepared = rows | {"X": self._matrix(cohort, rows["X"]), "given weight": weight}
        if self.family.quadratic:
            prepared |= {"y": y - rows["offset"] - self.shift, "offset": np.zeros(len(y))}
        if self.family.site_effects:
            # A site with one outcome has an infinite effect, and says nothing about the slopes.
            sides = cohort.totals(self.family.separation_sides(y) * (weight > 0))
            idle = np.abs(sides) == cohort.totals((weight > 0).astype(int))
            prepared["separation sign"] = cohort.spread(np.sign(sides) * idle) * (weight > 0)
            prepared["weight"] = weight * cohort.spread(~idle)
        return prepared

    def _matrix(self, cohort: Cohort, X: Array) -> Array:
        if self.precise:
            X = centred_product(X, self.encoder.centers, self.to_slopes)
        elif self.basis is not None:
            X = X @ self.basis
        whitener = self.whitener
        if self.kept_shape is not None:
            # Every site has kept the same one.
            blank = np.zeros(self.kept_shape)
            whitener = next(iter(cohort.private("whitener", default=blank)), blank)
        if whitener is not None:
            X = X @ whitener if whitener.ndim == 2 else X * whitener
        if self.family.site_effects and self.within:
            X = X - cohort.spread(X[cohort.offsets[:-1]])
        return X


def completions(cohort: Cohort) -> Iterator[Cohort]:
    """The cohort as each imputation completes it; without imputations, just the cohort."""
    if "each X" not in cohort.rows:
        yield cohort
        return
    for number in range(cohort.rows["each X"].shape[1]):
        view, own = copy(cohort), {n: cohort.rows[f"each {n}"][:, number] for n in _IMPUTED}
        view.rows = ChainMap(own, cohort.rows)  # type: ignore[arg-type]
        yield view


def apply(matrix: Array, right: Array) -> Array:
    """matrix @ right, where a vector on the left stands for a diagonal matrix."""
    return np.asarray(matrix @ right if matrix.ndim == 2 else (matrix * right.T).T)
