"""The settings of `FederatedCox`, beside those of every regression."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from fedspan.core.checks import check_number
from fedspan.core.errors import SettingError
from fedspan.core.settings import inherited, one_of, setting
from fedspan.regression.settings import RegressionSettings, name_list

MAX_TIMES = 20


def as_list(value: Any) -> list[Any]:
    """A setting that is None, one value or several."""
    is_several = isinstance(value, Iterable) and not isinstance(value, str)
    return list(value) if is_several else [] if value is None else [value]


def time_list(name: str, value: Any) -> tuple[float, ...]:
    """A setting that is None, one time or several, in order."""
    for time in (times := as_list(value)):
        check_number(name, time, above=0)
    if len(times) > MAX_TIMES:
        raise SettingError(f"{name} takes at most {MAX_TIMES} times")
    return tuple(sorted(set(map(float, times))))


@dataclass(eq=False, repr=False)
class CoxSettings(RegressionSettings):
    formula: str | None = inherited(RegressionSettings, "formula", positional=True)
    max_rounds: int | None = inherited(RegressionSettings, "max_rounds", default=50)
    cov_type: str = setting(
        "auto",
        "Standard errors: classical, robust, or cluster (by site). As in R, auto is robust if a "
        "weight is not a whole number, and else classical.",
        one_of("auto", "classical", "robust", "cluster"),
    )
    competing: Sequence[Any] | str | None = setting(
        None, "The statuses that compete with the event, for Fine and Gray's model."
    )
    periods: Sequence[float] | float | None = setting(
        None, "The times at which hazard ratios may change.", time_list
    )
    varying: str | Sequence[str] | None = setting(
        None, "The terms whose hazard ratio changes by period; by default all.", name_list
    )
    baseline: str = setting(
        "site",
        "site: each has its own baseline hazard. common: one piecewise exponential for all.",
        one_of("site", "common"),
    )
    horizon: Sequence[float] | float | None = setting(
        None, "The times by which to predict absolute risks.", time_list
    )
    curves: bool | str = setting(
        False, "True for one survival curve, or a column for one curve in each of its groups."
    )
    times: Sequence[float] | None = setting(
        None, "Where to report the curves; by default at about 50 round times."
    )
    censored: Sequence[Any] | str | None = setting(
        None,
        "With a third status, those that are censorings. The others compete with the event. By "
        "default it is 0, or a label such as 'censored' or 'alive'.",
    )
    time_transform: str = setting(
        "identity",
        "Test proportional hazards against time (identity), or its log.",
        one_of("identity", "log"),
    )
