"""FedRep: Collins, Hassani, Mokhtari and Shakkottai 2021, Algorithm 1."""

from dataclasses import dataclass

from fedspan.neural.group import Group
from fedspan.neural.methods.base import Method, Names
from fedspan.neural.network import Part
from fedspan.neural.weights import Weights


@dataclass(frozen=True)
class FedRep(Method):
    """A shared body and a private head, trained in turn.

    A sampled site fits its head with the body frozen, then trains the body with the head frozen,
    and sends the body.
    """

    head: Names
    head_epochs: int = 10
    body_epochs: int = 1

    @property
    def shared(self) -> Part:
        return ~Part.of(self.head)

    def update(self, sites: Group, shared: Weights, private: Weights) -> tuple[Weights, Weights]:
        head = Part.of(self.head)
        model = sites.train(shared | private, self.head_epochs, head)
        model = sites.train(model, self.body_epochs, ~head)
        return model, model
