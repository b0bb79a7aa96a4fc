"""Refusing a design in which, at all sites together, some columns single out a row.

Such a row has a leverage of 1, and the coefficients give its outcome. No site can tell from its own
rows, if another's could hide it. So with secure sums the first exchange pools the columns'
products, and in the next each site says under its mask which columns do so.
"""

import numpy as np

from fedspan.core.errors import DataError, listed
from fedspan.core.types import Array, Arrays
from fedspan.regression.reader import RowReader
from fedspan.regression.rows import Rows

_ROUNDING = 1e-7


def products(rows: Rows) -> Array:
    design = _with_constant(rows)
    return np.asarray(design.T @ design)


def in_new_columns(products: Array, change: Array, shift: Array | float = 0.0) -> Array:
    """The `products` of the columns X @ change + shift."""
    affine = np.zeros((len(products), change.shape[1] + 1))
    affine[0, 0], affine[0, 1:], affine[1:, 1:] = 1, shift, change
    return np.asarray(affine.T @ products @ affine)


def pooled_design(reader: RowReader, products: Array) -> Arrays:
    """What `singling_columns` needs to know of all sites' rows."""
    lengths = np.sqrt(products.diagonal().clip(1e-300))
    values, axes = np.linalg.eigh(products / np.outer(lengths, lengths))
    kept = values > 1e-11 * values[-1]
    # The symmetric root, since rounding would choose the axes among equal eigenvalues.
    whitener = (axes[:, kept] / np.sqrt(values[kept])) @ axes[:, kept].T / lengths[:, None]
    loadings = whitener[1:] if reader.basis is None else reader.basis @ whitener[1:]
    return {"whitener": whitener, "loadings": loadings[int(reader.encoder.intercept) :]}


def singling_columns(rows: Rows, whitener: Array, loadings: Array) -> Array:
    """For each of the formula's columns, 1 if it helps to single out one of these rows.

    Args:
        whitener: A row's leverage is the squared length of (1, x) times this.
        loadings: Each whitened column, as a combination of the formula's columns.
    """
    whitened = _with_constant(rows) @ whitener
    alone = np.abs(np.vecdot(whitened, whitened) - 1) < _ROUNDING
    sizes = np.abs(loadings @ whitened[alone & (rows.cohort.floors.level_count > 1)].T)
    return np.asarray((sizes > 1e-5 * sizes.max(axis=0, initial=0)).any(axis=1), int)


def refuse_singling(reader: RowReader, flagged: Array) -> None:
    """Raise if the total of `singling_columns` has any."""
    columns = reader.encoder.feature_names[int(reader.encoder.intercept) :]
    if names := [columns[j] for j in np.flatnonzero(flagged)]:
        raise DataError(
            f"at all sites together, {listed(names)} single out one row, whose outcome the "
            "coefficients would give away: leave out one of these columns, merge rare levels, or "
            "leave out that row"
        )


def _with_constant(rows: Rows) -> Array:
    return np.column_stack([np.ones(len(rows.y)), rows.X])[rows.weight > 0]
