"""What a site puts into the table of pooled counts.

That table is a total too. If it had a site's counts by level both with and without one person, or
those of a site of one, it would show that person's levels. So a site first counts only the people
whom it would keep by itself, and it changes a count only where some site's people depend on that.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from fedspan.disclosure.floors import Count, Pooled, figure, table_of

#: The most by which one of a site's reported counts is too high.
_EXCESS = figure(0, "excess")


@dataclass(frozen=True)
class Reported:
    """A site's counts as the other sites have them, by their keys."""

    counts: dict[int, Count]
    floor: Count
    excess: int = 0

    @classmethod
    def at_first(cls, counts: Iterable[Count], floor: int) -> "Reported":
        return cls({count.key: count for count in counts}, figure(floor, "floor"))

    def table(self, others: Iterable[Count]) -> dict[int, int]:
        """The site's term of the pooled counts, with these others that count no people."""
        counts = (*self.counts.values(), *others, self.floor, replace(_EXCESS, people=self.excess))
        return table_of(count for count in counts if count.people)

    def revised(self, true: Iterable[Count], pooled: Pooled) -> "Reported":
        """With those of the `true` counts that the other sites need, given the last table."""
        now = {key: replace(count, people=0) for key, count in self.counts.items()}
        now |= {count.key: count for count in true}
        counts, excess = dict(self.counts), self.excess
        floors_differ = len(pooled.sizes(self.floor)) > 1
        for key, count in now.items():
            before = counts.get(key, replace(count, people=0))
            # Two sites that reach the floor hide all others, and each other.
            matters = pooled.large_sites(count) < 2
            is_close = pooled.spare(count) < max(count.floor, pooled.total(_EXCESS))
            if floors_differ or (count.blurred > before.blurred and matters and is_close):
                counts[key] = count
            elif count.blurred < min(before.blurred, count.floor) and pooled.hides(count):
                if not before.is_small or (matters and is_close):
                    counts[key] = count
                elif matters:
                    excess = max(excess, before.people - count.people)
        return replace(self, counts=counts, excess=excess)

    def takes_back(self, earlier: "Reported") -> bool:
        """Whether another site's people may have been hidden by some who are now left out."""
        fallen = (self.counts[key].blurred < own.blurred for key, own in earlier.counts.items())
        return self.excess > earlier.excess or any(fallen)
