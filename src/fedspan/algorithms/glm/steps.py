"""What the sites send before and after the solver's rounds."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from fedspan.algorithms.convex.expansion import LinearExpansion
from fedspan.algorithms.convex.families import Family, Poisson
from fedspan.algorithms.glm.design import completions
from fedspan.algorithms.glm.negbin import NegativeBinomial
from fedspan.core.cohort import Cohort
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import PerSite, summed
from fedspan.core.types import Array, Arrays

#: A row with less curvature than this, for its weight, no longer influences a Newton step.
NEGLIGIBLE_CURVATURE = 1e-20
#: The sum of this power stands for a maximum, which it overstates 2.4 times at a million rows.
PROBE_POWER = 16
#: The private array that holds the sign of an infinite site effect, as run folders name it.
SEPARATION_SIGN = "escape"
INFERENCE_SUMS = summed("objective", "gradient", "pearson", "likelihood", "hessian", "information")
INFERENCE_SUMS |= summed(
    "scores", "clusters", "excess", "excess variance", "fractions", "alpha curvature"
)


@dataclass(frozen=True)
class GLMSteps:
    """The site steps of a GLM other than its solver's: the start, inference and separation."""

    family: Family
    #: The pooled mean of the outcome.
    average: float
    cov_type: str
    #: Whether d × d matrices may be formed.
    dense: bool
    #: Whether the rows name clusters within their sites, which overrules `cov_type`.
    clustered: bool = False

    threaded: ClassVar[bool] = True

    @property
    def errors(self) -> str:
        return "cluster" if self.clustered else self.cov_type

    def point(self, x: Array) -> Array:
        """Newton's unknowns: x and, for a negative binomial, α."""
        return np.append(x, self.family.alpha) if isinstance(self.family, NegativeBinomial) else x

    def at(self, point: Array) -> tuple[Self, Array]:
        """The inverse of `point`: the steps with that α, and x."""
        if not isinstance(self.family, NegativeBinomial):
            return self, point
        return replace(self, family=replace(self.family, alpha=float(point[-1]))), point[:-1]

    @site_step(
        "GLMSteps.weigh_columns",
        sends=summed("gram", "moments", "curvature", "squares", "weight", "rows", "sites", "sides")
        | summed("one-outcome sites")
        | {"one_outcome": PerSite("whether all its rows have one outcome", group="effects")},
    )
    def weigh_columns(self, cohort: Cohort) -> Reply:
        """Weighted cross-products of the columns and the outcome, and counts of rows."""
        rows, family = cohort.rows, self.family
        guess = family.link(family.first_guess(rows["y"], self.average))
        losses, slope, curvature = family.terms(guess, rows["y"])
        curvature = family.information(guess, curvature, np.ones(cohort.n_rows))
        working = guess - slope / curvature - rows["offset"]
        weight, given = rows["weight"] * curvature, rows["given weight"]
        near = LinearExpansion(cohort, guess, losses, slope, weight, family.site_effects)
        sums = {
            "gram": near.pooled_hessian() if self.dense else near.diagonals().sum(axis=0),
            "moments": (weight * working) @ near.design,
            "curvature": weight.sum(),
            "squares": weight @ (working**2 + rows["offset"] ** 2),
            "weight": given.sum(),
            "rows": np.count_nonzero(given),
            "sites": np.count_nonzero(cohort.totals(given)),
            "sides": family.separation_sides(rows["y"]) @ (given > 0),
        }
        if not family.site_effects:
            return Reply(send=sums)
        idle = np.flatnonzero(cohort.totals(rows["separation sign"]))
        facts = {cohort.names[site]: True for site in idle}
        return Reply(send=sums | {"one-outcome sites": len(idle)}, facts=facts)

    @site_step("GLMSteps.keep_whitener", sends={})
    def keep_whitener(self, cohort: Cohort, whitener: Array) -> Reply:
        """Nothing: the sites receive the matrix that whitens their columns."""
        return Reply(keep={"whitener": np.broadcast_to(whitener, (len(cohort), *whitener.shape))})

    @site_step("GLMSteps.inform", sends=INFERENCE_SUMS)
    def inform(self, cohort: Cohort, x: Array) -> Reply:
        """The deviance, likelihood, gradient, information and squared scores at the estimate."""
        near = self.family.expand(cohort, x)
        expected = self.expected(near)
        sums: Arrays = near.sums()
        least = np.maximum(1e-100 * cohort.rows["weight"], 1e-300)
        sums["pearson"] = np.sum(near.slope / np.maximum(expected.curvature, least) * near.slope)
        if not self.family.has_dispersion:
            sums["likelihood"] = self._likelihood(near, 1.0)
        if isinstance(self.family, NegativeBinomial):
            curvature = self.family.in_alpha(near.predictor, cohort.rows["y"])[2]
            sums["alpha curvature"] = -cohort.rows["weight"] @ curvature
        elif isinstance(self.family, Poisson) and self.errors == "classical":
            sums |= _excess_variance(near)
        if self.dense:
            sums["hessian"] = near.pooled_hessian()
            if expected is not near:
                sums["information"] = expected.pooled_hessian()
            if self.errors != "classical":
                by_site = self.errors == "cluster" and not self.clustered
                scores = near.gradient if by_site else self.scores(expected)
                sums["scores"] = scores.T @ scores
        if self.clustered:
            sums["clusters"] = count_clusters(cohort).sum()
        return Reply(send=sums)

    @site_step("GLMSteps.probe", sends=summed("unseparated", "with", "against"))
    def probe(self, cohort: Cohort, x: Array, step: Array) -> Reply:
        """A count of wrong predictions, and how far a step moves predictions either way."""
        near, weight = self.family.expand(cohort, x), cohort.rows["weight"]
        sides = self.family.separation_sides(cohort.rows["y"])
        influential = near.curvature > NEGLIGIBLE_CURVATURE * weight
        moves = (near.design @ step) * influential
        against = np.where(sides == 0, np.abs(moves), -sides * moves)
        margins = sides * (near.predictor - cohort.rows["offset"])
        send = {
            name: np.sum(move.clip(0, 1e15) ** PROBE_POWER)
            for name, move in {"with": sides * moves, "against": against}.items()
        }
        return Reply(send=send | {"unseparated": np.count_nonzero((margins <= 0) & (weight > 0))})

    @site_step("GLMSteps.conclude", sends=summed("likelihood", "effects", "weight"))
    def conclude(self, cohort: Cohort, x: Array, scale: Array, **matrices: Array) -> Reply:
        """The log-likelihood and, with site effects, the site's weight and effect × weight."""
        near = self.family.expand(cohort, x)
        send = {"likelihood": self._likelihood(near, float(scale))}
        if not self.family.site_effects:
            return Reply(send=send)
        each = [
            self.family.effects(own, own.rows["X"] @ x + own.rows["offset"])
            for own in completions(cohort)
        ]
        effects, weights = np.mean(each, axis=0), cohort.totals(cohort.rows["weight"])
        signs = np.sign(cohort.totals(cohort.rows["separation sign"]))
        keep = {"effect": effects, SEPARATION_SIGN: signs, "weighed": weights > 0}
        if matrices:
            variances = self._effect_variances(near, matrices)
            keep["variance"] = np.where(weights > 0, variances, 0)
        return Reply(send=send | {"effects": weights @ effects, "weight": weights.sum()}, keep=keep)

    def scores(self, near: LinearExpansion) -> Array:
        """Each row's gradient. With clusters, a cluster's stands in its first row."""
        scores: Array = near.design * near.slope[:, None]
        if not self.clustered:
            return scores
        totals = np.zeros_like(scores)
        np.add.at(totals, _first_rows(near.cohort), scores)
        return totals

    def expected(self, near: LinearExpansion) -> LinearExpansion:
        """The expansion with the expected curvature, from which all standard errors come.

        It differs from the observed curvature in gamma and negative binomial models.
        """
        weight = near.cohort.rows["weight"]
        information = self.family.information(near.predictor, near.curvature, weight)
        return near if information is near.curvature else replace(near, curvature=information)

    def _likelihood(self, near: LinearExpansion, scale: float) -> Array:
        rows = near.cohort.rows
        used = rows["weight"] > 0
        predictor, y, weight = near.predictor[used], rows["y"][used], rows["weight"][used]
        return np.asarray(self.family.log_likelihoods(predictor, y, weight, scale).sum())

    def _effect_variances(self, near: LinearExpansion, matrices: Arrays) -> Array:
        """The variance of each site's effect: its mean residual less its mean row's prediction.

        The rows must be measured from the pooled centre; `origin` is where the columns are zero.
        """
        cohort, near = near.cohort, self.expected(near)
        total = np.maximum(cohort.totals(near.curvature), 1e-100)
        means = near.site_means - matrices["origin"]
        inherited = np.vecdot(means @ matrices["covariance"], means)
        if self.cov_type == "classical":
            return np.asarray(matrices["dispersion"] / total + inherited)
        squares = near.slope**2
        overlap = np.vecdot(means @ matrices["bread"], cohort.cross(near.design, squares))
        return np.asarray(cohort.totals(squares) / total**2 - 2 * overlap / total + inherited)


def count_clusters(cohort: Cohort) -> Array:
    """For each site, its clusters that carry weight."""
    weights = np.bincount(_first_rows(cohort), cohort.rows["given weight"], cohort.n_rows)
    return cohort.totals((weights > 0).astype(int))


def _first_rows(cohort: Cohort) -> Array:
    return np.asarray(cohort.rows["cluster"] + cohort.spread(cohort.offsets[:-1]))


def _excess_variance(near: LinearExpansion) -> Arrays:
    """The sums for Dean and Lawless's (1989) test of overdispersion.

    They come twice: for weights that count copies of a row, and for weights that are the
    exposures of rates. Only rates can be fractions.
    """
    y, weight = near.cohort.rows["y"], near.cohort.rows["weight"]
    copies = np.c_[np.where(weight > 0, weight, 1), np.ones(len(y))]
    return {
        "excess": near.slope**2 @ (1 / copies) - weight @ y,
        "excess variance": 2 * near.curvature**2 @ (1 / copies),
        "fractions": np.asarray(np.count_nonzero(y % 1)),
    }
