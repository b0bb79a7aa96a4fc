"""Cox regression with a baseline hazard for each site, as a model for the regression engine."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError, SettingError, listed
from fedspan.core.rows import AsRead, Grouping, Prepared, Variable
from fedspan.core.types import Array, Arrays
from fedspan.data import cells
from fedspan.data.levels import find_levels, is_yes_no, merge_levels
from fedspan.data.reading import MIN_MAGNITUDE, RowNamer, number_column, refuse_rows, refuse_small
from fedspan.data.schema import Column
from fedspan.models.cox.likelihood import PartialLikelihood
from fedspan.models.cox.risk_sets import TIED, RiskSets
from fedspan.models.cox.subdistribution import SubdistributionSets
from fedspan.regression.declared import Declared
from fedspan.regression.model import Model, Terms, Wording
from fedspan.regression.outcomes import Outcome
from fedspan.regression.rows import Rows, cluster_totals

#: Labels of a status that cannot be the event, whatever their place among the levels.
NO_EVENT = re.compile(
    r"none|no event|event.free|alive|living|surviv(ed|or|ing)"
    r"|(?!not?\W|non\W)(.*\W)?cens(or(ed|ing)?)?(\W.*)?"
)


@dataclass(frozen=True)
class Status(Outcome):
    """Whether follow-up ended in the event. Every other class is a censoring."""

    kind = "category"
    has_event = True
    refuses_two_codings = True

    @classmethod
    def agree(cls, target: Column, declared: Declared, positive: Any) -> Self:
        if not (levels := target.levels):
            raise DataError(
                f"the status {target.name!r} must come to two codes, such as 0 and 1: write the "
                "event as a condition, as in Surv(time, status == 2)"
            )
        if positive is not None:
            if (found := target.find([cells.label(positive)])[0]) < 0:
                raise SettingError(
                    f"{target.name!r} has no level {positive!r} to take as the event; it has "
                    f"{listed(levels, 12)}"
                )
            return cls.of_classes(target, levels, event=levels[found])
        if len(levels) > 2:
            raise DataError(
                f"{target.name!r} has {len(levels):,} levels ({listed(levels, 5)}): correct those "
                "that are wrong, or choose the event with --positive"
            )
        if is_yes_no(levels) and not cells.truth(levels[-1]):
            raise DataError(f"{target.name!r} says no in every row, so there is nothing to fit")
        events = [level for level in levels if not NO_EVENT.fullmatch(cells.fold(level))]
        if len(events) == 1 < len(levels):
            return cls.of_classes(target, levels, event=events[0])
        if declared.classes and len(levels) == 2:
            last = [found for found in find_levels(levels, declared.classes) if found >= 0][-1]
            return cls.of_classes(target, levels, event=levels[last])
        guessed = not (target.ordered or is_yes_no(levels))
        return cls.of_classes(target, levels, event=levels[-1], guessed=guessed)

    def read(self, column: pd.Series, describe_row: RowNamer) -> Array:
        return 1.0 * self.is_among(column, [str(self.event)])

    def is_among(self, column: pd.Series, labels: Sequence[str]) -> Array:
        return np.asarray(np.isin(self.classes, labels)[self._indices(column)])

    def competing(self, labels: Sequence[str]) -> list[str]:
        """The classes that these labels or codes name, none of which may be the event."""
        found = Column(self.name, "category", levels=self.classes, codes=self.codes).find(labels)
        for label, place in zip(labels, found, strict=True):
            if place < 0 or self.classes[place] == self.event:
                others = listed([level for level in self.classes if level != self.event], 12)
                raise SettingError(
                    f"{label!r} cannot be a competing status: beside the event {self.event!r}, "
                    f"{self.name!r} has {others or 'no level'}"
                )
        return [level for place, level in enumerate(self.classes) if place in found]


@dataclass(frozen=True)
class Cox(Model):
    """Its rows also have a "time", and may have a "start" and a "stratum"."""

    #: g(t) in the test of proportional hazards: "identity" or "log".
    time_transform: str = "identity"
    #: The statuses that compete with the event. With any, it is Fine and Gray's model.
    competing: tuple[str, ...] = ()
    #: The mean of g over the events, from which the test measures it.
    origin: float = 0.0

    agreed: ClassVar[tuple[str, ...]] = ("outcome", "origin")
    specials = ("Surv", "strata", "cluster")
    small_sample = False
    exact_information = False
    needs = Status
    roles = ("time", "start", "strata", "cluster", "weight", "offset")
    own_baseline = True

    @property
    def wording(self) -> Wording:
        if self.competing:
            return Wording("Fine–Gray regression", ratio="subdistribution hazard ratio")
        return Wording("Cox regression", ratio="hazard ratio")

    def with_site_baselines(self) -> Self | None:
        return self

    def prepare(self, cohort: Cohort, prepared: dict[str, Prepared]) -> dict[str, Prepared]:
        if self.competing:
            status = self.outcome
            assert isinstance(status, Status)
            competes = 1.0 * status.is_among(cohort.rows["y"], status.competing(self.competing))
            prepared = prepared | {"competes": Variable(competes, "the competing status", True)}
        return prepared | read_strata(cohort) | read_times(cohort)

    def terms(self, rows: Rows, theta: Array) -> Terms:
        return self.partial_likelihood(rows, theta)

    def partial_likelihood(
        self, rows: Rows, theta: Array, period: int | None = None
    ) -> PartialLikelihood:
        """Of all the events, or of those whose rows end in this "period"."""

        def risk_sets() -> RiskSets:
            stratum, time, used = rows.groups("stratum"), rows["time"], rows.weight > 0
            event = (rows.y > 0) & used & (period is None or rows["period"] == period)
            sets = RiskSets.of(stratum, rows.cohort.rows.get("start"), time, event)
            if not self.competing:
                return sets
            status = np.where(used, rows.y + 2 * rows["competes"], np.nan)
            return SubdistributionSets.around(sets, stratum, time, status)

        sets = rows.cohort.cached(("risk sets", period), risk_sets)
        return PartialLikelihood(
            rows, theta, sets, lambda events: self._trend(rows, events) - self.origin
        )

    def cumulative_hazards(self, rows: Rows, theta: Array, times: Array) -> Array:
        """(rows, times): each row's hazard from 0 to each time, by its own stratum's baseline.

        Its risk is 1 − exp(−that). After the stratum's follow-up has ended it is NaN.
        """
        likelihood = self.partial_likelihood(rows, theta)
        stratum = np.unique(rows.groups("stratum"), return_inverse=True)[1]
        jumps, events = np.zeros(len(stratum)), likelihood.sets.events
        jumps[events] = likelihood.jumps()[0]
        baselines = cluster_totals(stratum, jumps[:, None] * is_by(rows["time"], times))
        followed = cluster_totals(stratum, rows.weight[:, None] * is_by(times, rows["time"]).T)
        baselines = np.where(followed > 0, baselines, np.nan)
        return np.asarray(baselines[stratum] * np.exp(likelihood.predictor)[:, None])

    def derivatives(self, predictors: Array, y: Array) -> tuple[Array, Array, Array]:
        """Given the baseline, the predictor is the logarithm of a row's cumulative hazard."""
        hazard = np.exp(predictors)
        return y * predictors[:, 0] - hazard[:, 0], y[:, None] - hazard, hazard[:, :, None]

    def draw_baseline(self, rows: Rows, theta: Array, dispersion: Array, uniform: Array) -> Array:
        """The logarithm of Breslow's hazard over each row's time at risk, in its own stratum.

        Each event's jump is drawn from its exponential posterior.
        """
        likelihood, cohort = self.partial_likelihood(rows, theta), rows.cohort
        sets, predictor = likelihood.sets, likelihood.predictor
        highest = cohort.spread(np.maximum.reduceat(predictor, cohort.offsets[:-1]))
        at_risk = sets.totals((rows.weight * np.exp(predictor - highest))[:, None])
        jumps = (rows.weight * -np.log(uniform))[sets.events, None] / at_risk.clip(1e-200)
        return np.asarray(np.log(sets.exposures(jumps)[:, 0].clip(1e-200)) - highest)

    def first_sums(self, rows: Rows, theta: Array) -> Arrays:
        likelihood, time = self.terms(rows, theta), rows["time"]
        events = np.flatnonzero((rows.y > 0) & (rows.weight > 0))
        return likelihood.derivatives() | {
            "mass": likelihood.mass(),
            "events": np.asarray(len(events)),
            "event_time": self._trend(rows, events).sum(),
            "follow_up": np.array([time.sum(), time @ time]),
        }

    def informed(self, first: Arrays) -> Self:
        if first["events"] == 0:
            raise DataError("no row has an event, so there is nothing to fit")
        if 0 < abs(first["follow_up"][0]) / first["rows"] < MIN_MAGNITUDE:
            refuse_small("time")
        return replace(self, origin=float(first["event_time"] / first["events"]))

    def predict(self, predictors: Array) -> Array:
        """Each row's hazard over that of the pooled mean row."""
        return np.asarray(np.exp(predictors[:, 0]))

    def can_fit_alone(self, rows: Rows) -> Array:
        return np.asarray(rows.cohort.totals(rows.y) >= rows.cohort.floors.level_count)

    def _trend(self, rows: Rows, events: Array) -> Array:
        """g(t) at these rows' events."""
        times = rows["time"][events]
        if self.time_transform == "identity":
            return np.asarray(times)
        if (times <= 0).any():
            row = rows.cohort.describe_row(int(events[times.argmin()]))
            raise DataError(f"{row}: an event at time 0 has no logarithm: test against time itself")
        return np.asarray(np.log(times))


def read_times(cohort: Cohort) -> dict[str, Prepared]:
    """Each row's "time", and its "start" if it has one."""
    rows, describe = cohort.rows, cohort.describe_row
    times = {
        name: number_column(rows[name], describe) for name in ("time", "start") if name in rows
    }
    wrong, problem = times["time"] < 0, "is negative"
    if "start" in times:
        wrong, problem = times["time"] <= times["start"], f"is not after {rows['start'].name!r}"
    refuse_rows(wrong, rows["time"], describe, f"the time {rows['time'].name!r} {problem}")
    return {name: AsRead(values) for name, values in times.items()}


def read_strata(cohort: Cohort) -> dict[str, Prepared]:
    """Each row's "stratum" within its site, if any columns make strata."""
    strata = [_codes(cohort.rows[r]) for r in sorted(cohort.rows) if r.startswith("strata")]
    if not strata:
        return {}
    return {"stratum": Grouping(np.unique(strata, axis=1, return_inverse=True)[1].ravel())}


def is_by(times: Array, ends: Array) -> Array:
    """(times, ends): whether each time is at or before each end, but for rounding."""
    return np.asarray(times[:, None] <= ends + TIED * np.abs(ends))


def _codes(column: pd.Series) -> Array:
    """Codes that join the spellings of a level, as a feature's are joined."""
    codes, labels = cells.labels(column)
    counts = dict(zip(labels, np.bincount(codes).tolist(), strict=True))
    levels = merge_levels(str(column.name), counts, as_written=cells.is_declared(column))
    return np.asarray(np.array(find_levels(list(levels), labels), int)[codes])
