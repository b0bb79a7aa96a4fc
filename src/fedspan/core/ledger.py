"""Private state over time: pending writes, commits and checkpoints."""

from collections.abc import Iterable, Sequence

import numpy as np

from fedspan.core.private import PrivateState
from fedspan.core.storage import ArrayStore
from fedspan.core.types import Array, Arrays, Json


class PrivateLedger:
    """The sites' private state, whose writes show at once and can be undone until committed."""

    #: The file of each shard at the last save.
    _files: list[str]

    def __init__(self, names: Sequence[str]) -> None:
        self._begin(names, generation=0)

    def enter(self, generation: int) -> None:
        """Start empty if the coordinator has told the sites to forget since the last request."""
        if generation != self.generation:
            self._begin(self.state.names, generation)

    def keep(self, sites: Array, arrays: Arrays) -> None:
        for name, values in arrays.items():
            if name in self.state.values:
                before = self.state.values[name][sites], self.state.written[name][sites]
                self._undo.append((name, sites, before))
            else:
                self._undo.append((name, sites, None))
                self._changed[:] = True  # a new array moves the shards' edges
            self.state.write(name, sites, values)
            # Ragged entries change the average size, and with it the shards' edges.
            self._changed[slice(None) if values.dtype == object else sites] = True

    @property
    def pending_writes(self) -> int:
        return len(self._undo)

    def commit(self) -> None:
        self._undo.clear()

    def roll_back(self) -> None:
        while self._undo:
            name, sites, before = self._undo.pop()
            if before is None:
                self.state.values.pop(name, None)
                self.state.written.pop(name, None)
            else:
                self.state.values[name][sites], self.state.written[name][sites] = before

    def save(self, store: ArrayStore) -> Json:
        """Write the shards that changed since the last save, and describe them all."""
        self._files = [
            store.write("private", self.state.pack(shard)) if changed else self._files[number]
            for number, (shard, changed) in enumerate(self.changes())
        ]
        self.mark_saved()
        return {"generation": self.generation, "files": self._files}

    def changes(self) -> list[tuple[slice, bool]]:
        """Each shard, and whether it differs from when `mark_saved` was last called."""
        return [(shard, bool(self._changed[shard].any())) for shard in self.state.shards()]

    def mark_saved(self) -> None:
        self._changed[:] = False

    def restore(self, generation: int, shards: Iterable[Arrays]) -> None:
        """Take up packed shards, which may hold other sites too."""
        self._begin(self.state.names, generation)
        for packed in shards:
            self.state.update(PrivateState.unpack(packed))

    def _begin(self, names: Sequence[str], generation: int) -> None:
        self.state = PrivateState(names)
        self.generation = generation
        self._undo: list[tuple[str, Array, tuple[Array, Array] | None]] = []
        self._changed = np.ones(len(names), bool)
        self._files = []
