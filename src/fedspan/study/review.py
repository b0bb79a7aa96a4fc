"""What a plan would do with one site's file, found without asking or telling anyone.

The site begins each fit on its own rows, behind its own gate. That trial meets the floors and the
bad cells that the real run would meet.
"""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from fedspan.algorithms.summaries.quantiles import Quantiles
from fedspan.core.aggregate import Answer
from fedspan.core.engine import Census
from fedspan.core.errors import DataError, FedspanError
from fedspan.core.messages import Request
from fedspan.core.scope import Scope
from fedspan.core.sitedata import SiteData, Source, take
from fedspan.core.storage import plain_json
from fedspan.data import cells
from fedspan.data.agreement import MAX_NUMBERS_AMONG_WORDS
from fedspan.data.checks.reporting import note_findings
from fedspan.data.formula import FormulaEncoder
from fedspan.data.survey import SpreadSurvey
from fedspan.disclosure.footprints import in_words
from fedspan.disclosure.gate import Gate, Policy
from fedspan.engines.local import LocalEngine
from fedspan.protocol.census import census
from fedspan.study.analysis import Analysis
from fedspan.study.own_rows import OwnRows

#: A trial ends at its first round, or after this many single exchanges.
MAX_TRIAL_EXCHANGES = 12


@dataclass
class Review:
    """One analysis on one file."""

    analysis: Analysis
    #: None if the site cannot get that far.
    scope: Scope | None = None
    data: SiteData | None = None
    #: Why the site would not answer.
    refusals: list[FedspanError] = field(default_factory=list)
    #: What the site has changed so that it may answer, and what it can settle only on the counts
    #: of all sites: there it may yet leave a few people out, or refuse.
    repairs: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    #: The risks that another package's steps declare, and what the site has noticed.
    cautions: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: Those of the notes that came from reading the file.
    reading: list[str] = field(default_factory=list)
    #: The request that followed the census, if that only measures the columns.
    expected: Request | None = None


def review(
    analyses: Sequence[Analysis],
    rows: OwnRows,
    policy_of: Callable[[Analysis], Policy],
    sites: Sequence[str],
) -> dict[str, Review]:
    with warnings.catch_warnings(action="ignore"):  # a trial's would be about this site alone
        return {each.name: _review(each, rows, policy_of(each), sites) for each in analyses}


def _review(analysis: Analysis, rows: OwnRows, policy: Policy, sites: Sequence[str]) -> Review:
    name, screening = analysis.name, rows.screening
    found = Review(analysis, reading=rows.warnings[name], notes=list(rows.warnings[name]))
    with suppress(FedspanError):
        found.scope = analysis.scope
    if name in rows.errors or found.scope is None:
        return replace(found, refusals=[rows.errors[name]])
    found.data, found.repairs = rows.data(name), rows.repairs(name)
    found.cautions = found.scope.cautions(policy.secure)
    found.doubts = [
        f"{in_words(part)}, {cell.at_fault.shortfall()}"
        for part, cell in screening.doubts
        if any(each.analysis == name for each in part.footprints)
    ]
    if not policy.secure and name in screening.refusals:
        return replace(found, refusals=_distinct(screening.refusals[name]))
    if not found.data.names:
        found.notes.append("this site has no row for it, and adds nothing")
        return found
    data, slips = _with_codes_as_categories(found.data)
    screened = replace(screening.screened(name), waiting=False)
    gate = Gate(data, policy, screened, refuse=found.refusals.append)
    stopped = _try(analysis, gate, sites, found)
    found.refusals = _distinct(found.refusals)
    found.doubts += [f"in {name!r}, {count.shortfall()}" for count in gate.doubts]
    found.doubts = list(dict.fromkeys(found.doubts))
    found.notes += [*slips, *gate.host.notes]
    if {FormulaEncoder, Quantiles} <= found.scope.parts.keys():
        found.notes.append(
            "knots that the formula does not give are placed from the rows of all sites, so a "
            "piece of a spline may yet hold too few of this site's; that is checked when it is "
            "asked"
        )
    if stopped and not found.refusals:
        found.notes.append(
            f"on this file alone the analysis would stop, because {stopped}; what comes after "
            "that is checked when it is asked"
        )
    return found


def _with_codes_as_categories(data: SiteData) -> tuple[SiteData, list[str]]:
    """The data for the trial, and a note on each column that it gives the benefit of the doubt.

    A lone "3a" among the stages 1, 2 and 3 looks like a slip, but may be common at other sites.
    """
    columns, notes = dict(data.columns), []
    for role in sorted(columns.keys() & {"X", "y"}):
        if not isinstance(held := columns[role], pd.DataFrame | pd.Series):
            continue
        for name, column in pd.DataFrame(take(held, data.order)).items():
            if (row := _word_among_codes(column)) is not None:
                own = columns[role]
                columns[role] = own.astype({name: "category"} if role == "X" else "category")
                notes.append(
                    f"column {name!r} holds numbers, but {column.iloc[row]!r} in "
                    f"{data.describe_row(data.order[row])}: the analysis stops there unless such "
                    "words are common among all sites, or the plan lists it as categorical"
                )
    return replace(data, columns=columns), notes


def _word_among_codes(column: pd.Series) -> int | None:
    """The position of the first word, if there are few words and the numbers could be codes."""
    if cells.is_number_type(column.dtype) or cells.is_declared(column):
        return None
    values, kinds = cells.read(column)
    words, numbers = np.flatnonzero(kinds >= cells.Cell.YES_NO), values[kinds == cells.Cell.NUMBER]
    distinct = np.unique(numbers)
    is_measured = len(distinct) > MAX_NUMBERS_AMONG_WORDS or (
        2 * len(distinct) > len(numbers) and (distinct % 1).any()
    )
    has_strays = 0 < len(words) <= max(1, cells.STRAY_SHARE * len(numbers)) < len(numbers)
    return int(words[0]) if has_strays and not is_measured else None


def _try(analysis: Analysis, gate: Gate, sites: Sequence[str], found: Review) -> str | None:
    """Fit on this site alone until the rounds begin.

    A bad cell is added to the refusals. Any other error may be only for lack of the other sites,
    so its message is returned.
    """
    trial = _Trial(gate, sites, found)
    try:
        analysis.estimator(engine=trial).fit(analysis.source())
    except _Done:
        pass
    except Exception as error:
        if error is trial.own_error and isinstance(error, DataError):
            found.refusals.append(error)
        else:
            return str(error)
    return None


def _distinct(refusals: Sequence[FedspanError]) -> list[FedspanError]:
    first: dict[str, FedspanError] = {}
    for refusal in refusals:
        first.setdefault(refusal.public, refusal)
    return list(first.values())


class _Done(BaseException):
    """The trial has shown all that it can."""


class _Trial(LocalEngine):
    """An engine in which this site's answers stand for those of all sites, and go nowhere."""

    portable_only = costly_exchanges = True

    def __init__(self, gate: Gate, sites: Sequence[str], found: Review) -> None:
        self._gate, self._host, self._sites, self._found = gate, gate.host, sites, found
        self._compared = False
        self.secure, self.floors = gate.policy.secure, gate.policy.floors
        self.barred = gate.policy.barred
        #: The last error that arose at the site, and not from the coordinator's reasoning.
        self.own_error: Exception | None = None

    def open(self, source: Source) -> Census:
        tally = census(self._gate, self._host.data.names[0], self._found.scope).answer.tally
        own = Census.of(self._host.data)
        rows = dict.fromkeys(self._sites) | dict(own.rows)
        return replace(own, rows=rows, cells=plain_json(tally.get("cells", {})))

    def exchange(self, request: Request) -> Answer:
        if type(request.algorithm) is SpreadSurvey and not request.algorithm.has_moments:
            self._found.expected = request
        try:
            self._gate.prepare(request)
            self._compared = self._compared or note_findings(self._host, request.preparer)
            if request.round or request.exchange > MAX_TRIAL_EXCHANGES:
                raise _Done
            answer = self._gate.answer(request, {}).answer
        except Exception as error:
            self.own_error = error
            raise
        self._stop_if_refused()
        return replace(answer, sites=len(self._sites))

    def _stop_if_refused(self) -> None:
        """End at the first refusal, since later ones would be about the same rows."""
        if self._found.refusals:
            raise _Done
