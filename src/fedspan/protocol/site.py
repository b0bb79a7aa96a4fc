"""The site's end of the protocol.

For each request the site checks it against the approved plan and its own replay of the fit, runs
the step on its rows, passes the answer through its gate, masks and signs it in a secure study, logs
it, and only then sends it.
"""

import json
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from fedspan.core.aggregate import Answer
from fedspan.core.engine import Census
from fedspan.core.errors import FedspanError, Refusal, SiteError
from fedspan.core.messages import Request, steps_of
from fedspan.core.portable import from_json, only_from
from fedspan.core.private import PrivateState
from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Arrays, Json
from fedspan.data.checks.reporting import note_findings
from fedspan.disclosure.floors import sizes_in
from fedspan.disclosure.gate import Gate, Passed, Policy
from fedspan.disclosure.screening import SCREENING_ABOUT
from fedspan.protocol.approval import Approved, Approver, OwnResult
from fedspan.protocol.census import answer_ahead, census
from fedspan.protocol.envelope import PROTOCOL, digest, unwrap, wrap
from fedspan.protocol.exchange import SCREENING
from fedspan.protocol.log import Outgoing, log_sent
from fedspan.protocol.replay.checker import Checker, Replayed
from fedspan.protocol.replay.coordinator import without_states
from fedspan.protocol.replay.transcript import Transcript
from fedspan.protocol.secure.guess import GUESS, conceal_guess
from fedspan.protocol.secure.masks import Masks
from fedspan.protocol.secure.signing import SIGNED, Signer
from fedspan.protocol.secure.terms import TermRequest, conceal
from fedspan.protocol.secure.totals import layout_of
from fedspan.protocol.site_state import Answered, RunState
from fedspan.protocol.transport import Message

#: For the site's own operator. It may quote cells, and never leaves the site.
log = logging.getLogger("fedspan.site")
log.addHandler(logging.NullHandler())


@dataclass(frozen=True)
class SiteSettings:
    """What a site decides for itself."""

    name: str
    #: Holds its private state and its logs.
    folder: Path
    #: The packages besides fedspan whose code a plan may name; None means any code.
    allow: Collection[str] | None = ()
    masks: Masks | None = None
    #: Whether the coordinator's own user holds the site. It then hands over its private state
    #: with the result and its errors in full, and does not wait for the disk.
    rehearsal: bool = False
    #: Sees the replies of one exchange before they are logged or sent, and may raise.
    confirm: Callable[[Sequence[Outgoing]], None] = lambda replies: None
    #: None if the invitation lists no signing keys.
    signer: Signer | None = None


@dataclass
class _Opened:
    """An analysis whose rows are loaded."""

    approved: Approved
    gate: Gate
    #: Digests of its rows as they were read, and of those that the screening has left.
    fingerprint: str
    used: str
    #: Rebuilds a dataclass from JSON. It is cached, so that an unchanged preparer does not rerun.
    build: Callable[[str], Any]
    #: Whether it has compared its columns with the totals; under masks, nobody else can.
    compared: bool = False


class Site:
    """Answers requests. All its state is on disk, so it may be restarted between any two."""

    def __init__(self, settings: SiteSettings, approver: Approver) -> None:
        self._settings, self._approver = settings, approver
        self._durable = not settings.rehearsal
        self._answered = Answered(settings.folder, self._durable)
        self._checker: Checker | None = None
        if approver.checks_coordinator():
            if settings.signer is None:
                raise SiteError("a secure study needs every site's key for signing")
            transcript = Transcript(settings.folder, self._durable)
            self._checker = Checker(settings.name, settings.signer, transcript)
        self._opened: dict[str, _Opened] = {}
        #: The site's part of the screening, as it stands.
        self._screening = Passed(Answer())
        #: A digest of what the message says beside its parts, which decides the rows that are used.
        self._envelope = ""
        #: By analysis, the last error that it answered with, in full.
        self.errors: dict[str, str] = {}

    def __call__(self, request: Message) -> Message:
        """The one way by which anything leaves: each reply is logged before it is returned."""
        with only_from(self._settings.allow):
            replies = self._replies(request)
        self._settings.confirm(list(replies.values()))
        analyses = replies.keys() - {SCREENING}
        for name, outgoing in replies.items():
            log_sent(self._settings.folder, outgoing, self._durable)
            when = f" in round {round}" if (round := outgoing.heading.get("round")) else ""
            said = "Refused" if outgoing.refuses else "Answered"
            whose = f" for {name}" if name in analyses and len(analyses) > 1 else ""
            log.info("%s %s%s%s.", said, outgoing.heading["step"], whose, when)
        return wrap({name: outgoing.message for name, outgoing in replies.items()})

    def _replies(self, request: Message) -> dict[str, Outgoing]:
        """The reply for each analysis, or one under "" that is for the request as a whole."""
        whole = Outgoing({"run": request.details.get("run"), "step": "result"})
        parts = self._guarded("", whole, lambda: self._parts(request))
        if parts is None:
            whole.heading["step"] = "request"
            return {"": whole}
        if request.is_last:
            self._guarded("", whole, lambda: self._finish(parts, request.details["study"], whole))
            return {"": whole}
        replies = {}
        for name, part in parts.items():
            replies[name] = outgoing = Outgoing(whole.heading | {"step": _step_name(part)})
            if name == SCREENING:
                self._guarded(name, outgoing, self._answer_screening, part, outgoing)
            else:
                outgoing.heading["analysis"] = name
                self._guarded(name, outgoing, self._answer, name, part, outgoing)
        return replies

    def _guarded(self, name: str, reply: Outgoing, work: Callable[..., Any], *given: Any) -> Any:
        """Return `work(*given)`. If it fails, log the error and make that the `reply`."""
        try:
            self.errors.pop(name, None)
            return work(*given)
        except FedspanError as error:
            full, public, kind = str(error), error.public, type(error).__name__
        except Exception as error:
            log.debug("The failure in full:", exc_info=True)
            # Its text could quote a cell.
            full, kind = f"{type(error).__name__}: {error}", "SiteError"
            public = f"it failed with {type(error).__name__}; its log says why"
        self.errors[name] = full
        log.error("error: %s%s", f"{name}: " if name else "", full)
        details = {"error": full if self._settings.rehearsal else public, "kind": kind}
        reply.message, reply.masked = Message(details), None
        return None

    def _parts(self, request: Message) -> dict[str, Message]:
        # The last message holds run records, which every later release can open.
        understood = range(PROTOCOL + 1) if request.is_last else [PROTOCOL]
        if request.details.get("protocol") not in understood:
            raise SiteError("its fedspan and the coordinator's differ: install the same release")
        if request.details["site"] != self._settings.name:
            raise SiteError(f"its key belongs to a site called {self._settings.name!r}")
        parts, pooled = unwrap(request), request.details.get("pooled", [])
        passed_on = parts.pop(SIGNED, None)
        if self._checker is not None:
            self._checker.hear(request.details["run"], passed_on)
            self._checker.check_screening(parts.get(SCREENING), pooled)
        self._envelope = digest([request.details.get(key) for key in ("run", "heading", "pooled")])
        begins = any(part.details.get("kind") == "census" for part in parts.values())
        self._screening = self._approver.screen(pooled, begins)
        return parts

    def _answer_screening(self, part: Message, reply: Outgoing) -> None:
        if (masks := self._settings.masks) is None:
            raise Refusal("it refuses secure sums, which are not those of the approved plan")
        reply.heading["about"] = SCREENING_ABOUT
        state = self._state(part.details)
        reply.message = self._outgoing_message(self._screening, {}, part, state, reply, masks)
        self._sign(part, reply)

    def _answer(self, name: str, part: Message, reply: Outgoing) -> None:
        """Fill in `reply` with one analysis's census or step."""
        details = part.details
        approved = self._approver.approve(name, details["analysis"])
        masks = self._masks(approved.policy)
        if ("wanted" in details) != approved.policy.secure:
            kind = "plain" if approved.policy.secure else "secure"
            raise Refusal(f"it refuses {kind} sums, which are not those of the approved plan")
        if masks is not None and details["sites"].keys() != masks.sites:
            raise Refusal("it refuses a sum over other sites than those of the approved plan")
        self._check(name, approved, part)
        opened, state, guess = self._open(name, approved, details), self._state(details), None
        if details["kind"] == "census":
            reply.heading["about"] = Census.about
            passed = census(opened.gate, self._settings.name, approved.scope)
            floors = approved.policy.floors
            guess = answer_ahead(opened.gate, approved.expected, passed)
            sent = {"fingerprint": self._fingerprint(opened, details), "floor": floors.level_count}
        else:
            request = self._request(opened, part)
            reply.heading |= {"step": request.label, "round": request.round}
            reply.heading["about"] = request.info.about
            passed, sent = self._step(opened, request, details, state)
        for note in state.add_own(passed.withheld, opened.gate.host.notes):
            log.warning("note: %s: %s", name, note)
        reply.message = self._outgoing_message(passed, sent, part, state, reply, masks, guess)
        if approved.replayed is not None:
            self._sign(part, reply)

    def _check(self, name: str, approved: Approved, part: Message) -> None:
        if self._checker is None:
            return
        # Even one that is not replayed could otherwise read or write another's private state.
        self._state(part.details).reserve(digest([name, self._approver.basis()]))
        if approved.replayed is not None:
            self._checker.check(approved.replayed, part)

    def _sign(self, part: Message, reply: Outgoing) -> None:
        """Sign a masked reply, unless it holds refusals, which are for the coordinator alone."""
        if self._checker is not None and not part.details["wanted"].get("refusals"):
            reply.message = self._checker.signer.sign(reply.message, digest(part))

    def _masks(self, policy: Policy) -> Masks | None:
        """The site's masks, for an analysis whose sums are secure."""
        if policy.secure and self._settings.masks is None:
            raise SiteError("a secure study needs every site's key, or its sums would be plain")
        return self._settings.masks if policy.secure else None

    def _open(self, name: str, approved: Approved, details: Mapping[str, Json]) -> _Opened:
        """Load the analysis's rows if need be, and check that they have not changed."""
        opened = self._opened.pop(name, None)
        if opened is None or opened.approved is not approved or details["kind"] == "census":
            data, scope = approved.load(), approved.scope
            rebuild = from_json if scope is None else scope.build
            build = lru_cache(maxsize=8)(lambda text: rebuild(json.loads(text)))
            gate = Gate(data, approved.policy, approved.screened)
            gate.host.notes |= dict.fromkeys(approved.notes)
            gate.host.keyed = self._keyed
            used = f"{data.fingerprint():x}"
            opened = _Opened(approved, gate, approved.fingerprint or used, used, build)
        expected = details["sites"][self._settings.name]["fingerprint"]
        if details["kind"] != "census" and expected != self._fingerprint(opened, details):
            raise SiteError("its data has changed since the run began: restore it and resume")
        self._opened[name] = opened
        return opened

    def _keyed(self, rows: int) -> int:
        """The seed of its noise. A rehearsal has no key, so that its results can be repeated."""
        if self._settings.rehearsal:
            return rows
        return int.from_bytes(self._answered.keyed(f"blur/{rows:x}"))

    def _fingerprint(self, opened: _Opened, details: Mapping[str, Json]) -> str:
        """A digest of the rows. In a secure or private study it is keyed, against guesses."""
        if (masks := self._settings.masks) is None:
            is_private = (scope := opened.approved.scope) is not None and scope.budget
            return (
                self._answered.keyed(opened.fingerprint)[:16].hex()
                if is_private
                else opened.fingerprint
            )
        return masks.tag(f"{details['run']}/{opened.fingerprint}")

    def _request(self, opened: _Opened, part: Message) -> Request:
        """Rebuild the request, and refuse it if it lies outside the approved scope."""
        fields: dict[str, Any] = dict(part.details["request"])
        for name in ("algorithm", "preparer"):
            fields[name] = opened.build(json.dumps(fields[name]))
        request = Request(message=without_states(part.arrays), sample=None, **fields)
        if (scope := opened.approved.scope) is None:
            return request
        step = steps_of(type(request.algorithm)).get(request.step)
        if step is None or step.id not in scope.steps:
            raise Refusal(
                f"it refuses the step {_step_name(part)!r}, which is not the approved plan's"
            )
        if request.seed != opened.approved.seed:
            raise Refusal("it refuses another setting of 'random_state' than the approved plan's")
        self._answered.check_limit(*_identify(part), scope.exchanges)
        return request

    def _step(
        self, opened: _Opened, request: Request, details: Mapping[str, Json], state: RunState
    ) -> tuple[Passed, dict[str, Json]]:
        """Run the step from the version of the private state that the coordinator names."""
        host, own = opened.gate.host, details["sites"][self._settings.name]
        private = state.read(own["state"]) if own["state"] else {}
        host.ledger.restore(request.generation, [private] if private else [])
        if (scope := opened.approved.scope) is not None and scope.budget is not None:
            # The same noise must never meet another sum, so the key rests on all that makes one.
            given = Message({"request": details["request"], "rows": opened.used}, request.message)
            question = digest(given) + digest(Message({}, private))
            spend = self._answered.spend
            host.noise_key = partial(
                spend, digest(details["analysis"]), question, scope.budget.rounds
            )
            host.secure_sites = len(details["sites"]) if host.secure else None
        passed = opened.gate.answer(request, dict(details.get("pooled", ())))
        if opened.approved.policy.secure and opened.gate.rows and not opened.compared:
            opened.compared = note_findings(host, request.preparer)
        state.retain(own["retain"])
        if kept := host.ledger.pending_writes > 0:
            state.write(details["version"], host.private.pack(slice(None)))
        return passed, {"kept": kept}

    def _outgoing_message(
        self,
        passed: Passed,
        sent: dict[str, Json],
        part: Message,
        state: RunState,
        reply: Outgoing,
        masks: Masks | None,
        guess: tuple[Request, Answer] | None = None,
    ) -> Message:
        """Turn what the gate has passed into a message, under the `masks` if there are any."""
        answer = passed.answer
        sent = sent | {"facts": answer.facts, "step": reply.heading["step"]}
        if masks is None:
            self._answered.add(*_identify(part))
            return Message(sent | {"tally": answer.tally}, answer.pack()[1])
        # The masks cancel only among sites that were told the same in everything.
        request = digest([digest(part), self._envelope])
        wanted = TermRequest.from_json(part.details["wanted"])
        reply.masked = _under_masks(passed, wanted, guess and guess[1])
        if (message := state.last_reply(request)) is None:
            hidden = conceal(passed, wanted, masks, request)
            if part.details["kind"] == "census":
                hidden[GUESS] = conceal_guess(guess, masks, request + passed.levels)
            message = Message(sent | {"layout": layout_of(answer)}, hidden)
            self._answered.add(*_identify(part), request, digest(message))
            state.store_reply(request, message)
        return message

    def _finish(self, parts: Mapping[str, Message], study: Json, reply: Outgoing) -> None:
        reply.heading["about"] = "That the result was stored."
        results = {name: self._own_result(name, part) for name, part in parts.items()}
        if self._checker is not None:
            self._checker.check_failures(study["failed"], self._replayed)
        self._approver.finish(results, study)
        self._answered.finish()
        reply.message = Message({"stored": True})
        if self._settings.rehearsal:
            reply.message = wrap({name: _hand_over(own.record) for name, own in results.items()})

    def _replayed(self, name: str, analysis: Json) -> Replayed | None:
        with suppress(FedspanError):
            return self._approver.approve(name, analysis).replayed
        return None

    def _own_result(self, name: str, part: Message) -> OwnResult:
        """The coordinator's record, completed with what this site kept, withheld and noted."""
        details, site = part.details, self._settings.name
        self._check(name, self._approver.approve(name, details["analysis"]), part)
        state, private = self._state(details), PrivateState([site])
        if version := details["sites"][site]["state"]:
            private = PrivateState.unpack(state.read(version))
        if details["private"] is not None:
            private = private.only(details["private"])
        record, own = (
            RunRecord(**details["record"], shared=without_states(part.arrays), private=private),
            state.own(),
        )
        training = record.training | {"notes": {site: own["notes"]} if own["notes"] else {}}
        if census := own["withheld"].pop("census", None):
            training["rows"] = training["rows"] | {site: census["rows"]}
            training["dropped_by_site"] = {site: census["reasons"]}
        return OwnResult(replace(record, training=training), own["withheld"])

    def _state(self, details: Mapping[str, Json]) -> RunState:
        return RunState(self._settings.folder, details["run"], self._durable)


def _under_masks(
    passed: Passed, wanted: TermRequest, ahead: Answer | None
) -> tuple[Arrays, dict[str, Json]]:
    """What the log shows of a masked reply. A site that waits or refuses sends only noise."""
    details: dict[str, Json] = {
        "counts for the floors": sizes_in(passed.counts) if wanted.counts else [],
        "asks for the pooled counts": passed.waiting and not passed.refusal,
        "refusal": passed.refusal,
    }
    if wanted.refusals or passed.waiting:
        return {}, details
    ahead = ahead or Answer()
    arrays, tally = passed.answer.pack()[1] | ahead.pack()[1], passed.answer.tally | ahead.tally
    return arrays, {"tally": tally} | details


def _step_name(part: Message) -> str:
    """The step that a request names, for the log, even if it is refused."""
    match part.details:
        case {"request": {"algorithm": {"dataclass": str(owner)}, "step": str(step)}}:
            return f"{owner.rpartition(':')[2]}.{step}"[:200]
    return str(part.details.get("kind"))[:200]


def _identify(part: Message) -> tuple[str, str, str]:
    """Identify the analysis, run and step. A secure answer that is repeated is one step."""
    step = Message({key: part.details.get(key) for key in ("request", "sites")}, part.arrays)
    # An analysis that starts again after an upgrade has its whole limit of exchanges.
    return digest([PROTOCOL, part.details["analysis"]]), part.details["run"], digest(step)


def _hand_over(record: RunRecord) -> Message:
    """The notes and private state that a rehearsed site gives back with its receipt."""
    return Message({"notes": record.training["notes"]}, record.private.pack(slice(None)))
