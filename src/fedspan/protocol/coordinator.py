"""The coordinator's end of the protocol: an engine for one analysis on sites elsewhere."""

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from fedspan.core.aggregate import Answer
from fedspan.core.engine import Census, Engine
from fedspan.core.errors import (
    DataError,
    FedspanError,
    FedspanWarning,
    NonFiniteError,
    Refusal,
    SettingError,
    SiteError,
    listed,
)
from fedspan.core.messages import Request
from fedspan.core.portable import class_id, import_path, to_json
from fedspan.core.private import PrivateState
from fedspan.core.release import Floors
from fedspan.core.runfolder import RunRecord
from fedspan.core.sitedata import FINGERPRINT_MODULUS, Source
from fedspan.core.storage import ArrayStore
from fedspan.core.types import Arrays, Json
from fedspan.data.accounting import SINGLED_OUT
from fedspan.data.checks.reporting import findings_for
from fedspan.protocol.envelope import PROTOCOL
from fedspan.protocol.exchange import Ask, BySite
from fedspan.protocol.reply_checks import ReplyChecker, read_census, read_fingerprint, read_floor
from fedspan.protocol.transport import Message, Transport

#: The errors that are raised again under their own type. Any other becomes a `SiteError`.
_KINDS: dict[str, type[FedspanError]] = {
    **{kind.__name__: kind for kind in (DataError, NonFiniteError, SettingError, Refusal)},
    "NotAllowed": Refusal,
}
#: The fields of a `Request` that travel as they are.
_PLAIN_FIELDS = ("step", "seed", "stage", "generation", "round", "exchange")


class Silence(SiteError):
    """A site did not answer in time. Nothing is wrong with the analysis itself."""


@dataclass(frozen=True)
class Channel:
    """How one analysis reaches the sites."""

    ask: Ask
    transport: Transport
    #: Its entry in the plan, which each site compares with its own; None if there is no plan.
    analysis: Json
    #: Names its private state at the sites.
    run: str
    timeout: float
    #: Counts the times that the run was taken up again after a failure.
    attempt: int = 0
    before_checkpoint: Callable[[], None] = lambda: None
    #: Returns once the screening of the whole plan has had this many exchanges, or has ended.
    await_screening: Callable[[int], None] = lambda exchanges: None


class Coordinator(Engine):
    """Runs one analysis's steps by sending requests to real sites.

    Private state stays on each site's disk, in versions that the coordinator names. A request
    says which version to start from, and what to call the result. So a request can be repeated,
    a reply that was not counted changes nothing, and a lost version is noticed. A resumed run
    makes the same requests again, to the byte.
    """

    checkpoint_seconds = 0.0
    portable_only = True

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        #: The last request of all, by site, once the fit is done.
        self.results: BySite = {}

    def open(self, source: Source) -> Census:
        self._run, self._generation = self.channel.run, 0
        #: By site, the version of its private state: as last saved, committed, and written.
        self._saved: dict[str, str] = {}
        self._committed: dict[str, str] = {}
        self._pending: dict[str, str] = {}
        #: The sites that have missed an exchange and not answered since, and those out this round.
        self._absent: set[str] = set()
        self._excused: set[str] = set()
        self._fingerprints: dict[str, str] = {}
        self._checker = ReplyChecker()
        census, replies = self._census(sorted(self.channel.transport.sites))
        #: A site that is known to have no row is asked nothing more.
        self._with_rows = list(census.rows)
        self._left_out = census.dropped.get(SINGLED_OUT, 0)
        self._fingerprints = {site: read_fingerprint(site, r) for site, r in replies.items()}
        self.floors = Floors(level_count=max(read_floor(site, r) for site, r in replies.items()))
        return census

    def fingerprint(self) -> int:
        # A fit cannot go on if a corrected file has changed who is left out.
        digests = sum(int(digest, 16) for digest in self._fingerprints.values())
        return (digests + self._left_out) % FINGERPRINT_MODULUS

    def exchange(self, request: Request) -> Answer:
        if request.generation != self._generation:
            self._generation, self._committed, self._pending = request.generation, {}, {}
        # A site with a plan finds each class in its scope. One of the user's own imports it.
        name = import_path if self.channel.analysis is None else class_id
        described = {field: vars(request)[field] for field in _PLAIN_FIELDS}
        described["algorithm"] = to_json(request.algorithm, name)
        described["preparer"] = to_json(request.preparer, name)
        version = f"round{request.round}-{request.exchange}"
        sites = sorted(request.sample or self._with_rows)
        asked = self._worth_asking(sites) if request.tolerant else sites
        total, replies = self._step(asked, request, {"request": described, "version": version})
        total.silent = tuple(site for site in sites if site not in replies)
        self._pending |= {site: version for site in replies if replies[site].details.get("kept")}
        self._note_silence(total.silent, request.when)
        return total

    def commit(self) -> None:
        self._committed |= self._pending
        self.roll_back()

    def roll_back(self) -> None:
        self._pending, self._excused = {}, set()

    def save(self, store: ArrayStore) -> Json:
        self.channel.before_checkpoint()
        self._saved = dict(self._committed)
        return {"files": [], "generation": self._generation, "run": self._run, "at": self._saved}

    def restore(self, store: ArrayStore, saved: Json) -> None:
        if "run" not in saved:
            raise SiteError("the checkpoint was not made on real sites: start afresh")
        self._run, self._generation = saved["run"], saved["generation"]
        self._saved, self._committed = dict(saved["at"]), dict(saved["at"])

    def collect(self, names: Sequence[str] | None) -> PrivateState:
        return PrivateState()

    def deliver(self, record: RunRecord, private: Sequence[str] | None) -> None:
        for site in self._fingerprints:
            details = {"record": _record_for(record, site), "private": private}
            self.results[site] = self._request([site], "result", details, record.shared)

    def _census(self, sites: list[str]) -> tuple[Census, BySite]:
        replies = self._ask(
            {s: self._request([s], "census", {}, {}) for s in sites}, "at the start"
        )
        return Census.join(read_census(site, reply) for site, reply in replies.items()), replies

    def _step(
        self, sites: list[str], request: Request, details: dict[str, Json]
    ) -> tuple[Answer, BySite]:
        requests = {site: self._request([site], "step", details, request.message) for site in sites}
        replies, total = self._ask(requests, request.when, request.tolerant), Answer()
        for answer in self._checker.answers(request, replies):
            total.add(answer)
        return total, replies

    def _request(
        self, sites: Collection[str], kind: str, details: Mapping[str, Json], arrays: Arrays
    ) -> Message:
        """A message to these sites, with the version of its private state that each must use."""

        def own(site: str) -> dict[str, Json]:
            versions = [held[site] for held in (self._pending, self._committed) if site in held]
            return {
                "fingerprint": self._fingerprints.get(site),
                "state": versions[0] if versions else None,
                "retain": [*versions, self._saved.get(site)],
            }

        channel = self.channel
        # With the protocol in it, no request shares its masks or its stored replies with one
        # that an earlier release made in the same run.
        heading = {
            "protocol": PROTOCOL,
            "kind": kind,
            "analysis": channel.analysis,
            "run": self._run,
        }
        heading |= {"attempt": channel.attempt, "sites": {site: own(site) for site in sites}}
        return Message(heading | dict(details), arrays)

    def _worth_asking(self, sites: list[str]) -> list[str]:
        """The sites, less those that missed part of this round or are known to be still away."""
        away = self._absent - set(self.channel.transport.online()) if self._absent else set()
        return [site for site in sites if site not in away | self._excused] or sites

    def _ask(self, requests: BySite, when: str, tolerant: bool = False) -> BySite:
        arrived = self.channel.ask(requests)
        self._absent -= arrived.keys()
        return checked_replies(requests, arrived, self.channel.timeout, when, tolerant)

    def _note_silence(self, silent: Sequence[str], when: str) -> None:
        if new := [site for site in silent if site not in self._absent]:
            message = f"{named_sites(new)} did not answer {when}, which went on without"
            warnings.warn(f"{message} {'them' if new[1:] else 'it'}", FedspanWarning, stacklevel=2)
        self._absent.update(silent)
        self._excused.update(silent)


def checked_replies(
    requests: BySite,
    arrived: BySite,
    timeout: float,
    when: str = "at the start",
    tolerant: bool = False,
) -> BySite:
    """The replies in the order of the requests. It raises for a site that failed or was silent."""
    replies = {site: arrived[site] for site in requests if site in arrived}
    if failed := [(site, r.details) for site, r in replies.items() if "error" in r.details]:
        kind = _KINDS.get(str(failed[0][1].get("kind")), SiteError)
        raise kind(_failures({site: str(details["error"]) for site, details in failed}))
    silent = [site for site in requests if site not in replies]
    if silent and not (tolerant and replies):
        raise Silence(
            f"{named_sites(silent)} did not answer within {timeout:g} s {when}: resume the run "
            "when every site is back"
        )
    return replies


def named_sites(sites: Sequence[str]) -> str:
    return f"site{'s' if len(sites) > 1 else ''} {listed(sites)}"


def _failures(errors: Mapping[str, str], most: int = 5) -> str:
    """One line from the sites' error messages, each with its site's name."""
    texts = {site: " ".join(text.split())[:500] for site, text in errors.items()}
    named = [text if f"site {s!r}" in text else f"site {s!r}: {text}" for s, text in texts.items()]
    more = f"; and {len(named) - most:,} more sites" if len(named) > most else ""
    return "; ".join(named[:most]) + more


def _record_for(record: RunRecord, site: str) -> dict[str, Json]:
    """The record as one site gets it: its JSON, less what it holds about the other sites."""

    def own(by_site: Mapping[str, Json]) -> dict[str, Json]:
        return {site: by_site[site]} if site in by_site else {}

    facts, training = dict(record.facts), dict(record.training)
    # Its reports must hide the same pooled counts as the coordinator's.
    by_site = map(Counter[str], training["dropped_by_site"].values())
    training["reasons"] = training.get("reasons") or dict(sum(by_site, Counter[str]()))
    training["findings"] = findings_for(site, training["findings"])
    for name in facts.get("per_site", ()):
        if facts.get(name) is not None:
            facts[name] = own(facts[name])
    return {
        "kind": record.kind,
        "settings": record.settings,
        "facts": facts,
        "training": training | {"site": site, "dropped_by_site": own(training["dropped_by_site"])},
    }
