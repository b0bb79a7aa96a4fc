"""What every path does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from fedspan.neural.batches import Batch
from fedspan.neural.objectives import Objective
from fedspan.neural.weights import Weights


@dataclass
class Path(ABC):
    """A way to compute a batch's outputs and gradients, from the weights of its sites."""

    #: A batch's inputs, as (sites, slots, ...).
    inputs: Callable[[Batch], Tensor]
    objective: Objective
    #: How many sites go in one batch.
    width: int

    @property
    def pads(self) -> bool:
        """Whether a batch may be padded, because no row can affect another."""
        return False

    @abstractmethod
    def outputs(self, weights: Weights, batch: Batch) -> Tensor:
        """(sites, slots, ...)"""

    @abstractmethod
    def gradient(
        self, weights: Weights, batch: Batch, y: Tensor, names: Sequence[str]
    ) -> tuple[Weights, Tensor]:
        """The gradient of each site's mean loss by the named weights, and the outputs."""
