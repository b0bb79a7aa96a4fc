"""A torch Dataset as a column of rows, which are read only when their site is sampled."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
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
from fedspan.neural.threads import all_seeded

#: The column of a Dataset's targets as a round's transform leaves them, if it changes them.
DRAWN_Y = "drawn y"
#: How many rows are read again, and in which rounds, to see whether a Dataset draws at random.
_PROBED_ROWS, _PROBED_ROUNDS = 16, (1, 2, 3, 4)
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
        """Each row's target, as it is tested."""
        y = self.targets_of(range(len(self)))
        if self.layout.collate is not None:
            lengths = (y != IGNORED).reshape(len(y), -1).sum(axis=1) if y.ndim > 1 else np.zeros(1)
            self._check_collate([int(lengths.argmin()), int(lengths.argmax()), *self._probed])
        return y

    def targets_of(self, rows: Iterable[int]) -> Array:
        """Some rows' targets. Those of different lengths are padded."""
        if self.layout.collate is None:
            targets = (as_array(self.layout.target(self._item(row))) for row in rows)
        else:
            targets = (np.asarray(self._collated_targets([row])[0]) for row in rows)
        return padded_targets(list(map(_small_copy, targets)))

    def draws_targets(self) -> bool:
        """Whether the transform changes the targets too, as in flipping an image and its mask."""

        def read(round: int | None) -> Array:
            with reading_for(round):
                return self.targets_of(self._probed)

        tested, drawn = read(None), list(map(read, _PROBED_ROUNDS))
        if all(np.array_equal(y, tested) for y in drawn):
            return False
        if not all(map(np.array_equal, drawn, map(read, _PROBED_ROUNDS))):
            raise DataError(
                "the Dataset changes its targets by a generator of its own, so they would not "
                "match the inputs: draw from the global stream of torch, NumPy or random"
            )
        return True

    def _check_collate(self, rows: list[int]) -> None:
        """Targets are read apart from their minibatches, so those must not change them."""
        for row, beside in zip(rows, self._collated_targets(rows, key=1), strict=False):
            alone = np.asarray(self._collated_targets([row])[0])
            if not np.array_equal(alone, np.asarray(beside)[tuple(map(slice, alone.shape))]):
                raise DataError(
                    "collate must pad the targets at their end, and change nothing else: it may "
                    "not sort or mix the rows, or draw targets at random"
                )

    def _collated_targets(self, rows: list[int], key: int = 0) -> Array:
        assert self.layout.collate is not None
        with all_seeded(key):
            return as_array(self.layout.target(self.layout.collate(list(map(self._item, rows)))))

    def row_digests(self, rows: Array) -> Array:
        with all_seeded(0):
            batches = (self.layout.batch([self._item(row)]) for row in rows.tolist())
            content = (x.tobytes() if self._stacks else digest(x).encode() for x in batches)
            return np.array([hashlib.blake2b(x, digest_size=8).digest() for x in content])

    def is_tested_at_random(self) -> bool:
        """Whether a row that is read for testing has been through a random transform."""
        tested, readings = DatasetRows(self.unaugmented, self.layout), []
        for round in (1, 2):
            with reading_for(round):
                readings.append(tested.row_digests(np.array(self._probed)).tolist())
        return bool(readings[0] != readings[1])

    @property
    def _probed(self) -> list[int]:
        return sorted({int(row) for row in np.linspace(0, len(self) - 1, _PROBED_ROWS)})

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
            items = [self._item(row) for row in rows]
        with all_seeded(stream_key(round or 0, *rows)):
            return self.layout.batch(items)

    def _item(self, row: int) -> Any:
        number, round = bisect_right(self._ends, row), _ROUND.get()
        datasets = self.unaugmented if round is None else self.datasets
        with all_seeded(stream_key(round or 0, row)):
            return datasets[number][row - (self._ends[number - 1] if number else 0)]


@dataclass(frozen=True)
class DrawnTargets:
    """The targets that go with a round's inputs, as a column that is read on demand."""

    inputs: DatasetRows

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: Array) -> Array:
        return self.inputs.targets_of(rows.tolist())

    def row_digests(self, rows: Array) -> Array:
        return np.zeros(len(rows))  # the columns X and y stand for them


def _small_copy(target: Array) -> Array:
    """A view would hold on to the whole item, and 10,000 masks of 224 × 224 in int64 take 4 GB."""
    is_mask = target.ndim > 1 and target.dtype.kind == "i" and target.size
    fits = is_mask and target.min() >= 0 and target.max() <= 255
    return target.astype(np.uint8 if fits else target.dtype)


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
