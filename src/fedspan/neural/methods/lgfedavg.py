"""LG-FedAvg: Liang and others 2020."""

from dataclasses import dataclass

from fedspan.neural.group import Group
from fedspan.neural.methods.base import Method, Names
from fedspan.neural.network import Part
from fedspan.neural.weights import Weights


@dataclass(frozen=True)
class LGFedAvg(Method):
    """A private body and a shared head, which take the same steps together."""

    head: Names
    epochs: int = 1

    @property
    def shared(self) -> Part:
        return Part.of(self.head)

    def update(self, sites: Group, shared: Weights, private: Weights) -> tuple[Weights, Weights]:
        model = sites.train(shared | private, self.epochs)
        return model, model
