"""What the coordinator, the other sites and the public learn from a plan, in a steward's words."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from fedspan.core.errors import listed
from fedspan.core.release import GROUPS, PerSite, per_site
from fedspan.core.sitedata import SiteData, take
from fedspan.estimators.registry import is_network
from fedspan.study.plan import MAX_CHECKING_SITES, Plan
from fedspan.study.review import Review

Reviews = Mapping[str, Review]


@dataclass(frozen=True)
class Audiences:
    """What a plan tells of the site that has these `reviews`.

    Args:
        others: The study's other sites.
        floor: The site's floor on counts. Reports keep to the highest of any site.
    """

    plan: Plan
    others: Sequence[str]
    floor: int
    reviews: Reviews

    def sentences(self) -> dict[str, str]:
        return {
            "coordinator": self._coordinator(),
            "sites": self._sites(),
            "public": self._public(),
        }

    def promises(self) -> list[str]:
        texts = grouped(self.reviews, _promised)
        return [f"Differential privacy ({names}): {text}." for text, names in texts.items()]

    def checks(self) -> list[str]:
        """Where this site checks the coordinator, and where it has to trust it."""
        trusted = grouped(self.reviews, self._why_trusted)
        found = [
            f"The coordinator is trusted ({names}): {why}. One that alters fedspan could get round "
            "the floors, or send false results."
            for why, names in trusted.items()
        ]
        if not any(map(self.plan.is_checked, self.plan.analyses)):
            return found
        text = "This site repeats the coordinator's computation"
        text += (
            f"{' for the other analyses' if trusted else ''}, and refuses any request or result "
        )
        text += "that does not follow from the plan and the totals."
        if self.plan.per_site:
            text += " It cannot check what the results say under a site's name."
        return [*found, text]

    def exceptions(self) -> list[str]:
        """Each way in which the plan gives away more than totals over all sites."""
        found = []
        if plain := self.plan.sums()["plain"]:
            found.append(
                f"Not secure ({', '.join(plain)}): the plan opts out of secure sums, so the "
                "coordinator sees this site's own sums, under its name."
            )
        elif not self.plan.secure and len(self.others) > 1:
            found.append("Not secure: the plan opts out of secure sums for every analysis.")
        for label, texts_of in (("By site", self._by_site), ("No floor covers this", _uncovered)):
            texts = grouped(self.reviews, texts_of)
            found += [f"{label} ({names}): {text}." for text, names in texts.items()]
        return found

    @property
    def _has_plain_sums(self) -> bool:
        return not all(map(self.plan.is_secure, self.plan.analyses))

    def _coordinator(self) -> str:
        if not any(map(self.plan.is_secure, self.plan.analyses)):
            return (
                "The coordinator will learn this site's own sums and counts, under its name, and "
                "from them its means and its own fit."
            )
        but = ", except as below" if self.exceptions() else ""
        return (
            f"The coordinator will learn sums and counts from all {len(self.others) + 1:,} sites "
            f"together, but not this site's share{but}."
        )

    def _sites(self) -> str:
        if not self.others:
            return "There is no other site, so the results are this site's own."
        if len(self.others) == 1:
            return (
                f"The other site, {self.others[0]}, will learn this site's own totals, such as its "
                "counts and means: with two sites, each can subtract its own from the results."
            )
        some = "the same" if any(map(self.plan.is_checked, self.plan.analyses)) else "some"
        text = f"The other sites will learn the results, and {some} totals over all sites"
        tells_rows = self._has_plain_sums or "rows" in self.plan.per_site
        return f"{text}, and may see this site's number of rows." if tells_rows else f"{text}."

    def _public(self) -> str:
        text = "The public will learn the results that are published"
        if self._has_plain_sums or any(grouped(self.reviews, self._by_site)):
            text += ", which may include this site's own"
        if self.floor == 1:
            return f"{text}, and this site asks that no count be hidden."
        return f"{text}; the reports hide counts under {self.floor:,}."

    def _why_trusted(self, review: Review) -> Iterator[str]:
        if not self.plan.is_secure(review.analysis):
            yield "with plain sums, the sites could not check it without seeing each other's"
        elif review.analysis.former_defaults:
            yield "the invitation is of an earlier release, and has no keys with which to check it"
        elif not self.plan.checked:
            yield f"the replies of over {MAX_CHECKING_SITES} sites are too many to pass on"
        elif ":" in review.analysis.model and self.plan.per_site:
            yield "another package's model may rest on values by site, which this site never sees"
        elif not self.plan.is_checked(review.analysis):
            yield "the model's replies are too large to pass on to every site"

    def _by_site(self, review: Review) -> Iterator[str]:
        """What a secure analysis tells of single sites."""
        if review.scope is None or not self.plan.is_secure(review.analysis):
            return
        declared = (per_site(step.sends) for step in review.scope.steps.values())
        for release in [PerSite(group="rows"), *(found[1] for found in declared if found)]:
            if release.group in self.plan.per_site:
                yield (
                    "a site that passes the floors by itself sends, under its name, "
                    f"{release.about or GROUPS[release.group]}"
                )
        if review.scope.by_site or review.analysis.settings.get("by_site"):
            yield (
                "the totals may be solved for each site's size, means or estimates, without its "
                "name; among few sites that is easily guessed"
            )
        has_rows = (each.data is not None and each.data.names for each in self.reviews.values())
        if review.data is not None and not review.data.names and any(has_rows):
            yield (
                "this site has no row for it, so if the other sites have the same rows in it as in "
                "another analysis, the difference of the two is this site's own sums"
            )
        if review.data is not None and (constant := _constant_columns(review.data, self.floor)):
            yield (
                f"{listed(constant)} does not vary at this site, so if no other site has its "
                "value, sums that involve it can show this site's own"
            )


def grouped(reviews: Reviews, texts_of: Callable[[Review], Iterable[str]]) -> dict[str, str]:
    """Each text once, with the names of the analyses that have it."""
    names: dict[str, list[str]] = {}
    for name, review in reviews.items():
        for text in dict.fromkeys(texts_of(review)):
            names.setdefault(text, []).append(name)
    return {
        text: "every analysis" if len(own) == len(reviews) > 1 else ", ".join(own)
        for text, own in names.items()
    }


def _constant_columns(data: SiteData, floor: int) -> list[str]:
    """The columns that may stand for the site, as a clinic's name does. Floors cover fewer rows."""
    held = (own for own in data.columns.values() if isinstance(own, pd.DataFrame | pd.Series))
    return [
        str(name)
        for own in held
        for name, column in pd.DataFrame(take(own, data.order)).items()
        if column.nunique() == 1 and column.count() >= floor
    ]


def _uncovered(review: Review) -> Iterator[str]:
    yield from review.cautions
    if is_network(review.analysis.model) and not (review.scope and review.scope.budget):
        yield "with epsilon = inf, a network's weights can give away rows that it was trained on"


def _promised(review: Review) -> Iterator[str]:
    if review.scope and (budget := review.scope.budget):
        yield (
            f"epsilon = {budget.epsilon:g} and delta = {budget.delta:g} for each {budget.unit}, "
            f"over {budget.rounds:,} rounds. Noise takes the place of the floors on its columns, "
            "and does not hide the number of rows, or what another analysis tells"
        )
