"""The coordinator's side of a fit under differential privacy. No choice rests on the rows."""

import math
import warnings
from dataclasses import replace

from fedspan.core.errors import FedspanWarning
from fedspan.core.federation import Federation
from fedspan.core.scope import Budget
from fedspan.models.neural.rounds import Rounds
from fedspan.neural.accounting import noise_multiplier
from fedspan.neural.algorithm import Training
from fedspan.neural.privacy import UNITS, PrivateTraining
from fedspan.neural.tuning import Tuning

#: Under Adam, noise moves each weight by about its rate times √rounds, which this holds steady.
ROW_DRIFT = 0.3
#: The same for sites, where the clipping norm sets it.
SITE_DRIFT = 0.03
#: The mean and deviation that bytes are taken to have. They were chosen on Fashion-MNIST.
BYTES = [[64.0], [128.0]]


def private_training(
    federation: Federation, training: Training, plan: Rounds, budget: Budget
) -> PrivateTraining:
    """The training with noise, and with a rate and a clipping norm if the user gave none."""
    units = _units(federation, budget)
    if budget.delta * units >= 1:
        message = f"delta allows a whole {budget.unit} to leak: set it well under 1/{units:,}"
        warnings.warn(message, FedspanWarning, stacklevel=2)
    tuning, clip = training.tuning, plan.clip_norm
    if plan.search is not None:
        # A site's own steps are free of noise, and a row's are what Adam suits best.
        optimizer, momentum = plan.search.optimizers[0 if budget.unit == "site" else -1]
        lr = _rate(budget, optimizer, momentum)
        tuning = replace(tuning, optimizer=optimizer, momentum=momentum, lr=float(f"{lr:.2g}"))
    if clip is None and budget.unit == "site":
        noise = noise_multiplier(budget) * math.sqrt(budget.rounds)
        clip = float(f"{SITE_DRIFT * budget.sampling * federation.size / noise:.2g}")
    own = training.method, training.trainer, training.metric, training.rates, tuning
    return UNITS[budget.unit](*own, budget=budget, clip=clip or 1.0)


def noise_cautions(federation: Federation, training: PrivateTraining) -> list[str]:
    """No loss leaves the sites, so only public numbers can show that a fit is mostly noise."""
    budget, network = training.budget, training.trainer.network
    weights = sum(network.initial[name].numel() for name in training.shared)
    adding = federation.size if budget.unit == "row" else 1
    # Both are lengths of a sum over all rounds, in clipping norms.
    most = budget.rounds * budget.sampling * _units(federation, budget)
    noise = noise_multiplier(budget) * math.sqrt(budget.rounds * weights * adding)
    if noise < most:
        return []
    return [
        f"the noise outweighs all that so few {budget.unit}s can tell of {weights:,} shared "
        "weights: train fewer weights, or raise epsilon"
    ]


def scaling_of_bytes(plan: Rounds, takes_bytes: bool) -> Tuning:
    """Only the range of bytes is known without looking at them."""
    return Tuning(normalize=BYTES if plan.standardizes and takes_bytes else None)


def _units(federation: Federation, budget: Budget) -> int:
    return federation.size if budget.unit == "site" else federation.n_rows


def _rate(budget: Budget, optimizer: str, momentum: float) -> float:
    if budget.unit == "site":
        return 0.1 * math.sqrt(1 - momentum) if optimizer == "sgd" else 0.003
    return 2 * (1 - momentum) if optimizer == "sgd" else ROW_DRIFT / math.sqrt(budget.rounds)
