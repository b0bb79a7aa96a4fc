"""State that stays at its site, such as a head."""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Self

import numpy as np
import psutil

from fedspan.core.errors import SettingError
from fedspan.core.types import Array, Arrays

SHARD_BYTES = 4 << 20


class PrivateState:
    """Named arrays with one entry a site, allocated on first write.

    `values[name][i]` belongs to `names[i]`, and is zero unless `written[name][i]`.
    An entry whose length differs by site is an array within a 1-D object array. A step reads
    such entries with `default=np.array(None)`, and must not write into them.
    """

    def __init__(self, names: Sequence[str] = ()) -> None:
        self.names = tuple(names)
        self.values: Arrays = {}
        self.written: Arrays = {}

    @cached_property
    def index(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.names)}

    def read(self, name: str, sites: Array, default: Array) -> Array:
        """A copy of these sites' entries, with `default` for those that have none."""
        if name not in self.values:
            return np.repeat(default[None], len(sites), axis=0)
        values = self.values[name][sites]
        values[~self.written[name][sites]] = default
        return values

    def write(self, name: str, sites: Array, values: Array) -> None:
        if len(values) != len(sites):
            raise ValueError(f"private {name!r} has {len(values)} entries for {len(sites)} sites")
        if name not in self.values:
            self._allocate(name, values)
        held = self.values[name].shape[1:]
        if values.shape[1:] != held:
            raise ValueError(f"private {name!r} changed shape from {held} to {values.shape[1:]}")
        self.values[name][sites] = values
        self.written[name][sites] = True

    def update(self, other: "PrivateState") -> None:
        """Take over what `other` holds for the sites that both know."""
        here = np.array([self.index.get(name, -1) for name in other.names], np.intp)
        for name, values in other.values.items():
            shared = other.written[name] & (here >= 0)
            if shared.any():
                self.write(name, here[shared], values[shared])

    @classmethod
    def join(cls, parts: Iterable["PrivateState"]) -> Self:
        """The sites of all parts, sorted by name. A later part's entry replaces an earlier one."""
        parts = list(parts)
        joined = cls(sorted({name for part in parts for name in part.names}))
        for part in parts:
            joined.update(part)
        return joined

    def only(self, names: Iterable[str]) -> "PrivateState":
        """A view that holds just the named arrays."""
        view = PrivateState(self.names)
        view.values = {name: self.values[name] for name in names if name in self.values}
        view.written = {name: self.written[name] for name in view.values}
        return view

    @property
    def site_bytes(self) -> int:
        """The bytes of one site's entries, on average."""
        total = sum(
            sum(np.asarray(entry).nbytes for entry in v) if v.dtype == object else v.nbytes
            for v in self.values.values()
        )
        return total // max(1, len(self.names))

    def shards(self) -> list[slice]:
        if not self.values:
            return []
        length = max(1, SHARD_BYTES // max(1, self.site_bytes))
        return [slice(start, start + length) for start in range(0, len(self.names), length)]

    def pack(self, shard: slice) -> Arrays:
        """One shard as flat arrays. It names its sites, so any process can take it up."""
        packed = {"sites": np.frombuffer(json.dumps(self.names[shard]).encode(), np.uint8)}
        for name, values in self.values.items():
            packed[f"written/{name}"] = written = self.written[name][shard]
            entries = values[shard][written]
            if values.dtype == object:
                packed[f"lengths/{name}"] = np.array([len(entry) for entry in entries], np.int64)
                entries = np.concatenate(list(entries) or [np.zeros(0)])
            packed[f"values/{name}"] = entries
        return packed

    @classmethod
    def unpack(cls, packed: Arrays) -> Self:
        state = cls(json.loads(packed["sites"].tobytes()))
        for key in sorted(packed):
            if (name := key.removeprefix("values/")) != key:
                entries = packed[key]
                if (lengths := packed.get(f"lengths/{name}")) is not None:
                    entries = ragged(np.split(entries, np.cumsum(lengths))[:-1])
                state.write(name, np.flatnonzero(packed[f"written/{name}"]), entries)
        return state

    def _allocate(self, name: str, like: Array) -> None:
        shape = (len(self.names), *like.shape[1:])
        needed = self.site_bytes * shape[0] + int(np.prod(shape)) * like.itemsize
        if needed > (memory := psutil.virtual_memory().total):
            raise SettingError(
                f"the private state of {shape[0]:,} sites needs at least {needed / 1e9:,.1f} GB, "
                f"and this machine has {memory / 1e9:,.1f} GB: use fewer sites, a smaller "
                "private part, or more machines"
            )
        self.values[name] = np.zeros(shape, like.dtype)
        self.written[name] = np.zeros(shape[0], bool)


def ragged(entries: Sequence[Array]) -> Array:
    """One array a site, of any length, in the form that a step can keep."""
    return np.fromiter(entries, object, len(entries))
