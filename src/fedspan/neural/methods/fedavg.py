"""FedAvg: McMahan, Moore, Ramage, Hampson and Agüera y Arcas 2017."""

from dataclasses import dataclass

from fedspan.neural.group import Group
from fedspan.neural.methods.base import Method, Names
from fedspan.neural.network import EVERYTHING, NOTHING, Part
from fedspan.neural.weights import Weights


@dataclass(frozen=True)
class FedAvg(Method):
    """Local epochs on one shared model w, and then the mean weighted by rows.

    With `finetune_epochs`, each site refits the `head` (or without one, the whole model) before
    it is tested and at the end. Fine-tuning never feeds back into w.
    """

    epochs: int = 1
    head: Names | None = None
    finetune_epochs: int = 0

    @property
    def adapted(self) -> Part:
        return EVERYTHING if self.head is None else Part.of(self.head)

    @property
    def personal(self) -> Part:
        return self.adapted if self.finetune_epochs else NOTHING

    def update(self, sites: Group, shared: Weights, private: Weights) -> tuple[Weights, Weights]:
        w = sites.train(shared | private, self.epochs)
        return w, w

    def personalize(self, sites: Group, shared: Weights, private: Weights) -> Weights:
        return sites.train(shared | private, self.finetune_epochs, self.personal)
