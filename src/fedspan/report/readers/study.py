"""A study's results as readers get them."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from fedspan import report
from fedspan.core.private import PrivateState
from fedspan.core.release import Floors
from fedspan.core.runfolder import RunRecord
from fedspan.core.studyfolder import StudyRecord
from fedspan.core.types import Json
from fedspan.data import cells
from fedspan.data.codebook.model import Codebook
from fedspan.estimators.registry import result_type
from fedspan.report.readers.decision import Decision, Precedent, decide
from fedspan.report.readers.flow import population, published_flow
from fedspan.report.readers.gate import Gate, Hearing
from fedspan.report.readers.people import Cell

#: A count before its noun, unless it is a floor; and an aside such as "('other' has 2)".
_COUNTED = re.compile(
    r"(?<![\w.,-])(?<!than )(?<!under )(?<!least )\d[\d,]*(?= (?:of [\w ,]{1,20} )?(?:\w+ )?"
    r"(?:rows?|people|person|values?|cells?|events?|ratings?|users?|raters?)\b)"
)
_ASIDE = re.compile(r" \((?=[^)]*\d)(?:[^()]|\([^()]*\))*\)")


def published(study: StudyRecord) -> StudyRecord:
    """A copy of a study with only what readers may see, to draw pages from and never to store."""
    runs = {name: _as_held(run) for name, run in study.runs.items()}
    if (floor := floor_of(study)) <= 1:
        return replace(study, runs=runs)
    # The reports before an amendment may be out, so each edition is decided beside the others.
    heard, precedent = dict[str, RunRecord](), Precedent()
    for number, edition in enumerate([*study.earlier, study]):
        bases = [run.training.get("basis") for run in edition.runs.values()]
        heard = {name: run for name, run in heard.items() if run.training.get("basis") not in bases}
        heard |= {f"{number}/{name}": _as_held(run) for name, run in edition.runs.items()}
        decision, levels, precedent = _decided(heard, floor_of(edition), precedent)
    shown = _hear(runs, answered := Hearing(floor, decision, levels))
    if answered.withheld:
        shown = _hear(runs, Hearing(floor, decision, levels, rounds=True))
    warnings = {
        name: [_in_words(text) for text in texts if not _is_retracted(text, name, runs, shown)]
        for name, texts in study.warnings.items()
    }
    failures = {name: _in_words(why) for name, why in study.failures.items()}
    details = dict(study.details)
    if outdated := details.get("outdated"):
        details["outdated"] = {name: _in_words(why) for name, why in outdated.items()}
    return replace(study, runs=shown, warnings=warnings, failures=failures, details=details)


def _decided(
    runs: Mapping[str, RunRecord], floor: int, precedent: Precedent
) -> tuple[Decision, dict[str, set[str]], Precedent]:
    """What to hide of these runs, the labels that they name, and the precedent that this sets."""
    _hear(runs, first := Hearing(floor))
    levels = defaultdict(set)
    for column, label in (pair for question in first.questions for pair in question.cell):
        if isinstance(label, str):
            levels[column].add(label)
    _hear(runs, asked := Hearing(floor, levels=levels))
    labels = {
        cells.fold(name): field.levels
        for run in runs.values()
        for name, field in _codebook(run).fields.items()
    }
    fitted = (run.training.get("columns") or {} for run in runs.values())
    derive = {name: text for own in fitted for name, text in own.get("derive", {}).items()}
    decision = decide(
        asked.questions, asked.totals, asked.rested_on, floor, labels, derive, precedent
    )
    return decision, levels, decision.precedent(asked.questions)


def floor_of(study: StudyRecord) -> int:
    """The highest of the sites' floors, or any higher that a table sets. Other runs have 1."""
    runs = [run for run in study.runs.values() if not study.single or _is_of_a_study(run)]
    floors = [run.training.get("floor", Floors.level_count) for run in runs]
    asked = {run.settings.get("min_level_count", 1) for run in runs}
    floors += [floor for floor in asked if floor > Floors.level_count]
    return int(max(floors, default=1 if study.runs else Floors.level_count))


def _is_of_a_study(run: RunRecord) -> bool:
    """Earlier releases stored no floor, but left these other signs."""
    training, command = run.training, run.provenance.get("command") or ""
    is_marked = training.keys() & {"floor", "notes", "site"} or training.get("secure")
    return bool(is_marked) or command.startswith("fedspan deploy")


def _as_held(run: RunRecord) -> RunRecord:
    """A run without the private parts that a secure study's coordinator lacks."""
    is_withheld = run.training.get("secure") and "site" not in run.training
    return replace(run, private=PrivateState()) if is_withheld else run


def _hear(runs: Mapping[str, RunRecord], hearing: Hearing) -> dict[str, RunRecord]:
    return {
        name: _published_run(run, Gate(hearing, population(run), _codebook(run)))
        for name, run in runs.items()
    }


def _published_run(run: RunRecord, gate: Gate) -> RunRecord:
    floor, training = gate.floor, run.training
    # No figure rests on those who were left out, so hiding their number costs no digits.
    withheld, flow = gate.hearing.withheld, published_flow(run, gate)
    gate.hearing.withheld = withheld
    shown = _published_result(_without_small_sites(run, floor), gate)
    facts = dict(shown.facts)
    if isinstance(schema := facts.get("schema"), dict):
        facts["schema"] = schema | {"columns": [_imputed(c, gate) for c in schema["columns"]]}
    words = {
        "findings": [f | {"text": _in_words(f["text"])} for f in training.get("findings", [])],
        "notes": {
            site: [_in_words(note) for note in notes]
            for site, notes in training.get("notes", {}).items()
        },
    }
    marks = {"readers": {"floor": floor, "rounded": gate.hearing.rounds}}
    return replace(shown, facts=facts, training=shown.training | flow | words | marks)


def _published_result(run: RunRecord, gate: Gate) -> RunRecord:
    if (kind := result_type(run.kind)) is None:
        return run
    exact = kind.of(run)
    (facts, shared), (shown_facts, shown_arrays) = exact.stored(), exact.published(gate).stored()
    return replace(
        run,
        facts={key: value for key, value in run.facts.items() if key not in facts} | shown_facts,
        shared={key: value for key, value in run.shared.items() if key not in shared}
        | shown_arrays,
    )


def _without_small_sites(run: RunRecord, floor: int) -> RunRecord:
    """A run without the scores and effects under a site's name that rest on too few rows."""
    small = {site for site, rows in run.site_rows.items() if rows and rows < floor}

    def is_shown(site: str, own: Json) -> bool:
        sizes = [own.get(key) for key in ("rows", "test_rows")] if isinstance(own, dict) else []
        return site not in small and not any(isinstance(n, int) and n < floor for n in sizes)

    by_site = {
        name: {site: own for site, own in run.facts[name].items() if is_shown(site, own)}
        for name in run.facts.get("per_site", ())
        if isinstance(run.facts.get(name), dict)
    }
    private = run.private
    if small & set(private.names):
        others = [slice(n, n + 1) for n, site in enumerate(private.names) if site not in small]
        private = PrivateState.join(PrivateState.unpack(private.pack(site)) for site in others)
    return replace(run, facts=run.facts | by_site, private=private)


def _imputed(column: Json, gate: Gate) -> Json:
    """A schema's column. A report says how many of its values were imputed."""
    missing = column["missing"]
    return column | {"missing": missing and gate.count({column["name"]: Cell.MISSING}, missing)}


def _codebook(run: RunRecord) -> Codebook:
    stored = (run.training.get("columns") or {}).get("codebook")
    return Codebook.from_json(stored) if isinstance(stored, dict) else Codebook({})


def _in_words(text: str) -> str:
    """A message without its counts of people, which the parties saw when the study ran."""
    return _COUNTED.sub("some", _ASIDE.sub("", text))


def _is_retracted(
    text: str, name: str, exact: Mapping[str, RunRecord], shown: Mapping[str, RunRecord]
) -> bool:
    """Whether a warning came from a figure that is withheld, as one of separation may."""
    before, after = (report.summary(runs[name]).get("warnings", ()) for runs in (exact, shown))
    return text in before and text not in after
