"""Comparing subspaces, and naming their directions."""

import numpy as np

from fedspan.core.errors import SettingError
from fedspan.core.types import Array

#: Eigenvalues this close, as a share of the largest, differ only by rounding.
_TIED = 1e-11


def principal_angle_distance(first: Array, second: Array) -> float:
    """The sine of the largest angle between two column spaces: ‖(I − Q₁Q₁ᵀ)Q₂‖₂.

    Collins et al. 2021, Definition 1. The columns must be independent, and need not be
    orthonormal.

    Args:
        first, second: Bases with the same number of rows.

    Examples:
        >>> round(principal_angle_distance(np.array([1.0, 0.0]), np.array([4.0, 3.0])), 3)
        0.6
    """
    first, second = (np.reshape(basis, (len(basis), -1)) for basis in (first, second))
    if len(first) != len(second):
        raise SettingError(f"bases of shapes {first.shape} and {second.shape} share no space")
    left, right = np.linalg.qr(first).Q, np.linalg.qr(second).Q
    return float(np.linalg.norm(right - left @ (left.T @ right), 2))


def eigenpairs(matrix: Array) -> tuple[Array, Array]:
    """As `numpy.linalg.eigh`, with vectors that depend on neither the library nor its rounding.

    Among equal eigenvalues any basis would do: it takes the one that diagonalises a fixed matrix.
    """
    values, vectors = np.linalg.eigh(matrix)
    places = np.arange(len(values))
    is_apart = np.diff(values) > _TIED * np.abs(values).max(initial=0)
    for tied in np.split(places, 1 + np.flatnonzero(is_apart)):
        if len(tied) > 1:
            own = vectors[:, tied]
            vectors[:, tied] = own @ np.linalg.eigh((own.T * np.sqrt(places)) @ own)[1]
    return values, oriented(vectors)


def oriented(vectors: Array) -> Array:
    """Each column with its largest entry positive, whichever sign the library gave an eigenvector.

    Of entries that tie, as two standardised columns' do, the first decides, and not their rounding.
    """
    if not (sizes := np.abs(vectors)).size:
        return vectors
    largest = (sizes >= (1 - 1e-9) * sizes.max(axis=0)).argmax(axis=0)
    return np.asarray(vectors * np.sign(vectors[largest, np.arange(vectors.shape[1])]))
