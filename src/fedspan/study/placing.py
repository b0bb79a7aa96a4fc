"""Finding the rows of a site's earlier answers among those of its file today."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from fedspan.core.types import Array, Arrays
from fedspan.disclosure.cells import Variable
from fedspan.disclosure.earlier import EarlierRun
from fedspan.disclosure.footprints import Footprint
from fedspan.disclosure.matching import digests, pair_rows
from fedspan.study.answers import AnsweredRun, Answers, unpacked

#: Beside a footprint's arrays: each row's position in the file, and its person.
ROWS, PEOPLE = "rows", "people"


@dataclass(frozen=True)
class Circumstances:
    """What a site knows of a run, besides the plan."""

    answers: Answers
    #: The runs before it.
    runs: Sequence[AnsweredRun]
    #: A digest of the site's file.
    file: str
    sites: Sequence[str]
    is_late: bool
    #: The analyses that are not asked for. If it is not known, the site works out what to expect.
    kept: Collection[str] | None


@dataclass
class Correction:
    """How the file differs from the others from which the site has answered, in rows."""

    changed: Counter[str] = field(default_factory=Counter)
    gone: int = 0
    new: int = 0


class Placing:
    """Finds the rows of earlier runs among today's. Those that are gone are added at the end."""

    def __init__(
        self,
        given: Circumstances,
        runs: Sequence[AnsweredRun],
        rows: Array,
        footprints: Sequence[Footprint],
        people: Array | None,
    ) -> None:
        self._given, self._rows, self._now = given, rows, footprints
        self.size = len(rows)
        self.correction: Correction | None = None
        read = given.answers.store.read
        answers = [(run, name, own) for run in runs for name, own in run.analyses.items()]
        arrays = {own.arrays: read(own.arrays) for _, _, own in answers}
        #: By column, the `digests` of the rows so far, if another file has to be matched.
        self._values: dict[str, Array] = {}
        places: dict[str, Array] = {}
        for file in dict.fromkeys(run.file for run, _, _ in reversed(answers)):
            own = {a.arrays: a.footprints for run, _, a in answers if run.file == file}
            places |= self._locate(file, own, arrays)
        self.left_out: dict[tuple[str, str], Array] = {}
        used: dict[str, list[Footprint]] = {run.name: [] for run in runs}
        for run, name, answer in answers:
            place = places[answer.arrays]
            lost = self.left_out[run.name, name] = self._spread(read(answer.left_out)[ROWS], place)
            found = self.restored(answer.footprints, arrays[answer.arrays], place)
            used[run.name] += [replace(each, used=each.used & ~lost) for each in found]
        self.runs = [self._earlier(run, used[run.name]) for run in runs]
        self.people = people
        for key, own_arrays in arrays.items():
            self._name_people(own_arrays.get(PEOPLE), places[key])
        if self.people is not None:
            self._name_people(np.arange(self.size), np.arange(self.size))
        others = [
            (run, earlier)
            for run, earlier in zip(runs, self.runs, strict=True)
            if run.analyses and run.file != given.file
        ]
        if others:
            self.correction = self._describe(others, places)

    def restored(self, stored: Any, arrays: Arrays, place: Array) -> Sequence[Footprint]:
        found: Sequence[Footprint] = unpacked(
            stored, cache(lambda n: self._spread(arrays[n], place))
        )
        return found

    def _spread(self, values: Array, place: Array) -> Array:
        spread = np.zeros(self.size, bool) if values.dtype == bool else np.full(self.size, np.nan)
        spread[place] = values
        return spread

    def _locate(
        self, file: str, stored: Mapping[str, Any], arrays: Mapping[str, Arrays]
    ) -> dict[str, Array]:
        """For each of these answers from one file, where its rows are now."""
        rows = np.unique(np.concatenate([arrays[key][ROWS] for key in stored]))
        within = {key: np.searchsorted(rows, arrays[key][ROWS]) for key in stored}
        if file == self._given.file:
            partners = pd.Index(self._rows).get_indexer(rows)
            partners[partners < 0] = self._added(int((partners < 0).sum()))
            return {key: partners[own] for key, own in within.items()}
        uses, values = np.zeros(len(rows), int), dict[str, Array]()
        for key, own in within.items():
            for footprint in unpacked(stored[key], arrays[key].__getitem__):
                uses[own] += footprint.used
                for column, variable in footprint.variables.items():
                    if (now := self._today(column, variable)) is not None:
                        self._values.setdefault(column, now)
                        values.setdefault(column, np.zeros(len(rows), np.uint64))
                        values[column][own] = digests(variable)
        partners = self._pair(values, uses)
        return {key: partners[own] for key, own in within.items()}

    def _pair(self, values: Mapping[str, Array], uses: Array) -> Array:
        """Of rows that look alike, those that most analyses use are taken for each other."""
        known = {c: np.pad(own, (0, self.size - len(own))) for c, own in self._values.items()}
        uses_now = sum((each.used for each in self._now), np.zeros(len(self._rows), int))
        uses_now = np.pad(uses_now, (0, self.size - len(uses_now)))
        ours, theirs = (np.argsort(-own, kind="stable") for own in (uses, uses_now))
        old = np.array([values[c] for c in values], np.uint64).reshape(len(values), len(ours)).T
        new = np.array([known[c] for c in values], np.uint64).reshape(len(values), len(theirs)).T
        partners = np.empty(len(ours), int)
        partners[ours] = np.append(theirs, -1)[pair_rows(old[ours], new[theirs])]
        is_gone = partners < 0
        partners[is_gone] = self._added(int(is_gone.sum()))
        self._values |= {c: np.append(known[c], own[is_gone]) for c, own in values.items()}
        return partners

    def _added(self, rows: int) -> Array:
        self.size += rows
        return np.arange(self.size - rows, self.size)

    def _today(self, column: str, like: Variable) -> Array | None:
        """The `digests` of a column now, from an analysis that takes it for the same kind."""
        found = [own for each in self._now if (own := each.variables.get(column))]
        alike = [own for own in found if (own.levels is None) == (like.levels is None)]
        return digests((alike or found)[0]) if found else None

    def _earlier(self, run: AnsweredRun, footprints: list[Footprint]) -> EarlierRun:
        changed: dict[str, Array] = {}
        real = len(self._rows)
        for footprint in footprints:
            for column, variable in footprint.variables.items():
                if (now := self._today(column, variable)) is not None:
                    differs = np.pad(digests(variable)[:real] != now, (0, self.size - real))
                    if (differs := differs & footprint.used).any():
                        changed[column] = changed.get(column, False) | differs
        if set(run.sites) <= set(self._given.sites):
            return EarlierRun(run.name, footprints, changed)
        return EarlierRun(run.name, footprints, changed, dict(run.pooled), run.relied)

    def _name_people(self, then: Array | None, place: Array) -> None:
        """Give the rows that have no person yet the one that they had `then`."""
        if then is None:
            return
        known = np.empty(0, int) if self.people is None else self.people
        people = np.pad(known, (0, self.size - len(known)), constant_values=-1)
        now = people.max(initial=-1) + 1 + np.arange(then.max(initial=0) + 1)
        is_named = people[place] >= 0
        now[then[is_named]] = people[place[is_named]]
        people[place[~is_named]] = now[then[~is_named]]
        self.people = people

    def _describe(
        self, runs: Sequence[tuple[AnsweredRun, EarlierRun]], places: Mapping[str, Array]
    ) -> Correction:
        real, changed = len(self._rows), dict[str, int]()
        summed = [(each, earlier) for _, earlier in runs for each in earlier.footprints]
        for footprint, earlier in summed:  # The last run that summed a column counts.
            changed |= {c: int(np.sum(earlier.changed.get(c, 0))) for c in footprint.variables}
        was_used = np.any([footprint.used for footprint, _ in summed], axis=0)
        was_there = np.concatenate([places[a.arrays] for r, _ in runs for a in r.analyses.values()])
        new = np.setdiff1d(np.arange(real), was_there)
        return Correction(+Counter(changed), int(np.asarray(was_used)[real:].sum()), len(new))
