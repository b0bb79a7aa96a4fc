"""Batched products over sites of unequal size, with no padding."""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

import numpy as np

from fedspan.core.types import Array


class Ragged:
    """Rows laid site after site along the first axis.

    Neighbouring sites of equal size reshape to one stack without a copy. Sorted by size,
    N rows make at most √(2N) stacks, so the loops here stay short.
    """

    def __init__(self, sizes: Array) -> None:
        self.sizes = sizes
        self.offsets = np.concatenate([[0], np.cumsum(sizes)])

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def n_rows(self) -> int:
        return int(self.offsets[-1])

    @cached_property
    def row_numbers(self) -> Array:
        """Each row's position within its site."""
        return np.asarray(np.arange(self.n_rows) - self.spread(self.offsets[:-1]))

    @property
    def site_numbers(self) -> Array:
        """The position of each row's site."""
        return self.spread(np.arange(len(self)))

    def spread(self, per_site: Array) -> Array:
        """(sites, ...) → (rows, ...): each row gets its site's entry."""
        return np.repeat(per_site, self.sizes, axis=0)

    def split(self, per_row: Array) -> list[Array]:
        """Each site's own rows."""
        return [per_row[start:stop] for start, stop in pairwise(self.offsets.tolist())]

    def totals(self, per_row: Array) -> Array:
        """(rows, ...) → (sites, ...): the sum over each site's rows."""
        return np.add.reduceat(per_row, self.offsets[:-1], axis=0)

    def matmul(self, rows: Array, per_site: Array) -> Array:
        """XᵢWᵢ: (rows, d) with (sites, d) or (sites, d, k) → (rows,) or (rows, k)."""
        if per_site.ndim == 2:
            return self.matmul(rows, per_site[:, :, None])[:, 0]
        product = np.empty((len(rows), per_site.shape[2]), np.result_type(rows, per_site))
        for sites, (left, out) in self.stacks(rows, product):
            np.matmul(left, per_site[sites], out=out)
        return product

    def cross(self, left: Array, right: Array) -> Array:
        """AᵢᵀBᵢ: (rows, p) with (rows,) or (rows, q) → (sites, p) or (sites, p, q)."""
        if right.ndim == 1:
            return self.cross(left, right[:, None])[:, :, 0]
        shape = (len(self), left.shape[1], right.shape[1])
        product = np.empty(shape, np.result_type(left, right))
        for sites, (first, second) in self.stacks(left, right):
            np.matmul(first.mT, second, out=product[sites])
        return product

    def stacks(self, *per_row: Array) -> Iterator[tuple[slice, list[Array]]]:
        """For each run of equally sized sites: its slice, and the arrays as (sites, rows, ...)."""
        for sites, rows, shape in self._runs:
            yield sites, [array[rows].reshape(shape + array.shape[1:]) for array in per_row]

    @cached_property
    def _runs(self) -> list[tuple[slice, slice, tuple[int, int]]]:
        edges = [0, *(np.flatnonzero(np.diff(self.sizes)) + 1).tolist(), len(self)]
        return [
            (slice(a, b), slice(self.offsets[a], self.offsets[b]), (b - a, int(self.sizes[a])))
            for a, b in pairwise(edges)
            if a < b
        ]
