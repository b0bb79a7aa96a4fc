"""The coordinator's requests and the sites' replies, held in the SuperLink's state."""

import threading
import time
from collections.abc import Callable, Collection, Generator, Mapping
from dataclasses import dataclass, field

from fedspan.core.errors import SettingError, SiteError
from fedspan.engines.flower import internals as flower
from fedspan.engines.flower.packets import Packet, unpack
from fedspan.protocol.transport import Message, Notify, Transport

#: After this long the user is told who is being waited for.
NOTICE_SECONDS = 10.0
WATCH_SECONDS = 0.2


@dataclass
class _Exchange:
    request: Packet
    is_last: bool
    reply: flower.FlowerMessage | None = None
    #: The ids of the reply's further parts, in order, and of those that are still to come.
    parts: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)

    @property
    def complete(self) -> bool:
        return self.reply is not None and not self.missing


class Mailbox(Transport):
    """Holds at most one request for each site.

    The server's thread reports what sites do through `polled`, `pushed` and `left`.
    """

    def __init__(self, state: flower.LinkState, keys: Mapping[str, str], notify: Notify) -> None:
        self.sites = list(keys)
        #: Called with a site that has a new request.
        self.wake: Callable[[str], None] = lambda site: None
        #: Called with the sites that are waited for. It raises if waiting has become pointless.
        self.watch: Callable[[Collection[str]], None] = lambda sites: None
        self.nodes: dict[str, int] = {}
        for site, key in keys.items():
            try:
                self.nodes[site] = flower.register_node(state, key)
            except ValueError:
                raise SettingError(f"site {site!r} has the same key as another site") from None
        self._state, self._run, self._notify = state, flower.start_run(state), notify
        self._exchanges: dict[str, _Exchange] = {}
        self._changed = threading.Condition()

    def ask(
        self, requests: Mapping[str, Message], timeout: float
    ) -> Generator[tuple[str, Message], None, None]:
        began, noticed, waiting = time.monotonic(), False, list(requests)
        self._state.delete_sessions_in_run(self._run)
        try:
            for site, request in requests.items():
                self._post(site, request)
            while waiting:
                left = began + timeout - time.monotonic()
                if (first := self._first_to_reply(waiting, min(left, WATCH_SECONDS))) is not None:
                    waiting.remove(first)
                    yield first, self._take(first)
                    continue
                if left <= 0:
                    return
                self.watch(waiting)
                if not noticed and timeout - left > NOTICE_SECONDS:
                    self._notify(f"Waiting up to {timeout:,.0f} s for {', '.join(waiting)}.")
                    noticed = True
        finally:
            with self._changed:
                # A last request stays, so that a site which comes late to it can still leave.
                for site in waiting:
                    if not requests[site].is_last:
                        self._withdraw(site)

    def online(self) -> Collection[str]:
        connected = self._state.get_nodes(self._run)
        return [site for site, node in self.nodes.items() if node in connected]

    def wait_for_leavers(self, timeout: float) -> None:
        """Stay reachable for a site that must ask again whether its last reply arrived."""

        def gone() -> bool:
            exchanges = (self._exchanges.get(site) for site in self.online())
            return not any(each and each.is_last and each.complete for each in exchanges)

        with self._changed:
            self._changed.wait_for(gone, timeout)

    def polled(self, site: str) -> bool:
        """Whether a request awaits a site. It polls only when idle, so one that it took is lost."""
        with self._changed:
            exchange = self._exchanges.get(site)
            if exchange is None or exchange.complete:
                return False
            if exchange.request.head.metadata.delivered_at:
                self._withdraw(site)
                self._store(site, _Exchange(exchange.request, exchange.is_last))
            return True

    def pushed(self, site: str) -> None:
        """Take note of a reply, or a part of one."""
        with self._changed:
            exchange, store = self._exchanges.get(site), self._state.object_store
            if exchange is None:
                return
            if exchange.reply is None:
                replies = self._state.get_message_res({exchange.request.tree.object_id}, self._run)
                if not replies:
                    return
                exchange.reply = replies[0]
                tree = store.get_object_tree(exchange.reply.metadata.message_id)
                exchange.parts = exchange.missing = [part.object_id for part in tree.children]
            exchange.missing = [part for part in exchange.missing if not store.get(part)]
            if exchange.complete:
                self._changed.notify_all()

    def left(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _post(self, site: str, request: Message) -> None:
        packet = Packet.request(request, self._run, self.nodes[site], time.time())
        with self._changed:
            self._withdraw(site)
            self._store(site, _Exchange(packet, request.is_last))
        self.wake(site)

    def _store(self, site: str, exchange: _Exchange) -> None:
        request, store = exchange.request, self._state.object_store
        store.preregister(self._run, request.tree)
        for name, part in request.parts.items():
            store.put(name, part)
        request.head.metadata.delivered_at = ""
        self._state.store_message_ins(request.head)
        self._exchanges[site] = exchange

    def _withdraw(self, site: str) -> None:
        if (exchange := self._exchanges.pop(site, None)) is not None:
            self._state.delete_messages({exchange.request.tree.object_id})
            self._state.object_store.delete(exchange.request.tree.object_id)
            if exchange.reply is not None:
                self._state.object_store.delete(exchange.reply.metadata.message_id)

    def _first_to_reply(self, sites: list[str], timeout: float) -> str | None:
        def replied() -> list[str]:
            return [site for site in sites if self._exchanges[site].complete]

        with self._changed:
            return next(iter(self._changed.wait_for(replied, timeout)), None)

    def _take(self, site: str) -> Message:
        exchange, store = self._exchanges[site], self._state.object_store
        assert exchange.reply is not None
        try:
            reply = unpack(exchange.reply, [store.get(part) or b"" for part in exchange.parts])
        except ValueError:
            raise SiteError(
                f"site {site!r} sent a reply that cannot be read: install the same release"
            ) from None
        with self._changed:
            # A last reply is kept, to be acknowledged again if the first acknowledgement is lost.
            exchange.is_last |= reply.is_last
            if not exchange.is_last:
                self._withdraw(site)
        return reply
