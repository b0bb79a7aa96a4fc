"""The actor: a shard of the sites, run as the local engine runs them all."""

import copy
import os
import pickle
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import ray
from threadpoolctl import threadpool_limits

from fedspan.core.aggregate import Answer
from fedspan.core.engine import Census
from fedspan.core.errors import FedspanWarning
from fedspan.core.host import SiteHost
from fedspan.core.messages import Request
from fedspan.core.private import PrivateState
from fedspan.core.sitedata import Source
from fedspan.core.types import Arrays


@dataclass(frozen=True)
class Shipped:
    """An algorithm or preparer in Ray's object store, which a worker unpacks only once."""

    number: int
    reference: Any = field(compare=False)


class Worker:
    def __init__(self, threads: int) -> None:
        threadpool_limits(threads, "blas")
        # For libraries not yet loaded. A round's sample falls unevenly on the shards, so torch
        # gets spare threads, with which the fuller shards use the cores that others leave idle.
        os.environ |= {
            "OPENBLAS_NUM_THREADS": str(threads),
            "OMP_NUM_THREADS": str(2 * threads),
            "MKL_NUM_THREADS": str(2 * threads),
            "OMP_WAIT_POLICY": "PASSIVE",
        }
        self._unpack: Any = lru_cache(maxsize=8)(lambda item: pickle.loads(ray.get(item.reference)))

    def open(self, source: Source) -> tuple[Census, list[str]]:
        """Also the reader's warnings, which nobody would see in a worker's log."""
        with warnings.catch_warnings(record=True, action="always") as caught:
            # Arrays from the object store are read-only, which torch and pandas object to.
            self._host = SiteHost(copy.deepcopy(source).load())
        messages = [str(one.message) for one in caught or () if one.category is FedspanWarning]
        return Census.of(self._host.data), messages

    def empty(self) -> None:
        vars(self).pop("_host", None)
        self._unpack.cache_clear()

    def fingerprint(self) -> int:
        return self._host.data.fingerprint()

    def answer(self, settle: str | None, request: Request) -> tuple[Answer, bool]:
        """The shard's partial sums, and whether its private state changed."""
        self.settle(settle)
        ledger = self._host.ledger
        before = ledger.generation, ledger.pending_writes
        answer = self._host.answer(
            replace(
                request,
                algorithm=self._unpack(request.algorithm),
                preparer=self._unpack(request.preparer),
                message=copy.deepcopy(request.message),
            )
        )
        return answer, before != (ledger.generation, ledger.pending_writes)

    def replay(self, settle: str | None, request: Request) -> None:
        self.answer(settle, request)

    def settle(self, how: str | None) -> None:
        """A commit or a roll-back travels with the next call, which saves a round trip."""
        if how == "commit":
            self._host.ledger.commit()
        elif how == "roll back":
            self._host.ledger.roll_back()

    def changes(self, settle: str | None) -> tuple[int, list[tuple[slice, bool]]]:
        """The generation, and each piece of the private state with whether it has changed."""
        self.settle(settle)
        changes = self._host.ledger.changes()
        self._host.ledger.mark_saved()
        return self._host.ledger.generation, changes

    def pack(self, piece: slice) -> Arrays:
        return self._host.private.pack(piece)

    def restore(self, generation: int, pieces: list[Any]) -> None:
        self._host.ledger.restore(generation, (ray.get(piece) for piece in pieces))

    def collect(self, settle: str | None, names: Sequence[str] | None) -> PrivateState:
        self.settle(settle)
        return self._host.private if names is None else self._host.private.only(names)

    def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())
