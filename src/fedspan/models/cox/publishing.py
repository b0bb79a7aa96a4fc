"""A study's Cox model as readers get it."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from fedspan.core.types import Array
from fedspan.data.formula.crossing import Crossing
from fedspan.models.cox.curves.tables import STEPS
from fedspan.report.readers.gate import Gate
from fedspan.report.readers.people import Other

if TYPE_CHECKING:
    from fedspan.models.cox.fit import CoxFit

_AT_RISK, _EVENTS, _EXITS = (1 + STEPS.index(name) for name in ("at_risk", "events", "exits"))


def without_small_counts(fit: "CoxFit", gate: Gate) -> "CoxFit":
    """The fit without small numbers of events or at risk, and what its withheld terms give."""
    status, event = fit.target.name, str(fit.event)
    gate.count({status: Other((event,))}, fit.n_obs - fit.n_events, status, fit.n_obs, worth=0)
    fit = replace(fit, n_events=gate.count({status: event}, fit.n_events, status, fit.n_obs, 5))
    if fit.periods:
        fit = _without_thin_periods(fit, gate)
    if fit.withheld:
        terms = {f.column for f in fit.encoder.features if f.name not in fit.withheld}
        terms -= {f.column for f in fit.encoder.features if f.name in fit.withheld}
        trends = [(term, test if term in terms else None, df) for term, test, df in fit.trends]
        fit = replace(fit, trends=trends, log_likelihood=None, concordance=None, horizon=[])
    if fit.grid is None:
        return fit
    if gate.withhold(fit.curve_steps is None or fit.curve_floor <= 1):
        # An early release's curves are exact, and so step at single people's times.
        return replace(fit, grid=None, curves_withheld=True)
    assert fit.curve_steps is not None
    return replace(fit, curve_steps=_steps(fit, fit.curve_steps.copy(), gate))


def _without_thin_periods(fit: "CoxFit", gate: Gate) -> "CoxFit":
    """A level with n events in a period has a variance of over 1/n there, which gives n away."""
    variances = fit.period_table()["std_err"].to_numpy().reshape(len(fit.varying), -1) ** 2
    has_levels = np.array([bool(Crossing(fit.encoder).compared[j]) for j in fit.varying])
    is_thin = has_levels & ~(variances * (gate.floor - 1) < 1).all(axis=1)
    if not gate.withhold(bool(is_thin.any())):
        return fit
    hidden = np.isin(np.arange(len(fit.encoder.features)), np.array(fit.varying)[is_thin])
    hidden = np.append(hidden, np.tile(is_thin, len(fit.periods)))
    covariance = fit.covariance
    return replace(
        fit,
        withheld=list(dict.fromkeys([*fit.withheld, *np.array(fit.layout.names)[hidden].tolist()])),
        coefficients=np.where(hidden, np.nan, fit.coefficients),
        covariance=None
        if covariance is None
        else np.where(hidden | hidden[:, None], np.nan, covariance),
        aic=None,
        deviance=None,
    )


def _steps(fit: "CoxFit", steps: Array, gate: Gate) -> Array:
    """The numbers at risk are estimates, but for the first, which is the size of the group."""
    steps[:, [_EVENTS, _EXITS]] = np.nan
    steps[steps[:, _AT_RISK] < gate.floor, _AT_RISK] = np.nan
    if (column := fit.roles.get("group")) and "start" not in fit.roles:
        for number, group in enumerate(fit.groups):
            own = steps[:, 0] == number
            size = np.nan_to_num(steps[own, _AT_RISK][:1]).sum().round()
            if size and gate.count({column: group}, size, worth=5) != size:
                steps[own, _AT_RISK] = np.nan
    return steps
