"""Hiding the people of a site that has left a study.

The earlier totals less the new ones are that site's own sums, and it is not there to test them. So
in every run the sites count how many of them rely on the others to hide a few people in a column.
If that count falls when a site leaves, the others keep enough of their own out of the new analyses.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from fedspan.core.types import Array
from fedspan.disclosure.cells import Cell
from fedspan.disclosure.earlier import EarlierRun
from fedspan.disclosure.floors import Count, Pooled, figure, table_of
from fedspan.disclosure.footprints import Footprint, Part, parts_of
from fedspan.disclosure.screening import Finding, Screening

DEPARTURE = "departure"
#: The kinds of count that are about some columns, and not about a whole part.
_OF_COLUMNS = ("level", "value", "odd", "interaction", "pair")


class RelyingScreening(Screening):
    """A screening whose table also says where this site `relies` on the others."""

    relies: frozenset[Count] = frozenset()

    def take(self, pooled: Pooled) -> None:
        super().take(pooled)
        self.relies |= {
            _relies(part, cell.count.column if cell.count.kind in _OF_COLUMNS else "")
            for part in self._parts
            for cell in self._cells(part)
            if part.pooled and len(cell.exposed) and cell.count.kind != "label"
        }
        self.table |= table_of(self.relies)


class Departures:
    """What a site must keep out of its new analyses for the sake of the sites that have left.

    Args:
        cells: Counts a part's cells among some of its rows.

    Attributes:
        table: Says again where this site relied on the others.
        are_known: Whether it has learnt where the sites that have left did.
    """

    def __init__(
        self, runs: Sequence[EarlierRun], cells: Callable[[Part, Array], list[Cell]]
    ) -> None:
        self._runs, self._cells = runs, cells
        self.table = table_of(_still(run, key) for run in runs for key in run.relied)
        self.are_known = not any(run.pooled for run in runs)
        self._again: Pooled | None = None
        self._needs: dict[Footprint, list[tuple[Part, list[Count]]]] = {}

    def learn(self, again: Pooled) -> None:
        """Take the sum of all sites' `table`. Without it, any other site may be one that left."""
        if not self.are_known:
            self._again, self.are_known = again or Pooled(self.table), True

    def uncovered(self, new: Sequence[Footprint], left_out: Array) -> Iterator[Finding]:
        """The cells of which a new analysis still uses too many of this site's people."""
        if self._again is None:
            return
        for each in new:
            if each not in self._needs:
                self._needs[each] = list(self._at_risk(each, self._again))
            for part, counts in self._needs[each]:
                is_used = (each.used & ~left_out)[part.rows]
                cells = self._cells(part, part.rows[~is_used])
                kept_out = {cell.count.key: cell.count.people for cell in cells}
                short = (c for c in counts if kept_out.get(c.key, 0) < min(c.floor, c.people))
                if count := next(short, None):
                    found = Part(part.name, DEPARTURE, [each], part.rows, [], pooled=False)
                    yield found, Cell(count, part.rows[is_used])

    def _at_risk(self, new: Footprint, again: Pooled) -> Iterator[tuple[Part, list[Count]]]:
        """The earlier parts that this analysis can be subtracted from, with the cells to cover."""
        columns = {*new.filled, *(v.key for term in new.terms.values() for v in term)}
        for number, run in enumerate(self._runs):
            before = [each for earlier in self._runs[:number] for each in earlier.renamed]
            pooled = Pooled(run.pooled)
            for part in parts_of([*before, *run.footprints]) if pooled else ():
                shared = columns.intersection(*(each.filled for each in part.footprints))
                if part.kind == "plan" or not (shared and len(part.rows)):
                    continue
                if part.kind == "filled" and part.causes[0] not in shared:
                    continue
                terms = [term for term in part.terms if all(v.key in columns for v in term)]
                part = replace(part, terms=terms)
                counts = [
                    count
                    for count in self._counts(part)
                    if any(
                        pooled.total(sign) > again.total(_still(run, sign.key))
                        for sign in (_relies(part, ""), _relies(part, count.column))
                    )
                ]
                if counts:
                    yield part, counts

    def _counts(self, part: Part) -> Iterator[Count]:
        """Its counts that sums can be taken apart by, unlike those of a measurement's values."""
        discrete = {term[0].name for term in part.terms if term[0].is_discrete(part.rows)}
        for count in (cell.count for cell in self._cells(part, part.rows)):
            if count.kind != "label" and (count.kind != "value" or count.column in discrete):
                yield count


def _relies(part: Part, column: str) -> Count:
    """Says that the site has few people at some level of a column, or in the whole part."""
    return figure(1, "relies", *part.name[:3], column.casefold())


def _still(run: EarlierRun, key: int) -> Count:
    """Says that a site which had that entry in an earlier run is still there."""
    return figure(1, "still", run.name, str(key))
