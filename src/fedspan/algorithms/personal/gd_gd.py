"""GD-GD and 10GD-GD."""

from dataclasses import dataclass

import numpy as np

from fedspan.algorithms.personal.batches import Batch
from fedspan.algorithms.personal.fedrep import FedRep
from fedspan.core.checks import check_integer, check_number
from fedspan.core.cohort import Cohort
from fedspan.core.types import Array


@dataclass(frozen=True)
class GDGD(FedRep):
    """FedRep with gradient steps in place of the exact head (Collins et al. 2021, Section 5.1).

        `head_steps` times:  wᵢ ← wᵢ − α · BᵀXᵢᵀ(XᵢBwᵢ − yᵢ) / mᵢ

    One step is GD-GD and ten are 10GD-GD. It often fails from a random start.
    """

    start_from: str = "projected"
    head_steps: int = 1
    head_step: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("head_steps", self.head_steps)
        check_number("head_step", self.head_step, above=0)

    def heads(self, cohort: Cohort, problem: Batch) -> Array:
        heads = cohort.private("head", default=np.zeros(self.rank))
        for _ in range(self.head_steps):
            heads -= self.head_step * problem.gradients(heads)
        return heads
