"""Training under a method's own loss, one site at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fedspan.core.errors import SettingError
from fedspan.neural.batches import Batch
from fedspan.neural.network import NOTHING
from fedspan.neural.paths.loop import Loop, Runner
from fedspan.neural.weights import Weights


@dataclass(frozen=True)
class Minibatch:
    """What `Method.loss` is given. No tensor in it has an axis of sites."""

    x: Any
    y: Tensor
    outputs: Tensor
    #: The estimator's loss, as the mean over these rows.
    loss: Tensor
    #: The weights in training, and those that the site began the round with.
    weights: Weights
    shared: Weights
    private: Weights
    #: The targets of all the site's training rows.
    site_y: Tensor
    _runner: Runner

    def outputs_of(self, weights: Weights) -> Tensor:
        """The outputs in evaluation mode, with these weights over those in training."""
        return self._runner.outputs(self._over(weights), self.x)

    def features_of(self, weights: Weights, layer: str) -> Tensor:
        """What then reaches the submodule `layer`."""
        return self._runner.network.replica.input_of(layer, self._over(weights), self.x, NOTHING)

    def _over(self, weights: Weights) -> Weights:
        return self.weights | weights.only(self.weights)


@dataclass(frozen=True)
class MethodLoss:
    """A method's `loss`, with the weights that a group's sites began the round with."""

    function: Callable[[Minibatch], Tensor]
    shared: Weights
    private: Weights


@dataclass
class OwnLoss(Loop):
    method: MethodLoss
    #: Each site's targets.
    targets: tuple[Tensor, ...]

    def loss(self, weights: Weights, batch: Batch, y: Tensor) -> tuple[Tensor, Tensor]:
        site, x = batch.sites.start or 0, self.inputs(batch)
        with self.runner.drawing(int(batch.keys[0]), x.device):
            outputs = self._forward(weights, x.clone())
        given = Minibatch(
            x[0],
            y[0],
            outputs[0],
            self.objective.means(outputs, y)[0],
            _of_site(weights, 0),
            _of_site(self.method.shared, site),
            _of_site(self.method.private, site),
            self.targets[site],
            replace(self.runner, training=NOTHING),
        )
        loss = self.method.function(given)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise SettingError("a method's loss must return a tensor of one number")
        return loss, outputs


def _of_site(weights: Weights, site: int) -> Weights:
    return Weights({name: value[site] for name, value in weights.items()})
