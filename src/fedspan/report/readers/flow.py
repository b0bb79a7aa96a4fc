"""The flow of people, as readers get it: who took part in an analysis, and who was left out."""

from collections.abc import Mapping
from dataclasses import replace

from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Json
from fedspan.data.accounting import SINGLED_OUT
from fedspan.data.where import parse_where
from fedspan.report.blocks import Hidden
from fedspan.report.readers.gate import Described, Gate
from fedspan.report.readers.people import IN_FILES, SITE, Cell, People, described, filtered
from fedspan.report.rows import MAX_WHOLE_SITES, pooled_reasons, sites_with_reasons

_IN_FILES: People = ((IN_FILES, "yes"),)


def population(record: RunRecord) -> People:
    """The people who meet the analysis's filter, and have the values that others lacked."""
    columns = filter(None, map(_missing_column, pooled_reasons(record)))
    return _selected(_clauses(record)) + described(dict.fromkeys(columns, Cell.KNOWN))


def published_flow(record: RunRecord, gate: Gate) -> dict[str, Json]:
    """The entries of a run's `training` that count people."""
    training, reasons = record.training, dict(pooled_reasons(record))
    gate.fixes(record.n_rows)
    for text, _ in _clauses(record):
        # A reason that a report does not give has no one.
        for reason in (f"not {text}", f"unknown whether {text}"):
            if reason not in reasons:
                replace(gate, population=_people_for(record, reason)).count({}, 0, worth=0)
    shown = _left_out(record, gate, {}, record.n_rows, reasons)
    used = {site: rows for site, rows in record.site_rows.items() if rows is not None}
    rows = {site: gate.count({SITE: site}, rows, worth=5) for site, rows in used.items()}
    found = {"rows": training["rows"] | rows, "n_rows": record.n_rows, "reasons": shown}
    if any(isinstance(count, Hidden) for count in shown.values()):
        # These are the same people under coarser reasons, whose sums would give a count away.
        found["dropped"] = shown
    listed, by_site = sites_with_reasons(record) if len(used) <= MAX_WHOLE_SITES else {}, {}
    for site, own in listed.items():
        if site in used:
            by_site[site] = _left_out(record, gate, {SITE: site}, used[site], own)
    found["listed_sites"] = list(by_site)
    return found | {"dropped_by_site": {site: own for site, own in by_site.items() if own}}


def _left_out(
    record: RunRecord, gate: Gate, where: Described, used: int, reasons: Mapping[str, int]
) -> dict[str, int]:
    """The numbers left out by reason. With those used, they are all the rows of the files."""
    reasons = dict(sorted(reasons.items()))
    sets = {reason: _IN_FILES + _people_for(record, reason) for reason in reasons}
    shown = {
        reason: replace(gate, population=sets[reason]).count(where, rows)
        for reason, rows in reasons.items()
    }
    parts = [(gate.population, used), *((sets[reason], rows) for reason, rows in reasons.items())]
    gate.adds_up(where, (_IN_FILES, used + sum(reasons.values())), parts)
    return shown


def _people_for(record: RunRecord, reason: str) -> People:
    """Those left out for a reason are among these. Some may be counted under another reason."""
    clauses = _clauses(record)
    for place, (text, condition) in enumerate(clauses):
        if reason in (f"not {text}", f"unknown whether {text}"):
            truth = False if reason == f"not {text}" else None
            return _selected(clauses[:place]) + filtered(condition, truth)
    if column := _missing_column(reason):
        return _selected(clauses) + described({column: Cell.MISSING})
    return (*(population(record) if reason == SINGLED_OUT else ()), (f"\0{reason}", "yes"))


def _clauses(record: RunRecord) -> list[tuple[str, Json]]:
    where = (record.training.get("columns") or {}).get("where")
    return list(parse_where(where).items()) if where else []


def _selected(clauses: list[tuple[str, Json]]) -> People:
    return tuple(pair for _, condition in clauses for pair in filtered(condition))


def _missing_column(reason: str) -> str | None:
    """The inverse of `missing_reason`."""
    is_of_column = reason.startswith(("missing '", 'missing "'))
    return reason[len("missing '") : -1] if is_of_column else None
