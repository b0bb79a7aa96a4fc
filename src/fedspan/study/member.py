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
    _approved: dict[str, Approved] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.plan = self.plan.for_sites(self.sites)
        has_codebook = any(each.data.get("codebook") for each in self.plan.analyses)
        if self.reading.get("mapping") and not has_codebook:
            raise SettingError("the plan has no codebook, which --mapping would map onto")

    def policy(self, analysis: Analysis) -> Policy:
        return Policy(self.floors, self.plan.is_secure(analysis), self.plan.per_site)

    @cached_property
    def reviews(self) -> dict[str, Review]:
        return review(self.plan.analyses, self._load, self.policy, self.sites)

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
        if name not in self._approved:
            load, seed = partial(self._load, found.analysis), found.analysis.estimator()._seed()
            notes = [*found.reading, *found.cautions]
            policy = self.policy(found.analysis)
            self._approved[name] = Approved(load, policy, found.scope, seed, notes)
        return self._approved[name]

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

    def _load(self, analysis: Analysis) -> SiteData:
        """This site's rows for the analysis. Where a column names the sites, only its own."""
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
        """The analysis's record, with the values that this site withheld put back in."""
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
        if refusals := self.reviews[name].refusals:
            return f"at this site, {refusals[0]}"
        asked = name in study["failed"]
        return "the coordinator's report says why" if asked else "the coordinator did not run it"
