"""The review of a plan, as a site's steward reads it."""

import json
from collections.abc import Iterator, Sequence
from datetime import date

import pandas as pd

from fedspan.core.engine import Census
from fedspan.core.messages import StepInfo
from fedspan.core.release import Counts, PerSite
from fedspan.core.sitedata import SiteData
from fedspan.core.types import Json
from fedspan.data.accounting import SINGLED_OUT
from fedspan.data.sites import Sites
from fedspan.disclosure.screening import SCREENING_ABOUT
from fedspan.estimators.registry import MODELS
from fedspan.report.blocks import Block, Page, Section, Table, counted
from fedspan.report.codebook import codebook_blocks
from fedspan.study.audiences import Audiences, Reviews, grouped
from fedspan.study.hand_overs import Span, usual_hand_overs
from fedspan.study.joining import Invited
from fedspan.study.pages import as_text, sends_in_words
from fedspan.study.review import Review
from fedspan.study.review_changes import answers_of, changes, changes_in_words, subtractions

#: The appendix has all that the other sites' counts must settle.
MAX_DOUBTS = 3
#: What leaves before any step of a model, declared as a step would be.
_CENSUS_COUNTS = dict.fromkeys(("rows", "dropped", "filter", "cells"), Counts())
_SECURE_START = (
    StepInfo("screening", SCREENING_ABOUT, {"people": Counts()}),
    StepInfo("census", Census.about, _CENSUS_COUNTS | {"its rows": PerSite(group="rows")}),
)
_PLAIN_CENSUS = StepInfo("census", Census.about, {"rows, dropped, filter, a digest": PerSite()})
_LIMITS = (
    "Exact sums cannot hide everything. The parties see small counts of people, and the size of an "
    "outlier. All the other sites together, or a second study on nearly the same rows, can reveal "
    "this site's sums, and so can an analysis for which only it has rows. Another site can bias a "
    "total through its own share."
)


def review_page(site: Invited, reviews: Reviews) -> Page:
    """The verdict and who learns what, then the details. The last section is the appendix."""
    audiences = _audiences(site, reviews)
    fingerprint = (
        f"Fingerprint: {site.invitation.fingerprint}. Compare it with the coordinator's and "
        "another site's, by another way than the invitation came."
    )
    title = f"Review of a study, for site {site.name}"
    changed = Section("What has changed", list(changes_in_words(site.member)))
    if not reviews:
        return Page(title, _verdict(site, reviews), [fingerprint], [changed, _appendix(site, {})])
    sections = [
        changed,
        Section("Repairs and refusals at this site", list(_findings(reviews))),
        Section("Hand-overs", list(_hand_overs_in_words(site, reviews))),
        Section("The plan", [_study_table(site), _analyses_table(site, reviews)]),
        Section("Derived variables", list(_derived_table(reviews))),
        Section("The codebook", list(_codebooks(site, reviews))),
        Section("Limits", [_LIMITS]),
    ]
    return Page(
        title,
        _verdict(site, reviews),
        [
            *audiences.sentences().values(),
            *audiences.exceptions(),
            *audiences.promises(),
            *subtractions(site.member),
            *audiences.checks(),
            fingerprint,
        ],
        [*(section for section in sections if section.blocks), _appendix(site, reviews)],
    )


def review_summary(site: Invited, reviews: Reviews) -> Json:
    """What `--json` prints."""
    analyses = {
        name: {
            **found.analysis.to_json(),
            "secure": site.invitation.approved.is_secure(found.analysis),
            "checked": site.member.plan.is_checked(found.analysis),
            "rows": None if found.data is None else len(found.data.order),
            "columns": None if found.data is None else _columns(found.data),
            "derived": _derived(found),
            "sends": {s.id: list(s.sends or ()) for s in _steps(found)},
            "refusals": list(map(str, found.refusals)),
            "repairs": found.repairs,
            "doubts": found.doubts,
            "cautions": found.cautions,
            "notes": found.notes,
        }
        for name, found in reviews.items()
    }
    audiences = _audiences(site, reviews)
    return {
        "site": site.name,
        "fingerprint": site.invitation.fingerprint,
        "would_join": not any(found.refusals for found in reviews.values()),
        "verdict": _verdict(site, reviews),
        "learns": audiences.sentences()
        | {"exceptions": audiences.exceptions(), "privacy": audiences.promises()},
        "checks": audiences.checks(),
        "hand_overs": _of_whole_plan(_hand_overs(site, reviews)),
        "changes": changes(site.member),
        "subtractions": list(subtractions(site.member)),
        "analyses": analyses,
    }


def _audiences(site: Invited, reviews: Reviews) -> Audiences:
    others = [name for name in site.invitation.sites if name != site.name]
    return Audiences(site.member.plan, others, site.floors.level_count, reviews)


def _answered(reviews: Reviews) -> Reviews:
    return {name: found for name, found in reviews.items() if not found.refusals}


def _verdict(site: Invited, reviews: Reviews) -> str:
    if not reviews:
        return f"Site {site.name} is asked for nothing new."
    if not (answered := _answered(reviews)):
        asked = "all that is new" if changes(site.member) else "the whole study"
        return f"Site {site.name} would refuse {asked}."
    span = _of_whole_plan(_hand_overs(site, reviews))
    work = f", for {_about(span)} hand-overs" if span else ""
    text = f"Site {site.name} would join{work}."
    if refused := [name for name in reviews if name not in answered]:
        text = f"Site {site.name} would refuse {', '.join(refused)}. It would join the rest{work}."
    tables = [found.data for found in answered.values() if found.data is not None]
    if lost := max((data.dropped.get(SINGLED_OUT, 0) for data in tables), default=0):
        text += f" To protect people, it leaves up to {counted(lost, 'row')} out of an analysis."
    if any(found.doubts for found in answered.values()):
        return (
            f"{text} Its own rows do not pass every floor, so the other sites' counts will settle "
            "whether it must repair or refuse an analysis."
        )
    if not any(len(data.order) for data in tables):
        return f"{text} It is left with no row to add."
    is_clean = not (refused or any(found.repairs for found in reviews.values()))
    return f"{text} The review found nothing to repair or refuse." if is_clean else text


def _findings(reviews: Reviews) -> Iterator[str]:
    refusals = grouped(reviews, lambda found: map(str, found.refusals))
    yield from (f"Refused ({names}): {text}." for text, names in refusals.items())
    if refusals:
        yield "Mend the file, or ask the coordinator for an invitation with another plan."
    repairs = grouped(_answered(reviews), lambda found: found.repairs)
    yield from (f"Repaired: {text}." for text in repairs)
    if doubts := _doubts(reviews):
        yield (
            "The open points are settled with the other sites' counts, before the sums in question "
            "leave. If those counts are too small, the site makes a repair, such as leaving a few "
            "people out, or refuses that analysis. No remedy is needed until then."
        )
        yield from doubts[:MAX_DOUBTS]
        if len(doubts) > MAX_DOUBTS:
            yield f"The appendix has {len(doubts) - MAX_DOUBTS:,} more."
    if not (refusals or repairs or doubts):
        yield "None. Another site may still leave people out, or refuse an analysis."
    notes = grouped(reviews, lambda found: found.notes)
    yield from (f"Note ({names}): {text.removesuffix('.')}." for text, names in notes.items())


def _doubts(reviews: Reviews) -> list[str]:
    return [f"Open: {text}." for text in grouped(_answered(reviews), lambda found: found.doubts)]


def _hand_overs(site: Invited, reviews: Reviews) -> dict[str, Span | None]:
    plan, answered = site.invitation.approved, _answered(reviews)
    return {name: usual_hand_overs(plan, found.analysis) for name, found in answered.items()}


def _of_whole_plan(spans: dict[str, Span | None]) -> Span | None:
    """Analyses share their exchanges, so a plan takes as many as its longest."""
    known = [span for span in spans.values() if span]
    if not known or len(known) < len(spans):
        return None
    return max(fewest for fewest, _ in known), max(most for _, most in known)


def _about(span: Span) -> str:
    return "about " + " to ".join(f"{end:,}" for end in dict.fromkeys(span))


def _hand_overs_in_words(site: Invited, reviews: Reviews) -> Iterator[str]:
    if not (spans := _hand_overs(site, reviews)):
        return
    if whole := _of_whole_plan(spans):
        number = f"Plans like this take {_about(whole)}, and hard data a few more"
    else:
        unknown = ", ".join(name for name, span in spans.items() if span is None)
        number = f"Their number depends on the code of {unknown}: the coordinator can rehearse it"
    work = (
        "Unless the folder is shared, someone carries both"
        if site.invitation.folder
        else "They need no work"
    )
    yield f"In each, a request comes in and a reply goes back. {work}. {number}."


def _study_table(site: Invited) -> Table:
    invitation, floors = site.invitation, site.floors
    way = f"by Flower, at {invitation.address}"
    facts = [
        ("Sites", ", ".join(invitation.sites)),
        ("Exchanged", f"as files, in {invitation.folder}" if invitation.folder else way),
        ("Code that may run", ", ".join(["fedspan", *site.allow])),
        (
            "Floors",
            f"{floors.rows:,} people for an analysis, and {floors.level_count:,} for a group",
        ),
        ("Reviewed", f"{site.data}, on {date.today().isoformat()}"),
    ]
    return Table(("Study", ""), facts)


def _analyses_table(site: Invited, reviews: Reviews) -> Table:
    rows = [(name, _asked(found), _used(found.data, site.name)) for name, found in reviews.items()]
    return Table(("Analysis", "Asks for", "Uses at this site"), rows)


def _asked(found: Review) -> str:
    analysis, model = found.analysis, MODELS.get(found.analysis.model)
    shown_elsewhere = ["codebook", "derive", *([] if found.data is None else ["features"])]
    given = [*analysis.settings.items(), *analysis.data.items()]
    parts = [f"{key}: {as_text(value)}" for key, value in given if key not in shown_elsewhere]
    if ":" in analysis.model:
        parts.insert(0, f"code: {analysis.model}")
    return "; ".join([model.about if model else "a model from another package", *parts])


def _used(data: SiteData | None, site: str) -> str:
    if data is None:
        return "nothing"
    columns = dict.fromkeys(name for names in _columns(data).values() for name in names)
    left_out = data.dropped_by_site.get(site) or data.dropped
    reasons = [f"{rows:,} left out for {why}" for why, rows in left_out.items() if rows]
    return "; ".join([f"{counted(len(data.order), 'row')} of {', '.join(columns)}", *reasons])


def _derived(found: Review) -> dict[str, Json]:
    """The variables that the analysis would derive, each with the file's columns that it reads."""
    rows = found.analysis.rows() if found.scope else None
    derived = (rows if isinstance(rows, Sites) else found.analysis.source()).derived
    return {
        name: {"expression": text, "reads": derived.sources(name)}
        for name, text in derived.texts.items()
    }


def _derived_table(reviews: Reviews) -> Iterator[Block]:
    users: dict[tuple[str, str, str], list[str]] = {}
    for analysis, found in reviews.items():
        for name, own in _derived(found).items():
            users.setdefault((name, own["expression"], ", ".join(own["reads"])), []).append(
                analysis
            )
    if users:
        yield "The site computes these from its file, which stays as it is."
        rows = [(*variable, ", ".join(names)) for variable, names in users.items()]
        yield Table(("Variable", "Computed as", "From the file's columns", "For"), rows)


def _codebooks(site: Invited, reviews: Reviews) -> Iterator[Block]:
    """Each new codebook once, without the columns in which it says nothing."""
    known = [None, *(answer.entry["data"].get("codebook") for _, answer in answers_of(site.member))]

    def own(found: Review) -> list[str]:
        return (
            [json.dumps(book)] if (book := found.analysis.data.get("codebook")) not in known else []
        )

    for book, names in grouped(reviews, own).items():
        yield f"For {names}:"
        for block in codebook_blocks(json.loads(book), site.name, site.reading.get("mapping")):
            if isinstance(block, Table) and block.rows:
                filled = [
                    part for part in zip(block.columns, *block.rows, strict=True) if any(part[1:])
                ]
                heads, *rows = zip(*filled, strict=True)
                block = Table(heads, rows)
            yield block


def _appendix(site: Invited, reviews: Reviews) -> Section:
    plan, blocks = site.invitation.approved, list[Block]()
    steps: dict[tuple[str, str, str], list[str]] = {}
    limits = []
    for name, found in reviews.items():
        if found.scope is None:
            continue
        limits.append(f"{found.scope.exchanges:,} for {name}")
        secure = plan.is_secure(found.analysis)
        leaving = plan.per_site if secure else None
        for step in [*(_SECURE_START if secure else [_PLAIN_CENSUS]), *_steps(found)]:
            steps.setdefault((step.id, step.about, sends_in_words(step, leaving)), []).append(name)
    if steps:
        rows = [(*step, ", ".join(names)) for step, names in steps.items()]
        blocks += [
            "The site answers no step but these, and most analyses need only some of them.",
            Table(("Step", "What may leave", "Arrays", "For"), rows),
            f"Its limits on exchanges are {', '.join(limits)}. A secure sum may repeat one.",
        ]
    return Section("Appendix: all that may leave", [*blocks, *_doubts(reviews)[MAX_DOUBTS:]])


def _steps(found: Review) -> Sequence[StepInfo]:
    return list(found.scope.steps.values()) if found.scope else []


def _columns(data: SiteData) -> dict[str, list[str]]:
    roles = {"X": "features", "y": "target"}
    return {
        roles.get(role, role): list(map(str, pd.DataFrame(held).columns))
        for role, held in data.columns.items()
        if isinstance(held, pd.DataFrame | pd.Series)
    }
