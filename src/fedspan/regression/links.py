"""Link functions, and a family's loss under another link than its usual one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy

from fedspan.algorithms.convex.losses import Terms
from fedspan.core.types import Array
from fedspan.regression.families import MAX_EXPONENT, Binomial, Family, Gaussian
from fedspan.regression.rowwise import where_possible

Function = Callable[[Array], Array]


class Link(NamedTuple):
    """How a mean μ follows from a predictor η. The logarithms keep their digits far into a tail."""

    of_mean: Function
    mean: Function
    #: log μ, log(1 − μ) and log dμ/dη.
    log_mean: Function
    log_rest: Function
    log_slope: Function
    #: The derivative of `log_slope`.
    bend: Function


def _exp(eta: Array) -> Array:
    return np.asarray(np.exp(np.minimum(eta, MAX_EXPONENT)))


LINKS = {
    "identity": Link(
        of_mean=np.positive,
        mean=np.positive,
        log_mean=np.log,
        log_rest=lambda eta: np.log1p(-eta),
        log_slope=np.zeros_like,
        bend=np.zeros_like,
    ),
    "log": Link(
        of_mean=np.log,
        mean=_exp,
        log_mean=np.positive,
        log_rest=lambda eta: np.log(-np.expm1(eta)),
        log_slope=lambda eta: np.minimum(eta, MAX_EXPONENT),
        bend=np.ones_like,
    ),
    "logit": Link(
        of_mean=lambda x: scipy.special.logit(x),
        mean=lambda x: scipy.special.expit(x),
        log_mean=lambda x: scipy.special.log_expit(x),
        log_rest=lambda eta: scipy.special.log_expit(-eta),
        log_slope=lambda eta: scipy.special.log_expit(eta) + scipy.special.log_expit(-eta),
        bend=lambda eta: -np.tanh(eta / 2),
    ),
    "probit": Link(
        of_mean=lambda x: scipy.special.ndtri(x),
        mean=lambda x: scipy.special.ndtr(x),
        log_mean=lambda x: scipy.special.log_ndtr(x),
        log_rest=lambda eta: scipy.special.log_ndtr(-eta),
        log_slope=lambda eta: -(eta**2 + np.log(2 * np.pi)) / 2,
        bend=np.negative,
    ),
    "cloglog": Link(
        of_mean=lambda mean: np.log(-np.log1p(-mean)),
        mean=lambda eta: -np.expm1(-_exp(eta)),
        log_mean=lambda eta: np.where(eta < -40, eta, np.log(-np.expm1(-_exp(eta)))),
        log_rest=lambda eta: -_exp(eta),
        log_slope=lambda eta: eta - _exp(eta),
        bend=lambda eta: 1 - _exp(eta),
    ),
}


@dataclass(frozen=True)
class Linked(Family):
    """The loss of the family `usual` under the link called `name`."""

    usual: Family = Gaussian()  # noqa: RUF009
    name: str = "log"

    def terms(self, predictor: Array, y: Array) -> Terms:
        derive = self._share_terms if isinstance(self.usual, Binomial) else self._mean_terms
        loss, slope, curvature = derive(predictor, y)
        value, slope, curvature = where_possible(-loss, slope, curvature)
        return -value, slope, curvature

    def information(self, predictor: Array, curvature: Array, weight: Array) -> Array:
        link = LINKS[self.name]
        if isinstance(self.usual, Binomial):
            log_variance = link.log_mean(predictor) + link.log_rest(predictor)
        else:
            power = self.usual.variance_power
            log_variance = power * link.log_mean(predictor) if power else np.zeros(1)
        information = weight * np.exp(2 * link.log_slope(predictor) - log_variance)
        return np.asarray(np.nan_to_num(information, posinf=0))

    def separation_sides(self, y: Array) -> Array:
        return self.usual.separation_sides(y)

    def mean(self, predictor: Array) -> Array:
        return LINKS[self.name].mean(predictor)

    def link(self, mean: Array) -> Array:
        return LINKS[self.name].of_mean(mean)

    def first_guess(self, y: Array, average: float) -> Array:
        # Halfway to the average, a row is weighted about as it will be at the solution.
        return (np.maximum(self.usual.first_guess(y, average), 0) + average) / 2

    def saturated(self, y: Array, weight: Array, dispersion: float) -> Array:
        return self.usual.saturated(y, weight, dispersion)

    def _share_terms(self, predictor: Array, y: Array) -> Terms:
        link, rest = LINKS[self.name], 1 - y
        log_mean, log_rest = link.log_mean(predictor), link.log_rest(predictor)
        log_slope, bend = link.log_slope(predictor), link.bend(predictor)
        up, down = np.exp(log_slope - log_mean), np.exp(log_slope - log_rest)
        exact = scipy.special.xlogy(y, y) + scipy.special.xlogy(rest, rest)
        curvature = y * up * (up - bend) + rest * down * (down + bend)
        return exact - y * log_mean - rest * log_rest, rest * down - y * up, curvature.clip(0)

    def _mean_terms(self, predictor: Array, y: Array) -> Terms:
        link, power = LINKS[self.name], self.usual.variance_power
        mean, rate = link.mean(predictor), np.exp(link.log_slope(predictor))
        loss = self.usual.terms(self.usual.link(mean), y)[0]
        slope = (mean - y) * rate / mean**power
        bend = link.bend(predictor) - (power * rate / mean if power else 0)
        return loss, slope, rate**2 / mean**power + slope * bend
