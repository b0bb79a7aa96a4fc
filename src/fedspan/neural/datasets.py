"""A torch Dataset as a column of rows, which are read only when their site is sampled."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np

from fedspan.core.errors import DataError
from fedspan.core.seeding import stream_key
from fedspan.core.types import Array
from fedspan.neural.items import (
    IGNORED,
    Items,
    Layout,
    as_array,
    digest,
    is_compound,
    padded_targets,
)
from fedspan.neural.threads import seeded

#: How many rows are read twice, to see whether a Dataset draws at random.
_PROBED_ROWS = 16
#: Rows that would take more than this together are read a minibatch at a time.
MAX_HELD_BYTES = 128 << 20
_ROUND: ContextVar[int | None] = ContextVar("round", default=None)


@contextmanager
def reading_for(round: int | None) -> Iterator[None]:
    """Within this, a Dataset's random transform is seeded by the round. None is for testing."""
    token = _ROUND.set(round)
    try:
        yield
    finally:
        _ROUND.reset(token)


class DatasetRows:
    """The inputs of some datasets, end to end: an array if a few stack into one, or else `Items`.

    Rows are tested as `unaugmented` has them, which lists the same rows as `datasets`.
    """

    def __init__(
        self, datasets: Sequence[Any], layout: Layout, unaugmented: Sequence[Any] | None = None
    ) -> None:
        self.datasets, self.layout, self.unaugmented = datasets, layout, unaugmented or datasets
        try:
            self.sizes = list(map(len, datasets))
        except TypeError:
            raise DataError("a Dataset must have a length, and give its items by index") from None
        if list(map(len, self.unaugmented)) != self.sizes:
            raise DataError("unaugmented must hold the same rows as X, in the same order")
        self._ends = list(accumulate(self.sizes))

    def __len__(self) -> int:
        return self._ends[-1]

    def __getitem__(self, rows: Array) -> Any:
        if self._stacks and len(rows) * self._row_bytes <= MAX_HELD_BYTES:
            return self._batch(_ROUND.get(), rows.tolist())
        return Items(rows, partial(self._batch, _ROUND.get()))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self[np.array([0])].shape[1:])

    def targets(self) -> Array:
        """Each row's target. Those of different lengths are padded."""
        if self.layout.collate is None:
            # A copy, since a view would hold on to the whole item.
            items = map(self._item, range(len(self)))
            return padded_targets([as_array(self.layout.target(item)).copy() for item in items])
        y = padded_targets([self._collated_targets([row])[0] for row in range(len(self))])
        lengths = (y != IGNORED).reshape(len(y), -1).sum(axis=1) if y.ndim > 1 else np.zeros(1)
        if (short := int(lengths.argmin())) != (long := int(lengths.argmax())):
            alone, beside = (self._collated_targets(r)[0] for r in ([short], [short, long]))
            if not np.array_equal(alone, beside[tuple(map(slice, alone.shape))]):
                raise DataError(
                    "collate must pad the targets at their end, and change nothing else"
                )
        return y

    def _collated_targets(self, rows: list[int]) -> Array:
        assert self.layout.collate is not None
        with seeded(0):
            return as_array(self.layout.target(self.layout.collate(list(map(self._item, rows)))))

    def row_digests(self, rows: Array) -> Array:
        with seeded(0):
            batches = (self.layout.batch([self._item(row)]) for row in rows.tolist())
            content = (x.tobytes() if self._stacks else digest(x).encode() for x in batches)
            return np.array([hashlib.blake2b(x, digest_size=8).digest() for x in content])

    def is_tested_at_random(self) -> bool:
        """Whether a row that is read for testing has been through a random transform."""
        rows = np.unique(np.linspace(0, len(self) - 1, _PROBED_ROWS).astype(int))
        tested, readings = DatasetRows(self.unaugmented, self.layout), []
        for round in (1, 2):
            with reading_for(round):
                readings.append(tested.row_digests(rows).tolist())
        return bool(readings[0] != readings[1])

    @cached_property
    def _stacks(self) -> bool:
        if self.layout.collate is not None:
            return False
        first = self.layout.inputs(self._item(0))
        if isinstance(first, str):
            raise DataError("the rows are text: give a collate function that makes tokens of them")
        return not is_compound(first)

    @cached_property
    def _row_bytes(self) -> int:
        """As floats, in which the module takes them."""
        row = self._batch(None, [0])
        return int(row.size * max(4, row.itemsize))

    def _batch(self, round: int | None, rows: list[int]) -> Any:
        with reading_for(round):
            return self.layout.batch([self._item(row) for row in rows])

    def _item(self, row: int) -> Any:
        number, round = bisect_right(self._ends, row), _ROUND.get()
        datasets = self.unaugmented if round is None else self.datasets
        with seeded(stream_key(round or 0, row)):
            return datasets[number][row - (self._ends[number - 1] if number else 0)]


class NamedArrays:
    """A dict of arrays, such as a tokenizer gives, as a Dataset of dicts."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self._arrays = dict(arrays)
        if len(set(map(len, self._arrays.values()))) != 1:
            raise DataError("the arrays in X must all have one entry for each row")

    def __len__(self) -> int:
        return len(next(iter(self._arrays.values())))

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {name: values[row] for name, values in self._arrays.items()}
