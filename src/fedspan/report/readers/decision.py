"""From all that a plan's results asked of the gate to what they may show."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from fedspan.report.readers.people import (
    MISSING_BIT,
    SITE,
    Box,
    Domains,
    People,
    is_impossible,
    is_of_files,
    is_within,
)
from fedspan.report.readers.regrouped import Regrouped
from fedspan.report.readers.sums import Count, Sums
from fedspan.report.readers.suppression import Leeway, Suppression

#: A site's own figures are hidden before any that is of all sites.
_POOLED_WORTH = 100
Key = tuple[Box, int]


@dataclass(frozen=True)
class Question:
    """A count that a result shows or rests on. The last fields are those of a `Count`."""

    #: The analysis's people, and which of them are counted.
    population: People
    cell: People
    people: int
    worth: float = 0.0
    among: tuple[str, int] | None = None
    steps: tuple[int, ...] = ()
    #: The column of which the result shows these people's mean, and whether a few dominate it.
    mean_of: str | None = None
    dominated: bool = False

    @property
    def is_by_site(self) -> bool:
        return any(column == SITE for column, _ in self.cell)


@dataclass(frozen=True)
class Precedent:
    """What the reports before an amendment did with each count, and with each mean."""

    #: Whether it was shown, by the people whom it is of and the column of a mean.
    was_shown: Mapping[tuple[People, int, str | None], bool] = field(default_factory=dict)


@dataclass
class Decision:
    """The counts and means that are hidden."""

    floor: int
    domains: Domains
    #: The hidden counts, and those of them whose mark must not say that they are small.
    counts: set[Key] = field(default_factory=set)
    unmarked: set[Key] = field(default_factory=set)
    means: dict[str, set[Key]] = field(default_factory=lambda: defaultdict(set))
    #: The counts, and the means by column, that readers have seen and so cannot be hidden.
    seen: set[tuple[Key, str | None]] = field(default_factory=set)

    def key(self, question: Question) -> Key:
        return self.domains.box(question.population + question.cell), question.people

    def precedent(self, questions: Sequence[Question]) -> Precedent:
        """What it does with these questions, for the decision after an amendment to keep to."""
        return Precedent(
            {
                (q.population + q.cell, q.people, q.mean_of): self.key(q) not in self._hidden(q)
                for q in questions
                if q.worth or q.mean_of
            }
        )

    def follow(self, precedent: Precedent, questions: Sequence[Question]) -> None:
        for q in questions:
            was_shown = precedent.was_shown.get((q.population + q.cell, q.people, q.mean_of))
            if was_shown is False:
                self._hidden(q).add(self.key(q))
            elif was_shown and not 0 < q.people < self.floor:  # A site may have raised the floor.
                self.seen.add((self.key(q), q.mean_of))

    def _hidden(self, question: Question) -> set[Key]:
        return self.counts if question.mean_of is None else self.means[question.mean_of]

    def is_small(self, question: Question) -> bool:
        box, people = self.key(question)
        is_share = question.among is not None and question.among[1] > 0 and not is_impossible(box)
        return people < self.floor and (people > 0 or is_share)

    def is_among(self, question: Question, hidden: Collection[Key]) -> bool:
        """Whether these people are those of a hidden count, however it describes them."""
        box, people = self.key(question)
        return any(n == people and is_within(box, other) for other, n in hidden)

    def settle(self, questions: Sequence[Question], totals: Sequence[Sequence[Question]]) -> None:
        """Hide what these questions need. Each of `totals` is a whole, and then all its parts."""
        sums = self._sums(questions, totals)
        self._hide_counts(sums)
        by_column = defaultdict(list)
        for question in questions:
            if question.mean_of is not None:
                by_column[question.mean_of].append(question)
        for column, own in by_column.items():
            self._hide_means(sums, column, own)

    def forget_empty_values(self, questions: Sequence[Question]) -> None:
        """Narrow the domains to the values that, as readers can tell, someone in the plan has."""
        whole = [self.key(question)[0] for question in questions if question.worth == math.inf]
        common = frozenset.intersection(*whole) if whole else frozenset()
        boxes = ((question, self.key(question)[0]) for question in questions)
        margins = [q for q, box in boxes if len(box - common) <= 1 and not is_of_files(box)]
        empty, secret = defaultdict[str, int](int), defaultdict[str, int](int)
        for count in self._sums(margins, []).counts:
            if not count.people and len(own := count.box - common) == 1:
                ((column, mask),) = own
                (secret if count.is_small(self.floor) else empty)[column] |= mask
        for column, mask in empty.items():
            self.domains.forget(column, mask & ~secret[column])

    def _sums(self, questions: Sequence[Question], totals: Sequence[Sequence[Question]]) -> Sums:
        sums, alike = Sums(self.domains, self.floor), defaultdict[object, dict[Count, None]](dict)
        for question in questions:
            box, people = self.key(question)
            if people or not is_impossible(box):
                count = sums.count_of(box, people)
                count.worth += question.worth * (1 if question.is_by_site else _POOLED_WORTH)
                count.worth += math.inf if ((box, people), None) in self.seen else 0
                count.steps += question.steps
                count.among.update(filter(None, [question.among]))
                alike[is_of_files(box), frozenset(question.cell)][count] = None
        for total in totals:
            whole, *parts = (sums.count_of(*self.key(question)) for question in total)
            if parts != [whole] and sum(part.people for part in parts) == whole.people:
                sums.add(whole, parts)
        sums.complete(map(list, alike.values()))
        return sums

    def _hide_counts(self, sums: Sums) -> None:
        # Printed counts come first, since what hides them mostly hides those that they imply.
        small = sorted(
            (c for c in sums.counts if c.is_small(self.floor)), key=lambda c: not c.worth
        )
        if not small:
            return
        costs = {count: count.worth * (1 + math.log1p(count.people)) for count in sums.counts}
        hidden = {c for c in costs if not c.worth or (c.box, c.people) in self.counts}
        hidden.update(count for count in small if count.worth < math.inf)
        table = Suppression(sums.sums, costs, hidden)
        if exposed := table.protect(small, {count: self._leeway(count) for count in costs}):
            # Twelve people in three cells marked "<5" are four in each.
            free = {c: (c.people > 0, c.people > 0 or c.is_small(self.floor)) for c in costs}
            lost = table.protect(exposed, free)
            self.unmarked |= {(c.box, c.people) for c in exposed if c not in lost}
        self.counts |= {(c.box, c.people) for c in table.hidden if c.worth}

    def _leeway(self, count: Count) -> Leeway:
        """Readers see from its mark whether a count is small, and may know that it is not 0."""
        steps = [self.floor * step for step in (*count.steps, *[1] * bool(count.worth))]
        can_fall = count.people not in (0, *steps) and not (count.worth and count.people == 1)
        is_known_zero = not count.people and not count.is_small(self.floor)
        return can_fall, count.people + 1 not in steps and not is_known_zero

    def _hide_means(self, sums: Sums, column: str, questions: Sequence[Question]) -> None:
        """Sums of values add up as the counts of those values do."""
        own = [(whole, parts) for whole, parts in sums.sums if _all_have(whole, column)]
        shown = {sums.count_of(*self.key(q)): q for q in questions}
        counts = dict.fromkeys([*shown, *(c for whole, parts in own for c in (whole, *parts))])
        dominated = {self.key(question) for question in questions if question.dominated}
        secrets = [c for c in counts if 0 < c.people < self.floor or (c.box, c.people) in dominated]
        if not secrets:
            return
        costs = {
            c: (1 + math.log1p(c.people)) * (1 if _is_by_site(c) else _POOLED_WORTH) for c in counts
        }
        costs |= {c: math.inf for c in counts if ((c.box, c.people), column) in self.seen}
        hidden = {c for c in counts if c not in shown or (c.box, c.people) in self.means[column]}
        table = Suppression(own, costs, hidden.union(secrets))
        table.protect(
            secrets,
            {count: (False, False) if not count.people else (True, True) for count in counts},
        )
        self.means[column] |= {(c.box, c.people) for c in table.hidden if c in shown}


def decide(
    questions: Sequence[Question],
    totals: Sequence[Sequence[Question]],
    rested_on: Sequence[Question],
    floor: int,
    labels: Mapping[str, Mapping[str, str]],
    derive: Mapping[str, str],
    precedent: Precedent,
) -> Decision:
    """What to hide. No figure gives the counts `rested_on` away, so they need no protection."""
    sets = [question.population + question.cell for question in (*questions, *rested_on)]
    regrouped = Regrouped(derive, sets, {question.mean_of for question in questions})
    decision = Decision(floor, Domains(sets, labels, regrouped))
    # Each site's copy has other figures by site, and must hide the same pooled ones.
    pooled = [question for question in questions if not question.is_by_site]
    decision.forget_empty_values(pooled)
    decision.follow(precedent, questions)
    decision.settle(pooled, [total for total in totals if not total[-1].is_by_site])
    if len(pooled) < len(questions):
        decision.settle(questions, totals)
    return decision


def _all_have(count: Count, column: str) -> bool:
    return not dict(count.box).get(column, MISSING_BIT) & MISSING_BIT


def _is_by_site(count: Count) -> bool:
    return SITE in dict(count.box)
