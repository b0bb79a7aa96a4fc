"""Cox regression with a baseline hazard for each site, as a model for the regression engine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError, SettingError, listed
from fedspan.core.rows import AsRead, Grouping, Prepared
from fedspan.core.types import Array, Arrays
from fedspan.data import cells
from fedspan.data.levels import find_levels, is_yes_no, merge_levels
from fedspan.data.reading import MIN_MAGNITUDE, RowNamer, number_column, refuse_rows, refuse_small
from fedspan.data.schema import Column
from fedspan.models.cox.likelihood import PartialLikelihood
from fedspan.regression.declared import Declared
from fedspan.regression.model import Model, Wording
from fedspan.regression.outcomes import Outcome
from fedspan.regression.rows import Rows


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
        if declared.classes and len(levels) == 2:
            last = [found for found in find_levels(levels, declared.classes) if found >= 0][-1]
            return cls.of_classes(target, levels, event=levels[last])
        guessed = not (target.ordered or is_yes_no(levels))
        return cls.of_classes(target, levels, event=levels[-1], guessed=guessed)

    def read(self, column: pd.Series, describe_row: RowNamer) -> Array:
        return 1.0 * self.is_among(column, [str(self.event)])

    def is_among(self, column: pd.Series, labels: Sequence[str]) -> Array:
        return np.asarray(np.isin(self.classes, labels)[self._indices(column)])


@dataclass(frozen=True)
class Cox(Model):
    """Its rows also have a "time", and may have a "start" and a "stratum"."""

    #: g(t) in the test of proportional hazards: "identity" or "log".
    time_transform: str = "identity"
    #: The mean of g over the events, from which the test measures it.
    origin: float = 0.0

    agreed = ("outcome", "origin")
    specials = ("Surv", "strata", "cluster")
    small_sample = False
    exact_information = False
    needs = Status
    roles = ("time", "start", "strata", "cluster", "weight", "offset")
    wording = Wording("Cox regression", ratio="hazard ratio")
    own_baseline = True

    def prepare(self, cohort: Cohort, prepared: dict[str, Prepared]) -> dict[str, Prepared]:
        strata = [_codes(cohort.rows[r]) for r in sorted(cohort.rows) if r.startswith("strata")]
        if strata:
            joined = np.unique(strata, axis=1, return_inverse=True)[1].ravel()
            prepared = prepared | {"stratum": Grouping(joined)}
        return prepared | read_times(cohort)

    def terms(self, rows: Rows, theta: Array) -> PartialLikelihood:
        return PartialLikelihood(
            rows, theta, lambda events: self._trend(rows, events) - self.origin
        )

    def derivatives(self, predictors: Array, y: Array) -> tuple[Array, Array, Array]:
        """Given the baseline, the predictor is the logarithm of a row's cumulative hazard."""
        hazard = np.exp(predictors)
        return y * predictors[:, 0] - hazard[:, 0], y[:, None] - hazard, hazard[:, :, None]

    def draw_baseline(self, rows: Rows, theta: Array, dispersion: Array, uniform: Array) -> Array:
        """The logarithm of Breslow's hazard over each row's time at risk, in its own stratum.

        Each event's jump is drawn from its exponential posterior.
        """
        likelihood, cohort = self.terms(rows, theta), rows.cohort
        sets, predictor = likelihood.sets, likelihood.predictor
        highest = cohort.spread(np.maximum.reduceat(predictor, cohort.offsets[:-1]))
        at_risk = sets.totals((rows.weight * np.exp(predictor - highest))[:, None])
        jumps = (rows.weight * -np.log(uniform))[sets.events, None] / at_risk.clip(1e-200)
        return np.asarray(np.log(sets.exposures(jumps)[:, 0].clip(1e-200)) - highest)

    def first_sums(self, rows: Rows, theta: Array) -> Arrays:
        likelihood, time = self.terms(rows, theta), rows["time"]
        return likelihood.derivatives() | {
            "mass": likelihood.mass(),
            "events": np.asarray(len(likelihood.sets.events)),
            "event_time": self._trend(rows, likelihood.sets.events).sum(),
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


def _codes(column: pd.Series) -> Array:
    """Codes that join the spellings of a level, as a feature's are joined."""
    codes, labels = cells.labels(column)
    counts = dict(zip(labels, np.bincount(codes).tolist(), strict=True))
    levels = merge_levels(str(column.name), counts, as_written=cells.is_declared(column))
    return np.asarray(np.array(find_levels(list(levels), labels), int)[codes])
