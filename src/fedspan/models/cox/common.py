"""A baseline hazard that all sites share: a piecewise exponential model on the curves' grid.

In interval k of the grid, a row's hazard is

    (dₖ / Tₖ) exp(φₖᵀγ + xᵀβ)

dₖ/Tₖ is the interval's crude rate: its events over its person-time. φₖ are the first few Legendre
polynomials of the share of all events that come before it. They allow for those at risk growing
healthier, which is all that sets the baseline apart from the crude rates, and does so smoothly.

A free parameter for each interval would fit hardly better. It would need each column's sums by
interval, where one person is often alone. Here every sum runs over the whole follow-up.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fedspan.core.errors import DataError
from fedspan.core.types import Array, Arrays
from fedspan.models.cox.concordance import count_pairs
from fedspan.models.cox.curves.group_curve import Curve
from fedspan.models.cox.model import Cox, is_by
from fedspan.regression.families import MAX_EXPONENT
from fedspan.regression.model import Predictor, Terms
from fedspan.regression.newton import Solution
from fedspan.regression.rows import Rows

#: The highest degree of φ, and how many intervals each degree needs.
MAX_DEGREE, INTERVALS_A_DEGREE = 3, 3


@dataclass(frozen=True)
class CommonBaseline(Cox):
    """The parameters after β are γ."""

    #: The grid's cuts, and the events and the person-time of each of its intervals.
    cuts: tuple[float, ...] = ()
    events: tuple[float, ...] = ()
    person_time: tuple[float, ...] = ()
    #: The last time at which the floor's rows are known to be at risk.
    reach: float = 0.0

    agreed = (*Cox.agreed, "cuts", "events", "person_time", "reach")

    def with_site_baselines(self) -> None:
        return None

    def on_grid(self, curve: Curve) -> Self:
        """The model on the curve's intervals. One that takes no time joins the next."""
        intervals = curve.intervals
        if not (lasts := intervals["person_time"] > 0).any():
            raise DataError("there are too few events, or too little time at risk, for a baseline")
        joined: Array = (np.cumsum(lasts) - lasts).clip(max=lasts.sum() - 1)
        return replace(
            self,
            cuts=tuple(intervals["end"][lasts][:-1].tolist()),
            events=tuple(np.bincount(joined, intervals["events"]).tolist()),
            person_time=tuple(intervals["person_time"][lasts].tolist()),
            reach=curve.reach,
        )

    @property
    def shapes(self) -> Array:
        """(intervals, degrees): φ."""
        events = np.array(self.events)
        places = (2 * np.cumsum(events) - events) / max(events.sum(), 1) - 1
        degree = min(MAX_DEGREE, len(events) // INTERVALS_A_DEGREE)
        return np.asarray(np.polynomial.legendre.legvander(places, degree))

    @property
    def predictors(self) -> Sequence[Predictor]:
        degrees = range(self.shapes.shape[1])
        return [Predictor(), *(Predictor(f"baseline {k}", constant=True) for k in degrees)]

    def rates(self, gamma: Array) -> Array:
        """Each interval's baseline hazard."""
        change = np.exp((gamma @ self.shapes.T).clip(-MAX_EXPONENT, MAX_EXPONENT))
        return np.asarray(np.divide(self.events, self.person_time) * change)

    def exposures(self, start: Array | None, stop: Array) -> Array:
        """(rows, intervals): the time at risk in each."""
        low, high = np.array([-np.inf, *self.cuts]), np.array([*self.cuts, np.inf])
        entry = np.zeros((1, 1)) if start is None else start[:, None]
        return np.asarray(stop[:, None].clip(low, high) - entry.clip(low, high))

    def terms(self, rows: Rows, theta: Array) -> Terms:
        return PiecewiseLikelihood(self, rows, theta)

    def cumulative_hazards(self, rows: Rows, theta: Array, times: Array) -> Array:
        beta, gamma = np.split(theta, [rows.X.shape[1]])
        baseline = self.exposures(None, times) @ self.rates(gamma)
        baseline = np.where(times <= self.reach, baseline, np.nan)
        return np.outer(np.exp(rows.X @ beta + rows.offset), baseline)


class PiecewiseLikelihood(Terms):
    """The likelihood of each row's time at risk, and of its event."""

    def __init__(self, model: CommonBaseline, rows: Rows, theta: Array) -> None:
        self._model, self._rows, self._shapes = model, rows, model.shapes
        self._beta, gamma = np.split(theta, [rows.X.shape[1]], axis=-1)
        rates = model.rates(gamma)
        rates = rows.cohort.spread(rates) if rows.by_site else rates[None]
        predictor = (rows.times(rows.X, self._beta) + rows.offset).clip(max=MAX_EXPONENT)
        last = (~is_by(rows["time"], np.array(model.cuts))).sum(axis=1)
        #: (rows, intervals): the weighted events that are seen, and those that are expected.
        self._seen = (rows.weight * rows.y)[:, None] * (last[:, None] == np.arange(rates.shape[1]))
        self._expected = model.exposures(rows.cohort.rows.get("start"), rows["time"]) * rates
        self._expected *= (rows.weight * np.exp(predictor))[:, None]
        self._log_hazards = np.log(rates) + predictor[:, None]

    def log_likelihood(self) -> Array:
        return self._rows.total((self._seen * self._log_hazards - self._expected).sum(axis=1))

    def scores(self) -> Array:
        residuals = self._seen - self._expected
        return np.hstack([self._rows.X * residuals.sum(axis=1)[:, None], residuals @ self._shapes])

    def score(self) -> Array:
        return self._rows.total(self.scores())

    def information(self) -> Array:
        rows, shapes = self._rows, self._shapes
        columns = rows.gram(rows.X, self._expected.sum(axis=1))
        cross = rows.cross(rows.X, self._expected @ shapes)
        baseline = (shapes.T * rows.total(self._expected)[..., None, :]) @ shapes
        return np.block([[columns, cross], [cross.mT, baseline]])

    def mass(self) -> Array:
        return self._rows.total(self._seen.sum(axis=1))

    def statistics(self) -> Arrays:
        within = self._model.partial_likelihood(self._rows, self._beta)
        return {"pairs": count_pairs(within.sets, within.predictor, within.weight)}


def apart_from_baseline(solution: Solution, fields: dict[str, Any], times: Array) -> dict[str, Any]:
    """A `Fit`'s fields without γ, which goes into the baseline at these times; see `risks`."""
    model, size = solution.problem.model, len(fields["encoder"].features)
    assert isinstance(model, CommonBaseline)
    own = {name: fields[name][:size] for name in ("coefficients", "estimated")}
    own |= {"predictors": fields["predictors"][:1], "baseline": fields["baseline"][:1]}
    own["common_intervals"] = len(model.events)
    if (covariance := fields.get("covariance")) is not None:
        own["covariance"] = covariance[:size, :size]
    if not len(times):
        return fields | own
    parts = model.exposures(None, times) * model.rates(fields["coefficients"][size:])
    hazards = parts.sum(axis=1)
    shares, shapes, events = parts / hazards[:, None], model.shapes, np.array(model.events)
    slopes, means = shares @ shapes, np.zeros((len(times), size))
    variances = np.full(len(times), np.nan)
    if covariance is not None:
        V = np.nan_to_num(covariance)
        scales = np.append(fields["encoder"].scales, np.ones(shapes.shape[1]))
        V *= np.outer(scales, scales)
        cross = slopes @ V[size:, :size]
        means = -cross @ np.linalg.pinv(V[:size, :size], hermitian=True)
        # The crude rates' own noise, less the smooth part of it, which γ has.
        smooth = V[size:, size:] - np.linalg.inv((shapes.T * events) @ shapes)
        variances = np.vecdot(slopes @ smooth, slopes) + shares**2 @ (1 / events)
        variances += np.vecdot(means, cross)
    known = np.where(times <= model.reach, hazards, 0)
    return fields | own | {"common_hazards": np.column_stack([known, variances, means])}
