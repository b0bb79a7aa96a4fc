"""How much noise a budget of differential privacy needs, by Opacus's Rényi accountant."""

import logging
import warnings
from functools import cache
from typing import Any

from fedspan.core.errors import SettingError
from fedspan.core.scope import Budget

#: Opacus's own orders end at 63, which cannot show an ε much under 0.2.
_HIGH_ORDERS = [96, 128, 192, 256, 512, 1024]


@cache
def noise_multiplier(budget: Budget) -> float:
    """The noise's standard deviation over the clipping norm, so that all rounds spend at most ε."""
    accountants = _accountants()
    try:
        with warnings.catch_warnings(action="ignore"):  # of orders at the end of their range
            multiplier = accountants.utils.get_noise_multiplier(
                target_epsilon=budget.epsilon,
                target_delta=budget.delta,
                sample_rate=budget.sampling,
                steps=budget.rounds,
                epsilon_tolerance=budget.epsilon / 500,
                alphas=accountants.RDPAccountant.DEFAULT_ALPHAS + _HIGH_ORDERS,
            )
    except ValueError:
        raise SettingError(f"no noise is enough for epsilon={budget.epsilon}: raise it") from None
    return float(multiplier)


def spent(budget: Budget, rounds: int) -> float:
    """The ε of this many of the budget's rounds."""
    accountant = _accountants().RDPAccountant()
    accountant.history = [(noise_multiplier(budget), budget.sampling, rounds)]
    with warnings.catch_warnings(action="ignore"):
        return float(accountant.get_epsilon(budget.delta, accountant.DEFAULT_ALPHAS + _HIGH_ORDERS))


def _accountants() -> Any:
    # Importing Opacus gives the root logger a handler unless it has one, which would print the log.
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        import opacus.accountants.utils
    finally:
        logging.root.removeHandler(placeholder)
    return opacus.accountants
