"""The likelihood of a generalised linear model, on which the GLM and the mixed models build."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fedspan.algorithms.convex.expansion import LinearExpansion
from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError
from fedspan.core.types import Array, Arrays
from fedspan.regression.families import FAMILIES, Family
from fedspan.regression.links import LINKS, Linked
from fedspan.regression.model import Model, Predictor, Wording
from fedspan.regression.outcomes import Outcome
from fedspan.regression.rows import Rows
from fedspan.regression.rowwise import RowTerms
from fedspan.regression.small_cells import own_small_cells


@dataclass(frozen=True)
class GeneralizedLinear(Model):
    """A family and a link. Its log-likelihood is taken as minus half the deviance."""

    family: str = "gaussian"
    #: None stands for the family's usual one.
    link: str | None = None

    @property
    def usual(self) -> Family:
        """The family's loss under its usual link."""
        return FAMILIES[self.family]()

    @property
    def link_name(self) -> str:
        return self.link or next(iter(self.usual.links))

    @property
    def has_usual_link(self) -> bool:
        return self.link_name == next(iter(self.usual.links))

    @property
    def loss(self) -> Family:
        return self.usual if self.has_usual_link else Linked(usual=self.usual, name=self.link_name)

    @property
    def roles(self) -> tuple[str, ...]:
        return (*super().roles, "exposure") if self.link_name == "log" else super().roles

    @property
    def needs(self) -> type[Outcome]:
        return self.usual.outcome

    @property
    def wording(self) -> Wording:
        title = f"{self.family.capitalize()} regression"
        return Wording(title, self.usual.links[self.link_name], self.link_name)

    @property
    def predictors(self) -> Sequence[Predictor]:
        with np.errstate(all="ignore"):
            start = float(LINKS[self.link_name].of_mean(np.asarray(self.outcome.average)))
        return [Predictor(start=start if np.isfinite(start) else 0.0)]

    @property
    def has_dispersion(self) -> bool:
        return self.usual.has_dispersion

    @property
    def quadratic(self) -> bool:
        return self.loss.quadratic

    @property
    def outcome_in_information(self) -> bool:
        return type(self.loss).information is not Family.information

    @property
    def may_diverge(self) -> bool:
        return not self.has_dispersion and self.link_name != "identity"

    def predict(self, predictors: Array) -> Array:
        return self.loss.mean(predictors[:, 0])

    def derivatives(self, predictors: Array, y: Array) -> tuple[Array, Array, Array]:
        loss, slope, curvature = self.loss.terms(predictors[:, 0], y)
        return -loss, -slope[:, None], curvature[:, None, None]

    def replicates(self, rows: Rows, errors: str) -> Array:
        """Weights are precisions under classical errors, a share's trials, or a rate's exposure."""
        if self.has_dispersion:
            return rows.weight if errors == "classical" else super().replicates(rows, errors)
        are_rates = rows.cohort.spread(rows.cohort.totals(rows.y % 1) > 0)
        are_shares = self.family == "binomial" and not self.outcome.classes
        return np.where(are_rates | are_shares, rows.weight, super().replicates(rows, errors))

    def is_dispersed(self, errors: str) -> bool:
        """Robust errors do not take the variance of counts or shares on trust."""
        return self.has_dispersion or (errors != "classical" and not self.outcome.classes)

    def terms(self, rows: Rows, theta: Array) -> "FamilyTerms":
        return FamilyTerms.of(rows, self.loss, self.loss.expand(rows.cohort, theta))

    def first_sums(self, rows: Rows, theta: Array) -> Arrays:
        terms, sums = self.first_terms(rows, theta)
        return sums | {"score": terms.score(), "information": terms.information()}

    def first_terms(self, rows: Rows, theta: Array) -> tuple["FamilyTerms", Arrays]:
        """As R does, start from a guess at each row's mean, and regress the working outcome."""
        loss, y, used = self.loss, rows.y, rows.weight > 0
        guess, losses, working, curvature = first_regression(
            loss, rows.cohort, self.outcome.average
        )
        residuals, weight = working - rows.X @ theta, loss.weights(rows.cohort) * curvature
        near = LinearExpansion(
            rows.cohort, guess, losses, -weight * residuals, weight, loss.profiled
        )
        mass = weight.sum()
        return FamilyTerms.of(rows, loss, near), {
            "mass": mass,
            "residual squares": weight @ residuals**2,
            # What the likelihood's rounding is in proportion to.
            "size": weight @ (working**2 + rows.offset**2) + (0 if loss.quadratic else mass),
            "sides": loss.separation_sides(y) @ used,
            "saturated": loss.saturated(y[used], rows.weight[used], 1.0).sum(),
        }

    def informed(self, first: Arrays) -> Self:
        if abs(first["sides"]) == first["rows"]:
            raise DataError(f"{self.outcome.name!r} has one outcome in all rows that carry weight")
        return self


def first_regression(
    loss: Family, cohort: Cohort, average: float
) -> tuple[Array, Array, Array, Array]:
    """For each row: a guess at its predictor, its loss there, its working outcome and weight."""
    y = cohort.rows["y"]

    def near(y: Array) -> tuple[Array, Array, Array, Array]:
        guess = loss.link(loss.first_guess(y, average))
        losses, slope, curvature = loss.terms(guess, y)
        curvature = loss.information(guess, curvature, np.ones(len(y)))
        return guess, losses, guess - slope / curvature - cohort.rows["offset"], curvature

    guess, losses, working, weight = near(y)
    if own_small_cells(cohort).any():
        # A guess rests on the row's outcome, which the weight of a small cell would give away.
        weight = near(np.full(len(y), average))[-1]
    return guess, losses, working, weight


@dataclass(frozen=True, eq=False)
class FamilyTerms(RowTerms):
    """The terms of a family's loss, whose expansion they keep."""

    family: Family
    near: LinearExpansion

    @classmethod
    def of(cls, rows: Rows, family: Family, near: LinearExpansion) -> Self:
        derivatives = -near.losses, -near.slope[:, None], near.curvature[:, None, None]
        return cls(rows, [near.design], *derivatives, family, near)

    def expected(self) -> Self:
        """As in R, errors use the expected information. A canonical link's is the observed."""
        near, weight = self.near, self.family.weights(self.rows.cohort)
        information = self.family.information(near.predictor, near.curvature, weight)
        if information is near.curvature:
            return self
        return self.of(self.rows, self.family, replace(near, curvature=information))

    def statistics(self) -> Arrays:
        slope, information = self.near.slope, self.expected().near.curvature
        least = np.maximum(1e-100 * self.rows.weight, 1e-300)
        return {"pearson": self.rows.total(slope / np.maximum(information, least) * slope)}
