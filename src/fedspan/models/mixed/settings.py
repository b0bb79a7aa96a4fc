"""The settings of `FederatedMixed`, beside those of every regression."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedspan.core.settings import inherited, setting
from fedspan.regression.settings import RegressionSettings


@dataclass(eq=False, repr=False)
class MixedSettings(RegressionSettings):
    formula: str | None = inherited(RegressionSettings, "formula", positional=True)
    max_rounds: int | None = inherited(RegressionSettings, "max_rounds", default=50)
    family: str = setting("gaussian", "gaussian, binomial or poisson.", positional=True)
    random: str | Sequence[str] | None = setting(
        None, "The terms whose slope differs by site. The intercept always does."
    )
    reml: bool = setting(True, "Fit a Gaussian model by REML, and not by maximum likelihood.")
    laplace: bool = setting(False, "Use Laplace's approximation even for one effect.")
