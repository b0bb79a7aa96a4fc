"""The generalised linear model, with any fixed effects for the sites."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import scipy

from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError
from fedspan.core.rows import Grouping, Prepared
from fedspan.core.types import Array, Arrays
from fedspan.data.schema import Column
from fedspan.models.glm.negbin import NegativeBinomial
from fedspan.regression.families import FAMILIES, MAX_EXPONENT, Family, Poisson
from fedspan.regression.generalized import FamilyTerms, GeneralizedLinear
from fedspan.regression.model import Wording
from fedspan.regression.outcomes import Outcome
from fedspan.regression.rows import Rows

GLM_FAMILIES = FAMILIES | {"negbin": NegativeBinomial}


@dataclass(frozen=True)
class GLM(GeneralizedLinear):
    """With `site_effects`, each site solves for an intercept of its own at every point."""

    site_effects: bool = False
    #: A negative binomial's 1/θ.
    alpha: float = 0.0
    #: With site effects, measure the rows from their site's first. That only moves the effects, and
    #: makes a column that is constant within sites exactly 0.
    within: bool = True

    agreed: ClassVar[tuple[str, ...]] = ("outcome", "alpha", "within")

    @property
    def usual(self) -> Family:
        if self.family == "negbin" or self.alpha:
            return NegativeBinomial(self.site_effects, self.alpha)
        return FAMILIES[self.family](self.site_effects)

    @property
    def wording(self) -> Wording:
        own = super().wording
        return (
            replace(own, title="Negative binomial regression") if self.family == "negbin" else own
        )

    @property
    def own_baseline(self) -> bool:
        return self.site_effects

    @property
    def site_parameters(self) -> int:
        return int(self.site_effects)

    @property
    def settings(self) -> dict[str, Any]:
        """A term that names the sites may yet turn on `site_effects`."""
        return {k: value for k, value in super().settings.items() if value or k != "site_effects"}

    def with_site_baselines(self) -> Self | None:
        return replace(self, site_effects=True) if self.has_usual_link else None

    def for_outcome(self, outcome: Outcome, target: Column) -> Self:
        model = super().for_outcome(outcome, target)
        if self.link_name == "log" and outcome.average <= 0:
            raise DataError(f"the log link needs a mean above 0, and {outcome.name!r} has none")
        if self.family != "negbin" or target.mean <= 0:
            return model
        # The columns will explain some of the counts' excess variance, so α starts at half of it.
        excess = (target.scale**2 - target.mean) / target.mean**2
        return replace(model, alpha=float(np.clip(excess / 2, 0, 10)))

    def prepare(self, cohort: Cohort, prepared: dict[str, Prepared]) -> dict[str, Prepared]:
        if not self.site_effects:
            return prepared
        design, weighted = prepared["X"], prepared["weight"].values > 0
        if self.within:
            X = design.values
            design = replace(design, values=X - cohort.spread(X[cohort.offsets[:-1]]))
        sides = cohort.totals(self.loss.separation_sides(prepared["y"].values) * weighted)
        has_one_outcome = np.abs(sides) == cohort.totals(weighted.astype(int))
        signs = cohort.spread(np.sign(sides) * has_one_outcome) * weighted
        return prepared | {"X": design, "separation sign": Grouping(signs)}

    def terms(self, rows: Rows, theta: Array) -> "GLMTerms":
        return GLMTerms.of(rows, self.loss, self.loss.expand(rows.cohort, theta))

    def informed(self, first: Arrays) -> Self:
        informed = super().informed(first)
        if first["mass"] == 0:
            raise DataError("every site has only one outcome, so site effects leave nothing to fit")
        return informed

    def first_step(self, step: Array, first: Arrays) -> Array:
        """Least squares leaves a logistic model's slopes too flat by 1 − R², as discriminant
        analysis shows. With a rare outcome they already overshoot, so the correction fades."""
        if not (self.outcome.classes and self.has_usual_link) or self.site_effects:
            return step
        score, average = first["score"], self.outcome.average
        level = score[0] / first["information"][0, 0]
        explained, total = (s - level * score[0] for s in (step @ score, first["residual squares"]))
        flat = level * (np.arange(len(step)) == 0)
        flatness = 4 * average * (1 - average) * min(explained / total, 0.5)
        return np.asarray(flat + (step - flat) / (1 - flatness))

    def at_own_sites(self, rows: Rows, predictors: Array) -> Array:
        if not self.site_effects:
            return predictors
        effects = rows.cohort.spread(self.loss.effects(rows.cohort, predictors[:, 0]))
        signs = rows["separation sign"]
        return np.where(signs == 0, predictors[:, 0] + effects, signs * MAX_EXPONENT)[:, None]

    def draw_baseline(self, rows: Rows, theta: Array, dispersion: Array, uniform: Array) -> Array:
        if not self.site_effects:
            return super().draw_baseline(rows, theta, dispersion, uniform)
        shared, cohort = self.linear_predictors(rows, theta), rows.cohort
        best = self.at_own_sites(rows, shared)[:, 0]
        information = cohort.totals(self.loss.weights(cohort) * self.loss.terms(best, rows.y)[2])
        variance = dispersion / np.where(information > 0, information, np.inf)
        noise = np.sqrt(variance) * scipy.special.ndtri(uniform[cohort.offsets[:-1]])
        return np.asarray(best - shared[:, 0] + cohort.spread(noise))

    def rescaled(self, pearson_ratio: float, errors: str) -> Self:
        """Under robust errors, Poisson counts are imputed as a negative binomial's if need be."""
        is_poisson = self.family == "poisson" and self.has_usual_link
        if not (self.family == "negbin" or (is_poisson and errors != "classical")):
            return self
        # A typical row's variance is in proportion to α + 1/μ.
        poisson = 1 / self.outcome.average
        return replace(self, alpha=max(0.0, pearson_ratio * (self.alpha + poisson) - poisson))


class GLMTerms(FamilyTerms):
    """A GLM's terms, with the sums that a model of counts needs to judge their variance."""

    def derivatives(self) -> Arrays:
        own = self.family.alpha_sums(self.near) if isinstance(self.family, NegativeBinomial) else {}
        return super().derivatives() | own

    def statistics(self) -> Arrays:
        if type(self.family) is not Poisson or self.rows.by_site:
            return super().statistics()
        # Dean and Lawless's (1989) test of overdispersion, twice: for weights that count copies of
        # a row, and for weights that are the exposures of rates. Only rates can be fractions.
        y, weight, near = self.rows.y, self.family.weights(self.rows.cohort), self.near
        copies = np.c_[np.where(weight > 0, weight, 1), np.ones(len(y))]
        return super().statistics() | {
            "excess": near.slope**2 @ (1 / copies) - weight @ y,
            "excess variance": 2 * near.curvature**2 @ (1 / copies),
            "fractions": np.asarray(np.count_nonzero(y % 1)),
        }
