"""The report of a whole plan: every analysis, and what the sites sent for them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedspan import report
from fedspan.core.private import PrivateState
from fedspan.core.runfolder import REPORT, RunRecord
from fedspan.core.studyfolder import StudyRecord
from fedspan.regression.estimator import stored_fit
from fedspan.regression.side_by_side import side_by_side
from fedspan.report import methods
from fedspan.report.blocks import Block, Page, Section, Table, counted
from fedspan.report.html import write_html


def summary(study: StudyRecord, out: Path) -> dict[str, Any]:
    """What `--json` prints."""
    analyses = {
        name: report.summary(_shown_record(study, name)) | {"run": str(study.folder_of(name, out))}
        if name in study.runs
        else {"model": model, "error": study.failures[name]}
        for name, model in study.models.items()
    }
    whole = {"run": str(out), "report": str(out / REPORT)}
    if study.single:
        return next(iter(analyses.values())) | whole
    return study.details | {"analyses": analyses, "failed": list(study.failures)} | whole


def page(study: StudyRecord) -> Page:
    if study.single:
        return report.page(_shown_record(study, next(iter(study.runs))))
    pages = {name: report.own_page(_shown_record(study, name)) for name in study.runs}
    rows = [
        (name, model, study.runs[name].n_rows, pages[name].verdict)
        if name in pages
        else (name, model, None, f"Failed: {study.failures[name]}")
        for name, model in study.models.items()
    ]
    regressions = {name: run for name, run in study.runs.items() if stored_fit(run)}
    sections = []
    for name in pages:
        if len(regressions) > 1 and name == next(iter(regressions)):
            sections.append(side_by_side(regressions))
        sections += _sections(study, name, pages[name])
    heads = ("Analysis", "Model", "Rows", "Result")
    own = study.details.get("site")
    return Page(
        f"The study, as site {own} holds it" if own else "The study",
        _verdict(study),
        [Table(heads, rows, caption="The analyses", technical=True), _sums(study)],
        sections,
        _methods(study, pages),
        next(map(methods.provenance, study.runs.values()), ""),
    )


def write_reports(study: StudyRecord, out: Path) -> None:
    if not study.single:
        for name in study.runs:
            write_html(report.page(_shown_record(study, name)), out / name / REPORT)
    write_html(page(study), out / REPORT)


def _shown_record(study: StudyRecord, name: str) -> RunRecord:
    """An analysis's record, without the private parts that a secure study's coordinator lacks."""
    record = study.runs[name]
    hidden = record.training.get("secure") and "site" not in record.training
    return replace(record, private=PrivateState()) if hidden else record


def _verdict(study: StudyRecord) -> str:
    details, total = study.details, len(study.models)
    noun = "analysis" if total == 1 else "analyses"
    done = f"{len(study.runs)} of {total} {noun}" if study.failures else f"{total} {noun}"
    text = f"Finished {done} at {counted(len(details['sites']), 'site')}"
    text += f", in {counted(details['exchanges'], 'exchange')}."
    return text + (f" Failed: {', '.join(study.failures)}." if study.failures else "")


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
    lead += [f"Warning: {text}" for text in study.warnings.get(name, ()) if text not in said]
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
    paragraphs = [
        f"Analysis “{name}”. {pages[name].methods} {methods.rows_sentence(run)}"
        for name, run in study.runs.items()
    ]
    software = dict.fromkeys(map(methods.software_sentence, study.runs.values()))
    return "\n\n".join([*paragraphs, *software])
