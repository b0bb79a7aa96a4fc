"""95% intervals for the AUC and for calibration, from bins of predicted risk.

The bins rise in log-odds. `outcomes` has their weights without the event, and with it. For each
outcome, `units` is how much weight counts as one independent person (Kish's design effect).
"""

import numpy as np
from scipy.special import expit, ndtri

from fedspan.core.types import Array, Json


def with_interval(name: str, estimate: float, error: float) -> Json:
    """A measure under its name, with name_low and name_high. What is not known is None."""
    figures = estimate + ndtri(0.975) * error * np.array([0, -1, 1])
    figures[0] = estimate
    if name in ("auc", "concordance"):
        figures = figures.clip(0, 1)
    plain = [x if np.isfinite(x) else None for x in figures.tolist()]
    return dict(zip((name, f"{name}_low", f"{name}_high"), plain, strict=True))


def intervals(scores: Array, outcomes: Array, units: Array, auc: float, slope: float) -> Json:
    with np.errstate(all="ignore"):
        found = with_interval("auc", auc, _delong(outcomes, units, auc))
        design = np.column_stack([np.ones(len(scores)), scores])
        errors = _errors(design, _recalibrated(slope * scores, outcomes)[1], outcomes, units)
        found |= with_interval("calibration_slope", slope, errors[1])
        # Calibration in the large: the intercept where the slope is held at 1.
        level, risks = _recalibrated(scores, outcomes)
        errors = _errors(design[:, :1], risks, outcomes, units)
    return found | with_interval("calibration_intercept", level, errors[0])


def _delong(outcomes: Array, units: Array, auc: float) -> float:
    """The error of DeLong and others (1988), from where each outcome stands among the other."""
    shares = outcomes / outcomes.sum(axis=1, keepdims=True)
    below = np.cumsum(shares, axis=1) - shares / 2
    variances = np.vecdot(shares, (np.array([1 - below[1], below[0]]) - auc) ** 2)
    return float(np.sqrt((variances / (outcomes.sum(axis=1) / units - 1)).sum()))


def _recalibrated(scores: Array, outcomes: Array) -> tuple[float, Array]:
    """The shift of the log-odds at which the events are as many as expected, and those risks."""
    from scipy.optimize import brentq

    def excess(level: float) -> float:
        return float(outcomes.sum(axis=0) @ expit(level + scores) - outcomes[1].sum())

    reach = 40 + np.abs(scores).max()
    level = brentq(excess, -reach, reach) if excess(-reach) < 0 < excess(reach) else np.nan
    return level, expit(level + scores)


def _errors(design: Array, risks: Array, outcomes: Array, units: Array) -> Array:
    """The standard errors of a logistic regression that has fitted these risks."""
    curvature = outcomes.sum(axis=0) * risks * (1 - risks)
    if not np.isfinite(curvature).all():
        return np.full(design.shape[1], np.nan)
    bread = np.linalg.pinv((design.T * curvature) @ design)
    meat = (design.T * curvature * (units @ [risks, 1 - risks])) @ design
    return np.asarray(np.sqrt((bread @ meat @ bread).diagonal()))
