"""Exchanges with all sites, each of which carries the next request of every analysis."""

from collections.abc import Callable, Generator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field

from fedspan.core.types import Json
from fedspan.protocol.envelope import unwrap, wrap
from fedspan.protocol.secure.signing import Relay
from fedspan.protocol.transport import Message, Notify, Transport

#: Requests or replies, by site.
BySite = dict[str, Message]
#: Sends one analysis's requests, and returns the replies that came in time. If one of them is an
#: error, others may be missing.
Ask = Callable[[BySite], BySite]

#: Names the part of a message that is about the whole plan. No analysis can have this name.
SCREENING = "/screening"
_UNREADABLE = Message({"error": "it sent a reply that cannot be read"})


class Objected(Exception):
    """Some sites' records contradict the heading. Its argument holds their grounds, by site."""


@dataclass
class Exchanger:
    """Sends each site its parts of all analyses in one message.

    Args:
        run: Names this run of the study in the sites' logs.
        hurry: Stop waiting once every analysis has met an error.
        notify: Is told at once of an error that does not end the wait.
        count: The exchanges so far.
        after: Is called after each exchange.
        pooled: The screening's tables so far. Each message holds them, so a site need keep none.
        relay: Passes the sites' signed replies on to all of them.
        heading: Goes into every message, for each site to check against its own records.
    """

    transport: Transport
    run: str
    timeout: float
    hurry: bool = True
    notify: Notify = lambda text: None
    count: int = 0
    after: Callable[[], None] = lambda: None
    pooled: list[Json] = field(default_factory=list)
    relay: Relay = field(default_factory=Relay)
    heading: Json = None

    def __call__(self, asked: Mapping[str, BySite]) -> dict[str, BySite]:
        """Make one exchange. Both the requests and the replies are by analysis, then by site."""
        replies: dict[str, BySite] = {name: {} for name in asked}
        failed, heard, analyses = set(), set(), asked.keys() - {SCREENING}
        by_site = {
            site: own for site in self.transport.sites if (own := _requests_for(asked, site))
        }
        requests = {site: self._message(site, own) for site, own in by_site.items()}
        with closing(self._arriving(requests)) as arriving:
            for site, parts in arriving:
                if parts and "" not in parts:  # it has accepted the message as a whole
                    heard.add(site)
                for name in (name for name in asked if site in asked[name]):
                    reply = replies[name][site] = parts.get(name) or parts.get("", _UNREADABLE)
                    if "error" in reply.details and name in analyses:
                        failed.add(name)
                        if len(analyses) > 1:
                            self.notify(f"{name}: site {site!r}: {reply.details['error']:.500}")
                if self.hurry and failed == analyses:
                    break
        self.relay.update(heard, sorted(self.transport.sites), replies)
        self.count += 1
        self.after()
        return replies

    def call_roll(self) -> BySite:
        """Make an exchange that holds nothing but the heading."""
        requests = {site: self._message(site, {}) for site in self.transport.sites}
        replies = {site: parts.get("", Message({})) for site, parts in self._arriving(requests)}
        self.count += 1
        return replies

    def last(self, asked: Mapping[str, BySite], study: Json, timeout: float) -> BySite:
        """Send the message after which the sites leave, and return their receipts."""
        # If there is no result, it does not wait for sites that have not connected.
        sites = self.transport.sites if asked else self.transport.online()
        requests = {
            site: self._message(site, _requests_for(asked, site), last=True, study=study)
            for site in sites
        }
        with closing(self.transport.ask(requests, timeout)) as arriving:
            return {site: _parts(reply).get("", _UNREADABLE) for site, reply in arriving}

    def _arriving(self, requests: BySite) -> Generator[tuple[str, dict[str, Message]], None, None]:
        """Each reply's parts. After an objection, it only listens for other sites' objections."""
        objections = {}
        try:
            with closing(self.transport.ask(requests, self.timeout)) as arriving:
                for site, message in arriving:
                    parts = _parts(message)
                    if grounds := grounds_in(parts):
                        objections[site] = grounds
                    elif not objections:
                        yield site, parts
        except Exception:
            if not objections:  # Otherwise the sites that are still awaited need not answer.
                raise
        if objections:
            raise Objected(objections)

    def _message(self, site: str, parts: Mapping[str, Message], **details: Json) -> Message:
        parts = {**parts, **self.relay.parts_for(site)}
        details |= {"heading": self.heading} if self.heading else {}
        return wrap(parts, run=self.run, site=site, pooled=self.pooled, **details)


def grounds_in(parts: Mapping[str, Message]) -> dict[str, Json]:
    """Those on which a reply objects to the heading, if it does."""
    grounds = parts[""].details.get("objection") if "" in parts else None
    return grounds if isinstance(grounds, dict) else {}


def _requests_for(asked: Mapping[str, BySite], site: str) -> dict[str, Message]:
    return {name: requests[site] for name, requests in asked.items() if site in requests}


def _parts(message: Message) -> dict[str, Message]:
    with suppress(ValueError):
        return unwrap(message)
    return {}
