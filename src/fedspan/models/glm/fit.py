"""What a GLM's run stores beside any regression's, and its findings in words."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from fedspan.core.errors import SettingError, listed
from fedspan.core.private import PrivateState
from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Array
from fedspan.models.glm.earlier_runs import upgraded
from fedspan.models.glm.model import GLM, GLM_FAMILIES
from fedspan.models.glm.statistics import SEPARATION_SIGN
from fedspan.regression.fit import Fit, Likelihood, mean_of
from fedspan.regression.model import Model
from fedspan.regression.patients import joined_sentence
from fedspan.regression.tables import coefficient_table, number
from fedspan.report.blocks import counted
from fedspan.report.titles import Titles

#: Counts deserve a remark if they vary this much more than a Poisson model allows, and if their
#: score test is this far beyond chance.
OVERDISPERSED, BEYOND_CHANCE = 1.5, 3.0
_SOLVERS = {"newton": "federated Newton", "fedsplit": "FedSplit"}


@dataclass(frozen=True, eq=False, kw_only=True)
class GLMFit(Fit):
    family: str
    #: Whether the order of the outcome's own type chose the event.
    ordered_classes: bool = False
    solver: str
    #: FedSplit hands over to Newton's method where the likelihood becomes flat.
    finished_by: str = "newton"
    penalty: float = 0.0
    l1_ratio: float = 0.0

    dispersion: float | None = None
    pearson_ratio: float | None = None
    #: The score test of a Poisson model against counts that vary more, as a z.
    overdispersion_score: float | None = None
    #: The factor by which Pearson's statistic is too large, if weights count copies of rows.
    copies: float = 1.0
    #: A negative binomial's 1/θ, and its standard error.
    negbin_alpha: float | None = None
    negbin_alpha_error: float | None = None

    #: A GEE's working correlation, and its `Patients`.
    correlation: float | None = None
    n_patients: int = 0
    sizes_joined: bool = False

    site_effects: bool = False
    #: What was taken from the outcome before the sites solved for their effects.
    shift: float = 0.0
    #: The sites whose effect is infinite, as far as they may be named, and how many there are.
    one_outcome: dict[str, bool] = field(default_factory=dict)
    one_outcome_sites: int = 0

    private_names: ClassVar = ("effect", SEPARATION_SIGN, "weighed", "variance")

    @classmethod
    def of(cls, record: RunRecord) -> Self:
        fit = super().of(record if "encoder" in record.facts else upgraded(record))
        has_time = "exposure" in fit.roles or fit.encoder.formula.offsets
        if fit.ratio != "rate ratio" or has_time or fit.target.two_codes != ("0", "1"):
            return fit
        # A model of counts that are all 0 or 1 is one of risks (Zou 2004).
        is_standardised = fit.effect and "measure" in fit.effect
        effect = fit.effect | {"measure": "risk"} if is_standardised else fit.effect
        return replace(fit, ratio="risk ratio", effect=effect)

    def restored(self, model: Model) -> Model:
        """The model as it was fitted, for new rows."""
        model = replace(model, outcome=model.needs.as_fitted(self.target, self.classes))
        return replace(model, alpha=self.negbin_alpha or 0.0) if isinstance(model, GLM) else model

    def centred_effects(self, private: PrivateState) -> Array:
        """Each site's predictor at the pooled mean row: infinite if it has one outcome only."""
        if "effect" not in (values := private.values):
            return np.full(len(private.names), np.nan)
        effects = np.where(values["weighed"], values["effect"] + self.shift, np.nan)
        signs = values[SEPARATION_SIGN]
        return np.where(signs != 0, np.copysign(np.inf, signs), effects)

    def site_table(self, private: PrivateState, level: float = 0.95) -> pd.DataFrame:
        """The intercepts of those sites whose private state is at hand."""
        effects = self.centred_effects(private) - self.encoder.centers @ self.coefficients
        errors = np.full(len(effects), np.nan)
        if "variance" in private.values and not self.imputations:
            variances = private.values["variance"].clip(0)
            errors = np.sqrt(np.where(np.isfinite(effects), variances, np.nan))
        index = pd.Index(private.names, name="site")
        freedom = None if self.freedom is None else self.freedom[0]
        return coefficient_table(index, effects, errors, level, freedom, bool(self.ratio))

    def likelihood(self) -> Likelihood:
        if self.penalty:
            raise SettingError("a likelihood-ratio test does not hold for a model with a penalty")
        found = super().likelihood()
        if self.site_effects:
            found = replace(found, terms=("intercept", "site effects", *found.terms))
        # Each negative binomial has a θ of its own, so their deviances do not compare.
        if self.dispersion and self.deviance is not None and self.negbin_alpha is None:
            found = replace(found, deviance=self.deviance, dispersion=self.dispersion)
        return found

    def averaged(self, fits: Sequence[Self]) -> dict[str, Any]:
        names = ("dispersion", "pearson_ratio", "overdispersion_score", "negbin_alpha")
        means = {name: mean_of([vars(fit)[name] for fit in fits]) for name in names}
        return super().averaged(fits) | means | {"negbin_alpha_error": None}

    def extras(self) -> list[str]:
        extras = super().extras() + (["site effects"] if self.site_effects else [])
        if self.correlation is not None:
            extras.append("by GEE with an exchangeable correlation")
        if self.penalty:
            kind = {0.0: "ridge", 1.0: "lasso"}.get(self.l1_ratio, "elastic net")
            share = f", l1_ratio {self.l1_ratio:g}" if kind == "elastic net" else ""
            extras.append(f"{kind} penalty (alpha {self.penalty:g}{share})")
        return extras

    def findings(self, record: RunRecord) -> list[str]:
        figures = self._figures()
        if self.correlation is not None:
            figures = f"Working correlation of a patient's rows {self.correlation:.3f}. "
            figures = (figures + joined_sentence(self.sizes_joined)).strip()
        return [figures, self._errors_sentence(), self._solver_sentence(record)]

    def cautions(self) -> list[str]:
        found = super().cautions()
        if not self.penalty and self.condition_number is None:
            found.append(
                "with this many features, collinear columns and partial separation are not looked "
                "for, and would make some coefficients meaningless: set alpha above 0, or use the "
                "solver newton"
            )
        if count := self.one_outcome_sites or len(self.one_outcome):
            named = listed(list(self.one_outcome), 20)
            which = (
                named
                if len(self.one_outcome) >= count
                else f"that holds for {count:,} of the sites"
            )
            found.append(
                "a site with only one outcome has an infinite effect, and says nothing about the "
                f"other coefficients: {which}"
            )
        return found

    def footnotes(self, titles: Titles) -> list[str]:
        penalised = ["A penalty shrinks the estimates."] if self.penalty else []
        return super().footnotes(titles) + penalised

    def why_constant(self) -> str:
        return "does not vary within any site" if self.site_effects else super().why_constant()

    def guessed_event_warning(self) -> str:
        return (
            f"the model gives the odds of {self.target.name!r} = {self.classes[1]!r}, against "
            f"{self.classes[0]!r}: choose the event with --positive (positive= in Python)"
        )

    def infinite_warning(self) -> str:
        slopes = set(np.array(self.layout.names)[self.layout.slopes])
        columns = listed([name for name in self.unbounded if name in slopes]) or "the intercept"
        outcome = f"{self.target.name!r} is predicted perfectly"
        remedy = "leave the columns out, or merge rare levels"
        if self.family in GLM_FAMILIES and self.negbin_alpha is None:
            remedy = "leave the columns out, merge rare levels, or set alpha above 0"
        if self.completely_separated:
            return (
                f"complete separation: {outcome}, mainly by {columns}. The coefficients have no "
                f"finite estimate and get no standard errors: {remedy}"
            )
        return (
            f"separation: in some of the pooled rows {outcome} by {columns}. Those coefficients "
            f"have no finite estimate and get no standard errors: {remedy}"
        )

    def _figures(self) -> str:
        figures = [
            f"{'Mean deviance' if self.imputations else 'Deviance'} {number(self.deviance or 0, 7)}"
        ]
        if self.df_resid >= 0:
            figures[0] += f" on {self.df_resid:,} degrees of freedom"
        if self.aic is not None:
            figures.append(f"AIC {number(self.aic, 7)}")
        if self.dispersion not in (None, 1):
            figures.append(f"dispersion {number(self.dispersion or 0)}")
        if self.negbin_alpha:
            theta, error = 1 / self.negbin_alpha, self.negbin_alpha_error
            figures.append(f"θ {number(theta)}")
            figures[-1] += f" (standard error {number(error * theta**2)})" if error else ""
        elif self.negbin_alpha == 0:
            figures.append(
                "θ is infinite, since the counts vary no more than a Poisson model allows"
            )
        return "; ".join(figures) + "."

    def _errors_sentence(self) -> str:
        if not self.cov_type:
            return f"No standard errors: {self.no_standard_errors}."
        text, spread = (
            f"Standard errors are {self.errors}.",
            (self.pearson_ratio or 0) / self.copies,
        )
        is_clear = spread > OVERDISPERSED and (self.overdispersion_score or 0) > BEYOND_CHANCE
        if self.cov_type == "classical" and is_clear:
            text += (
                f" The counts vary {spread:.1f} times as much as a Poisson model allows, so these "
                "are too small: robust ones, or the family negbin, allow for that."
            )
        return text

    def _solver_sentence(self, record: RunRecord) -> str:
        text, rounds = f"Solver: {_SOLVERS[self.solver]}", len(record.training["history"])
        if self.finished_by != self.solver:
            text += ", then Newton where the loss became flat"
        outcome = "converged in" if record.training["converged"] else "did not converge in"
        return f"{text}; {outcome} {counted(rounds, 'round')}."
