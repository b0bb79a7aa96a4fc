"""A site's side of a study: what it approves, which rows it uses, and what it ends with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from fedspan.core.errors import FedspanError, Refusal, SettingError, listed
from fedspan.core.release import Floors
from fedspan.core.runfolder import RunRecord
from fedspan.core.sitedata import SiteData
from fedspan.core.studyfolder import StudyRecord
from fedspan.core.types import Json
from fedspan.disclosure.gate import Policy
from fedspan.protocol.envelope import digest
from fedspan.protocol.site import Approved, OwnResult
from fedspan.study.analysis import Analysis, differences
from fedspan.study.plan import Plan
from fedspan.study.review import Review, review

_OUTDATED = ": if the plan has changed, it needs the new invitation"


@dataclass
class Member:
    """Approves the analyses of its plan that its file passes, and nothing else.

    Args:
        files: Its one file; in a rehearsal, all those in which a column names the sites.
        plan: None, for an invitation of the first release, approves any analysis.
        reading: Its own keywords of `Sites`, for how its file is written.
        keep: Is handed the study's results.
    """

    name: str
    files: Sequence[Path]
    sites: Sequence[str]
    plan: Plan | None
    floors: Floors
    reading: Mapping[str, Any] = field(default_factory=dict)
    keep: Callable[[StudyRecord], None] = lambda study: None
    read: Callable[[Any], SiteData] = lambda source: source.load()
    _approved: dict[str, tuple[Analysis, Approved]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        analyses = self.plan.analyses if self.plan else ()
        if self.reading.get("mapping") and not any(a.data.get("codebook") for a in analyses):
            raise SettingError("the plan has no codebook, which --mapping would map onto")

    @property
    def policy(self) -> Policy:
        plan = self.plan
        return Policy(self.floors, plan.secure, plan.per_site) if plan else Policy(self.floors)

    @cached_property
    def reviews(self) -> dict[str, Review]:
        return self._review(self.plan.analyses if self.plan else ())

    def approve(self, name: str, analysis: Json) -> Approved:
        return self._approve(name, analysis)[1]

    def finish(self, results: Mapping[str, OwnResult], study: Json) -> None:
        by_name = {analysis.name: analysis for analysis, _ in self._approved.values()}
        runs = {name: self._own_record(by_name[name], own) for name, own in results.items()}
        models = {name: record.kind for name, record in runs.items()}
        if self.plan is not None:
            models = {analysis.name: analysis.model for analysis in self.plan.analyses}
        models |= {str(name): "" for name in study["failed"] if self.plan is None}
        runs = {name: runs[name] for name in models if name in runs}
        failures = {name: self._why_failed(name, study) for name in models if name not in runs}
        single = self.plan.single if self.plan else bool(study["single"])
        details = {"site": self.name, "sites": list(self.sites), "secure": self.policy.secure}
        details |= {"per_site": self.policy.per_site, "exchanges": int(study["exchanges"])}
        self.keep(StudyRecord(models, runs, failures, {}, details, single))

    def _approve(self, name: str, asked: Json) -> tuple[Analysis, Approved]:
        key = digest([name, asked])
        if key not in self._approved:
            found = self._matching_review(name, asked)
            if found.refusals:
                raise found.refusals[0]
            analysis, notes = found.analysis, [*found.reading, *found.cautions]
            load, seed = partial(self._load, analysis), analysis.estimator()._seed()
            self._approved[key] = analysis, Approved(load, found.scope, seed, notes)
        return self._approved[key]

    def _matching_review(self, name: str, asked: Json) -> Review:
        if self.plan is None:
            (analysis,) = Plan.parse({"analysis": [{**asked, "name": name}]}).analyses
            return self._review([analysis])[name]
        if name not in self.reviews:
            raise Refusal(
                f"it refuses the analysis {name[:100]!r}, which is not in the approved plan"
                + _OUTDATED
            )
        if other := differences(asked, self.reviews[name].analysis):
            raise Refusal(f"it refuses another {listed(other)} than the approved plan's{_OUTDATED}")
        return self.reviews[name]

    def _review(self, analyses: Sequence[Analysis]) -> dict[str, Review]:
        return review(analyses, self._load, self.policy, self.sites)

    def _load(self, analysis: Analysis) -> SiteData:
        names = [self.name, *map(str, range(1, len(self.files)))]
        source = analysis.rows(dict(zip(names, self.files, strict=True)), **self.reading)
        try:
            data = self.read(source)
        except (FedspanError, OSError) as error:
            # A parser's complaint, or a file's first line taken for names, could quote cells.
            raise Refusal("it cannot use its file", str(error)) from None
        if set(data.all_names) <= {self.name}:
            return data
        if self.name not in data.all_names:
            others = f"its rows are those of {listed(data.all_names)}"
            raise Refusal("its file has no row with this site's name", others)
        reasons = dict(data.dropped_by_site.get(self.name, {}))
        return replace(
            data.select(np.flatnonzero([name == self.name for name in data.names])),
            dropped=reasons,
            dropped_by_site={self.name: reasons},
            empty=tuple(name for name in data.empty if name == self.name),
        )

    def _own_record(self, analysis: Analysis, own: OwnResult) -> RunRecord:
        if own.record.kind != analysis.model:
            raise Refusal("it refuses the result of another model than the approved plan's")
        facts, estimator = dict(own.record.facts), analysis.estimator()
        for name in sorted(own.withheld.keys() & set(facts.get("per_site", ()))):
            facts |= estimator._own_facts(facts, self.name, name, own.withheld[name])
        training = own.record.training
        if (mapping := self.reading.get("mapping")) and analysis.data.get("codebook"):
            training = training | {"columns": training["columns"] | {"mapping": mapping}}
        return replace(own.record, facts=facts, training=training)

    def _why_failed(self, name: str, study: Json) -> str:
        if name in self.reviews and (refusals := self.reviews[name].refusals):
            return f"at this site, {refusals[0]}"
        asked = name in study["failed"]
        return "the coordinator's report says why" if asked else "the coordinator did not run it"
