"""FedPer: Arivazhagan, Aggarwal, Singh and Choudhary 2019. The FedRep paper calls it GD-GD."""

from dataclasses import dataclass

from fedspan.neural.group import Group
from fedspan.neural.methods.base import Method, Names
from fedspan.neural.network import Part
from fedspan.neural.weights import Weights


@dataclass(frozen=True)
class FedPer(Method):
    """A shared body and a private head, which take the same steps together."""

    head: Names
    epochs: int = 1

    @property
    def shared(self) -> Part:
        return ~Part.of(self.head)

    def update(self, sites: Group, shared: Weights, private: Weights) -> tuple[Weights, Weights]:
        model = sites.train(shared | private, self.epochs)
        return model, model
