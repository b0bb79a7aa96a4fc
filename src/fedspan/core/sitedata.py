"""The rows of some sites, as one process holds them."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np

from fedspan.core.errors import DataError
from fedspan.core.types import Array

FINGERPRINT_MODULUS = 2**128


@runtime_checkable
class LazyColumn(Protocol):
    """A column that makes its rows on demand, such as the images of a torch Dataset."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Array) -> Any: ...

    def row_digests(self, rows: Array) -> Array:
        """For each of these rows, bytes that stand for its content."""


@runtime_checkable
class Source(Protocol):
    """Data that is read where the sites run."""

    def load(self) -> "SiteData": ...


@runtime_checkable
class FileSource(Source, Protocol):
    """A source whose sites can each read a file of their own."""

    def site_files(self) -> Mapping[str, Path]:
        """Each site's file, or nothing if the files are not split by site."""

    def with_files(self, files: Mapping[str, Path]) -> Source:
        """The same columns, read from these sites' files."""


@dataclass(frozen=True, eq=False)
class SiteData:
    """Named columns, and which of their rows belong to which site.

    A column is an array, a pandas frame, or a `LazyColumn`. Columns are never copied or reordered:
    `order` lists their rows site by site. Sites stand by size and then name, so that equal sizes
    lie side by side.

    Examples:
        >>> data = fedspan.SiteData.from_sites({"a": {"y": np.ones(3)}, "b": {"y": np.ones(2)}})
        >>> data.names, data.sizes
        (('b', 'a'), array([2, 3]))
    """

    names: tuple[str, ...]
    sizes: Array
    order: Array
    columns: Mapping[str, Any]
    #: Rows left out while reading, by reason.
    dropped: Mapping[str, int] = field(default_factory=dict)
    #: For messages: the file and the row number of each row of the columns.
    files: Any = None
    lines: Array | None = None
    #: The sites that were named, but have no usable row.
    empty: tuple[str, ...] = ()
    #: By site, the rows left out for each reason, which may name a column.
    dropped_by_site: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    #: How the files code the columns that a row filter tests, as nested counts.
    filter_tally: Mapping[str, Any] = field(default_factory=dict)
    #: For each row of the columns: whether a row filter leaves it out, and in a study whose plan
    #: names people, the number of its person.
    unselected: Array | None = None
    people: Array | None = None
    #: By each of the `alterations` of a derived variable, whether it holds in each such row.
    altered: Mapping[Any, Array] = field(default_factory=dict)

    @classmethod
    def group(
        cls, columns: Mapping[str, Any], codes: Array, names: Sequence[str], **details: Any
    ) -> Self:
        """Row j belongs to site `names[codes[j]]`, or to none where the code is negative."""
        for name, column in columns.items():
            if len(column) != len(codes):
                raise DataError(f"{name} has {len(column)} rows, but sites has {len(codes)}")
        used = np.flatnonzero(codes >= 0)
        sizes = np.bincount(codes[used], minlength=len(names))
        counts = sizes.tolist()
        ranked = sorted(np.flatnonzero(sizes).tolist(), key=lambda i: (counts[i], names[i]))
        rank = np.zeros(len(names), np.intp)
        rank[ranked] = np.arange(len(ranked))
        order = used[np.argsort(rank[codes[used]], kind="stable")]
        details.setdefault(
            "empty", tuple(name for name, n in zip(names, counts, strict=True) if not n)
        )
        return cls(tuple(names[i] for i in ranked), sizes[ranked], order, columns, **details)

    @classmethod
    def from_sites(cls, sites: Mapping[str, Mapping[str, Array]]) -> Self:
        """From each site's own arrays: `{"north": {"X": ..., "y": ...}, ...}`."""
        tables = list(sites.values())
        if not tables:
            raise DataError("there are no sites")
        columns = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
        sizes = [len(next(iter(table.values()))) for table in tables]
        return cls.group(columns, np.repeat(np.arange(len(tables)), sizes), list(sites))

    def load(self) -> Self:
        return self

    @cached_property
    def all_names(self) -> list[str]:
        """Every site that the source names, even if all its rows were left out."""
        return sorted({*self.names, *self.empty, *self.dropped_by_site})

    @cached_property
    def offsets(self) -> Array:
        return np.concatenate([[0], np.cumsum(self.sizes)])

    def positions(self, sites: Array) -> Array:
        """Where the rows of these sites stand in `order`."""
        sizes = self.sizes[sites]
        shift = self.offsets[sites] - (np.cumsum(sizes) - sizes)
        return np.asarray(np.repeat(shift, sizes) + np.arange(sizes.sum()))

    def select(self, sites: Array) -> Self:
        """Only these sites, given in ascending order, with a copy of just their rows.

        A column that makes its rows on demand, and may vary them by round, is left whole.
        """
        rows = self.order[self.positions(sites)]
        names = tuple(self.names[site] for site in sites)
        own = replace(self, names=names, sizes=self.sizes[sites], order=rows)
        own = replace(own, dropped={}, empty=(), dropped_by_site={})
        if any(isinstance(column, LazyColumn) for column in self.columns.values()):
            return own
        return replace(
            own,
            order=np.arange(len(rows)),
            columns={name: take(column, rows) for name, column in self.columns.items()},
            files=None if self.files is None else self.files[rows],
            lines=rows if self.lines is None else self.lines[rows],
            unselected=None,
            altered={},
            people=None if self.people is None else self.people[rows],
        )

    def describe_row(self, row: int) -> str:
        line = row if self.lines is None else self.lines[row]
        return f"row {line}" if self.files is None else f"row {line} of {self.files[row]}"

    def fingerprint(self, purpose: bytes = b"") -> int:
        """A digest of the rows. Those of shards add up, modulo `FINGERPRINT_MODULUS`.

        The digest for one `purpose` says nothing of that for another.
        """
        if not self.names:
            return 0
        digests = [hashlib.blake2b(n.encode(), digest_size=16, person=purpose) for n in self.names]
        for name, column in sorted(self.columns.items()):
            heading = repr((name, list(getattr(column, "columns", ())))).encode()
            values = _hashable_rows(column)
            for digest, rows in zip(digests, np.split(self.order, self.offsets[1:-1]), strict=True):
                digest.update(heading + values[rows].tobytes())
        return sum(int(digest.hexdigest(), 16) for digest in digests) % FINGERPRINT_MODULUS


def take(column: Any, rows: Array) -> Any:
    """Some rows of a column; a view where they are consecutive."""
    indexer = getattr(column, "iloc", column)
    sliceable = indexer is not column or isinstance(column, np.ndarray)
    if sliceable and len(rows) and (np.diff(rows) == 1).all():
        return indexer[rows[0] : rows[-1] + 1]
    return indexer[rows]


def _hashable_rows(column: Any) -> Array:
    """An array whose bytes, row by row, stand for the column's values."""
    if isinstance(column, np.ndarray) and column.dtype != object:
        return column
    if isinstance(column, LazyColumn):
        return np.asarray(column.row_digests(np.arange(len(column))))
    import pandas as pd

    return np.asarray(pd.util.hash_pandas_object(pd.DataFrame(column), index=False))
