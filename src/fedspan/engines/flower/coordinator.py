"""The coordinator's end of the protocol: an engine whose sites are on other machines."""

import secrets
import warnings
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from fedspan.core.aggregate import Answer
from fedspan.core.engine import Census, Engine
from fedspan.core.errors import DataError, FedspanError, FedspanWarning, NonFiniteError, SiteError
from fedspan.core.messages import Request
from fedspan.core.portable import to_json
from fedspan.core.private import PrivateState
from fedspan.core.runfolder import RunRecord
from fedspan.core.sitedata import FINGERPRINT_MODULUS, Source
from fedspan.core.storage import ArrayStore
from fedspan.core.types import Json
from fedspan.engines.flower.courier import Courier
from fedspan.engines.flower.letters import PROTOCOL, Letter
from fedspan.engines.flower.vetting import Vetter, read_census

DISMISS_SECONDS = 60.0
#: The failures that mean the same on every engine. Any other is the site's to repair.
_KINDS: dict[str, type[FedspanError]] = {"DataError": DataError, "NonFiniteError": NonFiniteError}


class Coordinator(Engine):
    """Private state stays on each site's disk, in versions that the coordinator names.

    A request says which version to start from, and what to call the result. So a request can be
    repeated, a reply that was not counted changes nothing, and a lost version is noticed.
    """

    checkpoint_seconds = 0.0
    portable_only = True

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._resources = ExitStack()

    @abstractmethod
    def _connect(self, source: Source, resources: ExitStack) -> tuple[Courier, Source]:
        """Reach the sites. Also returns the source that each applies to its own file."""

    def open(self, source: Source) -> Census:
        self._run, self._attempt, self._serial = secrets.token_hex(8), secrets.token_hex(4), 0
        self._generation, self._tolerant = 0, False
        #: By site, the version of its private state: as last saved, committed, and written.
        self._saved: dict[str, str] = {}
        self._committed: dict[str, str] = {}
        self._pending: dict[str, str] = {}
        #: The sites that have missed an exchange and not answered since, and those out this round.
        self._absent: set[str] = set()
        self._excused: set[str] = set()
        self._fingerprints: dict[str, str] = {}
        self._vetter = Vetter()
        self._courier, described = self._connect(source, self._resources)
        self._source = to_json(described)
        letters = {site: self._letter(site, "census") for site in sorted(self._courier.nodes)}
        parts = []
        for site, reply in self._ask(letters, "at the start").items():
            census, self._fingerprints[site] = read_census(site, reply)
            parts.append(census)
        return Census.join(parts)

    def fingerprint(self) -> int:
        return sum(int(digest, 16) for digest in self._fingerprints.values()) % FINGERPRINT_MODULUS

    def exchange(self, request: Request) -> Answer:
        if request.generation != self._generation:
            self._generation, self._committed, self._pending = request.generation, {}, {}
        self._serial, self._tolerant = self._serial + 1, request.tolerant
        version = f"round{request.round}-{self._attempt}-{self._serial}"
        described = {
            "algorithm": to_json(request.algorithm),
            "preparer": to_json(request.preparer),
            **{
                name: getattr(request, name)
                for name in ("step", "seed", "stage", "generation", "round", "exchange")
            },
        }
        sites = sorted(request.sample or self._fingerprints)
        letters = {
            site: Letter(
                self._letter(site, "step", request=described, version=version).details,
                request.message,
            )
            for site in (self._worth_asking(sites) if request.tolerant else sites)
        }
        replies = self._ask(letters, request.when, request.tolerant)
        total = Answer(silent=tuple(site for site in sites if site not in replies))
        for answer in self._vetter.answers(request, replies):
            total.add(answer)
        self._pending |= {site: version for site in replies if replies[site].details.get("kept")}
        self._note_silence(total.silent, request.when)
        return total

    def commit(self) -> None:
        self._committed |= self._pending
        self.roll_back()

    def roll_back(self) -> None:
        self._pending, self._excused = {}, set()

    def save(self, store: ArrayStore) -> Json:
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
        letters = {
            site: Letter(
                self._letter(site, "result", record=_share(record, site), private=private).details,
                record.shared,
            )
            for site in self._fingerprints
        }
        stored = self._ask(letters, "when the result was due", self._tolerant)
        if missed := [site for site in letters if site not in stored]:
            message = f"the result did not reach {_named(missed)}"
            warnings.warn(message, FedspanWarning, stacklevel=2)
        self._courier.dismiss(Letter({"kind": "leave"}), stored, DISMISS_SECONDS)

    def close(self) -> None:
        self._resources.close()

    def _letter(self, site: str, kind: str, **details: Json) -> Letter:
        versions = [held[site] for held in (self._pending, self._committed) if site in held]
        return Letter(
            {
                "protocol": PROTOCOL,
                "kind": kind,
                "site": site,
                "run": self._run,
                "source": self._source,
                "fingerprint": self._fingerprints.get(site),
                "state": versions[0] if versions else None,
                "retain": [*versions, self._saved.get(site)],
                **details,
            }
        )

    def _worth_asking(self, sites: list[str]) -> list[str]:
        """Leaves out those that missed part of this round, or are known to be still away."""
        away = self._absent - self._courier.online().keys() if self._absent else set()
        return [site for site in sites if site not in away | self._excused] or sites

    def _ask(
        self, letters: Mapping[str, Letter], when: str, tolerant: bool = False
    ) -> dict[str, Letter]:
        """The replies in the order of the letters, whatever the order in which they arrived."""
        arrived = self._courier.ask(letters, self.timeout)
        replies = {site: arrived[site] for site in letters if site in arrived}
        self._absent -= replies.keys()
        if failed := [(site, r.details) for site, r in replies.items() if "error" in r.details]:
            kind = _KINDS.get(str(failed[0][1].get("kind")), SiteError)
            raise kind("; ".join(self._failure(site, str(d["error"])) for site, d in failed))
        silent = [site for site in letters if site not in replies]
        if silent and not (tolerant and replies):
            raise SiteError(
                f"{_named(silent)} did not answer within {self.timeout:g} s {when}: "
                "resume the run when every site is back"
            )
        return replies

    def _failure(self, site: str, text: str) -> str:
        text = " ".join(text.split())[:500]
        return text if f"site {site!r}" in text else f"site {site!r}: {text}"

    def _note_silence(self, silent: Sequence[str], when: str) -> None:
        if new := [site for site in silent if site not in self._absent]:
            message = f"{_named(new)} did not answer {when}, which went on without"
            warnings.warn(f"{message} {'them' if new[1:] else 'it'}", FedspanWarning, stacklevel=2)
        self._absent.update(silent)
        self._excused.update(silent)


def _named(sites: Sequence[str]) -> str:
    return f"site{'s' if len(sites) > 1 else ''} {', '.join(map(repr, sites))}"


def _share(record: RunRecord, site: str) -> dict[str, Json]:
    """The record's JSON, less what `facts["per_site"]` lists about the other sites."""
    facts = dict(record.facts)
    for name in facts.get("per_site", ()):
        if facts.get(name) is not None:
            facts[name] = {site: facts[name][site]} if site in facts[name] else {}
    return {
        "kind": record.kind,
        "settings": record.settings,
        "facts": facts,
        "training": record.training | {"site": site},
    }
