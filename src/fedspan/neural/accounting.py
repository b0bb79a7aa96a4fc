"""How much noise a budget of differential privacy needs, by the library dp-accounting.

Without sampling, all rounds together are one Gaussian mechanism, whose ε is known exactly. With it,
the accountant composes the rounds' privacy loss distributions, which gives an upper bound.
"""

import math
from functools import cache

import dp_accounting

from fedspan.core.scope import Budget

#: The noise is within this factor of the least that would do.
_TOLERANCE = 1.002
#: Below this the distributions are too wide to compute.
_LEAST_MULTIPLIER = 0.2


@cache
def noise_multiplier(budget: Budget) -> float:
    """The noise's standard deviation over the clipping norm, so that all rounds spend at most ε."""
    exact = float(dp_accounting.get_sigma_gaussian(budget.epsilon, budget.delta))
    enough, step = 1.0001 * exact * math.sqrt(budget.rounds), 2.0
    while budget.sampling < 1 and step > _TOLERANCE:
        less = enough / step
        if less > _LEAST_MULTIPLIER and _epsilon(budget, less, budget.rounds) <= budget.epsilon:
            enough = less
        else:
            step = math.sqrt(step)
    return enough


def spent(budget: Budget, rounds: int) -> float:
    """The ε of this many of the budget's rounds."""
    return _epsilon(budget, noise_multiplier(budget), rounds)


def _epsilon(budget: Budget, multiplier: float, rounds: int) -> float:
    unsampled = dp_accounting.get_epsilon_gaussian(multiplier / math.sqrt(rounds), budget.delta)
    if budget.sampling == 1:
        return float(unsampled)
    noise = dp_accounting.GaussianDpEvent(multiplier)
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=budget.epsilon / 500)
    accountant.compose(dp_accounting.PoissonSampledDpEvent(budget.sampling, noise), rounds)
    return float(min(unsampled, accountant.get_epsilon(budget.delta)))
