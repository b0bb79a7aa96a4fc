"""Many sites at once through `torch.vmap`. Batches are never padded, so statistics are exact."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fedspan.neural.paths.loop import Loop
from fedspan.neural.weights import Weights


@dataclass
class Vmapped(Loop):
    def _forward(self, weights: Weights, x: Tensor) -> Tensor:
        if len(x) == 1:
            return super()._forward(weights, x)
        forward = partial(self.runner.outputs, entry=self.entry)
        outputs: Tensor = torch.vmap(forward, randomness="different")(dict(weights), x)
        return outputs
