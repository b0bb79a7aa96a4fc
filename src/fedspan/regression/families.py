"""The families of a generalised linear model, as losses: half the deviance of each row."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import scipy

from fedspan.algorithms.convex.losses import LeastSquares, LinearLoss, Terms, logistic_terms
from fedspan.core.cohort import Cohort
from fedspan.core.types import Array
from fedspan.regression import outcomes

#: Exponents are cut here, so that a wild trial step gives a huge loss and not an overflow.
MAX_EXPONENT = 200.0
_TINY = 1e-300


@dataclass(frozen=True)
class Family(LinearLoss):
    """A GLM's loss. With `site_effects`, it is minimised over each site's own intercept.

    That is still smooth and convex in x, so the methods never see the sites' intercepts.
    """

    site_effects: bool = False

    thread_safe = True
    outcome: ClassVar[type[outcomes.Outcome]]
    #: For each link, the usual one first: what exp(coefficient) is called, if anything.
    links: ClassVar[dict[str, str | None]]
    has_dispersion: ClassVar[bool] = False
    #: The variance grows as this power of the mean, unless the outcome is a share.
    variance_power: ClassVar[int]

    @property
    def profiled(self) -> bool:  # type: ignore[override]
        return self.site_effects

    def predictor(self, cohort: Cohort, x: Array) -> Array:
        shared = super().predictor(cohort, x)
        return shared + cohort.spread(self.effects(cohort, shared)) if self.profiled else shared

    def weights(self, cohort: Cohort) -> Array:
        """A site with one outcome has an infinite effect, and says nothing about the slopes."""
        weight: Array = cohort.rows["weight"]
        return weight * (cohort.rows["separation sign"] == 0) if self.site_effects else weight

    def effects(self, cohort: Cohort, shared: Array) -> Array:
        """Each site's best intercept, given the rest of the predictor; 0 if it has no weight."""
        weight = self.weights(cohort)
        weighed = cohort.totals(weight) > 0
        return np.where(weighed, self._intercepts(cohort, shared, cohort.rows["y"], weight), 0)

    def separation_sides(self, y: Array) -> Array:
        """1 or −1 for a row whose loss falls for ever as its predictor rises or falls; else 0."""
        return np.zeros(len(y))

    def information(self, predictor: Array, curvature: Array, weight: Array) -> Array:
        """The expectation of the curvature, from which the standard errors come."""
        return curvature

    @abstractmethod
    def mean(self, predictor: Array) -> Array: ...

    @abstractmethod
    def link(self, mean: Array) -> Array: ...

    @abstractmethod
    def first_guess(self, y: Array, average: float) -> Array:
        """A mean for each row, from its outcome and the pooled average alone."""

    @abstractmethod
    def saturated(self, y: Array, weight: Array, dispersion: float) -> Array:
        """Each row's log-likelihood if it were fitted exactly, for a weight above 0.

        At any other fit it is less by the weighted loss over the dispersion.
        """

    def _intercepts(self, cohort: Cohort, shared: Array, y: Array, weight: Array) -> Array:
        raise NotImplementedError("only a family's usual link has site effects")


@dataclass(frozen=True)
class Gaussian(Family, LeastSquares):
    outcome = outcomes.Number
    links: ClassVar = {"identity": None, "log": "mean ratio"}
    has_dispersion = True
    variance_power = 0

    def mean(self, predictor: Array) -> Array:
        return predictor

    def link(self, mean: Array) -> Array:
        return mean

    def first_guess(self, y: Array, average: float) -> Array:
        return y

    def saturated(self, y: Array, weight: Array, dispersion: float) -> Array:
        return np.asarray(-np.log(2 * np.pi * dispersion / weight) / 2)

    def _intercepts(self, cohort: Cohort, shared: Array, y: Array, weight: Array) -> Array:
        return np.asarray(cohort.totals(weight * (y - shared)) / cohort.totals(weight))


@dataclass(frozen=True)
class Binomial(Family):
    """The logit model of a y that is 0 or 1, or the share of successes among `weight` trials."""

    outcome = outcomes.Event
    links: ClassVar = {
        "logit": "odds ratio",
        "log": "risk ratio",
        "identity": None,
        "probit": None,
        "cloglog": "hazard ratio",
    }

    def terms(self, predictor: Array, y: Array) -> Terms:
        value, slope, curvature = logistic_terms(predictor, y)
        if (mixed := (y > 0) & (y < 1)).any():
            value[mixed] -= logistic_terms(self.link(y[mixed]), y[mixed])[0]
        return value, slope, curvature

    def separation_sides(self, y: Array) -> Array:
        return np.asarray((y == 1).astype(float) - (y == 0))

    def mean(self, predictor: Array) -> Array:
        odds = np.exp(-np.abs(predictor))
        return np.asarray(np.where(predictor > 0, 1, odds) / (1 + odds))

    def link(self, mean: Array) -> Array:
        return np.asarray(np.log(mean) - np.log1p(-mean))

    def first_guess(self, y: Array, average: float) -> Array:
        # From the average alone, the first step overshoots on rare outcomes.
        return 0.1 * y + 0.9 * average

    def saturated(self, y: Array, weight: Array, dispersion: float) -> Array:
        terms, shares = np.zeros(len(y)), (y > 0) & (y < 1)
        share, trials = y[shares], weight[shares]
        terms[shares] = scipy.special.gammaln(trials + 1)
        for part in (share, 1 - share):
            terms[shares] += scipy.special.xlogy(trials * part, part) - scipy.special.gammaln(
                trials * part + 1
            )
        return terms

    def _intercepts(self, cohort: Cohort, shared: Array, y: Array, weight: Array) -> Array:
        """Newton's method on log Σw(1 − y)μ = log Σwy(1 − μ), kept in a shrinking bracket."""
        failures, successes = weight * (1 - y), weight * y
        odds = np.log(cohort.totals(successes) + _TINY) - np.log(cohort.totals(failures) + _TINY)
        low, high = odds - _site_maxima(cohort, shared), odds + _site_maxima(cohort, -shared)
        effects: Array = odds - cohort.totals(shared) / cohort.sizes
        for _ in range(100):
            predictor = shared + cohort.spread(effects)
            mean, rest = self.mean(predictor), self.mean(-predictor)
            over, under = (cohort.totals(t) + _TINY for t in (failures * mean, successes * rest))
            gap = np.log(over) - np.log(under)
            slope = cohort.totals(failures * mean * rest) / over
            slope += cohort.totals(successes * mean * rest) / under
            low, high = np.where(gap < 0, effects, low), np.where(gap > 0, effects, high)
            step = -gap / (slope + _TINY)
            settled = np.abs(step) <= 1e-9
            inside = settled | ((low < effects + step) & (effects + step < high))
            effects = np.where(inside, effects + step, (low + high) / 2)
            if (settled | (high - low <= 1e-13 * np.abs(effects))).all():
                break
        return effects


@dataclass(frozen=True)
class _LogLinked(Family):
    def mean(self, predictor: Array) -> Array:
        return np.asarray(np.exp(predictor))

    def link(self, mean: Array) -> Array:
        return np.asarray(np.log(mean))


@dataclass(frozen=True)
class Poisson(_LogLinked):
    outcome = outcomes.Count
    links: ClassVar = {"log": "rate ratio", "identity": None}
    variance_power = 1

    def terms(self, predictor: Array, y: Array) -> Terms:
        predictor = np.minimum(predictor, MAX_EXPONENT)
        mean, excess = np.exp(predictor), predictor - np.log(np.where(y > 0, y, 1))
        return np.where(y > 0, y * (np.expm1(excess) - excess), mean), mean - y, mean

    def separation_sides(self, y: Array) -> Array:
        return np.where(y == 0, -1.0, 0.0)

    def first_guess(self, y: Array, average: float) -> Array:
        return (y + min(average, 1.0)) / (1 + min(1 / average, 1.0))

    def saturated(self, y: Array, weight: Array, dispersion: float) -> Array:
        return np.asarray(weight * (scipy.special.xlogy(y, y) - y - scipy.special.gammaln(y + 1)))

    def _intercepts(self, cohort: Cohort, shared: Array, y: Array, weight: Array) -> Array:
        return np.asarray(np.log(cohort.totals(weight * y)) - _log_totals(cohort, shared, weight))


@dataclass(frozen=True)
class Gamma(_LogLinked):
    outcome = outcomes.Positive
    links: ClassVar = {"log": "mean ratio", "identity": None}
    has_dispersion = True
    variance_power = 2

    def terms(self, predictor: Array, y: Array) -> Terms:
        excess = np.minimum(np.log(y) - predictor, MAX_EXPONENT)
        return np.expm1(excess) - excess, -np.expm1(excess), np.exp(excess)

    def information(self, predictor: Array, curvature: Array, weight: Array) -> Array:
        return weight

    def first_guess(self, y: Array, average: float) -> Array:
        return y

    def saturated(self, y: Array, weight: Array, dispersion: float) -> Array:
        shape = weight / dispersion
        return np.asarray(shape * (np.log(shape) - 1) - np.log(y) - scipy.special.gammaln(shape))

    def _intercepts(self, cohort: Cohort, shared: Array, y: Array, weight: Array) -> Array:
        return np.asarray(_log_totals(cohort, -shared, weight * y) - np.log(cohort.totals(weight)))


FAMILIES: dict[str, type[Family]] = {
    "gaussian": Gaussian,
    "binomial": Binomial,
    "poisson": Poisson,
    "gamma": Gamma,
}


def _site_maxima(cohort: Cohort, values: Array) -> Array:
    return np.maximum.reduceat(values, cohort.offsets[:-1])


def _log_totals(cohort: Cohort, exponents: Array, weight: Array) -> Array:
    """log Σ w·exp(exponent) for each site."""
    exponents = exponents + np.log(weight)
    top = _site_maxima(cohort, exponents)
    return np.asarray(top + np.log(cohort.totals(np.exp(exponents - cohort.spread(top)))))
