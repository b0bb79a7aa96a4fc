"""The lower triangles of square matrices, which nobody need read if the matrices are symmetric."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedspan.core.types import Array

#: A smaller matrix saves little, and a larger one is most likely a network's.
_SIDES = range(5, 257)
#: Entries that differ by less than this share of their diagonal's size differ by rounding.
_ROUNDING = 2.0**-44


@dataclass(frozen=True)
class Triangles:
    """Places among the values of several arrays, flattened and joined."""

    #: Each entry below a diagonal, its mirror image, and the diagonal in its row and its column.
    lower: Array
    upper: Array
    in_row: Array
    in_column: Array

    @classmethod
    def of(cls, shapes: Iterable[Sequence[int]]) -> Self:
        found, start = [np.zeros((4, 0), int)], 0
        for shape in shapes:
            if len(shape) > 1 and (side := shape[-1]) == shape[-2] and side in _SIDES:
                i, j = np.tril_indices(side, -1)
                within = np.array([i, j, i, j]) * side + [j, i, i, j]
                found += [
                    first + within for first in range(start, start + math.prod(shape), side**2)
                ]
            start += math.prod(shape)
        return cls(*np.hstack(found))

    def are_symmetric(self, values: Array) -> bool:
        sizes = np.sqrt(np.abs(values[self.in_row])) * np.sqrt(np.abs(values[self.in_column]))
        with np.errstate(over="ignore"):
            differences = np.abs(values[self.lower] - values[self.upper])
        return bool(
            (differences <= _ROUNDING * np.maximum(sizes, np.abs(values[self.upper]))).all()
        )

    def split(self, values: Array) -> tuple[Array, Array]:
        """The values that are in no lower triangle, and those that are."""
        return np.delete(values, self.lower), values[self.lower]

    def join(self, others: Array, lower: Array | None) -> Array:
        """The inverse of `split`. Without the lower triangles, it mirrors the upper ones."""
        values, is_other = np.empty(size := len(others) + len(self.lower)), np.ones(size, bool)
        is_other[self.lower] = False
        values[is_other] = others
        values[self.lower] = values[self.upper] if lower is None else lower
        return values
