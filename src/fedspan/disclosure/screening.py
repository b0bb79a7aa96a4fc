"""The test of a whole plan at one site, before any sum of values leaves.

Each analysis, and the difference of each two, is a sum over some people, which its terms split
into cells. A site looks for its own people who are in too small a cell. Under secure sums the sites
pool their counts, and those people stay if the other sites have enough like them. Otherwise they
are left out of every analysis, since leaving them out of one would only make a new difference.
Where they are a good part of a level, or of the people whom a filter sets apart, that would change
the question. The site then refuses one analysis instead, and all sites start again without it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedspan.core.errors import Refusal
from fedspan.core.release import Floors
from fedspan.core.types import Array
from fedspan.disclosure.cells import Cell, Cells, Variable
from fedspan.disclosure.floors import Count, Pooled, table_of
from fedspan.disclosure.footprints import Footprint, Part, in_words, parts_of

#: For a steward, what a site sends for it.
SCREENING_ABOUT = (
    "How many people are in each cell that the plan's sums could be taken apart into: the exact "
    "number if it is under the floor, and else a rough one."
)
#: The kinds of count for the floor on usable rows, and for the size of a part.
_USABLE, _SIZES = ("rows", "weighted"), ("people", "filled")
#: People are left out of a cell only if they are at most this share of it.
MOST_LOST = 0.2
#: In floors. A difference made on purpose is too large to lose from the first number of people on,
#: and from the second on it can spare a cell.
TOO_MANY_TO_LOSE, ENOUGH_TO_SPARE = 2, 8
Finding = tuple[Part, Cell]
_NOT_POOLED = Pooled({})


@dataclass(frozen=True)
class Screened:
    """What the screening tells the gate of one analysis."""

    #: Whether it has yet to learn the pooled counts, so that nothing may leave.
    waiting: bool = False
    #: Why it refuses on the pooled counts. That leaves only under its mask.
    refusal: Refusal | None = None
    #: The columns, in lower case, whose levels need no further check.
    columns: frozenset[str] = frozenset()
    #: The site's rows with weight, and how many such people all sites together have at least.
    weighted_rows: int = 0
    people: int = 0
    #: Whether the site's own people reach every floor, so that values may leave under its name.
    passes_alone: bool = True


class Screening:
    """A site's verdict on a plan, which it revises each time that it takes the pooled counts.

    Args:
        people: A number for each row's person. Without it, each row is a person.
        unread: The analyses for which the site cannot use its file.

    Attributes:
        left_out: A mask of the rows that no analysis uses.
        repairs: Why they are left out, in sentences with no count or value in them.
        refusals: By analysis, why the site does not answer it.
        doubts: The cells that are too small here, about which the pooled counts have yet to tell.
        is_settled: Whether the site can answer without waiting for further pooled counts.
        table: The site's term of the pooled counts.
    """

    def __init__(
        self,
        footprints: Sequence[Footprint],
        rows: int,
        people: Array | None,
        floors: Floors,
        unread: Collection[str] = (),
    ) -> None:
        self._footprints, self._people, self._floors = footprints, people, floors
        self._floor = Count("floor", floors.level_count, floors.level_count)
        self._reported: dict[int, Count] = {}
        #: The analyses that all sites know to be refused.
        self._dropped: set[str] = set()
        #: The first pooled counts, and what the site had reported for them.
        self._first: tuple[Pooled, dict[int, Count]] | None = None
        self.refusals: dict[str, list[Refusal]] = defaultdict(list, {name: [] for name in unread})
        self._begin(rows)
        self.take(_NOT_POOLED)

    def _begin(self, rows: int) -> None:
        answered = [each for each in self._footprints if each.analysis not in self._dropped]
        self._parts = [part for part in parts_of(answered) if len(part.rows)]
        #: By part, its cells and the number of rows that it had when they were counted.
        self._counted: dict[Part, tuple[int, list[Cell]]] = {}
        self.left_out = np.zeros(rows, bool)
        self.repairs: dict[str, None] = {}

    def take(self, pooled: Pooled) -> None:
        """Go on with the sum of all sites' last `table`."""
        if pooled:
            self._first = self._first or (pooled, self._reported)
            dropped = {f.analysis for f in self._footprints if pooled.sizes(_refused(f.analysis))}
            if not dropped <= self._dropped:
                # Nobody need be left out for the sake of an analysis that is never answered.
                self._dropped |= dropped
                self._begin(len(self.left_out))
                pooled, self._reported = self._first
        self._pooled, refusals = pooled, len(self.refusals)
        while certain := [found for found in self._exposed() if self._is_certain(*found)]:
            if refused := [found for found in certain if self._is_vital(*found)]:
                self._refuse(refused)
            elif to_leave := [(p, c) for p, c in certain if not _is_renamed(p, c)]:
                self._leave_out(to_leave)
            else:
                break
        exposed = self._exposed()
        self.doubts = [found for found in exposed if not self._is_certain(*found)]
        self._renamed = [found for found in exposed if _is_renamed(*found)]
        # The other sites are told of a new refusal before they answer anything else.
        analyses = {each.analysis for each in self._footprints}
        has_news = bool(pooled) and refusals < len(self.refusals) < len(analyses)
        self.is_settled = not (self._report() or self.doubts or has_news)
        self.table = table_of(count for count in self._reported.values() if count.people)

    def rare_labels(self, analysis: str) -> Iterator[tuple[str, Array]]:
        """Each column in which the name of a level must not leave, with that level's rows."""
        for part, cell in self._renamed:
            if part.footprints[0].analysis == analysis:
                yield cell.count.column, cell.exposed

    def screened(self, analysis: str) -> Screened:
        own = [each for each in self._footprints if each.analysis == analysis]
        parts = [p for p in self._parts if p.kind != "plan" and set(own) & set(p.footprints)]
        counted = [variable for each in own for variable in each.counted]
        variables = [v for each in own for term in each.terms.values() for v in term]
        rows = np.flatnonzero(own[-1].used & ~self.left_out)
        cells = self._cells_in((own[-1].name,))
        levels = [cell for variable in counted for cell in cells.of_term((variable,), rows)]
        return Screened(
            waiting=not self.is_settled or analysis in self._dropped,
            refusal=next(iter(self.refusals.get(analysis, ())), None),
            columns=frozenset(v.key for v in variables if v.levels is not None)
            | (frozenset(own[0].filled) if own[0].is_table else own[0].baselines),
            weighted_rows=len(rows),
            people=self._pooled.total(self._usable(own[-1], rows).count),
            passes_alone=not any(
                len(cell.exposed) for cell in (*levels, *(c for p in parts for c in self._cells(p)))
            ),
        )

    # Finding the cells

    def _exposed(self) -> list[Finding]:
        """The cells that nothing is known to hide, in the analyses that are still answered."""
        return [
            (part, cell)
            for part in self._parts
            if part.kind == "plan" or not any(f.analysis in self.refusals for f in part.footprints)
            for cell in self._cells(part)
            if not cell.is_hidden(self._pooled if _is_pooled(part, cell) else _NOT_POOLED)
        ]

    def _cells(self, part: Part) -> list[Cell]:
        rows = part.rows[~self.left_out[part.rows]]
        if self._counted.get(part, (None,))[0] != len(rows):
            sizes = list(self._sizes(part, rows))
            self._counted[part] = len(rows), [*sizes, *self._finer_cells(part, rows)]
        cells = self._counted[part][1]
        size = next((cell for cell in cells if cell.count.kind in _SIZES), None)
        if (
            size
            and size.count.people < self._floors.level_count
            and not size.is_hidden(self._pooled)
        ):
            # Counts by level of so few people would give them away, unless others join them.
            return cells[: cells.index(size) + 1]
        return cells

    def _cells_in(self, name: tuple[str, ...]) -> Cells:
        return Cells(name, self._floors.level_count, self._people)

    def _usable(self, own: Footprint, rows: Array) -> Cell:
        cells = replace(self._cells_in((own.name,)), floor=self._floors.rows)
        return cells.cell("weighted" if own.weighted else "rows", rows)

    def _sizes(self, part: Part, rows: Array) -> Iterator[Cell]:
        """How many people the part has. With more terms, it takes more to hide one."""
        cells, own, floor = self._cells_in(part.name), part.footprints[0], self._floors.level_count
        if part.kind == "analysis":
            yield self._usable(own, rows)
            if own.secure and not own.by_site and floor > 1:
                cells = replace(cells, floor=floor + own.coefficients)
            yield cells.cell("people", rows)
        elif part.kind == "filled":
            yield cells.cell("filled", rows, part.causes[0])
        elif part.kind == "difference" and floor > 1:
            yield replace(cells, floor=floor + len(part.terms)).cell("people", rows)

    def _finer_cells(self, part: Part, rows: Array) -> list[Cell]:
        if self._floors.level_count < 2 or not len(rows):
            return []
        cells, own = self._cells_in(part.name), part.footprints[0]
        if part.kind == "plan":
            return self._between_analyses(part, cells, rows)
        found = [cell for term in part.terms for cell in cells.of_term(term, rows)]
        # Under plain sums the gate searches an analysis's own columns, as the model has coded them.
        if part.kind == "difference" or (part.kind == "analysis" and part.pooled):
            found += cells.of_pairs(part.terms, rows)
            found += cells.of_combinations(part.terms, rows, list(found))
        for variable, private in own.counted.items() if part.kind == "analysis" else ():
            labels = ((label, own) for label, own in variable.split(rows) if label in private)
            named = cells.within(variable.key)
            found += [named.cell("label", own, variable.name, label) for label, own in labels]
        return found

    def _between_analyses(self, plan: Part, cells: Cells, rows: Array) -> list[Cell]:
        """Search who is in which analysis, and then that beside their levels and filters."""
        found = list(cells.of_pairs(plan.terms, rows))
        others = (part for part in self._parts if part.kind != "plan")
        known = [
            c for c in (*found, *(c for p in others for c in self._cells(p))) if len(c.exposed)
        ]
        # A level's sums leave out the rows that its analysis does not use.
        levels = [
            (Variable(f"{v.name} = {level}", 1.0 * np.isin(np.arange(len(v.values)), own)),)
            for (v,) in plan.terms
            if v.is_discrete(rows)
            for level, own in list(v.split(rows))[1:]
        ]
        for terms in (plan.members, [*plan.members, *levels]):
            found += cells.of_combinations(terms, rows, known)
        return found

    # Acting on them

    def _is_certain(self, part: Part, cell: Cell) -> bool:
        """Whether the counts that might hide this cell are all in."""
        if not _is_pooled(part, cell):
            return True
        # No site withholds a size, and all rename a level alike whoever has counted it.
        needs_all = cell.count.kind not in (*_USABLE, *_SIZES, "label")
        return bool(self._pooled) and not (needs_all and self._pooled.sizes(_withheld(part)))

    def _is_vital(self, part: Part, cell: Cell) -> bool:
        """Whether leaving these people out would change the question that an analysis answers."""
        kind, own = cell.count.kind, part.footprints[0]
        if part.narrower is not None:
            size = self._cells_in(part.name).cell("people", part.rows).count
            pooled = self._first[0].total(size) if self._first and part.pooled else 0
            floors = max(size.people, pooled) / size.floor
            return floors >= TOO_MANY_TO_LOSE and (kind == "people" or floors < ENOUGH_TO_SPARE)
        if not (part.kind == "analysis" or (kind == "filled" and not own.is_table)):
            return False
        if kind in ("pair", "combination", "label") or (own.by_site and kind == "people"):
            return False
        if kind == "interaction" and cell.count.column.casefold() in own.incidental:
            return False
        shares = map(self._pooled.small_share, cell.counts)
        return kind in _USABLE or not (part.pooled and min(shares) <= MOST_LOST)

    def _refuse(self, findings: Sequence[Finding]) -> None:
        # Too few rows are the cause of whatever else is found, and an analysis's own come first.
        own = [(part, cell) for part, cell in findings if part.narrower is None]
        for part, cell in sorted(own, key=lambda found: found[1].count.kind not in _USABLE):
            refusal = cell.at_fault.refusal(self._pooled if part.pooled else None)
            self.refusals[part.footprints[0].analysis].append(refusal)
        if not own and (narrower := (part := findings[0][0]).narrower):
            who = "a site" if narrower.secure else "it"
            self.refusals[narrower.analysis].append(
                Refusal(
                    f"{who} refuses to answer because {in_words(part)}, some people could be "
                    "singled out, and leaving them all out would change the other analysis: give "
                    f"{narrower.analysis!r} fewer of the same terms, or leave it out of the plan"
                )
            )

    def _leave_out(self, findings: Sequence[Finding]) -> None:
        for part, cell in findings:
            if not self.left_out[cell.exposed].all():
                why = cell.at_fault.shortfall(self._pooled if _is_pooled(part, cell) else None)
                self.repairs[f"{in_words(part)}, {why}"] = None
            self.left_out[cell.exposed] = True

    # Reporting the counts

    def _report(self) -> bool:
        """Bring the reported counts up to date, and say whether another site must see the change.

        A count that falls is reported anew only then, since the falls would show who was left out.
        """
        pooled = [(p, cell) for p in self._parts for cell in self._cells(p) if _is_pooled(p, cell)]
        counts = {cell.count.key: cell.count for _, cell in pooled}
        before = {key: count for key, count in self._reported.items() if count.kind != "withheld"}
        now = {key: counts.get(key, replace(count, people=0)) for key, count in before.items()}
        fallen = {key: now[key] for key, count in before.items() if self._matters(count, now[key])}
        flags = {count.key: count for count in (self._floor, *map(_refused, self.refusals))}
        self._reported = counts | before | fallen | flags
        if not self._pooled:
            withheld = (p for p, (_, cells) in self._counted.items() if self._cells(p) != cells)
            self._reported |= {count.key: count for count in map(_withheld, withheld)}
        return bool(fallen)

    def _matters(self, before: Count, now: Count) -> bool:
        """Whether another site's people may have been hidden by those who are now left out."""
        if now.blurred >= before.blurred or before.kind in ("floor", "refused"):
            return False
        if len(self._pooled.sizes(self._floor)) > 1:  # the sites' floors differ
            return True
        has_spare = before.is_small and self._pooled.large_sites(before) > 1
        return now.people < now.floor and self._pooled.hides(before) and not has_spare


def _is_pooled(part: Part, cell: Cell) -> bool:
    """Whether other sites' people count. They do not where the totals give a site's own means."""
    is_own_size = part.kind == "analysis" and cell.count.kind == "people"
    return part.pooled and not (is_own_size and part.footprints[0].by_site)


def _is_renamed(part: Part, cell: Cell) -> bool:
    """Whether the level can go under another name. With plain sums, other sites might name it."""
    return cell.count.kind == "label" and part.pooled


def _withheld(part: Part) -> Count:
    """Tells the other sites that the counts by level in this part are not all in."""
    return Count("withheld", 1, 2, part.name)


def _refused(analysis: str) -> Count:
    """Tells the other sites that some site does not answer this analysis."""
    return Count("refused", 1, 2, (analysis,))
