"""The test of new analyses together with all that a site has answered before.

Totals that have left cannot be repaired, so only the new analyses are. A few people whom only they
use are left out of them. Where a few are missing from them, or have other values now, more are
drawn at random and left out too, until the difference reaches the floors. Failing that, the new
analysis is refused.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from fedspan.core.errors import Refusal
from fedspan.core.release import Floors
from fedspan.core.types import Array
from fedspan.disclosure.cells import Cell
from fedspan.disclosure.departures import DEPARTURE, Departures, RelyingScreening
from fedspan.disclosure.earlier import EarlierRun, couples, second_differences, with_absence
from fedspan.disclosure.floors import Pooled
from fedspan.disclosure.footprints import Footprint, Part, families, in_words, parts_of, whole
from fedspan.disclosure.screening import MOST_LOST, Finding

#: Each draw that is too small is followed by one that is this much larger.
GROWTH = 1.25
_SETTLED = "\0settled"
_AS_BEFORE = "they were left out of the same analysis before"


@dataclass(frozen=True)
class History:
    """What a site's new analyses are tested against."""

    runs: Sequence[EarlierRun]
    #: Whether the study has totals that lack this site.
    is_late: bool
    #: The rows that were left out when the same analyses were last asked of the same data.
    left_out: Array
    #: Whether this run has secure sums, and so pools the sites' counts.
    can_pool: bool
    #: Whether the site has answered from another file.
    is_corrected: bool


class AmendedScreening(RelyingScreening):
    """A screening that repairs only the new analyses.

    Attributes:
        drawn: Those of the rows `left_out` that were drawn at random.
    """

    def __init__(
        self,
        footprints: Sequence[Footprint],
        people: Array | None,
        floors: Floors,
        unread: Collection[str],
        history: History,
    ) -> None:
        self._history, rows = history, len(history.left_out)
        self._earlier = [each for run in history.runs for each in run.renamed]
        #: Nothing can be done about these, but the search must know what they explain.
        self._settled = [
            replace(part, name=(*part.name, _SETTLED))
            for part in parts_of(self._earlier)
            if len(part.rows)
        ]
        #: By run, then by new footprint.
        self._couples = [
            {new: couples(run, new, history.can_pool) for new in footprints} for run in history.runs
        ]
        if history.is_late:
            self._couples.append({new: [with_absence(new)] for new in footprints})
        self._departures = Departures(history.runs, self._counted_cells)
        # A fixed order, so that the site draws the same people each time that it is started.
        self._ranks = np.random.default_rng(0).permutation(rows)
        if people is not None:
            self._ranks = self._ranks[np.unique(people, return_inverse=True)[1]]
        super().__init__(footprints, rows, people, floors, unread)

    def _begin(self, rows: int) -> None:
        super()._begin(rows)
        self._own = [*self._parts, *self._settled]
        self._between: dict[tuple[str, ...], Part] = {}
        self.drawn = np.zeros(rows, bool)
        self._exclude(self._history.left_out.copy())
        if self.left_out.any():
            self.repairs[_AS_BEFORE] = None

    def take(self, pooled: Pooled) -> None:
        if pooled or not self._history.can_pool:
            self._departures.learn(pooled)
        super().take(pooled)
        self.table |= self._departures.table
        self.is_settled &= self._departures.are_known

    # Finding the cells

    def _exclude(self, left_out: Array) -> None:
        """Leave these rows out of the new analyses, which changes how they differ from the old."""
        self.left_out, before, self._between = left_out, self._between, {}
        for part in (part for part in self._parts_between() if len(part.rows)):
            known = before.get(part.name)
            is_same = known and part.kind != "plan" and np.array_equal(known.rows, part.rows)
            self._between[part.name] = known if known and is_same else part
        self._parts = [*self._own, *self._between.values()]
        self._counted = {part: self._counted[part] for part in self._parts if part in self._counted}

    def _parts_between(self) -> Iterator[Part]:
        new, left_out = self._answered(), self.left_out
        filters = families([*self._earlier, *new])
        for by_footprint in self._couples:
            for couple in (couple for each in new for couple in by_footprint[each]):
                family = filters.get(couple.old.tested | couple.new.tested, {})
                yield from couple.parts(left_out, family if len(family) > 1 else {})
            likest = [couple for each in new for couple in by_footprint[each][:1]]
            for first, second in combinations(likest, 2):
                if first.old is not second.old:
                    yield from second_differences(first, second, left_out)
        now = [replace(each, used=each.used & ~left_out) for each in new]
        parts = list(whole([*self._earlier, *now], self._history.can_pool))
        parts += whole(now, pooled=False) if self._history.is_late else ()
        for number, part in enumerate(parts if now else ()):
            yield replace(part, name=(*part.name, "amended", str(number)))

    def _answered(self) -> list[Footprint]:
        refused = {*self.refusals, *self._dropped}
        return [each for each in self._footprints if each.analysis not in refused]

    def _rows_of(self, part: Part) -> Array:
        is_final = self._is_between(part) or part.name[-1] == _SETTLED
        return part.rows if is_final else super()._rows_of(part)

    def _counted_cells(self, part: Part, rows: Array) -> list[Cell]:
        return [*self._sizes(part, rows), *self._finer_cells(part, rows)]

    def _is_between(self, part: Part) -> bool:
        return part.kind == DEPARTURE or self._between.get(part.name) is part

    def _exposed(self) -> list[Finding]:
        settled = set(self._settled)
        known = {cell.exposed.tobytes() for part in settled for cell in self._cells(part)}
        return [
            (part, cell)
            for part, cell in super()._exposed()
            if part not in settled
            if not (
                part.kind == "plan" and self._is_between(part) and cell.exposed.tobytes() in known
            )
        ] + list(self._departures.uncovered(self._answered(), self.left_out))

    # Acting on them

    def _leave_out(self, findings: Sequence[Finding]) -> None:
        spare = [
            (part, replace(cell, exposed=rows))
            for part, cell in findings
            if len(rows := self._spare_rows(part, cell))
        ]
        if spare:
            super()._leave_out(spare)
            self._exclude(self.left_out)
        elif stuck := self._draw(findings):
            self._give_up(*stuck)

    def _spare_rows(self, part: Part, cell: Cell) -> Array:
        """The exposed rows that it would help to leave out of the new analyses."""
        if not self._is_between(part):
            return cell.exposed
        rows = cell.exposed[self._in_use()[cell.exposed]]
        if part.kind == "difference" and len(part.footprints) == 2:
            return rows[~part.footprints[0].used[rows]]
        return rows[:0] if part.kind == DEPARTURE else rows

    def _in_use(self) -> Array:
        used = np.any([each.used for each in self._answered()], axis=0)
        return np.asarray(used & ~self.left_out)

    def _draw(self, findings: Sequence[Finding]) -> Finding | None:
        """Leave out people at random until no difference is too small, or return one that is."""
        before, in_use = self.left_out, self._in_use()
        most = MOST_LOST * np.count_nonzero(in_use | self.drawn) - np.count_nonzero(self.drawn)
        # Only people who were in the same analyses hide someone in every difference.
        used = np.array([np.ones_like(in_use), *(each.used for each in self._earlier)])
        patterns = np.unique(used, axis=1, return_inverse=True)[1].ravel()
        groups = [in_use]
        for part, cell in findings:
            if part.kind == DEPARTURE:
                groups.append(np.isin(np.arange(len(in_use)), cell.exposed))
            else:
                groups += [in_use & (patterns == own) for own in np.unique(patterns[cell.exposed])]
        stuck, people = findings[0], self._floors.level_count
        while people < len(in_use):
            drawn = np.any([self._first_of(group, people) for group in groups], axis=0)
            if np.count_nonzero(drawn) > most:
                break
            if not (found := self._try(before, drawn)):
                self.drawn |= drawn
                self.repairs[_why_drawn(*findings[0])] = None
                return None
            stuck, people = found, math.ceil(GROWTH * people)
        return stuck

    def _first_of(self, group: Array, people: int) -> Array:
        return group & np.isin(self._ranks, np.unique(self._ranks[group])[:people])

    def _try(self, before: Array, drawn: Array) -> Finding | None:
        """Leave out those `drawn`, less any whom that would expose. Returns any short cell."""
        while True:
            self._exclude(before | drawn)
            exposed = [(part, cell) for part, cell in self._exposed() if self._is_between(part)]
            short = (found for found in exposed if not drawn[found[1].exposed].all())
            if (found := next(short, None)) or not exposed:
                return found
            for _, cell in exposed:
                drawn[cell.exposed] = False

    def _refuse(self, findings: Sequence[Finding]) -> None:
        if own := [found for found in findings if not self._is_between(found[0])]:
            super()._refuse(own)
            self._exclude(self.left_out)
        else:
            self._give_up(*findings[0])

    def _give_up(self, part: Part, cell: Cell) -> None:
        refusal = _refusal(part, cell, self._history.is_corrected)
        self.refusals[part.footprints[-1].analysis].append(refusal)
        self._begin(len(self.left_out))  # Nobody need be left out for its sake.


def _why_drawn(part: Part, cell: Cell) -> str:
    if part.kind == DEPARTURE:
        return "they are drawn at random, to hide the few people of a site that has left"
    return f"they are drawn at random, since few people would be exposed {in_words(part)}"


def _refusal(part: Part, cell: Cell, is_corrected: bool) -> Refusal:
    column = f" by {cell.count.column!r}" if cell.count.kind in ("level", "value", "odd") else ""
    if part.kind == DEPARTURE:
        why = f"the old totals less the new would single out people of a site that left{column}"
        remedy = "leave out any such column, or invite that site again"
    elif is_corrected:
        why = f"the totals before and after a correction would single out a few people{column}"
        remedy = "restore the file, or wait until it has more corrections"
    else:
        why = f"{in_words(part)}, some people could be singled out{column}"
        remedy = "give it the earlier analysis's rows, as by `impute`, or fewer of the same terms"
    who = "a site" if part.footprints[-1].secure else "it"
    return Refusal(f"{who} refuses to answer because {why}: {remedy}")
