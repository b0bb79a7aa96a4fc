"""The cells into which a model's terms split some people.

A regression's sums can be taken apart into sums over each level of a category, each cell of an
interaction, the people who lack a number's commonest value, and those in whom two columns differ.
Each of these cells must be empty, or hold a floor's worth of people.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from fedspan.core.errors import listed
from fedspan.core.types import Array
from fedspan.disclosure import relations, singling
from fedspan.disclosure.floors import Count, Pooled

#: The numbers in which a yes or no is usually coded. A site cannot tell from its own rows whether
#: a column has other values elsewhere, so it counts these in every column of numbers.
CODES = (0, 1, 2)
#: Pairs of columns are compared up to this many levels in all.
MAX_PAIRED_LEVELS = 64
_NOBODY = np.empty(0, np.intp)


@dataclass(frozen=True, eq=False)
class Variable:
    """One value for each of a site's rows: a number, or a code into `levels`. NaN is missing."""

    name: str
    values: Array
    #: Spelled as every site would spell them.
    levels: Sequence[str] | None = None

    @property
    def key(self) -> str:
        return self.name.casefold()

    def split(self, rows: Array) -> Iterator[tuple[str, Array]]:
        """These rows by level or, for a number, those that hold each of the `CODES`."""
        values, labels = self.values[rows], self.levels or list(map(str, CODES))
        for code, label in enumerate(labels):
            if len(own := rows[values == code]):
                yield label, own

    def is_discrete(self, rows: Array) -> bool:
        """Whether it is a category or, for all that these rows show, a coded yes or no."""
        values = self.values[rows]
        values = values[~np.isnan(values)]
        return self.levels is not None or any(np.isin(values, c).all() for c in ((0, 1), (1, 2)))


#: The variables whose product is a term of a model, with the categories first.
Term = tuple[Variable, ...]


@dataclass(frozen=True, eq=False)
class Cell:
    """A count, and the rows that it leaves exposed unless other sites make up for it.

    A cell with no such row is counted only for the sake of other sites.
    """

    count: Count
    exposed: Array
    #: A count that would hide those rows just as well.
    otherwise: Count | None = None

    @property
    def counts(self) -> list[Count]:
        return [self.count] if self.otherwise is None else [self.count, self.otherwise]

    @property
    def at_fault(self) -> Count:
        """The count to name in a message."""
        return self.otherwise if self.otherwise and not self.count.people else self.count

    def is_hidden(self, pooled: Pooled) -> bool:
        return not len(self.exposed) or any(map(pooled.hides, self.counts))


@dataclass(frozen=True, eq=False)
class Cells:
    """Counts the cells among some rows, which are given by their positions.

    Args:
        name: Says which rows they are, in words that are the same at every site.
        people: A number for each row's person. Without it, each row is a person.
        pooled: Whether other sites' people are in the same sums.
    """

    name: tuple[str, ...]
    floor: int
    people: Array | None = None
    pooled: bool = False

    def within(self, *name: str) -> "Cells":
        return replace(self, name=(*self.name, *name))

    def cell(self, kind: str, rows: Array, column: str = "", level: str = "") -> Cell:
        people, unit = len(rows), "rows"
        if self.people is not None:
            people, unit = int(np.count_nonzero(np.bincount(self.people[rows]))), "people"
        count = Count(kind, people, self.floor, (*self.name, level), column, level, unit)
        return Cell(count, rows if count.is_small else _NOBODY)

    def of_term(self, term: Term, rows: Array) -> Iterator[Cell]:
        name = _name(term)
        for cell in self.within(name.casefold())._split(term, rows):
            count = replace(cell.count, column=name)
            if len(term) > 1:
                count = replace(count, kind="interaction", name=(*count.name, count.kind))
            otherwise = cell.otherwise and replace(cell.otherwise, column=name)
            if otherwise and len(term) > 1:
                otherwise = replace(otherwise, kind="interaction", name=(*otherwise.name, "value"))
            yield Cell(count, cell.exposed, otherwise)

    def _split(self, term: Term, rows: Array) -> Iterator[Cell]:
        first, rest = term[0], term[1:]
        rows = rows[~np.isnan(first.values[rows])]
        if first.levels is not None:
            for level, own in first.split(rows):
                if rest:
                    yield from self.within(level)._split(rest, own)
                else:
                    yield self.cell("level", own, level=level)
        elif not rest:
            yield from self.of_numbers(first.values[rows], rows)
        else:
            is_discrete = first.is_discrete(rows)
            for code, own in first.split(rows):
                cells = self.within(code)._split(rest, own)
                yield from cells if is_discrete else (Cell(c.count, _NOBODY) for c in cells)
            product = Variable("", first.values * rest[0].values)
            yield from self.within("product")._split((product, *rest[1:]), rows)

    def of_numbers(
        self, values: Array, rows: Array, column: str = "", is_odd: Array | None = None
    ) -> Iterator[Cell]:
        """The sums over a number, less any constant, leave out the rows that hold that constant.

        So a row is hidden if enough people lack the commonest value, or share the row's own.
        """
        if not len(rows):
            return
        if is_odd is None:
            is_odd = singling.odd_cells(values[:, None])[:, 0]
        odd, usual = self.cell("odd", rows[is_odd], column), values[is_odd.argmin()]
        yield Cell(odd.count, _NOBODY)
        values = np.where(is_odd, values, usual)
        varies = odd.count.people >= self.floor
        for value in np.unique([usual, *CODES, *(() if varies else values[is_odd])]).tolist():
            alike = self.cell("value", rows[values == value], column, f"{value + 0.0:.9g}")
            # Any other count under a value's name could be matched against guesses of that value.
            if alike.count.people >= (1 if value in CODES else self.floor):
                yield Cell(alike.count, _NOBODY)
            if not varies and len(alike.exposed):
                yield Cell(odd.count, alike.exposed, alike.count)

    def of_pairs(self, terms: Sequence[Term], rows: Array) -> Iterator[Cell]:
        """For each two levels of different columns, the rows that have one but not the other."""
        variables = sorted((term[0] for term in terms if len(term) == 1), key=lambda v: v.key)
        levels = [(v, level, own) for v in variables for level, own in v.split(rows)]
        if len(levels) > MAX_PAIRED_LEVELS:
            return
        marks = np.zeros((len(levels), len(rows)), bool)
        for mark, (_, _, own) in zip(marks, levels, strict=True):
            mark[np.searchsorted(rows, own)] = True
        is_discrete = {variable: variable.is_discrete(rows) for variable in variables}
        for i, j in combinations(range(len(levels)), 2):
            (first, one, _), (second, other, _) = levels[i], levels[j]
            if first is not second:
                named = self.within(first.key, one, second.key, other)
                names = f"columns {first.name!r} and {second.name!r}"
                cell = named.cell("pair", rows[marks[i] != marks[j]], names)
                # Two rare levels differ in few rows here, but that is for their own cells to say.
                are_alike = (
                    is_discrete[first] and is_discrete[second] and (marks[i] & marks[j]).any()
                )
                yield cell if are_alike else Cell(cell.count, _NOBODY)

    def of_combinations(
        self, terms: Sequence[Term], rows: Array, known: Sequence[Cell]
    ) -> Iterator[Cell]:
        """The few rows that a combination of the terms singles out, unless they are `known` cells.

        A site in which all the columns vary freely, and single out no row, hides any other site's.
        """
        columns = _design(terms, rows := self._one_each(rows))
        if len(columns) < 2 or not singling.is_searchable(len(rows), len(columns)):
            return
        design, names = np.column_stack(list(columns.values())), list(columns)
        named = self.within(*(" ".join(name) for name in names))
        if singling.hides_every_row(design, self.floor):
            yield Cell(named.cell("combination", rows).count, _NOBODY)
            return
        cells = [own for cell in known if len(own := np.intersect1d(cell.exposed, rows))]

        def is_known(few: Array) -> bool:
            within = [own for own in cells if np.isin(own, rows[few]).all()]
            return bool(np.isin(rows[few], np.concatenate([_NOBODY, *within])).all())

        found, rows_a_column = None, len(rows) / len(names) if self.pooled else np.inf
        if rows_a_column >= singling.ROWS_FOR_ONE:
            lone = (row for row in singling.alone(design)[:, None] if not is_known(row))
            if (row := next(lone, None)) is not None:
                found = row, np.flatnonzero(singling.combination(design, row))
        if found is None and rows_a_column >= singling.ROWS_FOR_A_FEW:
            found = singling.singled_out_besides(design, is_known, self.floor)
        if found is not None:
            few, involved = found
            cell = named.cell(
                "combination", rows[few], _listed(terms, (names[j][0] for j in involved))
            )
            # Its own rows are no evidence that the combination has enough people.
            yield Cell(replace(cell.count, people=0), cell.exposed)

    def can_search(self, terms: Sequence[Term], rows: Array) -> bool:
        """Whether these rows alone can settle that `of_combinations` has missed nobody."""
        columns = _design(terms, rows := self._one_each(rows))
        if len(rows) >= max(2 * self.floor, singling.ROWS_FOR_A_FEW * len(columns)):
            return True
        if len(rows) < 2 * self.floor or not singling.is_searchable(len(rows), len(columns)):
            return False
        return singling.singled_out(np.column_stack(list(columns.values())), self.floor) is None

    def relations(self, terms: Sequence[Term], rows: Array) -> Iterator[Count]:
        """The entries that tell the other sites which relations hold among these rows."""
        return relations.stated(self.name, _design(terms, self._one_each(rows)), self.floor)

    def of_relations(self, terms: Sequence[Term], rows: Array, pooled: Pooled) -> Iterator[Cell]:
        """For each relation that some site has stated, the rows that break it."""
        numbers = relations.numbers(self.name, pooled)
        columns = _design(terms, rows, every_level=True) if numbers else {}
        for number in numbers:
            is_broken, names = relations.broken(self.name, number, columns, pooled)
            own = rows[np.broadcast_to(is_broken, len(rows))]
            yield self.within(str(number)).cell("combination", own, _listed(terms, names))

    def _one_each(self, rows: Array) -> Array:
        """Each person's first row."""
        if self.people is None:
            return rows
        return np.asarray(rows[np.sort(np.unique(self.people[rows], return_index=True)[1])])


def _name(term: Term) -> str:
    return ":".join(variable.name for variable in term)


def _listed(terms: Sequence[Term], folded: Iterable[str]) -> str:
    written = {_name(term).casefold(): _name(term) for term in terms}
    return listed([written[name] for name in dict.fromkeys(folded)])


def _design(terms: Sequence[Term], rows: Array, every_level: bool = False) -> relations.Columns:
    """The terms' columns, each named by its term and levels. As a rule, a first level has none."""
    found: dict[tuple[str, ...], Array] = {}
    for term in terms:
        columns: relations.Columns = {(_name(term).casefold(),): np.ones(len(rows))}
        for variable in term:
            values = variable.values[rows]
            parts = {"": values}
            if variable.levels is not None:
                held = np.unique(values[~np.isnan(values)]).astype(int)[0 if every_level else 1 :]
                parts = {variable.levels[code]: 1.0 * (values == code) for code in held}
            columns = {(*own, n): x * y for own, x in columns.items() for n, y in parts.items()}
        found |= columns
    return {name: x for name, x in sorted(found.items()) if np.isfinite(x).all()}
