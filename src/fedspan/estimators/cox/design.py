"""A table's rows as times to an event."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from fedspan.algorithms.survival.risk_sets import RiskSets
from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError, SettingError, listed
from fedspan.core.types import Array, Arrays
from fedspan.data import cells
from fedspan.data.formula import FormulaEncoder
from fedspan.data.levels import find_levels, is_yes_no, merge_levels
from fedspan.data.reading import number_column
from fedspan.data.schema import Column
from fedspan.estimators.glm.imputing import TableImputer
from fedspan.estimators.glm.response import weights


@dataclass(frozen=True)
class SurvivalDesign:
    """Prepares the rows of a Cox model. `event` is an event's label; any other is a censoring."""

    encoder: FormulaEncoder
    event: str

    threaded: ClassVar[bool] = True

    @property
    def feature_names(self) -> list[str]:
        return self.encoder.feature_names

    @property
    def cohort_bytes(self) -> int:
        return self.encoder.cohort_bytes

    @property
    def target(self) -> Column:
        assert self.encoder.target is not None
        return self.encoder.target

    def prepare(self, cohort: Cohort) -> Arrays:
        rows, describe = cohort.rows, cohort.describe_row
        prepared = self.encoder.prepare(cohort) | self.times(cohort)
        prepared["offset"] = self.encoder.offset(rows["X"], describe, cohort.describe_site())
        if strata := _strata(cohort):
            prepared["stratum"] = _joined(strata)
        return prepared | self.weights_and_clusters(cohort)

    def weights_and_clusters(self, cohort: Cohort) -> Arrays:
        rows, prepared = cohort.rows, {"weight": np.ones(cohort.n_rows)}
        if "weight" in rows:
            prepared["weight"] = weights(rows["weight"], cohort.describe_row)
        if "cluster" in rows:
            prepared["cluster"] = cells.labels(rows["cluster"])[0]
        return prepared

    def status(self, cohort: Cohort) -> Array:
        """Each row's status, as its place among the target's levels."""
        outcome = self.encoder.outcome(cohort.rows["y"], cohort.describe_row)
        return self.target.indices(outcome)

    def times(self, cohort: Cohort) -> Arrays:
        rows, describe = cohort.rows, cohort.describe_row
        times = {n: number_column(rows[n], describe) for n in ("time", "start") if n in rows}
        wrong, problem = times["time"] < 0, "is negative"
        if "start" in times:
            wrong, problem = times["time"] <= times["start"], f"is not after {rows['start'].name!r}"
        if wrong.any():
            raise DataError(
                f"{describe(int(wrong.argmax()))}: the time {rows['time'].name!r} {problem}",
                times["time"][wrong.argmax()],
            )
        return times | {"y": 1.0 * (self.status(cohort) == self.target.levels.index(self.event))}


@dataclass(frozen=True)
class SurvivalImputer(TableImputer):
    """Imputes for a Cox model, given the event and its stratum's Nelson-Aalen cumulative hazard."""

    design: SurvivalDesign

    @property
    def auxiliary_names(self) -> list[str]:
        return ["event", "hazard", *["log weight"] * ("weight" in self.roles)]

    def auxiliary(self, cohort: Cohort) -> Arrays:
        times = self.design.times(cohort)
        stratum = _joined([cohort.site_numbers, *_strata(cohort)])
        sets = RiskSets.of(stratum, times.get("start"), times["time"], times["y"] > 0)
        hazard = sets.exposures(1 / sets.totals(np.ones((cohort.n_rows, 1))))
        return {"event": times["y"], "hazard": hazard[:, 0]}


def event_level(target: Column, positive: Any, order: Sequence[str]) -> tuple[str, bool]:
    """The label that counts as the event, and whether it is a guess. `order` ends in it."""
    if not (levels := target.levels):
        raise DataError(
            f"the status {target.name!r} must come to two codes, such as 0 and 1: write the event "
            "as a condition, as in Surv(time, status == 2)"
        )
    if positive is not None:
        if (found := target.find([cells.label(positive)])[0]) < 0:
            raise SettingError(
                f"{target.name!r} has no level {positive!r} to take as the event; it has "
                f"{listed(levels, 12)}"
            )
        return levels[found], False
    if len(levels) > 2:
        raise DataError(
            f"{target.name!r} has {len(levels):,} levels ({listed(levels, 5)}): correct those that "
            "are wrong, or choose the event with --positive"
        )
    if is_yes_no(levels) and not cells.truth(levels[-1]):
        raise DataError(f"{target.name!r} says no in every row, so there is nothing to fit")
    if order and len(levels) == 2:
        return levels[[found for found in find_levels(levels, order) if found >= 0][-1]], False
    return levels[-1], not (target.ordered or is_yes_no(levels))


def _strata(cohort: Cohort) -> list[Array]:
    rows = cohort.rows
    return [_stratum(rows[role]) for role in sorted(rows) if role.startswith("strata")]


def _joined(codes: list[Array]) -> Array:
    return np.asarray(np.unique(codes, axis=1, return_inverse=True)[1].ravel())


def _stratum(column: pd.Series) -> Array:
    """Codes that join the spellings of a level, as a feature's are joined."""
    codes, labels = cells.labels(column)
    counts = dict(zip(labels, np.bincount(codes).tolist(), strict=True))
    levels = merge_levels(str(column.name), counts, as_written=cells.is_declared(column))
    return np.asarray(np.array(find_levels(list(levels), labels))[codes])
