"""What a plan would do with one site's file, found without asking or telling anyone."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np

from fedspan.algorithms.summaries.quantiles import Quantiles
from fedspan.core.aggregate import Answer
from fedspan.core.engine import Census
from fedspan.core.errors import DataError, FedspanError, FedspanWarning, Refusal
from fedspan.core.messages import Request
from fedspan.core.scope import Scope
from fedspan.core.sitedata import SiteData, Source
from fedspan.data.checks.reporting import note_findings
from fedspan.data.formula import FormulaEncoder
from fedspan.data.raw import raw_columns
from fedspan.disclosure.gate import Gate, Policy
from fedspan.engines.local import LocalEngine
from fedspan.study.analysis import Analysis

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
    #: What a steward should judge, and what the site would do or has noticed.
    cautions: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: Those of the notes that came from reading the file.
    reading: list[str] = field(default_factory=list)


def review(
    analyses: Sequence[Analysis],
    load: Callable[[Analysis], SiteData],
    policy: Policy,
    sites: Sequence[str],
) -> dict[str, Review]:
    reviews = {each.name: _review(each, load, policy, sites) for each in analyses}
    for first, second in combinations(reviews.values(), 2):
        if 0 < (rows := _rows_apart(first.data, second.data)) < policy.floors.level_count:
            text = (
                f"its rows differ from those of {first.analysis.name!r} in fewer than "
                f"{policy.floors.level_count} rows, which the difference of their sums singles out"
            )
            second.cautions.append(f"{text} (they differ in {rows})")
            if policy.floors.strict:
                second.refusals.append(Refusal(f"it refuses under --strict, because {text}"))
    return reviews


def _review(
    analysis: Analysis, load: Callable[[Analysis], SiteData], policy: Policy, sites: Sequence[str]
) -> Review:
    found = Review(analysis)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FedspanWarning)
        try:
            analysis.check(policy.secure)
            found.scope, found.data = analysis.scope, None
            found.data = load(analysis)
        except FedspanError as error:
            found.refusals.append(error)
            return found
        found.reading = list(dict.fromkeys(str(w.message) for w in caught if _is_ours(w)))
        if not found.data.names:
            found.notes = [*found.reading, "this site has no row for it, and adds nothing"]
            return found
        raw = raw_columns(found.data, found.scope.identifiers)
        gate = Gate(found.data, policy, *raw, refuse=found.refusals.append)
        for caution in found.scope.cautions(policy.secure):
            gate.caution(caution)
        stopped = _try(analysis, gate, sites, found)
    found.refusals = _distinct(found.refusals)
    found.cautions, found.notes = list(gate.cautions), [*found.reading, *gate.host.notes]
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


def _try(analysis: Analysis, gate: Gate, sites: Sequence[str], found: Review) -> str | None:
    """Fit on this site alone until the rounds begin. Returns why that failed, if for lack of the
    other sites."""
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


def _distinct(refusals: list[FedspanError]) -> list[FedspanError]:
    first: dict[str, FedspanError] = {}
    for refusal in refusals:
        first.setdefault(refusal.public, refusal)
    return list(first.values())


def _is_ours(warning: warnings.WarningMessage) -> bool:
    return issubclass(warning.category, FedspanWarning)


def _rows_apart(first: SiteData | None, second: SiteData | None) -> int:
    if first is None or second is None or first.lines is None or second.lines is None:
        return 0
    return len(np.setxor1d(first.lines[first.order], second.lines[second.order]))


class _Done(BaseException):
    """The trial has shown all that it can."""


class _Trial(LocalEngine):
    """One site that stands for all, and whose answers go nowhere."""

    portable_only = True

    def __init__(self, gate: Gate, sites: Sequence[str], found: Review) -> None:
        self._gate, self._host, self._sites, self._found = gate, gate.host, sites, found
        self._compared = False
        self.secure, self.floors = gate.policy.secure, gate.policy.floors
        #: The last error that arose at the site, and not from the coordinator's reasoning.
        self.own_error: Exception | None = None

    def open(self, source: Source) -> Census:
        self._gate.census(self._host.data.names[0])
        self._stop_if_refused()
        own = Census.of(self._host.data)
        return replace(own, rows=dict.fromkeys(self._sites) | dict(own.rows))

    def exchange(self, request: Request) -> Answer:
        try:
            self._gate.prepare(request, {})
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
        """What follows would name the same rows again, through the columns made from them."""
        if self._found.refusals:
            raise _Done
