"""All sites in this process, batched."""

from collections.abc import Generator, Mapping, Sequence

from fedspan.core.aggregate import Answer
from fedspan.core.engine import Census, Engine
from fedspan.core.host import SiteHost
from fedspan.core.messages import Request
from fedspan.core.private import PrivateState
from fedspan.core.sitedata import Source
from fedspan.core.storage import ArrayStore
from fedspan.core.types import Json
from fedspan.protocol.transport import Message, Responder, Transport


class LocalEngine(Engine):
    def open(self, source: Source) -> Census:
        data = source.load()
        self._host = SiteHost(data)
        return Census.of(data)

    def fingerprint(self) -> int:
        return self._host.data.fingerprint()

    def exchange(self, request: Request) -> Answer:
        return self._host.answer(request)

    def commit(self) -> None:
        self._host.ledger.commit()

    def roll_back(self) -> None:
        self._host.ledger.roll_back()

    def save(self, store: ArrayStore) -> Json:
        return self._host.ledger.save(store)

    def restore(self, store: ArrayStore, saved: Json) -> None:
        self._host.ledger.restore(saved["generation"], map(store.read, saved["files"]))

    def collect(self, names: Sequence[str] | None) -> PrivateState:
        private = self._host.private
        return private if names is None else private.only(names)

    def close(self) -> None:
        vars(self).pop("_host", None)


class LocalTransport(Transport):
    """A study's sites in this process, each behind the protocol as a real one is."""

    def __init__(self, responders: Mapping[str, Responder]) -> None:
        self.sites, self._responders = list(responders), responders

    def ask(
        self, requests: Mapping[str, Message], timeout: float
    ) -> Generator[tuple[str, Message], None, None]:
        for site, request in requests.items():
            reply = self._responders[site](Message.from_bytes(request.to_bytes()))
            yield site, Message.from_bytes(reply.to_bytes())
