"""The settings of `FederatedMixed`, beside those of every regression."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedspan.core.settings import inherited, one_of, setting
from fedspan.regression.settings import RegressionSettings, name_list


@dataclass(eq=False, repr=False)
class MixedSettings(RegressionSettings):
    formula: str | None = inherited(RegressionSettings, "formula", positional=True)
    max_rounds: int | None = inherited(RegressionSettings, "max_rounds", default=50)
    family: str = setting(
        "gaussian",
        "gaussian, binomial or poisson.",
        one_of("gaussian", "binomial", "poisson"),
        positional=True,
    )
    random: str | Sequence[str] | None = setting(
        None, "The terms whose slope differs by site. The intercept always does.", name_list
    )
    reml: bool = setting(
        True, "Fit a Gaussian model by REML, and not by maximum likelihood.", flag="--reml/--ml"
    )
    laplace: bool = setting(False, "Use Laplace's approximation even for one effect.")
