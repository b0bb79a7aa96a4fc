"""Survival curves as a run stores them, and as tables at the times that the user wants."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from fedspan.core.types import Array
from fedspan.models.cox.curves.product_limit import ProductLimit, ratio
from fedspan.models.cox.risk_sets import TIED

#: The stored columns of `Curve.steps` and `Curve.intervals`, after the group's number.
STEPS = (
    "time", "at_risk", "events", "exits",
    "survival", "survival_error", "incidence", "incidence_error",
)  # fmt: skip
INTERVALS = ("end", "events", "person_time")
MAX_TIMES = 500
#: Roughly how many times are reported if none are given.
USUAL_TIMES = 50


def usual_times(mean: float, deviation: float) -> Array:
    """Round times from 0, to well past most follow-up."""
    end = max(mean + 5 * deviation, 1e-300)
    unit = 10 ** np.floor(np.log10(end / USUAL_TIMES))
    step = next(size * unit for size in (1, 2, 5, 10) if size * unit * USUAL_TIMES * 1.5 >= end)
    return np.array([float(f"{k * step:.12g}") for k in range(1, int(end / step) + 2)])


def stacked(groups: Sequence[Mapping[str, Array]], columns: Sequence[str]) -> Array:
    """The groups' columns as one array, whose first column is the group's number."""
    parts = [np.column_stack([own[name] for name in columns]) for own in groups]
    return np.vstack([np.insert(part, 0, number, axis=1) for number, part in enumerate(parts)])


def unstacked(
    rows: Array, columns: Sequence[str], groups: Sequence[str]
) -> dict[str, pd.DataFrame]:
    return {
        group: pd.DataFrame(rows[rows[:, 0] == number, 1:], columns=list(columns))
        for number, group in enumerate(groups)
    }


def read_curve(steps: pd.DataFrame, times: Array, level: float = 0.95) -> pd.DataFrame:
    """One group's survival and cumulative incidence at these times, with intervals.

    The intervals are on the logarithm, as R's `survfit` has them.
    """
    from scipy import stats

    rows = np.searchsorted(steps["time"].iloc[1:], times + TIED * np.abs(times), side="right")
    found = steps.iloc[rows].set_axis(pd.Index(times, name="time"))
    running = steps[["events", "exits"]].cumsum(skipna=False).to_numpy()[rows]
    events, exits = np.diff(running, axis=0, prepend=0).T
    table = found[["at_risk"]].assign(events=events, censored=exits - events)
    table = table.astype({name: int for name in table if table[name].notna().all()})
    for name, prefix in (("survival", ""), ("incidence", "incidence_")):
        estimate, error = found[name], found[f"{name}_error"]
        reach = np.exp((stats.norm.isf((1 - level) / 2) * error).clip(upper=700))
        table[name], table[f"{prefix}std_err"] = estimate, estimate * error
        table[f"{prefix}ci_low"] = estimate / reach
        table[f"{prefix}ci_high"] = (estimate * reach).clip(upper=1)
    return table


def life_table(times: Array, counts: Array) -> pd.DataFrame:
    """The steps of a curve that fedspan 0.1 stored as counts at time 0 and between its times.

    A row that is censored, or enters, strictly inside an interval counts as half at risk in it.
    """
    events, censored, censored_last, entered, entered_last = counts
    exits = events + censored + censored_last
    remaining = np.cumsum(entered + entered_last - exits)
    exposed = np.concatenate([entered_last[:1], remaining[:-1] + (entered - censored)[1:] / 2])
    exposed = np.maximum(exposed, events)
    limit = ProductLimit(exposed, ratio(events, exposed), ratio(events, exposed))
    error = np.where(limit.survival > 0, np.sqrt(limit.variances()[0]), np.nan)
    columns = np.append(0, times), remaining, events, exits, limit.survival, error, np.nan, np.nan
    last = np.flatnonzero(remaining + exits).max(initial=0)
    return pd.DataFrame(dict(zip(STEPS, columns, strict=True))).iloc[: last + 1]
