"""A real site in a study, which remembers what it has answered from one run to the next."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import cast

from fedspan.core.errors import SiteError, listed
from fedspan.core.release import GRID_STEP
from fedspan.core.types import Json
from fedspan.disclosure.gate import Passed
from fedspan.protocol.approval import Approved, OwnResult
from fedspan.protocol.envelope import digest, unwrap
from fedspan.protocol.log import Outgoing
from fedspan.protocol.site import Site, SiteSettings, log
from fedspan.protocol.site_state import ANSWERED
from fedspan.protocol.transport import Message
from fedspan.study.amending import Heading, Results, basis_of
from fedspan.study.answers import ANSWERS, AnsweredRun, Answers
from fedspan.study.earlier_rows import AmendedRows
from fedspan.study.invitation import Invitation
from fedspan.study.member import Member, Reading
from fedspan.study.placing import Circumstances
from fedspan.study.review import review


@dataclass(kw_only=True)
class Participant(Member):
    """Tests each run against the earlier ones, and objects to one that its records contradict.

    Attributes:
        folder: Holds its keys, and what it has answered.
        out: Its folder of results, once it joins.
        heading: That of the last request.
    """

    invitation: Invitation
    folder: Path
    out: Path | None = None
    heading: Heading | None = None
    #: Names the screening that is under way, and whether its rows are settled for good.
    _run: str = ""
    _is_midway: bool = False
    #: Whether the request is from earlier in the screening, when no sum was complete.
    _is_repeat: bool = False
    _given: Circumstances | None = None

    @cached_property
    def answers(self) -> Answers:
        return Answers(self.folder / ANSWERS / self.invitation.study)

    @property
    def has_answered_elsewhere(self) -> bool:
        return (self.folder / ANSWERED).exists()

    @property
    def departed(self) -> list[str]:
        """The sites with which it has answered, and that are no longer in the study."""
        then = (site for run in self.given.runs if run.analyses for site in run.sites)
        return sorted(set(then) - set(self.sites))

    @property
    def rows(self) -> AmendedRows:
        return cast(AmendedRows, self._reading().rows)

    @property
    def given(self) -> Circumstances:
        self._reading()
        assert self._given is not None
        return self._given

    def results(self) -> Results:
        assert self.out is not None
        return Results(self.out, self.invitation, self.plan)

    def basis(self) -> str:
        heading = self.heading
        assert heading is not None
        return digest([heading.invitation, heading.run, heading.versions, heading.has_grid])

    def hear(self, request: Message) -> Message | None:
        """Take up the request's heading, or else return the reply that objects to it."""
        kinds = {part.details.get("kind") for part in unwrap(request).values()}
        begins = not request.is_last and ("census" in kinds or "step" not in kinds)
        own = self.invitation.fingerprint
        heading = Heading(**request.details.get("heading") or {"invitation": own})
        if heading.invitation != own:
            return _objection(
                f"it needs the new invitation: its own has the fingerprint {own}, and the "
                f"coordinator's {heading.invitation:.40}",
                stale=True,
            )
        self.heading, self._run = heading, digest([request.details["run"], asdict(heading)])[:16]
        self._is_midway = not (begins or request.is_last)
        is_read = self._last is not None and not (begins and self._last.stamps != self._stamps())
        if not (is_read and (self.given.runs, self.rows.kept) == (self._before(), {*heading.kept})):
            self._last = None
        if heading.has_grid != self.plan.has_grid:
            self.plan, self._last = replace(self.plan, has_grid=heading.has_grid), None
        return self._check(heading) if begins else None

    def screen(self, pooled: Sequence[Json], begins: bool) -> Passed:
        run = self._record()
        self._is_repeat = len(pooled) < run.tables
        if len(pooled) > run.tables and run.file == self.given.file:
            super().screen(pooled[:-1], begins)
            # Some site has waited until now, so no secure sum was complete.
            plain = {name: own for name, own in run.analyses.items() if not own.secure}
            relied = sorted(sign.key for sign in self.rows.screening.relies)
            self.answers.write(
                replace(run, analyses=plain, tables=len(pooled), pooled=pooled[-1], relied=relied)
            )
        return super().screen(pooled, begins)

    def approve(self, name: str, analysis: Json) -> Approved:
        approved, run = super().approve(name, analysis), self._record()
        is_changed = self._is_midway and run.file != self.given.file and name in run.analyses
        if is_changed and run.analyses[name].used != self.rows.as_used(name):
            raise SiteError("its data has changed since the run began: restore it and resume")
        return approved

    def remember(self, request: Message, reply: Message) -> None:
        """Store the rows behind a reply. Call it before the reply leaves."""
        if self._last is None or self._is_repeat:
            return
        run, approved = self._record(), self._last.approved
        for name, part in unwrap(reply).items():
            screened = approved[name].screened if name in approved else None
            if not screened or screened.waiting or screened.refusal or "error" in part.details:
                continue
            asked = unwrap(request)[name].details
            if part.details.get("step") == GRID_STEP:
                run.grid = self.basis()
                self.answers.write(run)
            if asked["kind"] == "census" and asked.get("wanted", {}).get("refusals"):
                # Some site refused it from the start, and sent noise, so no sum was complete.
                if run.analyses.pop(name, None):
                    self.answers.write(run)
            elif name not in run.analyses or (
                asked["kind"] == "census" and run.analyses[name].used != self.rows.as_used(name)
            ):
                run.analyses[name] = self.rows.answer(name)
                self.answers.write(run)

    def finish(self, results: Mapping[str, OwnResult], study: Json) -> None:
        self.answers.write(replace(self._record(), results=list(results)))
        super().finish(results, study)

    def _why_failed(self, name: str, study: Json) -> str:
        is_kept = name in self.rows.kept
        return (
            "its result is no longer in the folder" if is_kept else super()._why_failed(name, study)
        )

    def _check(self, heading: Heading) -> Message | None:
        """Object unless the heading and the invitation agree with what the site has answered."""
        invitation, answered = self.invitation, [run for run in self._before() if run.analyses]
        late = {site for run in answered for site in self.sites if site not in run.sites}
        if self.plan.secure and (unlisted := sorted(late - set(invitation.late))):
            raise SiteError(
                f"it has answered without {listed(unlisted)}, but the invitation does not say that "
                "they join late: restore the coordinator's folder of keys, and invite again"
            )
        results, version = self.results(), self.answers.version(self.given.file)
        again = [name for name, key in heading.kept.items() if not self._holds(results, name, key)]
        has_grid = (
            any(run.grid not in (None, self.basis()) for run in answered)
            and any(found.analysis.settings.get("curves") for found in self.reviews.values())
            and not heading.has_grid
        )
        if again or version != heading.versions.get(self.name, 1):
            lacks = f", and it holds no result of {listed(again)} for that" if again else ""
            text = f"its data is of version {version}{lacks}"
            return _objection(text, version=version, again=again, has_grid=has_grid)
        return _objection("it has counted on a grid of times", has_grid=True) if has_grid else None

    def _holds(self, results: Results, name: str, key: str) -> bool:
        """Whether it has this result, and would answer for it with the same rows today."""
        with suppress(StopIteration):
            analysis = next(each for each in self.plan.analyses if each.name == name)
            held = next(own for own in results.of(analysis) if own.key == key)
            versions = {self.answers.version(r.file) for r, _ in self.rows.earlier_answers(name)}
            return basis_of(held.run)["versions"][self.name] in versions
        return False

    def _record(self) -> AnsweredRun:
        """The record of the run that is under way."""
        run, file = self.answers.named(self._run), self.given.file
        if run is None or not (run.analyses or run.file == file):
            kept = sorted(self.rows.kept)
            return AnsweredRun(self._run, self.invitation.fingerprint, [*self.sites], kept, file)
        return run

    def _before(self) -> list[AnsweredRun]:
        return [run for run in self.answers.runs if run.name != self._run]

    def _reading(self) -> Reading:
        if self._last is None:
            stamps, file = self._stamps(), self._file()
            kept = None if self.heading is None else list(self.heading.kept)
            last = self.answers.runs[-1] if self.heading is None and self.answers.runs else None
            under_way = (None, self.invitation.fingerprint, file)
            if last and (last.results, last.invitation, last.file) == under_way:
                self._run, kept = last.name, last.kept
            is_late = self.name in self.invitation.late
            self._given = Circumstances(
                self.answers, self._before(), file, self.sites, is_late, kept
            )
            rows = AmendedRows(
                self._given, self.name, self.plan, self.floors, self._source, self.read
            )
            asked = [each for each in self.plan.analyses if each.name not in rows.kept]
            self._last = Reading(stamps, rows, review(asked, rows, self.policy, self.sites))
            if self.departed and not rows.screening.is_settled:
                for found in self._last.reviews.values():
                    found.doubts.append("a site that has left may have had few people in a cell")
        return self._last

    def _file(self) -> str:
        """A digest of the file, and of how it is read."""
        with self.files[0].open("rb") as file:
            return digest([hashlib.file_digest(file, "sha256").hexdigest(), dict(self.reading)])


class ParticipatingSite(Site):
    """Checks each request's heading first, and stores the rows behind each reply."""

    def __init__(self, settings: SiteSettings, participant: Participant) -> None:
        super().__init__(settings, participant)
        self._participant = participant

    def __call__(self, request: Message) -> Message:
        self._participant.remember(request, reply := super().__call__(request))
        return reply

    def _replies(self, request: Message) -> dict[str, Outgoing]:
        whole = Outgoing({"run": request.details.get("run"), "step": "request"})
        if objection := self._guarded("", whole, self._participant.hear, request):
            whole.message, self.errors[""] = objection, objection.details["error"]
            log.info("It tells the coordinator that %s.", self.errors[""])
        return {"": whole} if "" in self.errors else super()._replies(request)


def _objection(text: str, **grounds: Json) -> Message:
    return Message({"error": text, "objection": grounds})
