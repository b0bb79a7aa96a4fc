"""Keeping a competing event from passing for a censoring in a curve or an absolute risk.

Hazard ratios are then cause-specific, which is a fair question. But one minus a curve is no longer
anyone's risk: it is too high, since it counts those who died as if they could still relapse.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from fedspan.algorithms.all_sites import ask_all
from fedspan.core.cohort import Cohort
from fedspan.core.errors import SettingError, listed
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import Counts, Sum
from fedspan.core.types import Array
from fedspan.data import cells
from fedspan.data.formula import FormulaEncoder
from fedspan.models.cox.curves.groups import competing_levels
from fedspan.regression.reader import RowReader


def refuse_competing_events(
    federation: Federation, reader: RowReader, censored: Sequence[Any] | None, has_horizon: bool
) -> None:
    """Raise unless it is known which statuses are censorings, for a model with no `competing`.

    Curves go on to allow for the other statuses. The risks of a horizon cannot.
    """
    encoder, event = reader.encoder, reader.model.outcome.event
    status = encoder.schema.target
    assert status and encoder.target and event
    if encoder.formula.computes_outcome:
        if CensoringSurvey(encoder, event).may_compete(federation):
            raise SettingError(
                f"several values of {status.name!r} would count as censorings, and if one is an "
                "event such as a death, the risks would be too high. Give the status as it is, as "
                "in Surv(time, status), with the event in --positive, and such events in "
                "--competing or all censorings in --censored"
            )
        return
    others = competing_levels(encoder.target, event, censored)
    if others is None or (others and has_horizon):
        raise SettingError(
            f"{listed(others) if others else 'another status'} in {status.name!r} may be an "
            "event that rules this one out, such as a death, and the risks would then be too "
            "high. Name such events with --competing, or all censorings with --censored"
        )


@dataclass(frozen=True)
class CensoringSurvey:
    """Looks at the statuses that a condition, such as `status == 2`, makes censorings."""

    encoder: FormulaEncoder
    event: str

    def may_compete(self, federation: Federation) -> bool:
        status = self.encoder.schema.target
        assert status
        if status.levels:
            others = self._are_censored(pd.Series(status.levels))
            levels, codes = (tuple(compress(own, others)) for own in (status.levels, status.codes))
            return competing_levels(replace(status, levels=levels, codes=codes), "", None) != []
        if status.two_codes or not status.scale:
            return False
        federation.prepare(None)
        found = ask_all(federation, self.measure_censorings).total
        rows, total, squares = found["moments"]
        # A measurement that is held against a limit has no codes of other events.
        return not found["fractions"] and bool(rows * squares - total**2 > 1e-10 * rows * squares)

    @site_step(
        "CensoringSurvey.measure_censorings",
        sends={
            "moments": Sum("their number, and the sums of their statuses and of the squares"),
            "fractions": Counts("the sites at which some status is not a whole number"),
        },
    )
    def measure_censorings(self, cohort: Cohort) -> Reply:
        """Whether the rows without the event all have one status."""
        codes = cells.read(cohort.rows["y"])[0]
        own = codes[self._are_censored(cohort.rows["y"]) & ~np.isnan(codes)]
        fractions = np.count_nonzero(cohort.totals(np.nan_to_num(codes % 1)))
        moments = np.array([len(own), own.sum(), own @ own])
        return Reply(send={"moments": moments, "fractions": fractions})

    def _are_censored(self, status: pd.Series) -> Array:
        return np.asarray(self.encoder.outcome(status) != float(self.event))
