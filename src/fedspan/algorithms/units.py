"""From standardised coefficients to the columns' own units."""

import numpy as np

from fedspan.core.errors import DataError
from fedspan.core.types import Array


def to_own_units(centers: Array, scales: Array) -> Array:
    """The matrix that takes standardised coefficients to the columns' own units.

    Centres move into the first coefficient.
    """
    change = np.diag(1 / scales)
    change[:1] -= centers / scales
    return change


def changed_covariance(change: Array, covariance: Array) -> Array:
    """The covariance of `change @ x`, unless a variance is beyond floating point."""
    with np.errstate(over="ignore", invalid="ignore"):
        changed = change @ covariance @ change.T
    variances, positive = changed.diagonal(), (change != 0) @ (covariance.diagonal() > 0)
    if np.isinf(variances).any() or (positive & (np.abs(variances) < 1e-305)).any():
        raise DataError(
            "a coefficient's variance is too large or too small to compute with: give the outcome "
            "and the columns in units that are nearer in size"
        )
    return np.asarray(changed)
