"""The one cut that lets the FedRep paper's CIFAR experiments run on a processor in minutes."""

from dataclasses import dataclass

from fedspan.neural import FedRep
from fedspan.neural.group import Group
from fedspan.neural.network import Part
from fedspan.neural.weights import Weights


@dataclass(frozen=True)
class PlainHeadFedRep(FedRep):
    """FedRep whose head is fitted to unaugmented images, so that their features are made once."""

    def update(self, sites: Group, shared: Weights, private: Weights) -> tuple[Weights, Weights]:
        head = Part.of(self.head)
        model = sites.train(shared | private, self.head_epochs, head, augment=False)
        model = sites.train(model, self.body_epochs, ~head)
        return model, model
