"""The driver: splits the sites among workers, and adds their partial sums in a fixed order."""

import heapq
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import ray
from ray import cloudpickle

from fedspan.core.aggregate import Answer
from fedspan.core.checks import check_integer
from fedspan.core.engine import Census, Engine
from fedspan.core.errors import DataError, SettingError
from fedspan.core.messages import Request
from fedspan.core.private import PrivateState
from fedspan.core.sitedata import FINGERPRINT_MODULUS, FileSource, SiteData, Source
from fedspan.core.storage import ArrayStore
from fedspan.core.types import Json
from fedspan.engines.ray.cluster import ensure_ray
from fedspan.engines.ray.pool import WorkerPool
from fedspan.engines.ray.shard import Piece, Shard
from fedspan.engines.ray.worker import Shipped

#: A snapshot is taken once a lost worker would have this much to replay.
REPLAY_SECONDS, REPLAY_BYTES = 60.0, 256 << 20
#: Files are dealt by size, and dealt again by rows if that lightens the fullest shard this much.
REBALANCE_GAIN = 1.1
_numbers = itertools.count()


class RayEngine(Engine):
    """Runs the sites on Ray.

    Args:
        address: A cluster's HOST:PORT, or "auto". By default: the Ray that this process is
            connected to, else `RAY_ADDRESS`, else a new one on this machine.
        workers: The number of shards; by default one for each processor of the cluster.
        options: Ray's options for each worker, such as `{"num_gpus": 1}`.
    """

    def __init__(
        self,
        address: str | None = None,
        workers: int | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        if workers is not None:
            check_integer("workers", workers)
        self.address, self.workers, self.options = address, workers, dict(options or {})
        self.shards: list[Shard] = []

    def open(self, source: Source) -> Census:
        self._shipped: dict[int, tuple[object, Shipped]] = {}
        self._snapshot_time, self._logged_bytes = time.monotonic(), 0
        if isinstance(source, FileSource) and source.site_files():
            try:
                return self._open_files(source)
            except DataError:
                # Read together, as in one process, the files may settle what one leaves open.
                if not all(path.exists() for path in source.site_files().values()):
                    raise
                self.close()
        data = source.load()
        census = Census.of(data)
        if rows := dict(zip(data.names, data.sizes.tolist(), strict=True)):
            groups = deal(rows, self._start_workers(len(rows)))
            self._open([partial(_select, data, names) for names in groups])
        return census

    def fingerprint(self) -> int:
        return sum(shard.fingerprint() for shard in self.shards) % FINGERPRINT_MODULUS

    def exchange(self, request: Request) -> Answer:
        shipped: Any = self._ship(request.algorithm), self._ship(request.preparer)
        sent = ray.put(replace(request, algorithm=shipped[0], preparer=shipped[1]))
        self._logged_bytes += sum(array.nbytes for array in request.message.values())
        for shard in self.shards:
            shard.begin_answer(sent)
        total = Answer()
        for shard in self.shards:
            total.add(shard.finish_answer(sent))
        # A lone worker's arrays are read-only views of the object store.
        for part in (total.total, total.low, total.high):
            part.update({name: np.require(array, requirements="W") for name, array in part.items()})
        return total

    def commit(self) -> None:
        for shard in self.shards:
            shard.settle("commit")
        overdue = time.monotonic() - self._snapshot_time > REPLAY_SECONDS
        if overdue or self._logged_bytes > REPLAY_BYTES:
            self._snapshot()

    def roll_back(self) -> None:
        for shard in self.shards:
            shard.settle("roll back")

    def save(self, store: ArrayStore) -> Json:
        self._snapshot()
        files = [file for shard in self.shards for file in shard.save(store)]
        generation = max(shard.generation for shard in self.shards)
        return {"generation": generation, "files": files}

    def restore(self, store: ArrayStore, saved: Json) -> None:
        # The workers may be others than those that saved, so each piece goes where its sites are.
        pieces = []
        for file in saved["files"]:
            packed = store.read(file)
            pieces.append((PrivateState.unpack(packed).names, Piece(ray.put(packed))))
        for shard in self.shards:
            own = [piece for names, piece in pieces if not shard.names.isdisjoint(names)]
            shard.restore(saved["generation"], own)

    def collect(self, names: Sequence[str] | None) -> PrivateState:
        return PrivateState.join(shard.collect(names) for shard in self.shards)

    def close(self) -> None:
        if ray.is_initialized():
            for shard in self.shards:
                shard.close()
        self.shards, self._shipped = [], {}

    def _start_workers(self, sites: int) -> int:
        ensure_ray(self.address)
        processors = ray.cluster_resources().get("CPU", 1) // (self.options.get("num_cpus") or 1)
        count = min(sites, self.workers or max(1, int(processors)))
        if share := self.options.get("num_gpus"):
            room = int((gpus := ray.cluster_resources().get("GPU", 0)) / share)
            if room < (count if self.workers else 1):  # Ray would wait for them without end
                raise SettingError(f"the cluster has {gpus:g} GPUs, and each worker wants {share}")
            count = min(count, room)
        pool = WorkerPool(count, self.options)
        self.shards = [Shard(pool) for _ in range(count)]
        return count

    def _open(self, sources: list[Callable[[], Source]]) -> Census:
        for shard, source in zip(self.shards, sources, strict=True):
            shard.begin_opening(source)
        return Census.join([shard.finish_opening() for shard in self.shards])

    def _open_files(self, source: FileSource) -> Census:
        files = {name: path.absolute() for name, path in source.site_files().items()}

        def open_groups(groups: list[list[str]]) -> Census:
            chosen = [{name: files[name] for name in names} for names in groups]
            return self._open([partial(source.with_files, own) for own in chosen])

        # A file may be missing here and present on the workers' machines.
        sizes = {name: path.stat().st_size if path.exists() else 1 for name, path in files.items()}
        by_size = deal(sizes, self._start_workers(len(files)))
        census = open_groups(by_size)
        rows = {name: census.rows.get(name) or 0 for name in files}
        by_rows = deal(rows, len(by_size))
        if _fullest(by_size, rows) > REBALANCE_GAIN * _fullest(by_rows, rows):
            census = open_groups(by_rows)
        for shard in self.shards:
            shard.fingerprint()  # so that a replacement can tell if its files have changed
        return census

    def _ship(self, value: object) -> Shipped:
        """The same handle for the same object, which is frozen, so that it travels once."""
        entry = self._shipped.pop(id(value), None)
        if entry is None:
            try:
                content = cloudpickle.dumps(value)  # type: ignore[no-untyped-call]
            except TypeError as error:
                raise SettingError(
                    f"a {type(value).__name__} cannot be sent to Ray's workers ({error}): give "
                    'your code as fedspan.Factory("package.module:function", arguments)'
                ) from None
            entry = value, Shipped(next(_numbers), ray.put(content))
        self._shipped = {**dict(list(self._shipped.items())[-7:]), id(value): entry}
        return entry[1]

    def _snapshot(self) -> None:
        for shard in self.shards:
            shard.snapshot()
        self._snapshot_time, self._logged_bytes = time.monotonic(), 0


def deal(weights: Mapping[str, int], count: int) -> list[list[str]]:
    """Groups of nearly equal weight, none empty: the heaviest site goes to the lightest group."""
    groups: list[list[str]] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for name in sorted(weights, key=lambda name: (-weights[name], name)):
        load, number = loads[0]
        groups[number].append(name)
        heapq.heapreplace(loads, (load + max(1, weights[name]), number))
    return groups


def _fullest(groups: list[list[str]], rows: Mapping[str, int]) -> int:
    return max(sum(rows[name] for name in names) for names in groups)


def _select(data: SiteData, names: list[str]) -> SiteData:
    chosen = set(names)
    return data.select(np.flatnonzero([name in chosen for name in data.names]))
