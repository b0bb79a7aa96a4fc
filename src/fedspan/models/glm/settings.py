"""The settings of `FederatedGLM`, beside those of every regression."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fedspan.core.settings import number, one_of, setting
from fedspan.regression.settings import RegressionSettings


@dataclass(eq=False, repr=False)
class GLMSettings(RegressionSettings):
    family: Any = setting(
        "gaussian",
        "gaussian, binomial, poisson, negbin, gamma, ordinal or multinomial; or a model of your "
        "own, as module:Class.",
        positional=True,
    )
    link: str | None = setting(
        None, "logit, log, identity, probit or cloglog; by default the family's usual one."
    )
    levels: Sequence[Any] | None = setting(
        None, "An ordinal outcome's classes from the lowest, or a multinomial's from the reference."
    )
    fit_intercept: bool = setting(True, "Fit an intercept.", flag="--intercept")
    site_effects: bool = setting(False, "Give each site an intercept of its own.")
    correlation: str = setting(
        "independence",
        "exchangeable fits a GEE, in which the rows of a cluster are alike.",
        one_of("independence", "exchangeable"),
    )
    alpha: float = setting(0.0, "The strength of a penalty on the coefficients.", number(minimum=0))
    l1_ratio: float = setting(
        0.0,
        "The kind of penalty: 0 is ridge, 1 lasso, between elastic net.",
        number(minimum=0, maximum=1),
    )
    solver: str = setting(
        "auto",
        "newton sends matrices, fedsplit vectors; auto picks by width.",
        one_of("auto", "fedsplit", "newton"),
    )
