"""Training a first linear layer without a copy of it for each site.

Each gradient of that layer is a combination of the site's own inputs X. So under SGD, with
momentum, weight decay or a pull to the start W₀, the layer stays of the form

    W = a·W₀ + C·X,    and its outputs are    XWᵀ = a·XW₀ᵀ + (XXᵀ)Cᵀ.

The same optimiser can therefore run on a and C, which is far smaller than W when a site has
fewer rows than the layer has inputs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedspan.core.ragged import Ragged
from fedspan.neural.batches import Batch
from fedspan.neural.paths.dense import Backward, Dense, Linear
from fedspan.neural.weights import Spanned, Weights

SCALE = "scale of the start"


def span_pays(largest_site: int, outputs: int, inputs: int) -> bool:
    """Whether the sites have so few rows that forming XXᵀ saves more than it costs."""
    return largest_site <= min(inputs // 2, 3 * outputs)


@dataclass(frozen=True)
class SpanLinear(Linear):
    """Takes rows of XXᵀ as its input, and holds C under the name of the layer's weight."""

    #: XW₀ᵀ, and each row's position within its site as a unit vector.
    base: Tensor
    units: Tensor

    def forward(
        self, x: Tensor, weights: Mapping[str, Tensor], batch: Batch
    ) -> tuple[Tensor, Backward]:
        output, backward = super().forward(x, weights, batch)
        return output.addcmul_(batch.take(self.base), weights[SCALE]), backward

    def gradient(self, x: Tensor, slope: Tensor, batch: Batch, names: Sequence[str]) -> Weights:
        gradient = super().gradient(batch.take(self.units), slope, batch, names)
        return gradient | {SCALE: slope.new_zeros(len(slope), 1, 1)}


class Span:
    """A dense path and its weights, rewritten in terms of a and C."""

    def __init__(self, path: Dense, weights: Weights, x: Tensor, sites: Ragged) -> None:
        first = path.layers[0]
        assert isinstance(first, Linear)
        self._name, self._start = first.weight, weights[first.weight][0]
        count, largest = len(sites), int(sites.sizes[-1])
        numbers = torch.from_numpy(sites.row_numbers).to(x.device)
        slots = numbers + torch.from_numpy(sites.spread(np.arange(count)) * largest).to(x.device)
        padded = x
        if len(x) < count * largest:
            padded = x.new_zeros(count * largest, x.shape[1]).index_copy_(0, slots, x)
        self._rows = padded.view(count, largest, -1)
        gram = torch.bmm(self._rows, self._rows.mT).flatten(0, 1)[slots]
        units = torch.eye(largest).to(x)[numbers]
        layer = SpanLinear(first.weight, first.bias, x @ self._start.T, units)
        self.path = replace(
            path, inputs=lambda batch: batch.take(gram), layers=[layer, *path.layers[1:]]
        )
        #: a = 1 and C = 0, which stand for W₀.
        self.start = Weights(
            {
                SCALE: x.new_ones(1, 1, 1).expand(count, -1, -1),
                self._name: x.new_zeros(len(self._start), largest).expand(count, -1, -1),
            }
        )

    def finish(self, weights: Weights) -> Weights:
        spanned = Spanned(self._start, weights.pop(SCALE), weights[self._name], self._rows)
        return weights | {self._name: spanned}
