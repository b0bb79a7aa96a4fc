"""Training alone, as a baseline."""

from dataclasses import dataclass

from fedspan.neural.group import Group
from fedspan.neural.methods.base import Method
from fedspan.neural.network import NOTHING, Part
from fedspan.neural.weights import Weights


@dataclass(frozen=True)
class Local(Method):
    """Each site trains its own model from one common start, and sends no weights."""

    epochs: int = 1

    @property
    def shared(self) -> Part:
        return NOTHING

    def update(self, sites: Group, shared: Weights, private: Weights) -> tuple[Weights, Weights]:
        return Weights(), sites.train(private, self.epochs)
