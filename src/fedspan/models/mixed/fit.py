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
from fedspan.regression.patients import joined_sentence
from fedspan.regression.tables import coefficient_table, number

#: Below this many sites, their variance is too uncertain for z tests.
FEW_SITES = 10
#: Below this many rows a patient, Laplace's approximation to a logistic model is rough.
FEW_ROWS = 10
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
    #: If the patients have a random intercept. The sites may then have no effects.
    patient_variance: float | None = None
    n_patients: int = 0
    #: Whether some were weighed as having another number of rows; see `Patients`.
    sizes_joined: bool = False

    @property
    def title(self) -> str:
        return f"{_MODELS[self.family]} mixed model"

    @property
    def effect_names(self) -> list[str]:
        """The sites' random effects."""
        names = ["intercept", *(self.encoder.feature_names[place] for place in self.slopes)]
        return names[: len(self.effect_covariance)]

    @property
    def groups(self) -> str:
        """Who has the random intercepts, in words."""
        if self.patient_variance is None:
            return "site"
        return f"{'site and ' if self.effect_names else ''}{self.roles['cluster']!r} within site"

    @property
    def other_roles(self) -> dict[str, str]:
        return {role: name for role, name in self.roles.items() if role != "cluster"}

    @property
    def site_variance(self) -> float:
        """The variance of the predictor between sites, at the pooled mean of each random slope."""
        if not self.effect_names:
            return 0.0
        first = int(self.encoder.intercept)
        row = np.array([1, *(self.encoder.moments[place - first][0] for place in self.slopes)])
        return max(0.0, float(row @ self.effect_covariance @ row))

    @property
    def icc(self) -> float | None:
        """The random effects' share of the variance; for a logistic model, of the latent one.

        That is the correlation of two rows of one site, or with patients of one patient.
        """
        within = np.pi**2 / 3 if self.family == "binomial" else self.residual_variance
        between = self.site_variance + (self.patient_variance or 0)
        return None if within is None else between / (between + within)

    def variances(self) -> pd.DataFrame:
        names, variances = self.effect_names, self.effect_covariance.diagonal().clip(0)
        table = pd.DataFrame({"variance": variances, "sd": np.sqrt(variances)}, names)
        with np.errstate(all="ignore"):
            correlations = self.effect_covariance / np.outer(table["sd"], table["sd"])
        for j, name in enumerate(names[:-1]):
            below = np.arange(len(names)) > j
            table[f"correlation with {name}"] = np.where(below, correlations[j].clip(-1, 1), np.nan)
        if self.patient_variance is not None:
            table = table.rename({"intercept": "site"})
        for name, own in (("patient", self.patient_variance), ("residual", self.residual_variance)):
            if own is not None:
                table.loc[name, ["variance", "sd"]] = own, own**0.5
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
            "random effects": (self.groups, self.effect_names),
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
        extras = "".join(f", {role} {name!r}" for role, name in self.other_roles.items())
        effects = f"a random intercept{slopes} by {self.groups}"
        return f"{self.title} of {self.outcome} with {effects}{extras}."

    def findings(self, record: RunRecord) -> list[str]:
        table, found = self.variances(), []
        effects = table.iloc[: len(self.effect_names)]
        spreads = [f"{name} {number(sd)}" for name, sd in effects["sd"].items()]
        spreads += [
            f"correlation of {first} and {second} {effects.iloc[k, 2 + j]:.3f}"
            for k, second in enumerate(effects.index)
            for j, first in enumerate(effects.index[:k])
            if np.isfinite(effects.iloc[k, 2 + j])
        ]
        between, units = "; ".join(spreads), "sites"
        found.append(f"Standard deviation between sites: {between}.")
        if self.patient_variance is not None:
            units, own = "patients", number(self.patient_variance**0.5)
            sites = f"sites: {number(self.site_variance**0.5)}. Between " if between else ""
            found[0] = f"Standard deviation between {sites}the {self.n_patients:,} patients: {own}."
        if self.residual_variance is not None:
            found[0] += f" Within {units}: {number(self.residual_variance**0.5)}."
        found.append(joined_sentence(self.sizes_joined))
        at = " at the slopes' mean row" if self.slopes else ""
        at += " within patients" if self.patient_variance is not None else ""
        shares = []
        if self.icc is not None:
            latent = ", on the latent scale," if self.family == "binomial" else ""
            shares.append(f"Intraclass correlation{at}{latent} {self.icc:.3f}.")
        if self.ratio and self.patient_variance is None:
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
        none = {"sites": self.effect_names and not self.effect_rank}
        none["patients"] = self.patient_variance == 0
        found += [
            f"the variance between {units} is estimated as 0: they differ no more than chance "
            "would make them, so the coefficients are those of a model without their effects"
            for units, is_zero in none.items()
            if is_zero
        ]
        if 0 < self.effect_rank <= len(self.slopes):
            found.append(
                "the covariance of the sites' effects is singular, with a variance of 0 or a "
                "correlation of ±1: the fit is valid, but the data may not support every slope"
            )
        is_rough = self.method == "Laplace" and self.family == "binomial"
        if is_rough and self.n_obs < FEW_ROWS * self.n_patients:
            found.append(
                "with so few rows a patient, Laplace's approximation misjudges their variance, and "
                "the odds ratios with it: (1 | patient) alone gets quadrature, which does not"
            )
        if self.family != "gaussian" and self.effect_names and self.n_sites < FEW_SITES:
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
