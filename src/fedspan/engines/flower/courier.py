"""Takes letters to the sites over a Flower grid, and waits a bounded time for their replies."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import httpx
from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from fedspan.core.errors import SiteError
from fedspan.engines.flower.letters import Letter
from fedspan.engines.flower.pacing import Pacer

#: How often, in seconds, to look for sites that came, went or restarted.
ROLL_CALL_SECONDS = 0.5
#: After this long the user is told who is being waited for.
NOTICE_SECONDS = 10.0


@contextmanager
def _needs_the_link() -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        raise SiteError(f"the SuperLink stopped answering ({error}): resume the run") from None


class _Sent(NamedTuple):
    message: str
    connection: str


class Courier:
    """A message dies with the SuperNode that took it, so a site that restarts gets it again."""

    def __init__(
        self,
        grid: Grid,
        nodes: Mapping[str, int],
        watch: Callable[[], None] = lambda: None,
        notify: Callable[[str], None] = lambda text: None,
    ) -> None:
        """`watch` is called while waiting, and raises if waiting has become pointless."""
        self.nodes = nodes
        self._grid = grid
        self._watch = watch
        self._notify = notify

    @_needs_the_link()
    def online(self) -> dict[str, str]:
        """The connected sites, each with the time at which it last connected."""
        since = {node.node_id: node.last_activated_at for node in self._grid.get_nodes()}
        return {site: since[node] for site, node in self.nodes.items() if node in since}

    def ask(self, letters: Mapping[str, Letter], timeout: float) -> dict[str, Letter]:
        """The replies that arrive in time."""
        replies: dict[str, Letter] = {}
        waiting, sent = dict(letters), dict[str, _Sent]()
        pacer, roll_call, notice = Pacer(), 0.0, NOTICE_SECONDS
        while waiting:
            if pacer.waited >= roll_call:
                self._watch()
                self._send(waiting, sent, timeout)
                roll_call = pacer.waited + ROLL_CALL_SECONDS
            replies |= self._receive(sent)
            waiting = {site: letter for site, letter in waiting.items() if site not in replies}
            if not waiting or pacer.waited >= timeout:
                break
            if pacer.waited >= notice:
                self._notify(f"Waiting up to {timeout:,.0f} s for {', '.join(waiting)}.")
                notice = timeout
            pacer.sleep(ROLL_CALL_SECONDS)
        return replies

    def dismiss(self, letter: Letter, sites: Collection[str], timeout: float) -> None:
        """Send a letter that makes the sites leave, and give them time to fetch it."""
        self._push(dict.fromkeys(sites, letter), timeout)
        pacer = Pacer()
        while pacer.waited < timeout and any(site in sites for site in self.online()):
            pacer.sleep(ROLL_CALL_SECONDS)

    def _send(self, letters: Mapping[str, Letter], sent: dict[str, _Sent], timeout: float) -> None:
        """Send each connected site its letter, unless it went out on this same connection."""
        online = self.online()
        due = {
            site: letter
            for site, letter in letters.items()
            if site in online and (site not in sent or sent[site].connection != online[site])
        }
        for site, message in self._push(due, timeout).items():
            sent[site] = _Sent(message, online[site])

    @_needs_the_link()
    def _receive(self, sent: dict[str, _Sent]) -> dict[str, Letter]:
        sites = {under_way.message: site for site, under_way in sent.items()}
        replies = {}
        for reply in self._grid.pull_messages(list(sites)) if sites else ():
            if (site := sites.get(reply.metadata.reply_to_message_id)) is not None:
                del sent[site]
                # Sites put their failures in letters: an error is Flower saying that it lost one.
                if not reply.has_error():
                    replies[site] = _read(site, reply)
        return replies

    @_needs_the_link()
    def _push(self, letters: Mapping[str, Letter], timeout: float) -> dict[str, str]:
        # A message outlives the wait for it, so that it cannot expire while being asked about.
        messages = [
            Message(letter.to_content(), self.nodes[site], MessageType.QUERY, ttl=2 * timeout + 600)
            for site, letter in letters.items()
        ]
        pushed = zip(letters, self._grid.push_messages(messages), strict=False)
        return {site: message for site, message in pushed if message}


def _read(site: str, reply: Message) -> Letter:
    try:
        return Letter.from_content(reply.content)
    except ValueError:
        raise SiteError(f"site {site!r} sent a reply that cannot be read") from None
