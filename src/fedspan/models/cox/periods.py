"""Hazard ratios that change from one period of follow-up to the next.

In period k, the varying columns v have the coefficients β + γₖ, with γ₀ = 0. An event's risk set
needs only that period's coefficients, so the partial likelihood is a sum over the periods.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError, listed
from fedspan.core.rows import Design, Grouping, Levels, Prepared, Weight
from fedspan.core.types import Array, Arrays
from fedspan.data.formula import FormulaEncoder
from fedspan.models.cox.model import Cox, is_by
from fedspan.regression.collinear import independent
from fedspan.regression.model import Predictor, Terms
from fedspan.regression.rows import Rows
from fedspan.regression.start import Problem


def period_names(cuts: Sequence[float]) -> list[str]:
    ends = [f"{cut:.12g}" for cut in cuts]
    return [f"up to {ends[0]}", *map(" to ".join, pairwise(ends)), f"after {ends[-1]}"]


@dataclass(frozen=True)
class CoxByPeriod(Cox):
    """Its rows also have the "period" in which they end, and the "varying" columns.

    The parameters after β are the changes γ, period by period, in the columns' own units.
    """

    #: A period runs up to and including its cut.
    cuts: tuple[float, ...] = ()
    #: The positions of the varying columns among the encoder's.
    columns: tuple[int, ...] = ()
    encoder: FormulaEncoder | None = None

    agreed = (*Cox.agreed, "columns", "encoder")

    @property
    def names(self) -> list[str]:
        return [self.encoder.feature_names[j] for j in self.columns] if self.encoder else []

    @property
    def predictors(self) -> Sequence[Predictor]:
        changes = [f"{name}:change {p}" for p in period_names(self.cuts)[1:] for name in self.names]
        return [Predictor(), *(Predictor(name, constant=True) for name in changes)]

    def prepare(self, cohort: Cohort, prepared: dict[str, Prepared]) -> dict[str, Prepared]:
        assert self.encoder is not None
        prepared, cuts = super().prepare(cohort, prepared), np.array(self.cuts)
        X = self.encoder.transform(cohort.rows["X"], cohort.describe_row, cohort.describe_site())
        last = (~is_by(prepared["time"].values, cuts)).sum(axis=1)
        first = is_by(cuts, prepared["start"].values).sum(axis=0) if "start" in prepared else 0
        # The floors then hold for each period's events, and for each column among those at risk.
        events = np.where(prepared["y"].values > 0, last + 1, 0)
        prepared["event's period"] = Levels(events, "the period of the event")
        for k, name in enumerate(period_names(self.cuts)):
            at_risk = (first <= k) & (k <= last)
            prepared[f"at risk {name}"] = Weight(prepared["weight"].values * at_risk)
        varying = (X * self.encoder.scales)[:, list(self.columns)]
        return prepared | {"period": Grouping(last), "varying": Design(varying, self.names)}

    def designs(self, rows: Rows) -> list[Array]:
        return [rows.X, *np.tile(rows["varying"], len(self.cuts)).T[:, :, None]]

    def terms(self, rows: Rows, theta: Array) -> Terms:
        periods = range(len(self.cuts) + 1)
        views = [_InPeriod(rows.cohort, rows.by_site, k, len(self.cuts)) for k in periods]
        return _Sum([self.partial_likelihood(view, theta, view.period) for view in views])


@dataclass(frozen=True)
class _InPeriod(Rows):
    """The rows, with the design that they have during one period."""

    period: int = 0
    cuts: int = 0

    @property
    def X(self) -> Array:
        later = np.arange(1, self.cuts + 1) == self.period
        return np.hstack([self["X"], *(self["varying"] * is_now for is_now in later)])


@dataclass(frozen=True)
class _Sum(Terms):
    parts: Sequence[Terms]

    def log_likelihood(self) -> Array:
        return self._added(lambda part: part.log_likelihood())

    def score(self) -> Array:
        return self._added(lambda part: part.score())

    def information(self) -> Array:
        return self._added(lambda part: part.information())

    def scores(self) -> Array:
        return self._added(lambda part: part.scores())

    def mass(self) -> Array:
        return self._added(lambda part: part.mass())

    def statistics(self) -> Arrays:
        each = [part.statistics() for part in self.parts]
        return {name: np.sum([own[name] for own in each], axis=0) for name in each[0]}

    def _added(self, of: Callable[[Terms], Array]) -> Array:
        return np.asarray(sum(map(of, self.parts)))


def check_estimable(problem: Problem) -> None:
    """Refuse a change that no event can tell from the other coefficients."""
    model, reader, first = problem.model, problem.reader, problem.first
    assert isinstance(model, CoxByPeriod)
    changes = np.tile(reader.encoder.scales[list(model.columns)], len(model.cuts))
    scales = np.append(np.ones(reader.width), changes)
    known = independent(first["information"] / np.outer(scales, scales), float(first["mass"]))
    if not known.all():
        names = np.array([each.name for each in model.predictors[1:]])[~known[reader.width :]]
        raise DataError(
            f"{listed(names.tolist())} cannot be estimated: every period needs events at which the "
            "varying terms differ between those at risk. Choose other periods, or other terms"
        )
