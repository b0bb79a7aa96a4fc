"""Fed-MTL: Smith, Chiang, Sanjabi and Talwalkar 2017, with a fixed relationship matrix."""

from dataclasses import dataclass

from fedspan.core.checks import check_number
from fedspan.neural.group import Group
from fedspan.neural.methods.base import MeanTracking
from fedspan.neural.weights import Weights


@dataclass(frozen=True)
class FedMTL(MeanTracking):
    """Private models whose steps use g + λ(vᵢ − mean v), with λ the `penalty`.

    The mean is over all sites' stored models, sampled or not, so a site sends its change.
    """

    epochs: int = 1
    penalty: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("penalty", self.penalty, minimum=0)

    def update(self, sites: Group, shared: Weights, private: Weights) -> tuple[Weights, Weights]:
        v = sites.train(private, self.epochs, pull=self.penalty, anchor=shared).dense()
        return v.plus(-1, private), v
