"""Ditto: Li, Hu, Beirami and Smith 2021."""

from dataclasses import dataclass

from fedspan.core.checks import check_number
from fedspan.neural.group import Group
from fedspan.neural.methods.base import Method
from fedspan.neural.network import EVERYTHING, Part
from fedspan.neural.weights import Weights


@dataclass(frozen=True)
class Ditto(Method):
    """FedAvg on w, beside private models whose steps use g + λ(vᵢ − w), with λ the `penalty`.

    A site predicts with vᵢ. The w in its penalty is the one that the round began with.
    """

    epochs: int = 1
    personal_epochs: int = 1
    penalty: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("penalty", self.penalty, minimum=0)

    @property
    def private(self) -> Part:
        return EVERYTHING

    def update(self, sites: Group, shared: Weights, private: Weights) -> tuple[Weights, Weights]:
        w = sites.train(shared, self.epochs)
        v = sites.train(private, self.personal_epochs, pull=self.penalty, anchor=shared)
        return w, v
