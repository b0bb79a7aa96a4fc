"""Fitting a plan's analyses side by side, over any transport."""

import logging
import warnings
from collections.abc import Collection, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from fedspan.core.engine import Engine
from fedspan.core.errors import FedspanError, FedspanWarning
from fedspan.core.lockstep import in_lockstep
from fedspan.core.studyfolder import StudyRecord
from fedspan.core.types import Json
from fedspan.data.accounting import SINGLED_OUT
from fedspan.protocol.coordinator import Channel, Coordinator, checked_replies
from fedspan.protocol.exchange import Ask, BySite, Exchanger
from fedspan.protocol.journal import ReplyJournal
from fedspan.protocol.replay.coordinator import CheckedCoordinator
from fedspan.protocol.secure.coordinator import SecureCoordinator
from fedspan.protocol.secure.screening import PlanScreening
from fedspan.protocol.transport import Message
from fedspan.study.analysis import Analysis
from fedspan.study.plan import Plan

#: The name of the analysis that is running, so that a warning can be put down to it.
_running: ContextVar[str] = ContextVar("analysis", default="")


@dataclass
class Fitting:
    """The coordinator's part of one run of a plan.

    Args:
        saved: The folder in which it saves its progress, and from which it goes on.
        attempts: By analysis, how often it has failed in this run.
        kept: The analyses that are not asked for, since the parties have their results.
    """

    plan: Plan
    exchanger: Exchanger
    saved: Path | None = None
    attempts: Mapping[str, int] = field(default_factory=dict)
    progress: bool = False
    kept: Collection[str] = ()
    #: By analysis: the fitted estimator, or the error that stopped it.
    fitted: dict[str, Any] = field(default_factory=dict)
    errors: dict[str, Exception] = field(default_factory=dict)
    _warned: dict[str, list[warnings.WarningMessage]] = field(default_factory=dict)
    _results: dict[str, BySite] = field(default_factory=dict)
    _screening: PlanScreening | None = None

    def run(self) -> None:
        """Fit every analysis, in shared exchanges. One that fails does not stop the others."""
        exchanger = self.exchanger
        if not (asked := [each for each in self.plan.analyses if each.name not in self.kept]):
            sites = dict.fromkeys(exchanger.transport.sites, Message({}))
            checked_replies(sites, exchanger.call_roll(), exchanger.timeout)
        if any(map(self.plan.is_secure, asked)):
            file = self.saved and self.saved / "screening.json"
            self._screening = PlanScreening(exchanger, sum(self.attempts.values()), file)
        programs = {each.name: partial(self._fit_or_fail, each) for each in asked}

        def note(*details: Any) -> None:
            self._warned.setdefault(_running.get(), []).append(warnings.WarningMessage(*details))

        with warnings.catch_warnings():
            warnings.simplefilter("always", UserWarning)
            warnings.showwarning = note  # type: ignore[assignment]
            outcomes = in_lockstep(programs, self._screening or exchanger)
        for name, outcome in outcomes.items():
            if isinstance(outcome, Exception):
                self.errors[name] = outcome
            else:
                self.fitted[name] = outcome
        names: dict[tuple[str, type[Warning]], list[str]] = {}
        for name in outcomes:
            for warning in self._warnings_of(name).items():
                names.setdefault(warning, []).append(name)
        for (text, category), own in names.items():
            warnings.warn(self.titled(", ".join(own), text), category, stacklevel=2)

    @property
    def lone_error(self) -> Exception | None:
        """Why a file's one `model` failed. There is then nothing to write, and this is raised."""
        return next(iter(self.errors.values()), None) if self.plan.single else None

    def record(self, contents: Mapping[str, Json] = {}, **details: Json) -> StudyRecord:
        plan = self.plan
        return StudyRecord(
            models={analysis.name: analysis.model for analysis in plan.analyses},
            runs={name: estimator._record for name, estimator in self.fitted.items()},
            failures={name: _explained(error) for name, error in self.errors.items()},
            warnings={name: list(self._warnings_of(name)) for name in self.fitted},
            details={
                "sites": list(self.exchanger.transport.sites),
                **plan.sums(),
                "exchanges": self.exchanger.count,
                **({"contents": dict(contents)} if contents else {}),
                **details,
            },
            single=plan.single,
        )

    def tell_sites(self, timeout: float) -> BySite:
        """Send each site the results, after which it leaves. Returns their receipts."""
        study = {"failed": list(self.errors), "exchanges": self.exchanger.count}
        return self.exchanger.last(self._results, study, timeout)

    def checkpoint_of(self, name: str) -> Path:
        assert self.saved is not None
        return self.saved / ("fit" if self.plan.single else f"fit-{name}")

    def titled(self, name: str, text: str) -> str:
        """A message with its analysis's name before it, if the user gave it one."""
        return text if self.plan.single else f"{name}: {text}"

    def _fit_or_fail(self, analysis: Analysis, ask: Ask) -> Any:
        """Return the fitted estimator, or the exception that stopped it."""
        _running.set(analysis.name)
        try:
            return self._fit(analysis, ask)
        except Exception as error:
            return error

    def _fit(self, analysis: Analysis, ask: Ask) -> Any:
        exchanger, number = self.exchanger, list(self.plan.analyses).index(analysis)
        journal = self.saved and ReplyJournal(self.saved / f"replies-{analysis.name}", ask)
        channel = Channel(
            journal.ask if journal else ask,
            exchanger.transport,
            analysis.to_json(),
            f"{exchanger.run}-{number}",
            exchanger.timeout,
            self.attempts.get(analysis.name, 0),
            journal.prune if journal else lambda: None,
        )
        if self._screening is not None:
            channel = replace(channel, await_screening=partial(self._screening.wait, ask))
            if not self.plan.is_secure(analysis):
                self._screening.wait(ask)  # a plain answer cannot be taken back
        kind = SecureCoordinator if self.plan.is_secure(analysis) else Coordinator
        engine = (CheckedCoordinator if self.plan.is_checked(analysis) else kind)(channel)
        estimator = fit_on(
            self.plan,
            analysis,
            engine,
            checkpoint=self.saved and self.checkpoint_of(analysis.name),
            progress=self.progress and len(self.plan.analyses) == 1,
        )
        self._results[analysis.name] = engine.results
        if count := estimator.dropped_rows_.get(SINGLED_OUT):
            rows = f"{count:,} rows" if count >= engine.floors.level_count else "a few rows"
            warn(f"{rows} are left out, since the plan's totals would single out their people")
        return estimator

    def _warnings_of(self, name: str) -> Mapping[str, type[Warning]]:
        return {" ".join(str(w.message).split()): w.category for w in self._warned.get(name, ())}


def fit_on(plan: Plan, analysis: Analysis, engine: Engine, **runtime: Any) -> Any:
    """Fit one analysis of the plan. The coordinator does so, and each site that checks it."""
    engine.costly_exchanges = True
    policy = plan.policy(analysis)
    engine.withheld, engine.barred = policy.withheld, policy.barred
    estimator = analysis.estimator(engine=engine, **runtime)
    estimator.fit(analysis.source())
    return estimator


def _explained(error: Exception) -> str:
    if isinstance(error, FedspanError):
        return str(error)
    logging.getLogger("fedspan").error("An analysis failed unexpectedly:", exc_info=error)
    return f"it failed with {type(error).__name__}: {error}"


def warn(text: str) -> None:
    warnings.warn(text, FedspanWarning, stacklevel=2)
