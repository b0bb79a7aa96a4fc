"""APFL: Deng, Kamani and Mahdavi 2020, with a constant mixing weight."""

from dataclasses import dataclass

from fedspan.core.checks import check_number
from fedspan.neural.group import Group
from fedspan.neural.methods.base import Method
from fedspan.neural.network import EVERYTHING, Part
from fedspan.neural.weights import Weights


@dataclass(frozen=True)
class APFL(Method):
    """Each site predicts with a mixture v̄ = αvᵢ + (1 − α)w of its own model and the shared one.

        wᵢ ← wᵢ − ηg(wᵢ),    vᵢ ← vᵢ − ηαg(v̄),

    on the same minibatch, and the wᵢ are averaged. The mixture uses vᵢ's running statistics.
    """

    epochs: int = 1
    alpha: float = 0.75

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("alpha", self.alpha, minimum=0, maximum=1)

    @property
    def private(self) -> Part:
        return EVERYTHING

    @property
    def personal(self) -> Part:
        return EVERYTHING

    def update(self, sites: Group, shared: Weights, private: Weights) -> tuple[Weights, Weights]:
        w, v = sites.model(shared).copies(), private.copies()
        w_optimizer, v_optimizer = sites.optimizer(w), sites.optimizer(v)
        for batch in sites.batches(self.epochs):
            own = w.at(batch.sites)
            mixture = self.personalize(sites, own, v.at(batch.sites))
            w_optimizer.step(batch.sites, sites.gradient(own, batch))
            v_optimizer.step(
                batch.sites, sites.gradient(mixture, batch, track=True).times(self.alpha)
            )
        return w, v

    def personalize(self, sites: Group, shared: Weights, private: Weights) -> Weights:
        return private.toward(shared.only(sites.network.parameters), 1 - self.alpha)
