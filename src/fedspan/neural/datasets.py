"""A torch Dataset as a column of rows, which are read only when their site is sampled."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import accumulate
from typing import Any

import numpy as np
from torch import Tensor

from fedspan.core.errors import DataError
from fedspan.core.seeding import stream_key
from fedspan.core.types import Array
from fedspan.neural.threads import seeded

_ROUND = ContextVar("round", default=0)


@contextmanager
def reading_for(round: int) -> Iterator[None]:
    """Within this, a Dataset's random transform is seeded by the round and the row."""
    token = _ROUND.set(round)
    try:
        yield
    finally:
        _ROUND.reset(token)


class DatasetRows:
    """The inputs of some datasets, end to end. An item is an input, or (input, target)."""

    def __init__(self, datasets: Sequence[Any]) -> None:
        self.datasets = datasets
        try:
            self._ends = list(accumulate(map(len, datasets)))
        except TypeError:
            raise DataError("a Dataset must have a length, and give its items by index") from None

    def __len__(self) -> int:
        return self._ends[-1]

    def __getitem__(self, rows: Array) -> Array:
        inputs = [self._item(row)[0] for row in rows.tolist()]
        if len(shapes := sorted({x.shape for x in inputs})) > 1:
            raise DataError(f"the Dataset's inputs differ in shape: {shapes[0]} and {shapes[1]}")
        return np.stack(inputs)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self._item(0)[0].shape)

    def targets(self) -> Array:
        items = (self._item(row)[1:] for row in range(len(self)))
        try:
            return np.stack([item[0] for item in items])
        except IndexError:
            raise DataError("the Dataset's items are not (input, target) pairs: give y") from None

    def row_digests(self, rows: Array) -> Array:
        inputs = (self._item(row)[0].tobytes() for row in rows.tolist())
        return np.array([hashlib.blake2b(x, digest_size=8).digest() for x in inputs])

    def _item(self, row: int) -> list[Array]:
        number = bisect_right(self._ends, row)
        with seeded(stream_key(_ROUND.get(), row)):
            item = self.datasets[number][row - (self._ends[number - 1] if number else 0)]
        return [as_array(part) for part in (item if isinstance(item, tuple | list) else [item])]


def as_array(values: Any) -> Array:
    return values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
