"""A torch Dataset as a column of rows, which are read only when their site is sampled."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from fedspan.core.errors import DataError
from fedspan.core.seeding import stream_key
from fedspan.core.types import Array
from fedspan.neural.items import Items, Layout, as_array, digest, is_compound, stack
from fedspan.neural.threads import seeded

#: How many rows are read twice, to see whether a Dataset draws at random.
_PROBED_ROWS = 16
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
    """The inputs of some datasets, end to end: an array if they stack into one, or else `Items`.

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
        items = [self._item(row) for row in rows.tolist()]
        if self._stacks:
            return self.layout.batch(items)
        return Items(np.fromiter(items, object, len(items)), self.layout.batch)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self[np.array([0])].shape[1:])

    def targets(self) -> Array:
        items, layout = map(self._item, range(len(self))), self.layout
        if layout.collate is None:
            return np.asarray(stack([layout.target(item) for item in items]))
        with seeded(0):
            return np.concatenate([as_array(layout.target(layout.collate([i]))) for i in items])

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
