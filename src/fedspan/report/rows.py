"""What every report says about the data: the warnings of the checks, and where each row went."""

from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING

from fedspan.report.blocks import Block, Page, Section, Table, counted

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
        lead.append(f"Check the data first: see {counted(len(findings), 'warning')} on {columns}.")
        texts = [f"{found['text'][0].upper()}{found['text'][1:]}." for found in findings]
        sections.insert(0, Section("Warnings about the data", texts, technical=True))
    return replace(page, lead=lead, sections=sections)


def _rows_section(record: "RunRecord") -> Section:
    training, used = record.training, record.site_rows
    dropped, by_site = training["dropped"], training.get("dropped_by_site", {})
    lost = sum(dropped.values())
    text = f"Of {counted(record.n_rows + lost, 'row')}, {record.n_rows:,} took part."
    if where := (training.get("columns") or {}).get("where"):
        text += f" The filter was: {where}."
    if lost:
        text += " A row that fails in several ways is counted once."
    blocks: list[Block] = [text]

    reasons: Counter[str] = Counter()
    for own in by_site.values():
        reasons.update(own)
    siteless = dropped.get("missing site", 0)
    # A site's own record, and an older run, do not hold every site's reasons.
    complete = sum(reasons.values()) + siteless == lost
    pooled = reasons if complete else Counter(training.get("reasons") or {})
    pooled = pooled + Counter({"missing site": siteless})
    pooled = pooled if pooled.total() == lost else Counter(dropped)
    rows: list[tuple[object, ...]] = []
    for site in sorted(used.keys() | by_site.keys()):
        own, count = Counter(by_site.get(site, {})), used.get(site, 0)
        known = complete or site in by_site
        if count is not None and known and (own or len(used) <= MAX_WHOLE_SITES):
            rows.append((site, count + own.total(), count, own.total(), _listed(own)))
    rows.append(("All sites", record.n_rows + lost, record.n_rows, lost, _listed(pooled)))
    heads = ("Site", "Rows", "Used", "Left out", "Why")
    blocks.append(Table(heads, rows, caption="Rows used and left out"))
    if None in used.values():
        blocks.append("With secure sums, each site's own counts are only in its own report.")
    elif complete and len(used) > MAX_WHOLE_SITES:
        blocks.append("All the rows of the sites that are not listed took part.")
    return Section("Rows", blocks, technical=True)


def _listed(reasons: Counter[str]) -> str:
    return "; ".join(f"{why}: {rows:,}" for why, rows in reasons.most_common())
