"""The settings of `FederatedCox`, beside those of every regression."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fedspan.core.settings import inherited, one_of, setting
from fedspan.regression.settings import RegressionSettings


@dataclass(eq=False, repr=False)
class CoxSettings(RegressionSettings):
    formula: str | None = inherited(RegressionSettings, "formula", positional=True)
    max_rounds: int | None = inherited(RegressionSettings, "max_rounds", default=50)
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
