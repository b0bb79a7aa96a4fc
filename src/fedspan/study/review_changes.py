"""What a review says of a study that the site has answered in before."""

from collections.abc import Iterator

from fedspan.core.errors import listed
from fedspan.report.blocks import counted
from fedspan.study.amending import identity
from fedspan.study.analysis import differences
from fedspan.study.answers import Answer
from fedspan.study.participant import Participant


def changes(site: Participant) -> dict[str, list[str]]:
    """The analyses by what has become of them; nothing if the site has answered none."""
    if not (answers := answers_of(site)):
        return {}
    asked, rows = {name: found.analysis for name, found in site.reviews.items()}, site.rows
    identities = {each.name: identity(site.plan, each) for each in site.plan.analyses}
    known = {answer.identity for _, answer in answers}
    again = [name for name in asked if identities[name] in known]
    latest = dict(answers)
    changed = {
        name: differences(latest[name].entry, analysis) or ["secure"]
        for name, analysis in asked.items()
        if name in latest and name not in again
    }
    removed = (name for name, own in latest.items() if own.identity not in identities.values())
    found = {
        "new": [name for name in asked if name not in again and name not in changed],
        "changed": [f"{name} (in {listed(keys)})" for name, keys in changed.items()],
        "asked again": again,
        "kept": [name for name in identities if name in rows.kept],
        "removed": [name for name in removed if name not in identities],
    }
    return {how: names for how, names in found.items() if names}


def answers_of(site: Participant) -> list[tuple[str, Answer]]:
    return [pair for run in site.given.runs for pair in run.analyses.items()]


def changes_in_words(site: Participant) -> Iterator[str]:
    found = changes(site)
    yield from (f"{how.capitalize()}: {', '.join(names)}." for how, names in found.items())
    if "kept" in found:
        yield "What is kept is not asked for again, unless another site has corrected its file."
    if found and site.reviews:
        yield "The rest of this review is of what is asked for, beside all that was answered."


def subtractions(site: Participant) -> Iterator[str]:
    """What the earlier totals and the new ones reveal together."""
    if not site.reviews:
        return
    answers, late = answers_of(site), site.invitation.late
    if correction := site.rows.correction:
        changed = [f"{column!r} in {counted(n, 'row')}" for column, n in correction.changed.items()]
        details = [f"it has changed {', '.join(changed)}"] if changed else []
        details += [f"it has lost {counted(correction.gone, 'row')}"] * bool(correction.gone)
        details += [f"it has {correction.new:,} more that are used"] * bool(correction.new)
        yield (
            f"The file is now version {site.answers.version(site.given.file)} of this site's data"
            f"{': ' if details else ''}{'; '.join(details)}."
        )
        if details:
            yield (
                "The earlier totals less the new ones are sums over those people, and the parties "
                "know that they are this site's. If they are under the floors, the site leaves "
                "more people out at random to hide them, or else refuses, and the earlier result "
                "stands. To avoid both, restore the file until it has more corrections."
            )
    if site.name in late:
        yield (
            "This site joins late, so the parties do learn its share: it is the new totals less "
            "the earlier ones. Its own people must therefore reach the floors."
        )
    if others := [name for name in late if name != site.name]:
        yield f"Joining late: {', '.join(others)}. The parties can work out such a site's own sums."
    if gone := site.departed:
        yield (
            f"No longer in the study: {', '.join(gone)}. The parties can work out such a site's "
            "own sums. Where it had few people, the others leave some of theirs out at random to "
            "hide them, or else refuse."
        )
    is_private = any(found.scope and found.scope.budget for found in site.reviews.values())
    if is_private and any("epsilon" in own.entry["settings"] for _, own in answers):
        yield "This site has trained a network before. The ε of each training adds to the others."
    if not site.answers.runs and site.has_answered_elsewhere:
        yield (
            "This site has answered for another coordinator, or with an earlier release. This plan "
            "is not tested against those totals."
        )
