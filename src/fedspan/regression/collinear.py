"""Which columns add nothing to those before them, judged from a matrix of their products."""

import numpy as np

from fedspan.algorithms.convex.quadratic import solve_definite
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


def partners(products: Array, kept: Array, typical: float) -> dict[int, list[int]]:
    """For each column that is not kept, the earlier ones that make it up; none for a constant."""
    found, lengths = {}, np.sqrt(products.diagonal().clip(0))
    for column in np.flatnonzero(~kept).tolist():
        earlier = np.flatnonzero(kept[:column])
        if len(earlier) and products[column, column] > TOLERANCE * typical:
            shares = solve_definite(products[np.ix_(earlier, earlier)], products[earlier, column])
            found[column] = earlier[
                abs(shares) * lengths[earlier] > 1e-5 * lengths[column]
            ].tolist()
        else:
            found[column] = []
    return found
