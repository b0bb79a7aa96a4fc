"""Who is told of the findings: the coordinator by warnings, a real site's operator by notes."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields, is_dataclass, replace

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError, listed, warn
from fedspan.core.federation import Federation
from fedspan.core.host import SiteHost
from fedspan.core.types import Json
from fedspan.data import cells
from fedspan.data.accounting import is_for_a_gap, missing_reason
from fedspan.data.checks.findings import (
    CODE_ALIKE,
    DECLARE_GAP,
    MAX_STATUSES,
    SPELL_ALIKE,
    Comparison,
    Finding,
    alike_levels,
    at_sites,
    rows_text,
)
from fedspan.data.checks.profiles import Profile
from fedspan.data.checks.screening import (
    MAX_COMPARED_COLUMNS,
    MAX_COMPARED_LEVELS,
    MIN_ROWS,
    level_profiles,
)
from fedspan.data.columns import match_columns
from fedspan.data.schema import Column, Schema

#: Any more are only in the report.
MAX_WARNINGS = 20
_CAUSES = {
    "unit": "seems to be in another unit",
    "coding": "seems to be coded otherwise",
    "two codings": "seems to be coded otherwise",
    "spelling": "seems to be spelled otherwise",
    "gap code": "seems to hold {code} for a missing value",
    "empty": "is empty, or nearly so,",
    "constant": "is constant",
}


def warn_of_findings(
    federation: Federation,
    columns: Mapping[str, Column],
    profiles: Mapping[str, Json],
    gap_codes: Mapping[str, Mapping[str, int]],
    codings: Mapping[str, Mapping[str, int]],
    holders: Mapping[str, Mapping[str, int]],
) -> None:
    """Judge the sites' profiles, and keep the findings for the record.

    `profiles` are by site and then by the keys of `columns`. Where they are withheld, the pooled
    `gap_codes`, levels, `holders` of each level and `codings` of the outcome can still show a
    fault, though not whose it is.
    """
    sent: dict[str, dict[str, Profile]] = {}
    for site, own in profiles.items():
        for key, profile in own.items():
            sent.setdefault(key, {})[site] = Profile(**profile)
    size = sum(rows is None or rows >= MIN_ROWS for rows in federation.rows.values())
    findings: list[Finding] = []
    for key, column in columns.items():
        found = []
        if key in sent:
            rows, names = federation.n_rows, federation.names
            comparison = Comparison(column, rows, size, sent[key], names, key in codings)
            found = list(comparison.findings())
        found = _with_two_codings(found, column, codings.get(key, {}))
        found = _with_two_spellings(found, column, holders.get(key, {}), federation.size)
        findings += found or _from_totals(column, gap_codes.get(key, {}))
    findings += _lost_to_gaps(federation, [column.name for column in columns.values()])
    federation.findings = [asdict(finding) for finding in findings]
    texts = [finding.text for finding in findings[:MAX_WARNINGS]]
    if len(findings) > MAX_WARNINGS:
        texts.append(f"the report has {len(findings) - MAX_WARNINGS:,} more warnings about columns")
    for text in texts:
        warn(text)


def refuse_two_codings(federation: Federation) -> None:
    """Stop a model of events if its sites plainly write the event in different ways.

    No choice of the event could then be right at all of them.
    """
    for found in federation.findings:
        if found["cause"] == "two codings":
            raise DataError(
                f"{found['text']}. No one value is the event at every site, so --positive cannot "
                "settle this"
            )


def same_levels(federation: Federation) -> dict[str, Mapping[str, str]]:
    """By column, the pairs of its levels that are plainly one level in two spellings."""
    return {found["column"]: found["same"] for found in federation.findings if found["same"]}


def findings_for(site: str, findings: list[Json]) -> list[Json]:
    """The findings that a site may be told, without any other site's name or figures."""
    own = []
    for found in findings:
        if site in found["sites"] and len(found["sites"]) > 1:
            cause = _CAUSES[found["cause"]].format(code=found["code"])
            text = f"column {found['column']!r} {cause} at site {site!r}, among others"
            own.append(found | {"sites": [site], "text": f"{text}: ask the coordinator for more"})
        elif site in (found["sites"] or [site]):
            own.append(found)
    return own


def note_findings(host: SiteHost, preparer: object) -> bool:
    """Have a real site compare itself with the totals of all, and tell its operator.

    The totals are in the schema that a preparer holds. Returns whether this one held any.
    """
    if (schema := _schema_in(preparer)) is None:
        return False
    # A new host has the raw columns, which the preparer's arrays hide.
    cohort = Cohort(SiteHost(host.data), np.zeros(1, np.intp), seed=0, round=0)
    frame, site = cohort.rows["X"], cohort.names[0]
    names = match_columns(frame.columns, schema.names)
    own = [(c, frame[name]) for c, name in zip(schema.columns, names, strict=True) if name]
    if schema.target is not None and "y" in cohort.rows:
        own.append((schema.target, cohort.rows["y"]))
    for column, values in own if len(own) <= MAX_COMPARED_COLUMNS else ():
        if column.kind == "category":
            sent = dict(level_profiles(cohort, *cells.labels(values)))
        else:
            sent = {site: Profile.of_numbers(np.asarray(cells.read(values)[0], float))}
        if sent and (cohort.n_rows >= MIN_ROWS or sent[site].values):
            compared = Comparison(column, schema.rows, 2, sent, is_outcome=column is schema.target)
            host.notes |= dict.fromkeys(finding.text for finding in compared.findings())
    return True


def _schema_in(part: object) -> Schema | None:
    if isinstance(part, Schema):
        return part
    inner = (getattr(part, field.name) for field in fields(part)) if is_dataclass(part) else ()
    return next(filter(None, map(_schema_in, inner)), None)


def _lost_to_gaps(federation: Federation, names: list[str]) -> Iterator[Finding]:
    """The columns for which a fit of complete rows loses nearly all of a site."""
    columns = {cells.fold(missing_reason(name)): name for name in names}
    losers: dict[str, list[str]] = {}
    for site, reasons in federation.dropped_by_site.items():
        gaps = {why: rows for why, rows in reasons.items() if is_for_a_gap(why)}
        rows = sum(gaps.values()) + (federation.rows.get(site) or 0)
        for why, lost in gaps.items():
            if lost >= max(MIN_ROWS, 0.9 * rows) and cells.fold(why) in columns:
                losers.setdefault(columns[cells.fold(why)], []).append(site)
    for name, sites in losers.items():
        text = f"is empty, or nearly so, at {at_sites(sites)}, whose rows are dropped for it"
        yield Finding(name, "empty", sites, f"column {name!r} {text}: leave it out to keep them")


def _with_two_codings(
    found: list[Finding], outcome: Column, codings: Mapping[str, int]
) -> list[Finding]:
    """The outcome's findings, with one marked if each site holds two values but not the same two.

    If any site holds three, the outcome is a status of which the others merely lack a value.
    """
    pairs = {tuple(sorted(outcome.find(json.loads(pair)))) for pair in codings}
    pairs = {pair for pair in pairs if len(set(pair)) == len(pair)}
    if len(pairs) < 2 or () in pairs or len(outcome.levels) > MAX_STATUSES:
        return found
    # A comparison of the sites' profiles also says which sites.
    if found and found[-1].cause in ("coding", "spelling"):
        return [*found[:-1], replace(found[-1], cause="two codings")]
    one, other, *_ = (" and ".join(outcome.levels[k] for k in pair) for pair in sorted(pairs))
    text = f"column {outcome.name!r} holds {one} at some sites, but {other} elsewhere: {CODE_ALIKE}"
    return [*found, Finding(outcome.name, "two codings", [], text)]


def _with_two_spellings(
    found: list[Finding], column: Column, holders: Mapping[str, int], sites: int
) -> list[Finding]:
    """The findings, with the levels marked that two of three signs show to be the same.

    One sign alone is common enough: "North" starts "Northeast", and "O" is the initial of "Other".
    """
    if len(column.levels) > MAX_COMPARED_LEVELS or not (same := dict(alike_levels(column.levels))):
        return found
    spelling = found[-1] if found and found[-1].cause in ("spelling", "two codings") else None
    held = [holders.get(short, 0) + holders.get(long, 0) for short, long in same.items()]
    each_site_has_one = bool(spelling) or max(held) == holders.get("", sites) > 1
    are_initials = all(len(short) == 1 for short in same)
    all_are_paired = len(same) >= max(2, len(column.levels) // 2)
    if each_site_has_one + are_initials + all_are_paired < 2:
        return found
    if spelling:
        return [*found[:-1], replace(spelling, same=same)]
    text = f"column {column.name!r} has both {listed(list(same))} and {listed([*same.values()])}"
    text += f": if they mean the same, {SPELL_ALIKE}"
    return [*found, Finding(column.name, "spelling", [], text, same=same)]


def _from_totals(column: Column, gap_codes: Mapping[str, int]) -> Iterator[Finding]:
    for code, rows in gap_codes.items():
        text = f"holds {code} in {rows_text(rows)}, far from its other values: {DECLARE_GAP}"
        yield Finding(column.name, "gap code", [], f"column {column.name!r} {text}", code)
