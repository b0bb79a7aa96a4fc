"""The driver's handle on one worker, with all that it takes to rebuild it.

A snapshot of the private state is taken at each checkpoint, and otherwise after enough time or
requests. It holds what changed, and lies in the object store on the driver's machine.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import ray
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fedspan.core.aggregate import Answer
from fedspan.core.engine import Census
from fedspan.core.errors import FedspanWarning, SiteError
from fedspan.core.private import PrivateState
from fedspan.core.sitedata import Source
from fedspan.core.storage import ArrayStore
from fedspan.engines.ray.pool import WorkerPool

Value = TypeVar("Value")

#: How often in a row a worker is replaced before the step itself is taken to be the cause.
MAX_REPLACEMENTS = 3
_LOST = (RayActorError, ObjectLostError, OutOfMemoryError)
_copy: Any = ray.remote(num_cpus=0)(lambda value: value)


@dataclass
class Piece:
    """Part of a snapshot of the private state: in the object store, and once saved, in a file."""

    reference: Any
    file: str | None = None


class Shard:
    """A lost worker is rebuilt from its source, the last snapshot, and the requests since.

    Steps are pure, so replaying them gives the same bits. The other workers are not disturbed.
    """

    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self.actor = pool.acquire()
        self._fingerprint: int | None = None
        self.generation = 0
        self._snapshot: list[Piece] = []
        #: The requests that changed the private state since the snapshot.
        self._committed: list[Any] = []
        self._pending: list[Any] = []
        self._settle: str | None = None
        self._call: Any = None

    def begin_opening(self, source: Callable[[], Source]) -> None:
        self._source = source
        self._call = self.actor.open.remote(self._source())

    def finish_opening(self) -> Census:
        opened: tuple[Census, list[str]] = self._finish(
            lambda: self.actor.open.remote(self._source())
        )
        census, messages = opened
        for message in messages:
            warnings.warn(message, FedspanWarning, stacklevel=2)
        self.names = frozenset(census.rows)
        return census

    def fingerprint(self) -> int:
        if self._fingerprint is None:
            self._fingerprint = self._retry(lambda: int(_get(self.actor.fingerprint.remote())))
        return self._fingerprint

    def begin_answer(self, request: Any) -> None:
        self._call = self.actor.answer.remote(self._take_settlement(), request)

    def finish_answer(self, request: Any) -> Answer:
        outcome: tuple[Answer, bool] = self._finish(lambda: self.actor.answer.remote(None, request))
        answer, changed = outcome
        if changed:
            self._pending.append(request)
        return answer

    def settle(self, how: str) -> None:
        if how == "commit":
            self._committed += self._pending
        # With no call in between, the first settlement left nothing for a second.
        self._pending, self._settle = [], self._settle or how

    def snapshot(self) -> None:
        """Copy the changed pieces of the committed state out of the worker."""
        if self._committed:
            self._retry(self._snapshot_once)

    def save(self, store: ArrayStore) -> list[str]:
        self.snapshot()
        for piece in self._snapshot:
            piece.file = piece.file or store.write("private", ray.get(piece.reference))
        return [str(piece.file) for piece in self._snapshot]

    def restore(self, generation: int, pieces: list[Piece]) -> None:
        self.generation, self._snapshot = generation, pieces
        self._retry(self._restore_snapshot)
        # Those pieces may also hold other shards' sites, whose entries would go stale here.
        self._retry(self._snapshot_once)

    def collect(self, names: Sequence[str] | None) -> PrivateState:
        state: PrivateState = self._retry(
            lambda: _get(self.actor.collect.remote(self._take_settlement(), names))
        )
        return state

    def close(self) -> None:
        self._pool.release(self.actor, busy=self._call is not None)

    def _take_settlement(self) -> str | None:
        how, self._settle = self._settle, None
        return how

    def _finish(self, again: Callable[[], Any]) -> Any:
        calls = [self._call]
        outcome = self._retry(lambda: _get(calls.pop() if calls else again()))
        self._call = None
        return outcome

    def _retry(self, work: Callable[[], Value]) -> Value:
        for replacements in range(MAX_REPLACEMENTS + 1):
            try:
                if replacements:
                    self._replace()
                return work()
            except _LOST as error:
                cause = " ".join(str(error).split())[:300]
        raise SiteError(f"a Ray worker was lost {MAX_REPLACEMENTS + 1} times in a row: {cause}")

    def _replace(self) -> None:
        warnings.warn("a Ray worker was lost, and is being replaced", FedspanWarning, stacklevel=2)
        self.actor = self._pool.replace(self.actor)
        _get(self.actor.open.remote(self._source()))
        if self._fingerprint is not None and (
            self._fingerprint != _get(self.actor.fingerprint.remote())
        ):
            raise SiteError("a lost worker cannot be replaced, because its files have changed")
        self._restore_snapshot()
        for request in self._committed:
            _get(self.actor.replay.remote("commit", request))
        _get(self.actor.settle.remote("commit"))
        for request in self._pending:
            _get(self.actor.replay.remote(None, request))
        self._settle = None

    def _restore_snapshot(self) -> None:
        references = [piece.reference for piece in self._snapshot]
        _get(self.actor.restore.remote(self.generation, references))

    def _snapshot_once(self) -> None:
        generation, changes = _get(self.actor.changes.remote(self._take_settlement()))
        here = ray.get_runtime_context().get_node_id()
        remote = _get(self.actor.node.remote()) != here
        pieces = []
        for number, (piece, changed) in enumerate(changes):
            if not changed:
                pieces.append(self._snapshot[number])
                continue
            reference = self.actor.pack.remote(piece)
            if remote:  # held on the driver's machine, it outlives the worker's
                placement = NodeAffinitySchedulingStrategy(here, soft=True)
                reference = _copy.options(scheduling_strategy=placement).remote(reference)
            pieces.append(Piece(reference))
        references = [piece.reference for piece in pieces]
        ray.wait(references, num_returns=len(references), fetch_local=False)
        # A failed call counts as ready too. If the worker still answers, none failed.
        _get(self.actor.node.remote())
        self.generation, self._snapshot, self._committed = generation, pieces, []


def _get(reference: Any) -> Any:
    """The call's result, or its own exception in place of Ray's wrapping of it."""
    try:
        return ray.get(reference)
    except RayTaskError as error:
        # Ray's exception carries the worker's traceback.
        raise error.cause from error
