"""What every report says about the data: the warnings of the checks, and where each row went."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from fedspan.report.blocks import Aside, Block, Hidden, Page, Section, Table, counted

if TYPE_CHECKING:
    from fedspan.core.runfolder import RunRecord

#: With more sites, only those that lost rows are listed.
MAX_WHOLE_SITES = 50


def with_rows(page: Page, record: "RunRecord") -> Page:
    """A model's own page, with the warnings first and the rows before its technical sections."""
    lead, sections = list(page.lead), list(page.sections)
    place = next((i for i, section in enumerate(sections) if section.technical), len(sections))
    sections.insert(place, _rows_section(record))
    if findings := record.training.get("findings"):
        columns = ", ".join(list(dict.fromkeys(repr(found["column"]) for found in findings))[:8])
        count = counted(len(findings), "warning")
        lead.append(Aside(f"Check the data first: see {count} on {columns}."))
        texts = [f"{found['text'][0].upper()}{found['text'][1:]}." for found in findings]
        sections.insert(0, Section("Warnings about the data", texts, technical=True))
    return replace(page, lead=lead, sections=sections)


def pooled_reasons(record: "RunRecord") -> Mapping[str, int]:
    """The rows left out at all sites, by the finest reasons that the record has for them all."""
    training = record.training
    dropped: Mapping[str, int] = training["dropped"]
    if "readers" in training:
        return dict(training["reasons"])
    siteless = Counter({"missing site": dropped.get("missing site", 0)})
    by_site = sum(map(Counter, training.get("dropped_by_site", {}).values()), Counter[str]())
    # A site's own record, and an older run, do not hold every site's reasons.
    for reasons in (by_site, Counter(training.get("reasons") or {})):
        if (reasons + siteless).total() == sum(dropped.values()):
            return reasons + siteless
    return dropped


def sites_with_reasons(record: "RunRecord") -> dict[str, Mapping[str, int]]:
    """The rows left out by reason, at each site of which the record knows them."""
    training = record.training
    by_site, dropped = training.get("dropped_by_site", {}), training["dropped"]
    if "readers" in training:
        return {site: by_site.get(site, {}) for site in training["listed_sites"]}
    lost = sum(dropped.values()) - dropped.get("missing site", 0)
    is_complete = lost == sum(rows for own in by_site.values() for rows in own.values())
    sites = {*by_site, *(record.site_rows if is_complete else ())}
    return {site: by_site.get(site, {}) for site in sorted(sites)}


def _rows_section(record: "RunRecord") -> Section:
    training, used = record.training, record.site_rows
    pooled, by_site = pooled_reasons(record), sites_with_reasons(record)
    lost = sum(pooled.values())
    text = f"Of {counted(record.n_rows + lost, 'row')}, {record.n_rows:,} took part."
    if where := (training.get("columns") or {}).get("where"):
        text += f" The filter was: {where}."
    if lost:
        text += " A row that fails in several ways is counted once."
    rows = [
        _line(site, count, own)
        for site, own in by_site.items()
        if (count := used.get(site, 0)) is not None and (own or len(used) <= MAX_WHOLE_SITES)
    ]
    rows.append(_line("All sites", record.n_rows, pooled))
    heads = ("Site", "Rows", "Used", "Left out", "Why")
    blocks: list[Block] = [text, Table(heads, rows, caption="Rows used and left out")]
    if None in used.values():
        blocks.append("With secure sums, each site's own counts are only in its own report.")
    elif len(by_site) >= len(used) > MAX_WHOLE_SITES:
        blocks.append("All the rows of the sites that are not listed took part.")
    return Section("Rows", blocks, technical=True)


def _line(site: str, used: int, reasons: Mapping[str, int]) -> tuple[object, ...]:
    lost = sum(reasons.values())
    # Hidden counts go last and by name, since their order would rank them.
    ranked = sorted(
        reasons, key=lambda w: (0, w) if isinstance(reasons[w], Hidden) else (-reasons[w], "")
    )
    return site, used + lost, used, lost, "; ".join(f"{why}: {reasons[why]:,}" for why in ranked)
