"""Where workers come from, and where they go after a fit."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import ray

from fedspan.engines.ray.cluster import is_ours
from fedspan.engines.ray.worker import Worker

_RemoteWorker: Any = ray.remote(Worker)
#: Emptied workers by Ray node. Starting one takes seconds, and more if it imports torch.
_idle: dict[str, list[Any]] = defaultdict(list)


class WorkerPool:
    """On a Ray that fedspan started, workers wait for the next fit. On another, they end."""

    def __init__(self, count: int, options: Mapping[str, Any]) -> None:
        self._idle = None
        if is_ours() and not options:
            self._idle = _idle[ray.get_runtime_context().get_node_id()]
        # Ray would wait without end for processors that others hold, so then we share them.
        reserve = self._idle is None and ray.available_resources().get("CPU", 0) >= count
        self._options = {"num_cpus": int(reserve), "scheduling_strategy": "SPREAD", **options}
        self._threads = max(1, int(self._options["num_cpus"]))

    def acquire(self) -> Any:
        if self._idle:
            return self._idle.pop()
        return _RemoteWorker.options(**self._options).remote(self._threads)

    def replace(self, worker: Any) -> Any:
        """The new one reserves no processor, since the old one's may have gone with its machine."""
        ray.kill(worker)
        return _RemoteWorker.options(**self._options | {"num_cpus": 0}).remote(self._threads)

    def release(self, worker: Any, busy: bool) -> None:
        if busy or self._idle is None:
            ray.kill(worker)
        else:
            worker.empty.remote()
            self._idle.append(worker)
