"""What a mixed model's run stores, its tables, and its findings in words."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from fedspan.core.errors import SettingError
from fedspan.core.private import PrivateState
from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Array
from fedspan.data.formula import FormulaEncoder
from fedspan.models.mixed.integrals import QUADRATURE_POINTS
from fedspan.regression.fit import Fit, Likelihood
from fedspan.regression.tables import coefficient_table, number

#: Below this many sites, their variance is too uncertain for z tests.
FEW_SITES = 10
METHODS = {
    "REML": "restricted maximum likelihood (REML)",
    "ML": "maximum likelihood",
    "quadrature": f"maximum likelihood with {QUADRATURE_POINTS}-point adaptive quadrature",
    "Laplace": "maximum likelihood with Laplace's approximation",
}
_MODELS = {"gaussian": "Linear", "binomial": "Logistic", "poisson": "Poisson"}


@dataclass(frozen=True, eq=False, kw_only=True)
class MixedFit(Fit):
    family: str
    #: A key of `METHODS`.
    method: str
    n_sites: int
    #: The positions of the coefficients that have a random slope.
    slopes: list[int]
    #: Of the sites' intercept and slopes, in the columns' own units, and its rank.
    effect_covariance: Array
    effect_rank: int
    residual_variance: float | None
    #: Under REML, in place of `log_likelihood`. It cannot compare models with other terms.
    restricted_log_likelihood: float | None = None

    @property
    def title(self) -> str:
        return f"{_MODELS[self.family]} mixed model"

    @property
    def effect_names(self) -> list[str]:
        return ["intercept", *(self.encoder.feature_names[place] for place in self.slopes)]

    @property
    def site_variance(self) -> float:
        """The variance of the predictor between sites, at the pooled mean of each random slope."""
        first = int(self.encoder.intercept)
        row = np.array([1, *(self.encoder.moments[place - first][0] for place in self.slopes)])
        return max(0.0, float(row @ self.effect_covariance @ row))

    @property
    def icc(self) -> float | None:
        """The sites' share of the variance; for a logistic model, of the latent variance."""
        within = np.pi**2 / 3 if self.family == "binomial" else self.residual_variance
        return None if within is None else self.site_variance / (self.site_variance + within)

    def variances(self) -> pd.DataFrame:
        names, variances = self.effect_names, self.effect_covariance.diagonal().clip(0)
        table = pd.DataFrame({"variance": variances, "sd": np.sqrt(variances)}, names)
        with np.errstate(all="ignore"):
            correlations = self.effect_covariance / np.outer(table["sd"], table["sd"])
        for j, name in enumerate(names[:-1]):
            below = np.arange(len(names)) > j
            table[f"correlation with {name}"] = np.where(below, correlations[j].clip(-1, 1), np.nan)
        if self.residual_variance is not None:
            own = {"variance": self.residual_variance, "sd": self.residual_variance**0.5}
            table = pd.concat([table, pd.DataFrame(own, ["residual"])])
        return table.rename_axis("effect")

    def site_effects(self, private: PrivateState) -> tuple[Array, Array]:
        """(sites, effects): the conditional modes, in the columns' own units, and their errors."""
        change, size = to_own_units(self.encoder, self.slopes), len(self.slopes) + 1
        modes = private.values.get("effects", np.zeros((0, size)))
        spread = private.values.get("effect_covariance", np.zeros((0, size, size)))
        variances = np.einsum("ab,jbc,ac->ja", change, spread, change).clip(0)
        return modes @ change.T, np.sqrt(variances * (self.residual_variance or 1))

    def site_table(self, private: PrivateState, level: float = 0.95) -> pd.DataFrame:
        modes, errors = self.site_effects(private)
        sites = private.names[: len(modes)]
        index = pd.MultiIndex.from_product([sites, self.effect_names], names=["site", "term"])
        return coefficient_table(
            index, modes.ravel(), errors.ravel(), level, ratio=bool(self.ratio)
        )

    def likelihood(self) -> Likelihood:
        if self.method == "REML":
            raise SettingError("a likelihood-ratio test needs maximum likelihood, not REML: --ml")
        # A variance of 0 is on the boundary, where the ratio is not χ².
        own = {
            "family or link": self.family,
            "method of fitting": self.method,
            "random effects": self.effect_names,
        }
        found = super().likelihood()
        return replace(found, setup={**found.setup, **own})

    def averaged(self, fits: Sequence[Self]) -> dict[str, Any]:
        residual = sum(fit.residual_variance or 0 for fit in fits) / len(fits)
        return {
            "effect_covariance": np.mean([fit.effect_covariance for fit in fits], axis=0),
            "effect_rank": max(fit.effect_rank for fit in fits),
            "residual_variance": residual or None,
            "restricted_log_likelihood": None,
        }

    def description(self) -> str:
        slopes = "".join(f" and slope of {name!r}" for name in self.effect_names[1:])
        extras = "".join(f", {role} {name!r}" for role, name in self.roles.items())
        return f"{self.title} of {self.outcome} with a random intercept{slopes} by site{extras}."

    def findings(self, record: RunRecord) -> list[str]:
        table, found = self.variances(), []
        effects = table.iloc[: len(self.slopes) + 1]
        spreads = [f"{name} {number(sd)}" for name, sd in effects["sd"].items()]
        spreads += [
            f"correlation of {first} and {second} {effects.iloc[k, 2 + j]:.3f}"
            for k, second in enumerate(effects.index)
            for j, first in enumerate(effects.index[:k])
            if np.isfinite(effects.iloc[k, 2 + j])
        ]
        found.append(f"Standard deviation between sites: {'; '.join(spreads)}.")
        if self.residual_variance is not None:
            found[0] += f" Within sites: {number(self.residual_variance**0.5)}."
        at = " at the slopes' mean row" if self.slopes else ""
        shares = []
        if self.icc is not None:
            latent = ", on the latent scale," if self.family == "binomial" else ""
            shares.append(f"Intraclass correlation{at}{latent} {self.icc:.3f}.")
        if self.ratio:
            # Of the larger to the smaller of two random sites (Larsen and Merlo 2005).
            median = np.exp(min(0.6744898 * np.sqrt(2 * self.site_variance), 700))
            shares.append(f"Median {self.ratio} between two sites{at} {number(median)}.")
        if self.imputations:
            figures = "the variances are the imputations' means"
        elif self.log_likelihood is None or self.aic is None:
            figures = f"REML criterion {number(-2 * (self.restricted_log_likelihood or 0), 7)}"
        else:
            figures = f"log-likelihood {number(self.log_likelihood, 7)}; AIC {number(self.aic, 7)}"
        tests = " Degrees of freedom are Satterthwaite's." if self.family == "gaussian" else ""
        return [*found, " ".join(shares), f"Fitted by {METHODS[self.method]}; {figures}.{tests}"]

    def cautions(self) -> list[str]:
        found = super().cautions()
        if self.effect_rank == 0:
            found.append(
                "the variance between sites is estimated as 0: they differ no more than chance "
                "would make them, so the coefficients are those of an ordinary regression"
            )
        elif self.effect_rank <= len(self.slopes):
            found.append(
                "the covariance of the sites' effects is singular, with a variance of 0 or a "
                "correlation of ±1: the fit is valid, but the data may not support every slope"
            )
        if self.family != "gaussian" and self.n_sites < FEW_SITES:
            found.append(
                f"with only {self.n_sites} sites their variance is uncertain and tends to be too "
                "small, as do the errors of the intercept and of effects that differ by site"
            )
        return found


def to_own_units(encoder: FormulaEncoder, slopes: Sequence[int]) -> Array:
    """The matrix that takes a site's standardised effects to the columns' own units."""
    centers, scales = encoder.centers[list(slopes)], encoder.scales[list(slopes)]
    change = np.diag(np.append(1, 1 / scales))
    change[0, 1:] = -centers / scales
    return change
