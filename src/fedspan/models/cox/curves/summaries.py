"""What papers read off survival curves: medians, and restricted mean survival times."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from fedspan.core.checks import check_number
from fedspan.core.types import Array
from fedspan.models.cox.curves.tables import read_curve
from fedspan.regression.tables import coefficient_table

_ROUNDING = 1e-9


def medians(curves: Mapping[str, pd.DataFrame], level: float) -> pd.DataFrame:
    """By group, when its curve falls to a half, and when the two edges of its band do."""
    check_number("level", level, above=0, below=1)
    found = []
    for steps in curves.values():
        times = steps["time"].to_numpy()[1:]
        table = read_curve(steps, times, level)[["survival", "ci_low", "ci_high"]]
        found.append([_halfway(times, shares) for shares in table.to_numpy().T])
    return pd.DataFrame(found, pd.Index(curves, name="group"), ["median", "ci_low", "ci_high"])


def _halfway(times: Array, shares: Array) -> float:
    """NaN if they do not reach a half, or do so while they are withheld."""
    reached, below = (np.flatnonzero(shares < 0.5 + side * _ROUNDING) for side in (1, -1))
    if not len(reached) or (reached[0] > 0 and np.isnan(shares[reached[0] - 1])):
        return np.nan
    # As in R, a curve that rests at a half has its median in the middle of that stretch.
    return float(times[reached[0]] + times[below[0] if len(below) else reached[0]]) / 2


def last_known(curves: Mapping[str, pd.DataFrame], times: Array) -> float:
    """The last of these times at which every group has a curve, or else the first."""
    known = np.all([read_curve(own, times)["survival"].notna() for own in curves.values()], axis=0)
    return float(times[known][-1]) if known.any() else float(times[0])


def restricted_means(curves: Mapping[str, pd.DataFrame], end: float, level: float) -> pd.DataFrame:
    """By group, the area under its curve up to `end`, and its difference from the first group's."""
    check_number("time", end, above=0)
    means, variances = np.array([_area(steps, end) for steps in curves.values()]).T
    index = pd.MultiIndex.from_product([list(curves), [end]], names=["group", "time"])
    own = coefficient_table(index, means, np.sqrt(variances), level)
    apart = coefficient_table(index, means - means[0], np.sqrt(variances + variances[0]), level)
    names = {"coef": "difference", "ci_low": "difference_low", "ci_high": "difference_high"}
    apart = apart[[*names, "p_value"]].rename(columns=names).iloc[1:]
    table = own[["coef", "std_err", "ci_low", "ci_high"]].rename(columns={"coef": "mean"})
    return table.join(apart) if len(apart) else table


def _area(steps: pd.DataFrame, end: float) -> tuple[float, float]:
    """The area, and its variance: each step of log S moves all of the area after it."""
    times = steps["time"].to_numpy()[1:]
    times = np.concatenate([[0], times[(times > 0) & (times < end)]])
    curve = read_curve(steps, times)
    later = np.cumsum((curve["survival"].to_numpy() * np.diff(times, append=end))[::-1])[::-1]
    variances = ((curve["std_err"] / curve["survival"]) ** 2).fillna(0)
    if np.isnan(read_curve(steps, np.array([end]))["survival"].item()):
        return np.nan, np.nan
    return later[0], np.maximum(later**2 @ np.diff(variances, prepend=0), 0)
