"""What a site's steward reads: the review of a plan, a reply to confirm, and the log."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import date

import numpy as np
import pandas as pd

from fedspan.core.engine import Census
from fedspan.core.messages import StepInfo
from fedspan.core.release import GROUPS, PerSite, Release
from fedspan.core.sitedata import SiteData
from fedspan.core.types import Array, Json
from fedspan.estimators.registry import MODELS
from fedspan.protocol.log import Outgoing
from fedspan.report.blocks import Block, Page, Section, Table, counted, format_bytes
from fedspan.report.codebook import codebook_blocks
from fedspan.study.analysis import Analysis
from fedspan.study.joining import Invited
from fedspan.study.plan import Plan
from fedspan.study.review import Review

#: A reply's array is shown whole up to this many values, and in part beyond.
MAX_SHOWN_VALUES = 400


def review_page(site: Invited, reviews: Mapping[str, Review]) -> Page:
    invitation, plan, floors = site.invitation, site.invitation.approved, site.floors
    refused = [name for name, found in reviews.items() if found.refusals]
    verdict = f"Site {site.name} would join: its file passes every floor that can be checked here."
    if refused:
        verdict = f"Site {site.name} would refuse {', '.join(refused)}."
    way = f"by Flower, at {invitation.address}"
    facts = [
        ("Fingerprint", invitation.fingerprint),
        ("Sites", ", ".join(invitation.sites)),
        ("Exchanged", f"as files, in {invitation.folder}" if invitation.folder else way),
        ("The coordinator sees", _who_sees(plan)),
        ("File", str(site.data)),
        (
            "Floors",
            f"{counted(floors.rows, 'usable row')}; no sum that singles out fewer than "
            f"{counted(floors.level_count, 'row')}",
        ),
        ("Code that may run", ", ".join(["fedspan", *site.allow])),
        ("Reviewed", date.today().isoformat()),
    ]
    lead: list[Block] = [
        Table(("Study", ""), facts),
        "Compare the fingerprint with the coordinator's and another site's, by a way other than "
        "that by which the invitation came. The site answers nothing outside this plan.",
    ]
    sections = [_analysis_section(found, plan, site) for found in reviews.values()]
    return Page(f"Review of a study, for site {site.name}", verdict, lead, sections)


def review_summary(site: Invited, reviews: Mapping[str, Review]) -> Json:
    analyses = {
        name: {
            **found.analysis.to_json(),
            "rows": None if found.data is None else len(found.data.order),
            "columns": None if found.data is None else _columns(found.data),
            "sends": {s.id: list(s.sends or ()) for s in _steps(found)},
            "refusals": list(map(str, found.refusals)),
            "cautions": found.cautions,
            "notes": found.notes,
        }
        for name, found in reviews.items()
    }
    would_join = not any(found.refusals for found in reviews.values())
    heading = {"site": site.name, "fingerprint": site.invitation.fingerprint}
    return heading | {"would_join": would_join, "analyses": analyses}


def sends_in_words(step: StepInfo, plan: Plan | None = None) -> str:
    """The names of all that a step may send, by kind."""
    if step.sends is None:
        return "undeclared; all of it counts as sums"
    kinds: dict[str, list[str]] = {}
    for name, release in step.sends.items():
        kinds.setdefault(_kind(release, plan), []).append(
            f"{name} ({release.about})" if release.about else name
        )
    return "; ".join(f"{kind}: {', '.join(names)}" for kind, names in kinds.items()) or "nothing"


def reply_blocks(reply: Outgoing) -> list[Block]:
    """One reply with its values, for a person to approve."""
    line = reply.line()
    when = f", round {line['round']}" if line.get("round") else ""
    title = f"{line['analysis']}: " if "analysis" in line else ""
    blocks: list[Block] = [f"{title}{line['step']}{when}. {line.get('about', '')}"]
    if reply.masked is not None:
        blocks.append("  These leave masked, and the coordinator learns only their totals:")
    for name, array in reply.arrays.items():
        blocks += [f"  {_array_name(name, array.shape)}:", *_values(array)]
    blocks += [f"  {name}: {_text(value)}" for name, value in line.get("masked", {}).items()]
    if reply.masked is not None and line["json"]:
        blocks.append("  These leave as they are:")
    return blocks + [f"  {name}: {_text(value)}" for name, value in line["json"].items()]


def log_table(lines: Iterable[Json]) -> Table:
    rows = [
        (
            line["time"],
            line.get("analysis", ""),
            line["step"],
            line.get("round") or "",
            _logged(line),
            format_bytes(line["bytes"]),
        )
        for line in lines
    ]
    return Table(("Time", "Analysis", "Step", "Round", "Sent", "Size"), rows, right=("Size",))


def _who_sees(plan: Plan) -> str:
    if not plan.secure:
        return "this site's own sums, under its name"
    listed = "".join(f"; and under this site's name, {GROUPS[group]}" for group in plan.per_site)
    if plain := plan.sums()["plain"]:
        listed += f"; and this site's own sums for {', '.join(plain)}"
    return f"only totals over all sites (secure sums){listed}"


def _analysis_section(found: Review, plan: Plan, site: Invited) -> Section:
    analysis, data = found.analysis, found.data
    model = MODELS.get(analysis.model)
    blocks: list[Block] = [f"It asks for {model.about if model else 'code from another package'}."]
    facts = [("Model", analysis.model)]
    facts += [(f"Data: {key}", _text(v)) for key, v in analysis.data.items() if key != "codebook"]
    facts += [(f"Setting: {key}", _text(value)) for key, value in analysis.settings.items()]
    if data is not None:
        left_out = data.dropped_by_site.get(site.name) or data.dropped
        reasons = [f"{rows:,} left out for {why}" for why, rows in left_out.items() if rows]
        facts.append(("Rows used", "; ".join([f"{len(data.order):,}", *reasons])))
        facts += [(f"Columns used: {r}", ", ".join(names)) for r, names in _columns(data).items()]
    if found.scope is not None:
        facts.append(("Exchanges", _limit(found.scope.exchanges, analysis, plan)))
    blocks.append(Table(("This analysis", ""), facts))
    if analysis.data.get("codebook") is not None:
        blocks += codebook_blocks(analysis.data["codebook"], site.name, site.reading.get("mapping"))
    blocks += [f"Refused: {refusal}." for refusal in found.refusals]
    blocks += [f"Caution: {text}." for text in found.cautions]
    blocks += [f"Note: {text}." for text in found.notes]
    if found.scope is not None:
        plan = replace(plan, secure=plan.is_secure(analysis))
        by_name = _kind(PerSite(group="rows"), plan)
        census = f"counts: rows, dropped, filter; {by_name}: rows, dropped" if plan.secure else None
        rows = [
            (
                "census",
                Census.about,
                census or f"{by_name}: rows, dropped, filter, a digest of the rows",
            )
        ]
        rows += [(step.id, step.about, sends_in_words(step, plan)) for step in _steps(found)]
        blocks.append(Table(("Step", "What may leave", "Arrays"), rows))
    return Section(f"Analysis {analysis.name}", blocks)


def _limit(exchanges: int, analysis: Analysis, plan: Plan) -> str:
    text = f"at most {exchanges:,}"
    if plan.is_secure(analysis):
        text += ", each of which a secure sum may repeat"
    if "max_rounds" in analysis.parameters:
        text += "; the setting max_rounds can lower this"
    return text


def _steps(found: Review) -> Sequence[StepInfo]:
    return list(found.scope.steps.values()) if found.scope else []


def _columns(data: SiteData) -> dict[str, list[str]]:
    roles = {"X": "features", "y": "target"}
    return {
        roles.get(role, role): list(map(str, pd.DataFrame(held).columns))
        for role, held in data.columns.items()
        if isinstance(held, pd.DataFrame | pd.Series)
    }


def _kind(release: Release, plan: Plan | None) -> str:
    stays = (
        isinstance(release, PerSite) and plan and plan.secure and release.group not in plan.per_site
    )
    return "stays at the site" if stays else release.label


def _text(value: Json) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ", ".join(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _values(array: Array) -> list[str]:
    text = np.array2string(array, max_line_width=110, precision=6, threshold=MAX_SHOWN_VALUES)
    return [f"    {line}" for line in text.splitlines() if line]


def _array_name(key: str, shape: Sequence[int]) -> str:
    return f"{key.partition('/')[2]} ({'×'.join(map(str, shape)) or 1})"


def _logged(line: Json) -> str:
    """What one line of the log says was sent, in brief."""
    details = line["json"]
    if "error" in details:
        return f"error: {details['error']}"
    masked = line.get("masked", {})
    terms = [_array_name(name, shape) for name, shape in line["arrays"].items()]
    terms += [
        f"{name} (counts)" for name in {**details.get("tally", {}), **masked.get("tally", {})}
    ]
    terms += [name for name in masked if name not in ("tally", "refusal")]
    terms += [f"refusal ({masked['refusal']})"] if "refusal" in masked else []
    own = next(iter(details.get("facts", {}).values()), None)
    plain = [name for name in details if name not in ("tally", "kept", "layout", "facts")]
    if own is not None:
        plain.insert(0, f"by site: {_text(own):.80}")
    if "masked" in line:
        terms = [f"masked: {', '.join(terms) or 'nothing'}"]
    return "; ".join(filter(None, [", ".join(terms), ", ".join(plain)]))
