"""The results that a party holds of a study, and which of them a new run keeps.

A result is known by its basis: what the analysis asks, and each site's version of its data. Its
name and its place in the plan do not matter.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from fedspan.core.errors import FedspanError, RunFolderError
from fedspan.core.runfolder import RunRecord
from fedspan.core.studyfolder import (
    StudyRecord,
    discard_edition,
    earlier_editions,
    read_study,
    set_aside,
    write_study,
)
from fedspan.core.types import Json
from fedspan.protocol.envelope import digest
from fedspan.study.analysis import Analysis
from fedspan.study.invitation import Invitation
from fedspan.study.plan import Plan
from fedspan.study.report import write_reports


@dataclass(frozen=True)
class Heading:
    """What every message of a run says. A site checks it against its own records."""

    #: The fingerprint.
    invitation: str
    run: str = ""
    #: Counts the times that the run was taken up again, with a new screening each time.
    attempt: int = 0
    #: The analyses that are not asked for, each with a digest of its result's basis.
    kept: Mapping[str, str] = field(default_factory=dict)
    #: By site, the version of its data, if that is not the first.
    versions: Mapping[str, int] = field(default_factory=dict)
    #: As in `Plan`.
    has_grid: bool = False


def identity(plan: Plan, analysis: Analysis) -> str:
    """A digest of all that decides the analysis's result, but the sites and their data."""
    data = dict(analysis.data)
    with suppress(FedspanError):  # Another analysis may need a new derived variable.
        data["derive"] = analysis.rows().derived.texts
    sums = [plan.is_secure(analysis), list(plan.per_site)]
    return digest([analysis.model, data, analysis.settings, analysis.former_defaults, sums])[:32]


def basis_of(run: RunRecord) -> Json:
    """None for a rehearsal's run, or an earlier release's."""
    return run.training.get("basis")


@dataclass(frozen=True)
class Held:
    run: RunRecord
    warnings: list[str]

    @property
    def key(self) -> str:
        return digest(basis_of(self.run))[:32]


class Results:
    """A party's output folder, with all that earlier runs of the invitation's study left in it."""

    def __init__(self, out: Path, invitation: Invitation, plan: Plan) -> None:
        self._out, self._invitation, self._plan = out, invitation, plan

    @cached_property
    def _current(self) -> StudyRecord | None:
        with suppress(RunFolderError):  # There is none, or it was not written to its end.
            return read_study(self._out)
        return None

    @cached_property
    def _editions(self) -> Sequence[StudyRecord]:
        if self._current is None:
            return earlier_editions(self._out)
        return [*self._current.earlier, self._current]

    @property
    def are_ours(self) -> bool:
        """Whether the folder holds this study, so that a new run may add to it."""
        return bool(self._editions) and all(map(self._is_ours, self._editions[-1].runs.values()))

    @property
    def have_any(self) -> bool:
        return any(self._is_ours(run) for each in self._editions for run in each.runs.values())

    def of(self, analysis: Analysis, same_sites: bool = True) -> Iterator[Held]:
        """The analysis's results, the latest first."""
        wanted, sites = identity(self._plan, analysis), set(self._invitation.sites)
        for edition in reversed(self._editions):
            for name, run in edition.runs.items():
                is_wanted = self._is_ours(run) and basis_of(run)["analysis"] == wanted
                if is_wanted and (not same_sites or basis_of(run)["versions"].keys() == sites):
                    yield Held(run, edition.warnings.get(name, []))

    def to_keep(self) -> dict[str, str]:
        """What a `Heading` would say."""
        found = ((each.name, next(self.of(each), None)) for each in self._plan.analyses)
        return {name: held.key for name, held in found if held}

    def is_up_to_date(self) -> bool:
        """Whether the folder's latest results are those of the whole plan."""
        runs = self._current.runs if self._current else {}
        held = [(name, Held(run, []).key) for name, run in runs.items()]
        return held == list(self.to_keep().items()) and len(held) == len(self._plan.analyses)

    def completed(self, record: StudyRecord, heading: Heading) -> StudyRecord:
        """A run's record, with the results that it kept.

        An analysis that could not be redone for other data keeps its result too, as `outdated`.
        """
        runs, failures, warnings, outdated = {}, {}, dict(record.warnings), dict[str, str]()
        for analysis in self._plan.analyses:
            name, key = analysis.name, heading.kept.get(analysis.name)
            found = (own for own in self.of(analysis, False) if key in (None, own.key))
            if run := record.runs.get(name):
                basis = self._basis(analysis, heading)
                runs[name] = replace(run, training=run.training | {"basis": basis})
            elif held := next(found, None):
                runs[name], warnings[name] = held.run, held.warnings
                outdated |= {} if key else {name: record.failures[name]}
            else:
                failures[name] = record.failures.get(name, "its result is no longer in the folder")
        amended = {"kept": list(heading.kept), "outdated": outdated}
        details = record.details | {key: value for key, value in amended.items() if value}
        return replace(record, runs=runs, failures=failures, warnings=warnings, details=details)

    def write(self, record: StudyRecord) -> StudyRecord:
        """Write a record and its reports. What the folder held of this study is set aside first."""
        earlier = [each for each in self._editions if each is not self._current]
        current = self._current if self.are_ours else None
        if current and current.runs and _bases(current) not in map(_bases, earlier[-1:]):
            set_aside(self._out)
            earlier.append(current)
        is_repeated = _bases(record) in map(_bases, earlier[-1:])
        record = replace(record, earlier=earlier[:-1] if is_repeated else earlier)
        write_study(self._out, record)
        write_reports(record, self._out)
        if is_repeated:
            discard_edition(self._out)
        return record

    def _basis(self, analysis: Analysis, heading: Heading) -> Json:
        return {
            "study": self._invitation.study,
            "run": heading.run,
            "analysis": identity(self._plan, analysis),
            "versions": {site: heading.versions.get(site, 1) for site in self._invitation.sites},
        }

    def _is_ours(self, run: RunRecord) -> bool:
        return bool(basis_of(run)) and basis_of(run)["study"] == self._invitation.study


def _bases(record: StudyRecord) -> Json:
    return {name: basis_of(run) for name, run in record.runs.items()}
