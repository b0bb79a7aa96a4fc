"""The report of a whole plan: every analysis, and what the sites sent for them.

Every page and summary of a study is made here, from what the gate for readers lets through.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedspan import report
from fedspan.core.runfolder import REPORT
from fedspan.core.studyfolder import StudyRecord, is_study, read_study
from fedspan.regression.report import FOREST
from fedspan.report import methods
from fedspan.report.blocks import Aside, Block, Page, Section, Table, counted
from fedspan.report.html import write_html
from fedspan.report.readers.digits import rounded, rounded_page
from fedspan.report.readers.study import published
from fedspan.study import paper


def read_whole(folder: Path) -> tuple[StudyRecord, str | None]:
    """The study in a folder. For an analysis's own folder, its whole study and its name."""
    own = folder.resolve()
    is_inside = is_study(own.parent) and not is_study(own)
    if is_inside and own.name in (study := read_study(own.parent)).runs:
        return study, own.name
    return read_study(folder), None


def summary(study: StudyRecord, out: Path, only: str | None = None) -> dict[str, Any]:
    """What `--json` prints of a study, or of the `only` analysis whose folder is `out`."""
    study = _narrowed(published(study), only)
    analyses = {
        name: report.summary(study.runs[name]) | {"run": str(study.folder_of(name, out))}
        if name in study.runs
        else {"model": model, "error": study.failures[name]}
        for name, model in study.models.items()
    }
    for name, run in study.runs.items():
        if basis := run.training.get("basis"):
            analyses[name]["data_versions"] = basis["versions"]
    if any(run.training.get("readers", {}).get("rounded") for run in study.runs.values()):
        analyses = rounded(analyses)
    whole = {"run": str(out), "report": str(out / REPORT)}
    if study.single:
        return next(iter(analyses.values())) | whole
    return study.details | {"analyses": analyses, "failed": list(study.failures)} | whole


def page(study: StudyRecord, only: str | None = None) -> Page:
    """The page of a study, or of `only` one of its analyses."""
    return _page(_narrowed(published(study), only))


def write_reports(study: StudyRecord, out: Path) -> None:
    study = published(study)
    if not study.single:
        for name in study.runs:
            write_html(_page(_narrowed(study, name)), out / name / REPORT)
    write_html(_page(study), out / REPORT)


def _narrowed(study: StudyRecord, only: str | None) -> StudyRecord:
    return study if only is None else StudyRecord.of_run(study.runs[only])


def _page(study: StudyRecord) -> Page:
    """The page of a study that has passed the gate for readers."""
    runs = list(study.runs.values())
    found = _single_page(study) if study.single else _whole_page(study)
    if not (runs and (readers := runs[0].training.get("readers"))):
        return found
    text = (
        f"Counts under {readers['floor']} are shown as <{readers['floor']}. Figures that rest on "
        "them, or from which they could be worked out, are withheld."
    )
    found = replace(found, methods=f"{found.methods} {text}")
    return rounded_page(found) if readers["rounded"] else found


def _single_page(study: StudyRecord) -> Page:
    (own,) = map(report.page, study.runs.values())
    own = replace(own, lead=[*own.lead, *_bases(study)])
    findings = [part for part in own.sections if not part.technical]
    others = [part for part in own.sections if part.technical]
    return replace(own, sections=[*findings, *paper.usual_flow(study), *others])


def _whole_page(study: StudyRecord) -> Page:
    pages = {name: report.own_page(run) for name, run in study.runs.items()}
    rows = [
        (name, model, study.runs[name].n_rows, pages[name].verdict)
        if name in pages
        else (name, model, None, f"Failed: {study.failures[name]}")
        for name, model in study.models.items()
    ]
    sections = _all_sections(study, pages)
    listed, missing = paper.listed_items(study, pages)
    if listed:
        others = (replace(part, technical=True) for part in sections)
        sections = [Section("The paper's tables and figures", listed), *others]
    heads = ("Analysis", "Model", "Rows", "Result")
    analyses = Table(heads, rows, caption="The analyses", technical=True)
    title, own = study.details.get("contents", {}).get("title"), study.details.get("site")
    return Page(
        title or (f"The study, as site {own} holds it" if own else "The study"),
        _verdict(study) if study.failures or _outdated(study) else Aside(_verdict(study)),
        [analyses, Aside(_sums(study)), *_bases(study), *missing],
        sections,
        _methods(study, pages),
        next(map(methods.provenance, study.runs.values()), ""),
    )


def _all_sections(study: StudyRecord, pages: Mapping[str, Page]) -> list[Section]:
    """Each analysis in turn. Models that stand side by side do so before the first of them."""
    groups = {name: own for own in paper.comparable(paper.regressions(study)) for name in own}
    sections = []
    for name, own in pages.items():
        if name in groups:
            if name == next(iter(groups[name])):
                sections.append(paper.side_by_side(groups[name]))
            own = _without_estimates(own)
        sections += _sections(study, name, own)
    return sections + paper.usual_flow(study)


def _without_estimates(own: Page) -> Page:
    """A regression's page, of which a paper leaves out what it has in a shared table."""
    first, *lead = own.lead
    lead.insert(0, replace(first, technical=True) if isinstance(first, Table) else first)
    parts = [replace(s, technical=True) if s.heading == FOREST else s for s in own.sections]
    return replace(own, lead=lead, sections=parts)


def _verdict(study: StudyRecord) -> str:
    details, total = study.details, len(study.models)
    noun = "analysis" if total == 1 else "analyses"
    done = f"{len(study.runs)} of {total} {noun}" if study.failures else f"{total} {noun}"
    text = f"Finished {done} at {counted(len(details['sites']), 'site')}"
    text += f", in {counted(details['exchanges'], 'exchange')}."
    named = {"Kept": details.get("kept"), "Not redone": _outdated(study), "Failed": study.failures}
    return " ".join([text, *(f"{how}: {', '.join(own)}." for how, own in named.items() if own)])


def _outdated(study: StudyRecord) -> Mapping[str, str]:
    return dict(study.details.get("outdated", {}))


def _bases(study: StudyRecord) -> list[Block]:
    """The sites and the versions of their data behind each result, once the study has changed."""
    bases = {name: run.training.get("basis") for name, run in study.runs.items()}
    versions = {name: basis["versions"] for name, basis in bases.items() if basis}
    is_corrected = any(max(own.values()) > 1 for own in versions.values())
    if not (study.earlier or is_corrected or _outdated(study)):
        return []
    analyses: dict[str, list[str]] = {}
    for name, own in versions.items():
        sites = ", ".join(f"{site} {version}" for site, version in own.items())
        analyses.setdefault(sites, []).append(name)
    rows = [(", ".join(names), sites) for sites, names in analyses.items()]
    heads = ("Analyses", "Each site, and the version of its data")
    return [
        *([Table(heads, rows, caption="What the results rest on")] if rows else []),
        *(
            f"Warning: {name} keeps its earlier result, since it could not be redone: {why}."
            for name, why in _outdated(study).items()
        ),
    ]


def _sums(study: StudyRecord) -> str:
    details = study.details
    text = "The coordinator saw each site's own sums."
    if details["secure"]:
        listed = " and ".join(details["per_site"])
        text = "The sums were secure: the coordinator saw only totals over all sites"
        text += f", and each site's {listed}, which the plan lists." if listed else "."
        if plain := details.get("plain"):
            text += f" The plan excepts {', '.join(plain)}, for which it saw each site's own sums."
    fingerprint = details.get("fingerprint")
    return text + (f" The invitation's fingerprint is {fingerprint}." if fingerprint else "")


def _sections(study: StudyRecord, name: str, own: Page) -> list[Section]:
    lead: list[Block] = [own.verdict, *own.lead]
    said = " ".join(block for block in lead if isinstance(block, str))
    lead += [Aside(f"Warning: {w}") for w in study.warnings.get(name, ()) if w not in said]
    return [
        Section(f"{name}: {own.title}", _named(name, lead)),
        *(
            replace(part, heading=f"{name}: {part.heading}", blocks=_named(name, part.blocks))
            for part in own.sections
        ),
    ]


def _named(name: str, blocks: Sequence[Block]) -> list[Block]:
    """The blocks with the analysis named in each caption, by which one can then be chosen."""
    return [
        block
        if isinstance(block, str) or not block.caption
        else replace(block, caption=f"{name}: {block.caption}")
        for block in blocks
    ]


def _methods(study: StudyRecord, pages: Mapping[str, Page]) -> str:
    runs = study.runs.values()
    rows = dict(zip(study.runs, map(methods.rows_sentence, runs), strict=True))
    shared = [methods.derived_sentence(runs)]
    if len(rows) > len(texts := set(rows.values())) == 1:
        shared.insert(0, texts.pop().replace("The analysis", "Each analysis", 1))
        rows = dict.fromkeys(rows, "")
    paragraphs = [f"Analysis “{name}”. {pages[name].methods} {rows[name]}" for name in rows]
    software = dict.fromkeys(map(methods.software_sentence, runs))
    return "\n\n".join(filter(None, map(str.strip, [*paragraphs, " ".join(shared), *software])))
