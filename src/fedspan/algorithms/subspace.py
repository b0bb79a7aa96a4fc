"""Comparing subspaces."""

import numpy as np

from fedspan.core.errors import SettingError
from fedspan.core.types import Array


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
