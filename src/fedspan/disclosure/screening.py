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

from fedspan.core.errors import Refusal, listed
from fedspan.core.release import Floors
from fedspan.core.types import Array
from fedspan.disclosure import naming, relations
from fedspan.disclosure.cells import Cell, Cells
from fedspan.disclosure.floors import Count, Pooled, figure
from fedspan.disclosure.footprints import Footprint, Part, by_analyses, in_words, parts_of
from fedspan.disclosure.reported import Reported

#: For a steward, what a site sends for it.
SCREENING_ABOUT = (
    "How many people are in each cell that the plan's sums could be taken apart into: the exact "
    "number if it is under the floor, and else a rough one. Also any exact relation between "
    "columns, and whether a column has only one value here."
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
    #: See `Screening.levels`.
    levels: str = ""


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
        levels: Until the counts are pooled, a digest of the levels that might name the site. All
            sites must wait unless theirs are the same.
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
        #: Its entries of the table that count no people.
        self._stated: list[Count] = []
        self._reported = Reported.at_first([], floors.level_count)
        #: The analyses that all sites know to be refused.
        self._dropped: set[str] = set()
        #: The first pooled counts, and what the site had reported for them.
        self._first: tuple[Pooled, Reported] | None = None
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
            if self._first is None:
                self._first = pooled, self._reported
                self._counted = {
                    part: own
                    for part, own in self._counted.items()
                    if not relations.numbers(part.name, pooled)
                }
            dropped = {f.analysis for f in self._footprints if pooled.sizes(_refused(f.analysis))}
            if not dropped <= self._dropped:
                # Nobody need be left out for the sake of an analysis that is never answered.
                self._dropped |= dropped
                self._begin(len(self.left_out))
                pooled, self._reported = self._first
        self._pooled, refusals = pooled, len(self.refusals)
        self.levels = "" if pooled else naming.held_levels(self._footprints)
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
        must_wait = self._report() if pooled else self._report_first()
        self.is_settled = not (must_wait or self.doubts or has_news)
        self.table = self._reported.table([*self._stated, *map(_refused, self.refusals)])

    def naming_columns(self, analysis: str) -> list[str]:
        """The columns, in lower case, whose values must not leave since they name the sites."""
        own = next(each for each in self._footprints if each.analysis == analysis)
        return list(naming.naming_columns(own, self._pooled))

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
        refusals = [*self.refusals.get(analysis, ()), *naming.nested_refusals(own[0], self._pooled)]
        return Screened(
            waiting=not self.is_settled or analysis in self._dropped,
            refusal=next(iter(refusals), None),
            columns=frozenset(v.key for v in variables if v.levels is not None)
            | (frozenset(own[0].filled) if own[0].is_table else own[0].baselines),
            weighted_rows=len(rows),
            people=self._pooled.total(self._usable(own[-1], rows).count),
            passes_alone=not any(
                len(cell.exposed) for cell in (*levels, *(c for p in parts for c in self._cells(p)))
            ),
            levels=self.levels,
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

    def _rows_of(self, part: Part) -> Array:
        return np.asarray(part.rows[~self.left_out[part.rows]])

    def _cells(self, part: Part) -> list[Cell]:
        rows = self._rows_of(part)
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
            # Unless others join so few people, their levels do not matter.
            return cells[: cells.index(size) + 1]
        return cells

    def _cells_in(self, name: tuple[str, ...], pooled: bool = False) -> Cells:
        return Cells(name, self._floors.level_count, self._people, pooled)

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
        elif part.kind == "plan" and len({each.analysis for each in part.footprints}) > 2:
            # A site that cannot search who is in which analysis holds each such set to the floor.
            can_search = cells.can_search(part.members, rows)
            for names, alike in by_analyses(part, rows):
                cell = cells.within(*names).cell("pattern", alike, listed(names))
                yield replace(cell, exposed=alike[:0]) if can_search else cell

    def _finer_cells(self, part: Part, rows: Array) -> list[Cell]:
        if self._floors.level_count < 2 or not len(rows):
            return []
        cells, own = self._cells_in(part.name, part.pooled), part.footprints[0]
        has_relations = relations.numbers(part.name, self._pooled)
        columns = part.columns_in(rows, every_level=True) if has_relations else []
        found = list(cells.of_relations(columns, rows, self._pooled))
        if part.kind == "plan":
            return found + self._between_analyses(part, cells, rows)
        found += [cell for term in part.terms for cell in cells.of_term(term, rows)]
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
        for terms in (plan.members, plan.columns_in(rows)):
            found += cells.of_combinations(terms, rows, known)
        return found

    # Acting on them

    def _is_certain(self, part: Part, cell: Cell) -> bool:
        """Whether the counts that might hide this cell are all in."""
        if not _is_pooled(part, cell):
            return True
        if cell.count.kind in (*_USABLE, *_SIZES, "pattern"):  # No site withholds a size.
            return bool(self._pooled)
        if not self._first or self._pooled is not self._first[0]:
            return bool(self._pooled)
        # The first table lacks the people who were in doubt, and those who break a relation.
        is_new = cell.count.kind == "combination" and cell.count.people > 0
        # A site of so few people keeps no level's name, so all rename alike without its counts.
        shares = ["some"] if cell.count.kind == "label" else ["some", "all"]
        return not (is_new or any(self._pooled.sizes(_withheld(part, own)) for own in shares))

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
        # Without the few who lack a subgroup's value, it is an analysis of the complete rows.
        if any(name.startswith("is.na(") for name in cell.count.column.split(":")):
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

    def _report_first(self) -> bool:
        """Count what needs no other site's word, and say whether it must see their entries."""
        counts, is_doubtful = list[Count](), self._doubtful()
        for own in self._footprints:
            self._stated += naming.signs(own, ~is_doubtful)
        must_wait = any(map(naming.may_name_sites, self._footprints))
        for part in self._parts:
            rows, cells = self._rows_of(part), self._cells(part)
            if len(sure := rows[~is_doubtful[rows]]) < len(rows):
                cells = [*self._sizes(part, rows), *self._finer_cells(part, sure)]
                is_few = cells[0].count.people < self._floors.level_count if cells else True
                self._stated.append(_withheld(part, "all" if is_few else "some"))
            counts += [cell.count for cell in cells if _is_pooled(part, cell)]
            if part.pooled and part.kind in ("analysis", "plan") and self._floors.level_count > 1:
                self._stated += self._cells_in(part.name).relations(part.columns_in(sure), sure)
                must_wait |= not self._cells_in(part.name).can_search(part.columns_in(rows), rows)
        self._reported = Reported.at_first(counts, self._floors.level_count)
        return must_wait

    def _doubtful(self) -> Array:
        """A mask of the rows that the site would leave out by itself for the size of some part."""
        is_doubtful, before = self.left_out.copy(), -1
        while before < (before := int(is_doubtful.sum())):
            for part in self._parts:
                for cell in self._sizes(part, part.rows[~is_doubtful[part.rows]]):
                    if cell.count.people < self._floors.level_count:
                        is_doubtful[cell.exposed] = True
        return is_doubtful

    def _report(self) -> bool:
        """Bring the reported counts up to date, and say whether other sites must see the change."""
        counts = (c.count for p in self._parts for c in self._cells(p) if _is_pooled(p, c))
        earlier, self._reported = self._reported, self._reported.revised(counts, self._pooled)
        return self._reported.takes_back(earlier)


def _is_pooled(part: Part, cell: Cell) -> bool:
    """Whether other sites' people count. They do not where the totals give a site's own means."""
    is_own_size = part.kind == "analysis" and cell.count.kind == "people"
    return part.pooled and not (is_own_size and part.footprints[0].by_site)


def _is_renamed(part: Part, cell: Cell) -> bool:
    """Whether the level can go under another name. With plain sums, other sites might name it."""
    return cell.count.kind == "label" and part.pooled


def _withheld(part: Part, share: str) -> Count:
    """Tells the other sites that "some" or "all" of its people in this part are not counted yet."""
    return figure(1, "withheld", share, *part.name)


def _refused(analysis: str) -> Count:
    """Tells the other sites that some site does not answer this analysis."""
    return figure(1, "refused", analysis)
