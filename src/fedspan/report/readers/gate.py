"""What a result asks before it shows a figure."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from fedspan.data import cells
from fedspan.data.codebook.model import Codebook
from fedspan.report.blocks import Hidden
from fedspan.report.readers.decision import Decision, Question
from fedspan.report.readers.people import Cell, People, Values, described, is_impossible

Described = Mapping[str, Values]


@dataclass
class Hearing:
    """One pass over all of a plan's results. Until there is a decision, all is shown."""

    floor: int
    decision: Decision | None = None
    #: By column, the labels that the plan's results named in earlier passes.
    levels: dict[str, set[str]] = field(default_factory=dict)
    #: Whether an earlier pass withheld a figure, and whether this one has.
    rounds: bool = False
    withheld: bool = False
    questions: list[Question] = field(default_factory=list)
    totals: list[list[Question]] = field(default_factory=list)
    rested_on: list[Question] = field(default_factory=list)


@dataclass(frozen=True)
class Gate:
    """The gate, as one analysis's result sees it in its `published(gate)`.

    People are described within the analysis's own, as `{column: label}`. In place of a label
    there may be `Cell.MISSING`, `Cell.KNOWN` or `Other(labels)`, and `SITE` in place of a column.
    A result is heard several times, and must ask the same questions whatever the answers.
    """

    hearing: Hearing
    population: People = ()
    codebook: Codebook = field(default_factory=lambda: Codebook({}))

    @property
    def floor(self) -> int:
        return self.hearing.floor

    def count(
        self,
        who: Described,
        people: int,
        share_of: str | None = None,
        among: int = 0,
        worth: float = 1,
    ) -> int:
        """A count that is printed, or that a figure gives away; or a `Hidden` in its place.

        Args:
            share_of, among: The column whose level it counts, and the people who have any level
                of it. A count of 0 is then hidden too.
            worth: How many figures are lost with it. Of counts that would do, the gate hides
                those of least worth.
        """
        question = self._question(who, people, share_of, among, worth=worth)
        self.hearing.questions.append(question)
        decision = self.hearing.decision
        if decision is None or (key := decision.key(question)) not in decision.counts:
            return people
        self.withhold()
        is_marked = people < self.floor and key not in decision.unmarked
        return cast(int, Hidden(0 if share_of else 1, self.floor - 1) if is_marked else Hidden())

    def hides(
        self, who: Described, people: int, share_of: str | None = None, among: int = 0
    ) -> bool:
        """Whether a count is small, or hidden elsewhere, for a figure that only rests on it."""
        self.hearing.rested_on.append(question := self._question(who, people, share_of, among))
        decision = self.hearing.decision
        return decision is not None and self.withhold(
            decision.is_small(question) or decision.is_among(question, decision.counts)
        )

    def hides_mean(
        self, who: Described, people: int, column: str, dominated: bool | None = None
    ) -> bool:
        """Whether these people's mean of a column is hidden. `people` are those with a value.

        A result that prints the mean says whether a few people have `dominated` it, and shows
        any median and quartiles from 2 and 4 times the floor.
        """
        question = self._question({**who, column: Cell.KNOWN}, people)
        if dominated is None:
            self.hearing.rested_on.append(question)
        else:
            own = replace(
                question, steps=(1, 2, 4), mean_of=cells.fold(column), dominated=dominated
            )
            self.hearing.questions.append(own)
        decision = self.hearing.decision
        return decision is not None and self.withhold(
            decision.is_small(question)
            or decision.is_among(question, decision.means[cells.fold(column)])
        )

    def adds_up(
        self, who: Described, whole: tuple[People, int], parts: Sequence[tuple[People, int]]
    ) -> None:
        """Say that some populations make up another, where their descriptions do not show it."""
        total = [Question(each, described(who), people) for each, people in (whole, *parts)]
        self.hearing.questions += total
        self.hearing.totals.append(total)

    def fixes(self, people: int) -> None:
        """Say how many people the analysis has, which every page of it shows."""
        self.count({}, people, worth=math.inf)

    def withhold(self, whether: bool = True) -> bool:
        """Say that a figure is withheld by a rule of the result's own. Returns `whether`."""
        self.hearing.withheld |= whether
        return whether

    def rules_out(self, who: Described) -> bool:
        """Whether the analysis's own definition leaves no such people."""
        self.hearing.rested_on.append(question := self._question(who, 0))
        decision = self.hearing.decision
        return decision is not None and is_impossible(decision.key(question)[0])

    def levels(self, column: str) -> set[str]:
        """The labels of a column that any analysis of the plan names."""
        return self.hearing.levels.get(cells.fold(column), set())

    def _question(
        self,
        who: Described,
        people: int,
        share_of: str | None = None,
        among: int = 0,
        worth: float = 0,
    ) -> Question:
        share = None if share_of is None else (cells.fold(share_of), int(among))
        return Question(self.population, described(who), int(people), worth, share)
