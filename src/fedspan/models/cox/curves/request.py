"""The survival curves that a Cox model's settings ask for."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pandas.api.types import is_list_like

from fedspan.core.errors import FedspanWarning, SettingError
from fedspan.core.federation import Federation
from fedspan.core.release import GRID_STEP
from fedspan.core.scope import Parts
from fedspan.core.types import Array
from fedspan.models.cox.curves.follow_up import FollowUp
from fedspan.models.cox.curves.group_curve import Curve
from fedspan.models.cox.curves.groups import (
    CurveDesign,
    GroupSurvey,
    competing_levels,
    fit_curves,
    mean_and_deviation,
)
from fedspan.models.cox.curves.tables import INTERVALS, MAX_TIMES, STEPS, stacked, usual_times
from fedspan.models.cox.model import Status
from fedspan.regression.augmented import Augmented
from fedspan.regression.reader import RowReader
from fedspan.regression.start import Problem
from fedspan.regression.weighting.propensity import Weights

_NOT_FIRST = (
    "only a plan's first curves rest on exact counts, so these are less precise and more of them "
    "may be withheld: put the curves that matter most first"
)


@dataclass(frozen=True)
class CurveRequest:
    """The settings `curves`, `times` and `censored`, and whether errors are clustered by site."""

    curves: bool | str
    times: Sequence[float] | None
    censored: Any
    by_site: bool

    def check(self) -> None:
        if not isinstance(self.curves, bool | np.bool_ | str):
            raise SettingError(f"curves must be True, False or a column, not {self.curves!r}")
        if self._times is not None and not self.curves:
            raise SettingError("times say where to report the survival curves: ask for curves too")

    def parts(self) -> Parts:
        """What its requests may hold; see `Scope`."""
        if not self.curves:
            return {}
        return {
            CurveDesign: {},
            GroupSurvey: {"column": self._column},
            FollowUp: {"by_site": self.by_site},
        }

    def fit(self, problem: Problem) -> dict[str, Any]:
        """The fields of a `CoxFit` that hold the curves."""
        federation, encoder, status = (
            problem.federation,
            problem.reader.encoder,
            problem.model.outcome,
        )
        assert isinstance(status, Status) and encoder.target and status.event
        censored = self.censored
        if censored is not None:
            censored = list(censored) if is_list_like(censored) else [censored]
        competing = competing_levels(encoder.target, status.event, censored)
        moments = mean_and_deviation(problem.first["follow_up"], federation.n_rows)
        additions = problem.reader.additions if isinstance(problem.reader, Augmented) else ()
        weights = next((each for each in additions if isinstance(each, Weights)), None)
        design = CurveDesign(encoder, status, tuple(competing or ()), propensity=weights)
        survey = GroupSurvey(self._column, FollowUp(self.by_site))
        robust = problem.errors != "classical"
        anchored = GRID_STEP not in federation.engine.barred
        if not anchored and federation.floors.level_count > 1:
            warnings.warn(_NOT_FIRST, FedspanWarning, stacklevel=2)
        curves, test, robust = fit_curves(federation, design, survey, robust, anchored)
        return {
            "log_rank": test,
            "competing": competing,
            "groups": list(curves),
            "grid": usual_times(*moments) if self._times is None else self._times,
            "times_given": self._times is not None,
            "curve_steps": stacked([curve.steps for curve in curves.values()], STEPS),
            "curve_intervals": stacked([curve.intervals for curve in curves.values()], INTERVALS),
            "curve_floor": federation.floors.level_count,
            "robust_curves": robust,
        }

    def of_all_rows(self, federation: Federation, reader: RowReader) -> Curve:
        """The one curve of rows that have no groups, with every other status as a censoring."""
        status = reader.model.outcome
        assert isinstance(status, Status)
        design, survey = (
            CurveDesign(reader.encoder, status, ()),
            GroupSurvey(None, FollowUp(self.by_site)),
        )
        # Exact counts on a second grid could be subtracted from those of the groups' curves.
        (curve,) = fit_curves(federation, design, survey, robust=False, anchored=False)[0].values()
        return curve

    @property
    def _column(self) -> str | None:
        return self.curves if isinstance(self.curves, str) else None

    @property
    def _times(self) -> Array | None:
        if self.times is None:
            return None
        try:
            times = np.unique(np.asarray(self.times, float))
        except (TypeError, ValueError):
            raise SettingError(f"times must be numbers, not {self.times!r}") from None
        if not (((times >= 0) & (times < np.inf)).all() and 0 < sum(times > 0) <= MAX_TIMES):
            raise SettingError(f"times must be up to {MAX_TIMES} numbers above 0")
        return np.asarray(times[times > 0])
