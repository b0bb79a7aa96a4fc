"""What a reader can add and subtract: the sums between a plan's counts, and the counts they imply.

Tables of all people and of women imply a table of everyone else, whose cells may be small though
none that is printed is. So wherever some counts are parts of another, what remains is a count too.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count

from fedspan.report.readers.people import (
    IN_FILES,
    SITE,
    Box,
    Domains,
    are_apart,
    is_of_files,
    is_within,
)

#: Remainders of remainders are followed through this many columns.
MAX_DEPTH = 5


@dataclass(eq=False)
class Count:
    """A number of people. Two counts of one box with different numbers are of nested sets."""

    box: Box
    people: int
    #: Whether its people are only some of the box's, so that it has no parts of its own.
    partial: bool = False
    #: What readers lose if it is hidden. 0 if no page shows it, and infinite if one must.
    worth: float = 0.0
    #: By column, the people of whom it is a share. A share of 0% tells on them all.
    among: dict[str, int] = field(default_factory=dict)
    #: Multiples of the floor of which readers learn whether it reaches them.
    steps: tuple[int, ...] = ()

    def is_small(self, floor: int) -> bool:
        return self.people < floor and (self.people > 0 or any(self.among.values()))


Sum = tuple[Count, tuple[Count, ...]]


class Sums:
    """Some counts, all that they imply, and the sums between them: each a whole and its parts."""

    def __init__(self, domains: Domains, floor: int) -> None:
        self._domains, self._floor = domains, floor
        self._named: dict[tuple[Box, int], Count] = {}
        self._found: dict[tuple[Count, frozenset[Count]], Count | None] = {}
        self.counts: list[Count] = []
        self.sums: list[Sum] = []

    def count_of(self, box: Box, people: int) -> Count:
        if (box, people) not in self._named:
            self._named[box, people] = self._new(box, people, partial=False)
        return self._named[box, people]

    def add(
        self, whole: Count, parts: Sequence[Count], rest: Box | None = None, is_open: bool = False
    ) -> Count | None:
        """Record a sum, and return what the parts leave of the whole.

        That is the box `rest`, if it is one. If the sum `is_open`, it is a count even if it is 0.
        """
        if (key := (whole, frozenset(parts))) in self._found:
            return self._found[key]
        left, remainder = whole.people - sum(part.people for part in parts), None
        if rest is not None:
            remainder = self.count_of(rest, left)
        elif left or is_open:
            remainder = self._new(whole.box, left)
        parts = [*parts, *filter(None, [remainder])]
        self._found[key] = self._found[whole, frozenset(parts)] = remainder
        self.sums.append((whole, tuple(parts)))
        return remainder

    def complete(self, alike: Iterable[Sequence[Count]]) -> None:
        """Find all the sums. Each of `alike` is one cell as several analyses count it."""
        for counts in alike:
            self._nest(counts)
        named = defaultdict(set)
        for column, mask in (pair for box, _ in self._named for pair in box):
            if mask.bit_count() > 1:
                named[column].add(mask)
        done: dict[tuple[str, Box], int] = {}
        for _ in range(MAX_DEPTH):
            self._link_joint_conditions()
            for (column, others), line in self._lines().items():
                if len(line) > done.get((column, others), 1):
                    done[column, others] = len(line)
                    self._divide(column, others, line, sorted(named[column]))
        self._link_files()
        self._join_small_parts()

    def _new(self, box: Box, people: int, partial: bool = True) -> Count:
        self.counts.append(Count(box, people, partial))
        return self.counts[-1]

    def _lines(self) -> dict[tuple[str, Box], list[tuple[int, Count]]]:
        """The counts that differ in one column alone, each with its mask of that column."""
        lines, by_box = defaultdict(list), defaultdict(list)
        for each in self._named.values():
            by_box[each.box].append(each)
            for column, mask in sorted(each.box):
                if column == SITE or not is_of_files(each.box):
                    lines[column, each.box - {(column, mask)}].append((mask, each))
        for (column, others), line in lines.items():
            line += [(self._domains.everyone(column), each) for each in by_box[others]]
            line.sort(key=lambda entry: (entry[0].bit_count(), entry[1].people))
        return lines

    def _divide(
        self, column: str, others: Box, line: list[tuple[int, Count]], unions: list[int]
    ) -> None:
        """Write each count of a line as a sum of smaller ones, and add up the named `unions`."""
        for (mask, whole), place in zip(line, count()):
            inside = [entry for entry in line[:place] if not entry[0] & ~mask]
            unused = [entry for entry in inside if entry[1].people <= whole.people]
            while unused:
                parts, left = self._tile(mask, whole.people, [unused[0], *inside])
                unused = [entry for entry in unused[1:] if entry[1] not in parts]
                rest = others | {(column, left)} if left else None
                if parts and (remainder := self.add(whole, parts, rest)):
                    _inherit_shares(remainder, whole, parts, column)
        for union in unions:
            parts, left = self._tile(union, float("inf"), line)
            if parts and not left and all(mask != union for mask, _ in line):
                people = sum(part.people for part in parts)
                self.add(self.count_of(others | {(column, union)}, people), parts)

    def _tile(
        self, mask: int, people: float, line: list[tuple[int, Count]]
    ) -> tuple[list[Count], int]:
        """Counts that lie side by side within a mask, and the part of it that they leave."""
        parts = []
        for own, each in line:
            if not own & ~mask and each.people <= people:
                parts.append(each)
                mask, people = mask & ~own, people - each.people
            elif not each.people and not each.is_small(self._floor):
                mask &= ~own
        return parts, mask

    def _nest(self, counts: Sequence[Count]) -> None:
        """The sums between analyses whose people differ in several columns at once."""
        for whole in counts:
            inside = [c for c in counts if c is not whole and is_within(c.box, whole.box)]
            for first in (c for c in inside if len(c.box - whole.box) > 1 or is_of_files(c.box)):
                parts: list[Count] = []
                for each in (first, *inside):
                    fits = each.people + sum(part.people for part in parts) <= whole.people
                    if fits and all(are_apart(each.box, part.box) for part in parts):
                        parts.append(each)
                        if remainder := self.add(whole, parts, is_open=True):
                            _inherit_shares(remainder, whole, parts, column=None)

    def _link_joint_conditions(self) -> None:
        """All people less those who meet `a or b` are a cell of the table of a by b."""
        for each in list(self._named.values()):
            for box in self._domains.by_own_columns(each.box):
                self.add(each, [self.count_of(box, each.people)])

    def _link_files(self) -> None:
        """Those left out for a reason may be nearly a table's group, or its missing values."""
        by_box = defaultdict(list)
        for each in self._named.values():
            by_box[each.box].append(each)
        for left_out in [each for each in self._named.values() if is_of_files(each.box)]:
            for each in by_box[frozenset(pair for pair in left_out.box if pair[0] != IN_FILES)]:
                smaller, larger = sorted((each, left_out), key=lambda count: count.people)
                if smaller.people:
                    self.add(larger, [smaller])

    def _join_small_parts(self) -> None:
        """The small parts of a sum may together still be too few."""
        for whole, parts in list(self.sums):
            small = [part for part in parts if 0 < part.people < self._floor]
            people = sum(part.people for part in small)
            if len(small) > 1 and people < min(self._floor, whole.people):
                zeros = [part for part in parts if not part.people]
                self.add(self._new(whole.box, people), small + zeros)


def _inherit_shares(
    remainder: Count, whole: Count, parts: Sequence[Count], column: str | None
) -> None:
    """Smokers less the women who smoke are a share of all people less the women."""
    for trait, people in whole.among.items():
        groups = [part.among.get(trait) for part in parts if part.people or part.among]
        if trait != column and None not in groups:
            remainder.among.setdefault(trait, max(0, people - sum(filter(None, groups))))
