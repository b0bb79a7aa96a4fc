"""SCAFFOLD: Karimireddy, Kale, Mohri, Reddi, Stich and Suresh 2020."""

from dataclasses import dataclass

from fedspan.core.checks import check_number
from fedspan.neural.group import Group
from fedspan.neural.methods.base import Method
from fedspan.neural.weights import Weights


@dataclass(frozen=True)
class SCAFFOLD(Method):
    """Local steps along g − cᵢ + c, which cancels a site's drift. With γ the `server_lr`,

        cᵢ ← the mean of the site's g,    w ← w + γ·mean(wᵢ − w),    c ← c + (S/N)·mean Δcᵢ,

    over S of the N sites. Under plain SGD that cᵢ is the paper's option II, cᵢ − c + (w − wᵢ)/Kη.
    """

    epochs: int = 1
    server_lr: float = 1.0

    shared_state = private_state = ("control",)
    by_rows = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("server_lr", self.server_lr, above=0)

    def update(self, sites: Group, shared: Weights, private: Weights) -> tuple[Weights, Weights]:
        c, old = shared.state("control"), private.state("control")
        w, correction, total = sites.model(shared | private).copies(), c.plus(-1, old), old.times(0)
        optimizer = sites.optimizer(w)
        for batch in sites.batches(self.epochs):
            g = sites.gradient(w.at(batch.sites), batch, track=True)
            optimizer.step(batch.sites, correction.at(batch.sites).plus(1, g))
            total.at(batch.sites).add(g)
        new = total.times(1 / sites.steps(self.epochs))
        return w | new.plus(-1, old).as_state("control"), w | new.as_state("control")

    def aggregate(self, before: Weights, mean: Weights, sampled: float) -> Weights:
        c = before.state("control").plus(sampled, mean.state("control"))
        # Running statistics are no parameters, and are only averaged.
        return mean | before.only(c).toward(mean.only(c), self.server_lr) | c.as_state("control")
