"""A site's rows for the analyses that a run asks for, beside those that it has answered with."""

import hashlib
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from fedspan.core.errors import FedspanError, Refusal
from fedspan.core.release import Floors
from fedspan.core.sitedata import SiteData, take
from fedspan.core.types import Array
from fedspan.data.footprint import footprints
from fedspan.disclosure.amended import AmendedScreening, History
from fedspan.disclosure.departures import RelyingScreening
from fedspan.disclosure.earlier import EarlierRun, earlier_name
from fedspan.disclosure.footprints import Footprint
from fedspan.disclosure.matching import digests
from fedspan.study.amending import identity
from fedspan.study.analysis import Analysis
from fedspan.study.answers import Answer, AnsweredRun, packed
from fedspan.study.own_rows import OwnRows, refuse_shared_ratings
from fedspan.study.placing import PEOPLE, ROWS, Circumstances, Correction, Placing
from fedspan.study.plan import Plan, check_trimming


class AmendedRows(OwnRows):
    """Screens the analyses that are asked for, together with all that was answered before.

    Attributes:
        kept: The analyses that it leaves alone.
        correction: None if the site has answered from no other file.
    """

    screening: RelyingScreening

    def __init__(
        self,
        given: Circumstances,
        site: str,
        plan: Plan,
        floors: Floors,
        source_of: Callable[[Analysis], Any],
        read: Callable[[Any], SiteData],
    ) -> None:
        self._given, self._plan = given, plan
        self._source_of, self._reader = source_of, read
        self._history: History | None = None
        self.correction: Correction | None = None
        self.as_read: Callable[[str], str | None] = cache(self._as_read)
        super().__init__(site, plan, floors, source_of, read)

    def as_used(self, analysis: str) -> str:
        return _digest(self.data(analysis))

    def earlier_answers(self, name: str) -> list[tuple[AnsweredRun, str]]:
        """The runs that had this analysis of the same rows, each with its name for it."""
        wanted = identity(self._plan, self._analysis(name))
        return [
            (run, then)
            for run in self._given.runs
            for then, answer in run.analyses.items()
            if answer.identity == wanted and answer.read == self.as_read(name)
        ]

    def answer(self, name: str) -> Answer:
        """Store the analysis's footprints, as the screening stands."""
        analysis = self._analysis(name)
        stored, arrays = packed([each for each in self._as_traced if each.analysis == name])
        real = slice(self._real)
        arrays[ROWS] = self._rows[real]
        if self._people is not None:
            arrays[PEOPLE] = self._people[real]
        write = self._given.answers.write_arrays
        return Answer(
            identity(self._plan, analysis),
            analysis.to_json(),
            self._plan.is_secure(analysis),
            str(self.as_read(name)),
            self.as_used(name),
            stored,
            write(arrays),
            write({ROWS: self.screening.left_out[real]}),
        )

    def repairs(self, analysis: str) -> list[str]:
        notes = super().repairs(analysis)
        if self._given.runs:
            return [note.replace("every analysis", "every new analysis") for note in notes]
        return notes

    def _as_read(self, name: str) -> str | None:
        return _digest(self._read[name].data) if name in self._read else None

    def _unscreened(self) -> RelyingScreening:
        if self._history is None:
            self._history = self._look_back()
        asked = [each for each in self._footprints if each.analysis not in self.kept]
        unread = self.errors.keys() - self.kept
        if not (self._history.runs or self._history.is_late) or not asked:
            return RelyingScreening(asked, len(self._rows), self._people, self._floors, unread)
        return AmendedScreening(asked, self._people, self._floors, unread, self._history)

    def _look_back(self) -> History:
        given, plan = self._given, self._plan
        self._as_traced, self._real = self._footprints, len(self._rows)
        self.kept = set(self._finished() if given.kept is None else given.kept)
        asked = [each for each in plan.analyses if each.name not in self.kept]
        runs = [run for run in given.runs if asked and (run.analyses or run.pooled)]
        again = self._traced_again(runs)
        placed = Placing(
            given, runs, self._rows, [*self._footprints, *again.values()], self._people
        )
        earlier = [
            replace(own, corrected=dict(_corrected(run, own, again)))
            for run, own in zip(runs, placed.runs, strict=True)
        ]
        if ghosts := placed.size - self._real:
            # The rows that are gone stand after the others, at positions that no analysis uses.
            self._rows = np.append(self._rows, self._rows.max(initial=0) + 1 + np.arange(ghosts))
            stored, arrays = packed(self._footprints)
            self._footprints = list(placed.restored(stored, arrays, np.arange(self._real)))
        self._check_settings(runs, placed.runs)
        self._people, self.correction = placed.people, placed.correction
        left_out = np.zeros(placed.size, bool)
        for run, name in (pair for each in asked for pair in self.earlier_answers(each.name)[-1:]):
            left_out |= placed.left_out[run.name, name]
        can_pool = any(map(plan.is_secure, asked))
        is_corrected = self.correction is not None
        return History(earlier, given.is_late and can_pool, left_out, can_pool, is_corrected)

    def _traced_again(self, runs: Sequence[AnsweredRun]) -> dict[str, Footprint]:
        """By identity, today's values for the analyses of another file that have left the plan."""
        current, found = {identity(self._plan, each) for each in self._plan.analyses}, {}
        others = (run for run in runs if run.file != self._given.file)
        entries = {own.identity: own.entry for run in others for own in run.analyses.values()}
        for key in (key for key in entries if key not in current):
            # The file may no longer have its columns.
            with suppress(FedspanError), warnings.catch_warnings(action="ignore"):
                analysis = Analysis(**entries[key])
                source, policy = self._source_of(analysis), self._plan.policy(analysis)
                data = self._load(source, self._reader)
                own = footprints(key, data, source, analysis.scope, policy, self._rows)[0]
                found[key] = replace(own, used=np.zeros_like(own.used))
        return found

    def _finished(self) -> list[str]:
        """The analyses whose results came, for the same rows and sites."""
        return [
            each.name
            for each in self._plan.analyses
            for run, name in self.earlier_answers(each.name)
            if name in (run.results or ()) and set(run.sites) == set(self._given.sites)
        ]

    def _check_settings(self, runs: Sequence[AnsweredRun], placed: Sequence[EarlierRun]) -> None:
        """Hold the earlier analyses and each new one to the rules for the settings of one plan."""
        earlier = [
            Analysis(**answer.entry | {"name": earlier_name(name, run.name)})
            for run in runs
            for name, answer in run.analyses.items()
        ]
        summed = [each for run in placed for each in run.renamed]
        for own in (each for each in self._footprints if each.analysis not in self.kept):
            analysis = self._analysis(own.analysis)
            try:
                if analysis.settings.get("propensity"):
                    check_trimming([*earlier, analysis])
                refuse_shared_ratings(Plan([*earlier, analysis]), own, summed)
            except FedspanError as error:
                self.errors[analysis.name] = Refusal(re.sub(r"@\w+", "", str(error)))

    def _analysis(self, name: str) -> Analysis:
        return next(each for each in self._plan.analyses if each.name == name)


def _corrected(
    run: AnsweredRun, placed: EarlierRun, again: Mapping[str, Footprint]
) -> Iterator[tuple[tuple[str, str], Array]]:
    """The items of `EarlierRun.corrected`."""
    for old in placed.footprints:
        today = again.get(run.analyses[old.analysis].identity)
        for column, now in today.variables.items() if today else ():
            if column in old.variables:
                real = len(now.values)
                differs = digests(old.variables[column])[:real] != digests(now)
                if (rows := np.pad(differs, (0, len(old.used) - real)) & old.used).any():
                    yield (old.name, column), rows


def _digest(data: SiteData) -> str:
    """A digest of the rows that does not depend on their order."""
    frames = [pd.DataFrame(take(held, data.order)) for _, held in sorted(data.columns.items())]
    table = pd.concat([frame.reset_index(drop=True) for frame in frames], axis=1)
    rows = np.sort(pd.util.hash_pandas_object(table, index=False).to_numpy())
    return hashlib.sha256(repr(list(table.columns)).encode() + rows.tobytes()).hexdigest()
