"""A site's check that what the coordinator sends follows from the plan and the signed replies."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from fedspan.core.errors import FedspanError, Refusal
from fedspan.core.types import Json
from fedspan.protocol.envelope import digest
from fedspan.protocol.exchange import BySite
from fedspan.protocol.replay.comparison import difference, is_same_step, without_values_by_site
from fedspan.protocol.replay.replica import Fit, Replica
from fedspan.protocol.replay.transcript import Transcript
from fedspan.protocol.secure.screening import Progress
from fedspan.protocol.secure.signing import Signer
from fedspan.protocol.transport import Message

#: The most shaken replicas that a site consults before it refuses.
MAX_SHAKEN = 32


@dataclass(frozen=True)
class Replayed:
    """An analysis that a site replays, from its own copy of the plan."""

    name: str
    entry: Json
    fit: Fit
    #: Whether values leave under sites' names. Other sites never see those, so none can check them.
    has_values_by_site: bool = False


@dataclass
class _Following:
    """A replica, and the digest of the message for which it gave its last `expected`."""

    replica: Replica
    at: str | None = None
    expected: Message | Exception | None = None


class Checker:
    """Refuses any request or result that an honest coordinator would not send.

    With the same processor and libraries one replica gives the coordinator's very bytes. Shaken
    ones are run only as far as a difference needs them. A new process runs them from the top.
    """

    def __init__(self, site: str, signer: Signer, transcript: Transcript) -> None:
        self._site, self.signer, self._transcript = site, signer, transcript
        self._run = ""
        #: By analysis and seed.
        self._replicas: dict[str, dict[int, _Following]] = {}
        #: The screening's progress once it has had the replies to a request, by their digest.
        self._screened: dict[str, Progress] = {}

    def hear(self, run: str, passed_on: Message | None) -> None:
        """Begin with a message of this run: verify and keep the replies that it passes on."""
        self._run = run
        for request, replies in self.signer.verify(passed_on).items() if passed_on else ():
            self._transcript.heard.add(request, replies)

    def check(self, analysis: Replayed, part: Message) -> None:
        """Raise unless this request or result is what the analysis's fit sends at that point."""
        if self._transcript.has(analysis.name, part):
            return
        kind = "result" if part.details["kind"] == "result" else "request"
        try:
            if why := self._departure(analysis, part):
                raise Refusal(
                    f"it refuses a {kind} that does not follow from the plan and the totals: {why}"
                )
            self._transcript.add(self._run, analysis.name, part)
        finally:
            if kind == "result" or not self._transcript.has(analysis.name, part):
                self._forget(analysis)

    def check_failures(
        self, failed: Collection[str], approved: Callable[[str, Json], Replayed | None]
    ) -> None:
        """Raise if an analysis is said to have failed, although the totals give its result.

        If the replies to its last request are missing, a site cannot tell: another may have failed.
        """
        for name, last in self._transcript.latest(self._run, failed).items():
            analysis, key = approved(name, last.details["analysis"]), digest(last)
            if analysis is None or self._transcript.heard.replies(key) is None:
                continue
            outcomes = self._expected(analysis, Message({"after": key, "run": last.details["run"]}))
            ends = map(_is_result, outcomes)
            has_result = next(ends, False) and all(ends)
            self._forget(analysis)
            if has_result:
                raise Refusal(f"it refuses that {name!r} failed, since the totals give a result")

    def check_screening(self, part: Message | None, pooled: Sequence[Json]) -> None:
        """Raise unless the tables of pooled counts, and any request for more, are the true ones."""
        run = self._run
        progress = asked = self._transcript.screening(run) or Progress(0)
        if (key := digest(asked.request(run))) in self._screened:
            progress = self._screened[key]
        elif replies := self._transcript.heard.replies(key):
            progress = self._screened[key] = asked.after(replies)
        if part is not None:
            # The coordinator may also repeat itself, or begin again after a failure.
            known = (progress, asked, Progress(part.details.get("attempt", 0)))
            if not (found := [own for own in known if digest(own.request(run)) == digest(part)]):
                raise Refusal("it refuses a step of the screening that does not follow the last")
            progress = found[0]
        # A try that asks only for plain sums has no screening, and so no tables.
        if (pooled or part is not None) and digest(pooled) != digest(progress.tables):
            raise Refusal("it refuses pooled counts that are not the total of the sites' replies")
        if part is not None:
            self._transcript.add_screening(run, progress)

    def _departure(self, analysis: Replayed, part: Message) -> str | None:
        """In words, what sets the part apart from all that the replicas send, if anything does."""
        seen = without_values_by_site if analysis.has_values_by_site else lambda message: message
        replicas: list[Message] = []
        why = None
        for expected in self._expected(analysis, part):
            if isinstance(expected, Exception):
                reason = expected.public if isinstance(expected, FedspanError) else repr(expected)
                why = why or f"at this site the fit stops before it: {reason}"
                continue
            replicas.append(seen(expected))
            if (why := difference(seen(part), replicas)) is None:
                return None
        return why or "the requests before it are not this analysis's"

    def _expected(self, analysis: Replayed, part: Message) -> Iterator[Message | Exception]:
        """What each replica sends in place of `part`, if it has come the same way so far."""
        replicas, sites = self._replicas.setdefault(analysis.name, {}), self.signer.sites
        for seed in range(1 + MAX_SHAKEN):
            own = replicas.get(seed)
            chain = self._transcript.leading_to(part, since=own.at if own else None)
            if own is None or chain[0] is None:
                if own is not None:
                    own.replica.stop()
                run = chain[1].details["run"]
                replica = Replica(analysis.fit, analysis.entry, run, self._site, sites, seed)
                own = replicas[seed] = _Following(replica)
            for before, message in pairwise(chain):
                if before is not None and not _is_same_step(own.expected, before):
                    own.expected = None
                else:
                    replies = None if before is None else self._replies_to(before)
                    own.expected = own.replica.expect(replies, message.arrays)
                own.at = digest(message)
            if own.expected is not None:
                yield own.expected

    def _replies_to(self, request: Message) -> BySite:
        if (replies := self._transcript.heard.replies(digest(request))) is None:
            raise Refusal("it refuses to go on without all sites' replies to its last request")
        return replies

    def _forget(self, analysis: Replayed) -> None:
        for own in self._replicas.pop(analysis.name, {}).values():
            own.replica.stop()


def _is_result(expected: Message | Exception) -> bool:
    return isinstance(expected, Message) and expected.details["kind"] == "result"


def _is_same_step(expected: Message | Exception | None, given: Message) -> bool:
    return isinstance(expected, Message) and is_same_step(expected, given)
