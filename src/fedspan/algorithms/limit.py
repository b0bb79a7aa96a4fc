"""The covariance of the finite coefficients when others have no finite estimate.

Under separation, or a monotone partial likelihood, the information fades to nothing along some
directions. Its inverse is then huge, and the finite coefficients' variances are small differences
of huge numbers. The limiting model has no information at all along those directions, so they are
set aside, and only the rest is inverted.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedspan.core.types import Array

#: A smaller share of the information cannot be told from rounding.
ROUNDING = 1e-13


@dataclass(frozen=True, eq=False)
class Limit:
    """The directions, as columns, that the limiting model determines, and those that it does not.

    Examples:
        The rows determine the sum of two coefficients, and nothing else.

        >>> limit = Limit.of(np.array([[4.0, 4.0], [4.0, 4.0]]), at_start=np.eye(2))
        >>> limit.covariance(np.array([[1.0, 1.0], [1.0, 0.0]])).diagonal().round(6)
        array([0.25,  nan])
    """

    #: Scaled so that the information along them is the identity.
    determined: Array
    #: Scaled likewise, by the most information that they can have left.
    flat: Array

    @classmethod
    def of(cls, information: Array, at_start: Array, faded: float = 1e-10) -> Self:
        """Split the directions by the share of their information that they have kept.

        Args:
            information: Where the solver stopped.
            at_start: A positive definite matrix to compare with, such as the information at zero.
            faded: A direction that has kept no more than this share is flat.
        """
        from scipy.linalg import eigh  # slow to import, and sites never need it

        shares, axes = eigh(information, at_start)
        least = max(faded, ROUNDING * shares.max(initial=1))
        scaled = axes / np.sqrt(np.maximum(shares, least))
        return cls(scaled[:, shares > least], scaled[:, shares <= least])

    def undetermined(self, change: Array) -> Array:
        """For each entry of `change @ x`, whether its variance grows without bound."""
        along_flat, along_rest = (
            np.abs(change @ axes).sum(axis=1) for axes in (self.flat, self.determined)
        )
        return np.asarray(along_flat > along_rest)

    def covariance(self, change: Array, meat: Array | None = None) -> Array:
        """The covariance of `change @ x`, with NaN for the entries that are undetermined.

        With `meat`, the sum of the scores' outer products, it is the sandwich.
        """
        root = change @ self.determined
        if meat is None:
            covariance = root @ root.T
        else:
            covariance = root @ (self.determined.T @ meat @ self.determined) @ root.T
        undetermined = self.undetermined(change)
        covariance[undetermined] = covariance[:, undetermined] = np.nan
        return np.asarray(covariance)
