"""A site's side of a study: what it approves, which rows it uses, and what it ends with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from fedspan.core.aggregate import Answer
from fedspan.core.errors import Refusal, SettingError, listed
from fedspan.core.release import Floors
from fedspan.core.runfolder import RunRecord
from fedspan.core.sitedata import SiteData
from fedspan.core.studyfolder import StudyRecord
from fedspan.core.types import Json
from fedspan.disclosure.gate import Passed, Policy
from fedspan.protocol.approval import Approved, Approver, OwnResult
from fedspan.protocol.replay.checker import Replayed
from fedspan.study.analysis import Analysis, differences
from fedspan.study.fitting import fit_on
from fedspan.study.own_rows import OwnRows
from fedspan.study.plan import Plan
from fedspan.study.review import Review, review

_OUTDATED = ": if the plan has changed, it needs the new invitation"


@dataclass
class Reading:
    """What a site has made of its files as they were at one time."""

    stamps: list[tuple[int, int]]
    rows: OwnRows
    reviews: dict[str, Review]
    approved: dict[str, Approved] = field(default_factory=dict)


@dataclass
class Member(Approver):
    """Approves the analyses of its plan that its file passes, and nothing else.

    Args:
        files: Its one file; in a rehearsal, all those in which a column names the sites.
        reading: Its own keywords of `Sites`, for how its file is written.
        keep: Is called with the study's results.
        read: Loads a source's rows.
    """

    name: str
    files: Sequence[Path]
    sites: Sequence[str]
    plan: Plan
    floors: Floors
    reading: Mapping[str, Any] = field(default_factory=dict)
    keep: Callable[[StudyRecord], None] = lambda study: None
    read: Callable[[Any], SiteData] = lambda source: source.load()
    _last: Reading | None = None

    def __post_init__(self) -> None:
        self.plan = self.plan.for_sites(self.sites)
        has_codebook = any(each.data.get("codebook") for each in self.plan.analyses)
        if self.reading.get("mapping") and not has_codebook:
            raise SettingError("the plan has no codebook, which --mapping would map onto")

    def policy(self, analysis: Analysis) -> Policy:
        return self.plan.policy(analysis, self.floors)

    def checks_coordinator(self) -> bool:
        return self.plan.checked

    @property
    def reviews(self) -> dict[str, Review]:
        """What each analysis would do with the file, before any other site's counts are known."""
        return self._reading().reviews

    def screen(self, pooled: Sequence[Json], begins: bool) -> Passed:
        """Go on with the test of the whole plan, and return the site's counts for it."""
        if begins and self._last and self._last.stamps != self._stamps():
            self._last = None
        rows = self._reading().rows
        if rows.screen(pooled):
            self._reading().approved.clear()
        screening = rows.screening
        waiting = not screening.is_settled
        return Passed(Answer(), counts=screening.table, waiting=waiting, levels=screening.levels)

    def approve(self, name: str, analysis: Json) -> Approved:
        """Check a request's entry against the site's own plan and its review, or raise."""
        if name not in self.reviews:
            raise Refusal(
                f"it refuses the analysis {name[:100]!r}, which is not in the approved plan"
                + _OUTDATED
            )
        found = self.reviews[name]
        if other := differences(analysis, found.analysis):
            raise Refusal(f"it refuses another {listed(other)} than the approved plan's{_OUTDATED}")
        if found.refusals:
            raise found.refusals[0]
        reading, policy = self._reading(), self.policy(found.analysis)
        if name not in reading.approved:
            rows, screened = reading.rows, reading.rows.screening.screened(name)
            if screened.refusal and not policy.secure:
                raise screened.refusal
            reading.approved[name] = Approved(
                partial(rows.data, name),
                policy,
                found.scope,
                found.analysis.estimator()._seed(),
                [
                    *found.reading,
                    *found.cautions,
                    *([] if screened.waiting else rows.repairs(name)),
                ],
                screened,
                rows.fingerprint(name),
                found.expected,
                self._replayed(found.analysis),
            )
        return reading.approved[name]

    def finish(self, results: Mapping[str, OwnResult], study: Json) -> None:
        """Put together the site's own record of the study, and pass it to `keep`."""
        plan = self.plan
        models = {each.name: each.model for each in plan.analyses}
        done = [each for each in plan.analyses if each.name in results]
        runs = {each.name: self._own_record(each, results[each.name]) for each in done}
        failures = {name: self._why_failed(name, study) for name in models if name not in runs}
        details = {"site": self.name, "sites": list(self.sites), **plan.sums()}
        details |= {"exchanges": int(study["exchanges"])}
        self.keep(StudyRecord(models, runs, failures, {}, details, plan.single))

    def _reading(self) -> Reading:
        if self._last is None:
            stamps = self._stamps()
            rows = OwnRows(self.name, self.plan, self.floors, self._source, self.read)
            reviews = review(self.plan.analyses, rows, self.policy, self.sites)
            self._last = Reading(stamps, rows, reviews)
        return self._last

    def _replayed(self, analysis: Analysis) -> Replayed | None:
        if not self.plan.is_checked(analysis):
            return None
        fit = partial(fit_on, self.plan, analysis)
        return Replayed(analysis.name, analysis.to_json(), fit, bool(self.plan.per_site))

    def _stamps(self) -> list[tuple[int, int]]:
        found = (file.stat() for file in self.files if file.exists())
        return [(stat.st_mtime_ns, stat.st_size) for stat in found]

    def _source(self, analysis: Analysis) -> Any:
        names = [self.name, *map(str, range(1, len(self.files)))]
        return analysis.rows(dict(zip(names, self.files, strict=True)), **self.reading)

    def _own_record(self, analysis: Analysis, own: OwnResult) -> RunRecord:
        """The analysis's record, with the values that this site withheld put back in."""
        if own.record.kind != analysis.model:
            raise Refusal("it refuses the result of another model than the approved plan's")
        facts, estimator = dict(own.record.facts), analysis.estimator()
        for name in sorted(own.withheld.keys() & set(facts.get("per_site", ()))):
            facts |= estimator._own_facts(facts, self.name, name, own.withheld[name])
        training = own.record.training
        # Its own reports keep to its own floor, whatever the coordinator says.
        training = training | {"floor": max(training.get("floor", 1), self.floors.level_count)}
        if (mapping := self.reading.get("mapping")) and analysis.data.get("codebook"):
            training = training | {"columns": training["columns"] | {"mapping": mapping}}
        return replace(own.record, facts=facts, training=training)

    def _why_failed(self, name: str, study: Json) -> str:
        if refusals := self.reviews[name].refusals:
            return f"at this site, {refusals[0]}"
        asked = name in study["failed"]
        return "the coordinator's report says why" if asked else "the coordinator did not run it"
