"""FedProx: Li, Sahu, Zaheer, Sanjabi, Talwalkar and Smith 2018."""

from dataclasses import dataclass

from fedspan.core.checks import check_number
from fedspan.neural.group import Group
from fedspan.neural.methods.fedavg import FedAvg
from fedspan.neural.weights import Weights


@dataclass(frozen=True)
class FedProx(FedAvg):
    """FedAvg whose local steps use g + μ(wᵢ − w), which holds a site near the shared model."""

    mu: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("mu", self.mu, minimum=0)

    def update(self, sites: Group, shared: Weights, private: Weights) -> tuple[Weights, Weights]:
        w = sites.train(shared | private, self.epochs, pull=self.mu, anchor=shared)
        return w, w
