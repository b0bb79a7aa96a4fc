"""What lies at a module's two ends, found by running it."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedspan.core.errors import SettingError
from fedspan.neural.items import Inputs
from fedspan.neural.network import NOTHING, Network, Part
from fedspan.neural.threads import seeded


@dataclass(frozen=True)
class Ends:
    #: The trained layer that gets a row's values as they are. None if the module works on them
    #: first, or starts with a frozen layer: it then expects them on a scale of its own.
    first: str | None = None
    #: The trained layer whose output is the module's, which can therefore be any number.
    last: str | None = None
    #: Whether that is a linear layer that could be a private head.
    has_head: bool = False
    #: Whether it takes tokens, whose rows may then have any length.
    embeds: bool = False


def find_ends(network: Network, x: Inputs) -> Ends:
    embeds = network.has(nn.Embedding, nn.EmbeddingBag)
    with seeded(0, network.device), suppress(RuntimeError, ValueError, IndexError):
        is_numbers = isinstance(x, Tensor) and x.is_floating_point()
        if takes_values := is_numbers and not embeds:
            x = torch.randn(x.shape, dtype=network.dtype, device=network.device)
        calls: list[tuple[str, Any]] = []
        output = _run(network, x, lambda name, given, output: calls.append((name, given)))
        (first, entering), (last, features) = calls[0], calls[-1]
        starts = takes_values and isinstance(entering, Tensor) and _trains(network, first)
        starts = starts and isinstance(x, Tensor) and bool(torch.isin(entering, x).all())
        ends = _trains(network, last) and _gives_the_output(network, x, last)
        is_called_once = [name for name, _ in calls].count(last) == 1
        # A head is refitted on its features, so those must not be drawn at random.
        repeats = output.allclose(_run(network, x, lambda *_: None))
        has_head = (
            ends
            and repeats
            and is_called_once
            and features.ndim == 2
            and _can_be_head(network, last)
        )
        return Ends(first if starts else None, last if ends else None, has_head, embeds)
    return Ends(embeds=embeds)


def _run(network: Network, x: Inputs, watch: Callable[[str, Any, Any], Any]) -> Any:
    """The output, where `watch(name, input, output)` follows each layer that has weights.

    What it returns, if anything, replaces that layer's output.
    """

    def hook(name: str, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
        return watch(name, next(iter(inputs), None), output)

    with ExitStack() as hooks:
        for name, layer in network.replica.module.named_modules():
            if list(layer.parameters(recurse=False)):
                hooks.enter_context(layer.register_forward_hook(partial(hook, name)))
        return network.replica.run(network.fresh_weights(), x.clone(), NOTHING)


def _gives_the_output(network: Network, x: Inputs, layer: str) -> bool:
    """Whether large values of either sign pass from this layer to the output unchanged."""

    def passes(sign: int) -> bool:
        made = []

        def replace(name: str, given: Any, output: Any) -> Tensor | None:
            if name != layer or not isinstance(output, Tensor):
                return None
            made.append(sign * (100 + torch.rand_like(output)))
            return made[-1].clone()

        output = _run(network, x, replace)
        return bool(made) and output.flatten().equal(made[-1].flatten())

    return passes(1) and passes(-1)


def _trains(network: Network, layer: str) -> bool:
    own = network.module.get_submodule(layer).parameters(recurse=False)
    return all(network.name_of[id(value)] in network.parameters for value in own)


def _can_be_head(network: Network, layer: str) -> bool:
    if not layer or type(network.module.get_submodule(layer)) is not nn.Linear:
        return False
    try:
        network.names(Part.of(layer))
    except SettingError:  # its weight is tied to one of the body's
        return False
    return True
