"""Private state over time: pending writes, commits and checkpoints."""

from collections.abc import Sequence

import numpy as np

from fedspan.core.private import PrivateState
from fedspan.core.storage import ArrayStore
from fedspan.core.types import Array, Arrays, Json


class PrivateLedger:
    """Writes show at once, and can be undone until they are committed."""

    #: The file of each shard at the last save, or nothing if all must be written again.
    _saved: list[str]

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
                self._saved = []  # a new array moves the shards' edges
            self.state.write(name, sites, values)
            self._changed[sites] = True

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
        files = []
        for number, shard in enumerate(self.state.shards()):
            if self._saved and not self._changed[shard].any():
                files.append(self._saved[number])
            else:
                files.append(store.write("private", self.state.pack(shard)))
        self._saved = files
        self._changed[:] = False
        return {"generation": self.generation, "files": files}

    def restore(self, store: ArrayStore, saved: Json) -> None:
        self._begin(self.state.names, saved["generation"])
        for file in saved["files"]:
            self.state.update(PrivateState.unpack(store.read(file)))

    def _begin(self, names: Sequence[str], generation: int) -> None:
        self.state = PrivateState(names)
        self.generation = generation
        self._undo: list[tuple[str, Array, tuple[Array, Array] | None]] = []
        self._changed = np.zeros(len(names), bool)
        self._saved = []
