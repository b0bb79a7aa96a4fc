"""Ordinal regression by cumulative links (McCullagh 1980), as R's `MASS::polr` fits it.

With thresholds ζ₁ < … < ζₖ₋₁ between the k classes, and F the inverse of the link:

    P(y ≤ j) = F(ζⱼ − η),    η = xᵀβ

A row of class j has the probability p = F(upper) − F(lower), where upper = ζⱼ − η and
lower = ζⱼ₋₁ − η. The lowest class has no lower bound, and the highest no upper one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar

import numpy as np

from fedspan.core.errors import listed
from fedspan.core.types import Array, Arrays
from fedspan.models.glm.classes import ClassModel
from fedspan.regression.links import LINKS
from fedspan.regression.model import Predictor, Wording
from fedspan.regression.outcomes import OrderedClasses
from fedspan.regression.rows import Rows
from fedspan.regression.rowwise import RowTerms
from fedspan.regression.small_cells import own_small_cells


@dataclass(frozen=True)
class Ordinal(ClassModel):
    """The proportional odds model, or its like under another link."""

    link: str = "logit"

    needs = OrderedClasses
    outcome_in_information = True
    links: ClassVar = {"logit": "odds ratio", "probit": None, "cloglog": None}

    @property
    def wording(self) -> Wording:
        remark = (
            f"The classes are, from the lowest, {listed(self.outcome.classes, 12)}. A positive "
            "coefficient makes the higher ones more likely, and 'a|b' is the threshold between two."
        )
        return Wording("Ordinal regression", self.links[self.link], self.link, remark)

    @property
    def own_baseline(self) -> bool:
        return True

    @property
    def predictors(self) -> Sequence[Predictor]:
        """η, and then the thresholds, which start where they fit the classes' pooled shares."""
        classes, counts = self.outcome.classes, self.outcome.counts
        starts = LINKS[self.link].of_mean(np.cumsum(counts)[:-1] / sum(counts))
        thresholds = [
            Predictor(f"{below}|{above}", float(start), constant=True, threshold=True)
            for (below, above), start in zip(pairwise(classes), starts, strict=True)
        ]
        return [Predictor(), *thresholds]

    def derivatives(self, predictors: Array, y: Array) -> tuple[Array, Array, Array]:
        link, rows, last = LINKS[self.link], np.arange(len(y)), predictors.shape[1] - 1
        # How each of a row's two bounds moves with the predictors. A missing one does not move.
        has_upper, has_lower = y < last, y > 0
        to_upper, to_lower = np.zeros((2, *predictors.shape))
        to_upper[rows, np.minimum(y + 1, last)], to_upper[:, 0] = has_upper, -1.0 * has_upper
        to_lower[rows, y], to_lower[:, 0] = has_lower, -1.0 * has_lower
        upper, lower = np.vecdot(to_upper, predictors), np.vecdot(to_lower, predictors)

        # F(upper) − F(lower) in the lower tail, and its mirror image where F is near 1.
        below_upper = np.where(has_upper, link.log_mean(upper), 0)
        below_lower = np.where(has_lower, link.log_mean(lower), -np.inf)
        above_upper = np.where(has_upper, link.log_rest(upper), -np.inf)
        above_lower = np.where(has_lower, link.log_rest(lower), 0)
        log_p = np.where(
            below_upper < above_lower,
            below_upper + np.log(-np.expm1(below_lower - below_upper)),
            above_lower + np.log(-np.expm1(above_upper - above_lower)),
        )

        # With f = F′, log p rises by f(upper)/p with the upper bound, and falls by f(lower)/p.
        rise = np.where(has_upper, np.exp(link.log_slope(upper) - log_p), 0)
        fall = np.where(has_lower, np.exp(link.log_slope(lower) - log_p), 0)
        slopes = rise[:, None] * to_upper - fall[:, None] * to_lower
        curvatures = _outer(slopes)
        curvatures -= (rise * link.bend(upper))[:, None, None] * _outer(to_upper)
        curvatures += (fall * link.bend(lower))[:, None, None] * _outer(to_lower)
        return log_p, slopes, curvatures

    def terms(self, rows: Rows, theta: Array) -> RowTerms:
        return OrdinalTerms(**vars(super().terms(rows, theta)), model=self, theta=theta)

    def expected_curvatures(self, predictors: Array) -> Array:
        """Each row's curvatures, averaged over the classes by their probabilities."""
        total = np.zeros((*predictors.shape, predictors.shape[1]))
        for y in range(predictors.shape[1]):
            log_p, slopes, _ = self.derivatives(predictors, np.full(len(predictors), y))
            total += np.nan_to_num(np.exp(log_p)[:, None, None] * _outer(slopes), posinf=0)
        return total

    def first_sums(self, rows: Rows, theta: Array) -> Arrays:
        """A large offset would start every row in a tail, where it has no information. So the
        first quadratic is taken without the offset, and then moved by it."""
        predictors, weight = self.linear_predictors(rows, theta), rows.weight[:, None]
        predictors[:, 0] -= rows.offset
        values, slopes, curvatures = self.derivatives(predictors, rows.y)
        if own_small_cells(rows.cohort).any():
            curvatures = self.expected_curvatures(predictors)
        slopes -= curvatures[:, 0] * rows.offset[:, None]
        weighted = weight * slopes, weight[:, None] * curvatures
        terms = RowTerms(rows, self.designs(rows), rows.weight * values, *weighted)
        return self.class_weights(rows) | {
            "score": terms.score(),
            "information": terms.information(),
            "mass": terms.mass(),
        }

    def predict(self, predictors: Array) -> Array:
        cumulative = LINKS[self.link].mean(predictors[:, 1:] - predictors[:, :1])
        return np.diff(cumulative, prepend=0, append=1)

    def can_fit_alone(self, rows: Rows) -> Array:
        """Where a middle class is absent, nothing keeps the thresholds around it in order."""
        present = rows.cohort.totals(self.outcome.targets(rows.y) * rows.weight[:, None]) > 0
        runs = np.count_nonzero(np.diff(present, prepend=False) & present, axis=1)
        return np.asarray(runs == 1)


@dataclass(frozen=True, eq=False)
class OrdinalTerms(RowTerms):
    """As in R, errors use the observed information, unless it would give away an outcome."""

    model: Ordinal
    theta: Array

    def outcome_free(self) -> RowTerms:
        curvatures = self.model.expected_curvatures(
            self.model.linear_predictors(self.rows, self.theta)
        )
        return replace(self, curvatures=self.rows.weight[:, None, None] * curvatures)


def _outer(vectors: Array) -> Array:
    return np.asarray(vectors[:, :, None] * vectors[:, None, :])
