"""The order in which sites of unequal size see their rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedspan.core import seeding
from fedspan.core.ragged import Ragged
from fedspan.core.types import Array
from fedspan.neural.weights import ALL


@dataclass(slots=True)
class Batch:
    """One minibatch at each of some neighbouring sites."""

    sites: slice
    #: (sites, slots): positions among the group's rows. A padding slot repeats a real row.
    rows: Tensor
    #: (sites, slots): which slots are real, or None if all are.
    real: Tensor | None
    #: One seed a site, for augmentation and dropout.
    keys: Array
    in_last_epoch: bool

    def take(self, per_row: Any) -> Any:
        """A tensor or `Items` of (rows, ...), as (sites, slots, ...)."""
        if not isinstance(per_row, Tensor):
            return per_row[self.rows]
        # Each call lets go of Python's lock, and waits to get it back: one call beats three.
        if per_row.ndim == 1:
            return per_row.take(self.rows)
        if per_row.ndim == 2:
            return torch.embedding(per_row, self.rows)
        return torch.unflatten(per_row.index_select(0, self.rows.view(-1)), 0, self.rows.shape)


@dataclass(frozen=True)
class Schedule:
    """The minibatches of sites in ascending size, so that those with rows left are adjacent."""

    sites: Ragged
    keys: Array
    batch_size: int
    shuffle: bool
    device: torch.device

    def batches(self, epochs: int, purpose: str, width: int, pad: bool) -> Iterator[Batch]:
        """All epochs of `width` sites, and then of the next. Every row is in one batch an epoch.

        Without `pad`, sites whose batches differ in length go in separate batches. Neither
        `width` nor `pad` changes which rows a site sees together, or in what order.
        """
        sites = self.sites
        stream, keys = seeding.stream_key(purpose), sites.spread(self.keys)
        counters = sites.row_numbers + (np.arange(epochs)[:, None] << 32)
        draws = seeding.counter_uniform(stream, keys, counters)
        if self.shuffle:
            order = np.argsort(draws + 2 * sites.site_numbers)
        else:
            order = np.tile(np.arange(sites.n_rows), (epochs, 1))
        seeds = (draws * 2.0**32).astype(np.int64)
        blocks = -(-len(sites) // width)
        for first, last in pairwise(len(sites) * block // blocks for block in range(blocks + 1)):
            steps = [
                (who, self._tensor(order.take(slots, axis=1)), real, seeds[:, slots[:, 0]])
                for who, slots, real in self._steps(first, last, pad)
            ]
            for epoch in range(epochs):
                for who, rows, real, batch_keys in steps:
                    yield Batch(who, rows[epoch], real, batch_keys[epoch], epoch == epochs - 1)

    def _steps(
        self, first: int, last: int, pad: bool
    ) -> Iterator[tuple[slice, Array, Tensor | None]]:
        sizes, offsets = self.sites.sizes, self.sites.offsets
        for done in range(0, int(sizes[last - 1]), self.batch_size):
            start = first + int(np.searchsorted(sizes[first:last], done, side="right"))
            lengths = np.minimum(sizes[start:last] - done, self.batch_size)
            cuts = [] if pad else (np.flatnonzero(np.diff(lengths)) + 1).tolist()
            for a, b in pairwise([0, *cuts, len(lengths)]):
                slots, ends = np.arange(lengths[b - 1]), lengths[a:b, None]
                real = None if lengths[a] == lengths[b - 1] else self._tensor(slots < ends)
                who = slice(start + a, start + b)
                positions = offsets[who, None] + done + np.minimum(slots, ends - 1)
                yield ALL if b - a == len(sizes) else who, positions, real

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.device)
