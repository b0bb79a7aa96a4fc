"""A study's sites as Ray actors, for a rehearsal."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import ray

from fedspan.core.errors import SiteError
from fedspan.core.portable import Factory
from fedspan.engines.local import LocalTransport
from fedspan.engines.ray.cluster import ensure_ray
from fedspan.protocol.transport import Message, Transport


class _Worker:
    def __init__(self, sites: Mapping[str, Factory]) -> None:
        self._sites = LocalTransport({name: site.built for name, site in sites.items()})

    def ask(self, requests: Mapping[str, Message]) -> list[tuple[str, Message]]:
        return list(self._sites.ask(requests, timeout=0))


class _RayTransport(Transport):
    def __init__(self, sites: Mapping[str, Factory]) -> None:
        self.sites = list(sites)
        count = min(len(sites), max(1, int(ray.cluster_resources().get("CPU", 1))))
        actor: Any = ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(_Worker)
        shards = (self.sites[number::count] for number in range(count))
        self.workers = [(actor.remote({n: sites[n] for n in names}), names) for names in shards]

    def ask(
        self, requests: Mapping[str, Message], timeout: float
    ) -> Generator[tuple[str, Message], None, None]:
        calls = [
            worker.ask.remote({name: requests[name] for name in names if name in requests})
            for worker, names in self.workers
        ]
        try:
            replies = ray.get(calls)
        except ray.exceptions.RayActorError as error:
            raise SiteError(f"a Ray worker was lost: run the study again ({error})") from None
        for shard in replies:
            yield from shard


@contextmanager
def on_ray(sites: Mapping[str, Factory], address: str | None) -> Iterator[Transport]:
    ensure_ray(address)
    transport = _RayTransport(sites)
    try:
        yield transport
    finally:
        for worker, _ in transport.workers:
            ray.kill(worker)
