"""L2GD: Hanzely and Richtárik 2020."""

from dataclasses import dataclass

import numpy as np

from fedspan.core import seeding
from fedspan.core.checks import check_number
from fedspan.core.federation import Federation
from fedspan.core.types import Arrays
from fedspan.neural.group import Group
from fedspan.neural.methods.base import MeanTracking
from fedspan.neural.weights import Weights


@dataclass(frozen=True)
class L2GD(MeanTracking):
    """Private models that either learn or mix in a round, by one coin for all sites.

    With probability 1 − p, local epochs at the rate η/(1 − p). Otherwise

        vᵢ ← vᵢ − (ηλ/p)(vᵢ − mean v),

    where p is the `probability`, λ the `penalty`, and the mean is over all sites' stored models.
    """

    epochs: int = 1
    probability: float = 0.5
    penalty: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("probability", self.probability, above=0, below=1)
        check_number("penalty", self.penalty, minimum=0)

    def draw(self, federation: Federation) -> Arrays:
        coin = seeding.generator(federation.seed, "coin", federation.round).random()
        return {"mix": np.array(coin < self.probability)}

    def update(
        self, sites: Group, shared: Weights, private: Weights, mix: bool = False
    ) -> tuple[Weights, Weights]:
        if mix:
            mean = shared.only(sites.network.parameters)
            v = private.toward(mean, sites.lr * self.penalty / self.probability)
        else:
            v = sites.train(private, self.epochs, speed=1 / (1 - self.probability)).dense()
        return v.plus(-1, private), v
