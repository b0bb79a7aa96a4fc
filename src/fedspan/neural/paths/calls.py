"""Kinds of torch call, under each of their spellings."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _functions(names: str) -> set[Callable[..., Any]]:
    spellings = [(o, n) for o in (torch, Tensor, functional) for n in names.split()]
    return {getattr(owner, name) for owner, name in spellings if hasattr(owner, name)}


RELUS = _functions("relu relu_")
ACTIVATIONS = _functions(
    "tanh sigmoid gelu silu elu selu celu mish leaky_relu relu6 hardtanh hardswish softplus"
)
SOFTMAXES = _functions("softmax log_softmax")
PROBABILITIES = _functions("sigmoid sigmoid_ softmax")
RESHAPES = _functions("view reshape flatten squeeze unsqueeze contiguous")
READS = _functions("__bool__ __int__ __float__ item tolist numpy")


def tensors_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Tensor]:
    for argument in (*args, *kwargs.values()):
        items = argument if isinstance(argument, list | tuple) else [argument]
        yield from (item for item in items if isinstance(item, Tensor))
