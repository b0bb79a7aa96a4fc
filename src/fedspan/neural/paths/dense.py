"""A chain of linear layers for many sites, as batched products with the chain rule written out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from fedspan.neural.batches import Batch
from fedspan.neural.paths.base import Path
from fedspan.neural.threads import seeded
from fedspan.neural.weights import Outer, Weights, is_common

#: From the gradient by a layer's output to that by its input.
Backward = Callable[[Tensor], Tensor]


class Layer(Protocol):
    """A function of each row of (sites, slots, width), with its backward pass."""

    def forward(
        self, x: Tensor, weights: Mapping[str, Tensor], batch: Batch
    ) -> tuple[Tensor, Backward]: ...


@dataclass(frozen=True)
class Linear:
    weight: str
    bias: str | None

    def forward(
        self, x: Tensor, weights: Mapping[str, Tensor], batch: Batch
    ) -> tuple[Tensor, Backward]:
        weight = weights[self.weight]
        if is_common(weight):
            weight = weight[0]
        if self.bias is None:
            output = x @ weight.mT
        elif weight.ndim == 2:
            output = (x @ weight.mT).add_(weights[self.bias].unsqueeze(1))
        else:
            output = torch.baddbmm(weights[self.bias].unsqueeze(1), x, weight.mT)
        return output, lambda slope: slope @ weight

    def gradient(self, x: Tensor, slope: Tensor, batch: Batch, names: Sequence[str]) -> Weights:
        gradient = Weights()
        if self.weight in names:
            gradient[self.weight] = Outer(slope, x)
        if self.bias is not None and self.bias in names:
            gradient[self.bias] = slope.sum(dim=1)
        return gradient


@dataclass(frozen=True)
class ReLU:
    def forward(self, x: Tensor, weights: Any, batch: Batch) -> tuple[Tensor, Backward]:
        output = x.relu()
        return output, lambda slope: torch.ops.aten.threshold_backward(slope, output, 0)


@dataclass(frozen=True)
class Activation:
    """Any other function of one row, differentiated by autograd."""

    function: Callable[[Tensor], Tensor]

    def forward(self, x: Tensor, weights: Any, batch: Batch) -> tuple[Tensor, Backward]:
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            output = self.function(x.flatten(0, 1).clone()).view(x.shape)  # it may work in place
        return output.detach(), lambda slope: torch.autograd.grad(output, x, slope)[0]


@dataclass(frozen=True)
class Dropout:
    probability: float

    def forward(self, x: Tensor, weights: Any, batch: Batch) -> tuple[Tensor, Backward]:
        with seeded(int(batch.keys[0]), x.device):
            mask = torch.nn.functional.dropout(torch.ones_like(x), self.probability)
        return x * mask, lambda slope: slope * mask


@dataclass
class Dense(Path):
    layers: Sequence[Layer]
    #: The shape that the module gives one row's output.
    row_shape: tuple[int, ...]
    #: The layers' frozen weights.
    frozen: Weights

    @property
    def pads(self) -> bool:
        return self.objective.pads

    def outputs(self, weights: Weights, batch: Batch) -> Tensor:
        return self._forward(weights, batch)[0]

    def gradient(
        self, weights: Weights, batch: Batch, y: Tensor, names: Sequence[str]
    ) -> tuple[Weights, Tensor]:
        outputs, tape = self._forward(weights, batch)
        slope = self.objective.slope(outputs, y, batch.real)
        gradient = Weights()
        while tape:
            layer, x, backward = tape.pop()
            if isinstance(layer, Linear):
                gradient.update(layer.gradient(x, slope, batch, names))
            if tape:
                slope = backward(slope)
        return gradient, outputs

    def _forward(
        self, weights: Weights, batch: Batch
    ) -> tuple[Tensor, list[tuple[Layer, Tensor, Backward]]]:
        weights = weights | self.frozen if self.frozen else weights
        x, tape = self.inputs(batch), []
        for layer in self.layers:
            output, backward = layer.forward(x, weights, batch)
            tape.append((layer, x, backward))
            x = output
        return x if len(self.row_shape) == 1 else x.view(*x.shape[:2], *self.row_shape), tape
