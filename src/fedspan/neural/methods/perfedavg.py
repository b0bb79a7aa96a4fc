"""Per-FedAvg, first order: Fallah, Mokhtari and Ozdaglar 2020."""

from dataclasses import dataclass

from fedspan.core.checks import check_number
from fedspan.neural.group import Group
from fedspan.neural.methods.base import Method
from fedspan.neural.network import EVERYTHING, NOTHING, Part
from fedspan.neural.optimizers import SGD
from fedspan.neural.weights import Weights


@dataclass(frozen=True)
class PerFedAvg(Method):
    """A shared model that is trained to be good after a site's own steps.

        w′ = w − αg(w; D),    w ← w − ηg(w′; D′),

    where D and D′ come from two independent shuffles of the site's rows. Before it is tested,
    and at the end, a site takes plain steps of size α for `adapt_epochs`. By default α = η.
    """

    epochs: int = 1
    alpha: float | None = None
    adapt_epochs: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.alpha is not None:
            check_number("alpha", self.alpha, minimum=0)

    @property
    def personal(self) -> Part:
        return EVERYTHING if self.adapt_epochs else NOTHING

    def update(self, sites: Group, shared: Weights, private: Weights) -> tuple[Weights, Weights]:
        w = sites.model(shared | private).copies()
        optimizer = sites.optimizer(w)
        pairs = zip(sites.batches(self.epochs, "D"), sites.batches(self.epochs), strict=True)
        for first, second in pairs:
            own = w.at(first.sites)
            ahead = own.plus(-self._alpha(sites), sites.gradient(own, first))
            optimizer.step(second.sites, sites.gradient(ahead, second, track=True))
        return w, w

    def personalize(self, sites: Group, shared: Weights, private: Weights) -> Weights:
        w = sites.model(shared | private).copies()
        plain = SGD(w, self._alpha(sites), momentum=0, weight_decay=0)
        for batch in sites.batches(self.adapt_epochs):
            plain.step(batch.sites, sites.gradient(w.at(batch.sites), batch))
        return w

    def _alpha(self, sites: Group) -> float:
        return sites.lr if self.alpha is None else self.alpha
