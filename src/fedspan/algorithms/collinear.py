"""Which columns add nothing to those before them, judged from a matrix of their products."""

import numpy as np

from fedspan.core.types import Array

#: A column is left out if the earlier ones explain all but this share of its variance.
TOLERANCE = 1e-11


def independent(products: Array, typical: float) -> Array:
    """A mask of the columns to keep. `typical` is about the diagonal of a column that varies."""
    rest, kept = np.array(products, float), np.zeros(len(products), bool)
    for j in range(len(rest)):
        kept[j] = rest[j, j] > TOLERANCE * max(typical, products[j, j])
        if kept[j]:
            rest[j:, j:] -= np.outer(rest[j:, j], rest[j, j:] / rest[j, j])
    return kept


def partners(products: Array, kept: Array, column: int, typical: float) -> list[int]:
    """The kept columns that make up one that was left out; none if it does not vary."""
    earlier = np.flatnonzero(kept[:column])
    if products[column, column] <= TOLERANCE * typical:
        return []
    shares = np.linalg.solve(products[np.ix_(earlier, earlier)], products[earlier, column])
    lengths = np.sqrt(products.diagonal().clip(0))
    return list(earlier[np.abs(shares) * lengths[earlier] > 1e-5 * lengths[column]])
