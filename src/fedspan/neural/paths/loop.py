"""One site at a time, through the module itself. It is the reference for the other paths."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from fedspan.neural.batches import Batch
from fedspan.neural.items import Inputs
from fedspan.neural.network import Network, Part
from fedspan.neural.paths.base import Path
from fedspan.neural.paths.dropout import OwnDropout
from fedspan.neural.paths.gru import FusedGRU
from fedspan.neural.paths.images import ChannelsLast
from fedspan.neural.threads import one_at_a_time, seeded
from fedspan.neural.weights import Weights


@dataclass(frozen=True)
class Runner:
    """How to call the module on one site's rows."""

    network: Network
    training: Part
    #: Whether a forward pass draws random numbers.
    random: bool = True
    #: Whether the backward pass runs part of it again, for which torch rewinds its global stream.
    recomputes: bool = True
    #: How images go through it, if not in the usual way.
    images: type[ChannelsLast] | None = None
    #: Whether all that it draws is dropout's masks, which `OwnDropout` can draw.
    own_dropout: bool = False
    fuses_gru: bool = False

    def drawing(self, key: int, device: torch.device) -> AbstractContextManager[object]:
        """Where a forward pass takes its random numbers from."""
        if not self.random:
            return nullcontext()
        return OwnDropout(key) if self.own_dropout else seeded(key, device)

    def outputs(self, weights: Mapping[str, Tensor], x: Inputs, entry: str = "") -> Tensor:
        with self._layout(x) as x, FusedGRU() if self.fuses_gru else nullcontext():
            output: Tensor = self.network.replica.run(weights, x, self.training, entry)
        # A module that ends in squeeze() also squeezes away a batch of one row.
        return output[None] if len(x) == 1 and output.shape[:1] != (1,) else output

    def features(self, weights: Mapping[str, Tensor], x: Inputs, entry: str) -> Tensor:
        with self._layout(x) as x:
            return self.network.replica.input_of(entry, weights, x, self.training).detach()

    @contextmanager
    def _layout(self, x: Inputs) -> Iterator[Inputs]:
        if self.images is not None and isinstance(x, Tensor) and x.ndim == 4:
            mode = self.images()
            with mode:
                yield mode.lay_out(x)
        else:
            yield x


@dataclass
class Loop(Path):
    runner: Runner
    #: The submodule that the inputs go to; "" is the whole module.
    entry: str

    def outputs(self, weights: Weights, batch: Batch) -> Tensor:
        x = self.inputs(batch)
        with self.runner.drawing(int(batch.keys[0]), x.device):
            return self._forward(weights, x)

    def loss(self, weights: Weights, batch: Batch, y: Tensor) -> tuple[Tensor, Tensor]:
        """The sum of the sites' mean losses, and the outputs."""
        outputs = self.outputs(weights, batch)
        return self.objective.means(outputs, y).sum(), outputs

    def gradient(
        self, weights: Weights, batch: Batch, y: Tensor, names: Sequence[str]
    ) -> tuple[Weights, Tensor]:
        leaves = {name: weights[name].detach().requires_grad_() for name in names}
        with torch.enable_grad():
            loss, outputs = self.loss(weights | leaves, batch, y)
        if not loss.requires_grad:
            return Weights(), outputs
        with one_at_a_time() if self.runner.recomputes else nullcontext():
            slopes = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)
        used = {name: slope for name, slope in zip(names, slopes, strict=True) if slope is not None}
        return Weights(used), outputs.detach()

    def _forward(self, weights: Weights, x: Tensor) -> Tensor:
        own = {name: value.squeeze(0) for name, value in weights.items()}
        return self.runner.outputs(own, x[0], self.entry).unsqueeze(0)
