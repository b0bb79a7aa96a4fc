"""FedBABU: Oh, Kim and Yun 2022."""

from dataclasses import dataclass

from fedspan.neural.group import Group
from fedspan.neural.methods.base import Method, Names
from fedspan.neural.network import NOTHING, Part
from fedspan.neural.weights import Weights


@dataclass(frozen=True)
class FedBABU(Method):
    """A shared body, trained under a head that all sites leave at its common initial weights.

    Before it is tested, and at the end, a site fine-tunes its whole model.
    """

    head: Names
    epochs: int = 1
    finetune_epochs: int = 5

    @property
    def shared(self) -> Part:
        return ~Part.of(self.head)

    @property
    def private(self) -> Part:
        return NOTHING

    def update(self, sites: Group, shared: Weights, private: Weights) -> tuple[Weights, Weights]:
        body = sites.train(shared, self.epochs, self.shared)
        return body, body

    def personalize(self, sites: Group, shared: Weights, private: Weights) -> Weights:
        return sites.train(shared, self.finetune_epochs)
