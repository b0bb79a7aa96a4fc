"""Reading a module's structure from the torch calls of one forward pass."""

import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedspan.neural.paths.calls import (
    ACTIVATIONS,
    PROBABILITIES,
    READS,
    RELUS,
    RESHAPES,
    SOFTMAXES,
    tensors_in,
)
from fedspan.neural.paths.dense import Activation, Dropout, Layer, Linear, ReLU

#: These read values only to check them, or to skip an attention mask that hides nothing.
_NEVER_BRANCH = ("torch.", "transformers.masking_utils", "transformers.modeling_attn_mask_utils")


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Any
    #: False under `no_grad`, and inside an autograd function with a backward pass of its own.
    differentiated: bool

    def tensors(self) -> Iterator[Tensor]:
        return tensors_in(self.args, self.kwargs)


class Recorder(TorchFunctionMode):
    """Lists the calls made inside it, except those that only ask about a shape or type."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        #: Whether the module's own code read a value, so that other rows may take another branch.
        self.branches = False
        #: Whether the backward pass will run part of the module again, to save memory.
        self.recomputes = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
        self.recomputes = self.recomputes or "torch.utils.checkpoint" in callers
        if func in READS:
            caller = sys._getframe(1).f_globals.get("__name__", "")
            self.branches |= not caller.startswith(_NEVER_BRANCH)
        elif not isinstance(result, int | torch.Size | torch.dtype | torch.device):
            self.calls.append(Call(func, args, kwargs or {}, result, torch.is_grad_enabled()))
        return result


def gives_probabilities(calls: Sequence[Call], output: Tensor) -> bool:
    """Whether the output is that of a sigmoid or softmax, in whatever shape."""
    for call in reversed(calls):
        if call.result is output:
            if call.function not in RESHAPES or not call.args:
                return call.function in PROBABILITIES
            output = call.args[0]
    return False


def dense_tail(
    calls: Sequence[Call], output: Tensor, names: Mapping[int, str]
) -> list[tuple[int, Layer]]:
    """The unbroken chain of layers that ends in the output, each with its place in `calls`."""
    tail: list[tuple[int, Layer]] = []
    current = output
    for place, call in reversed(list(enumerate(calls))):
        if call.result is not current or not (call.args and call.differentiated):
            break
        current = call.args[0]
        if not isinstance(current, Tensor) or current.shape[:1] != output.shape[:1]:
            break
        if is_reshape(call):
            continue
        if call.function is functional.dropout and not call.kwargs["training"]:
            continue
        if (layer := _as_layer(call, names)) is None:
            break
        tail.insert(0, (place, layer))
    return tail


def is_reshape(call: Call) -> bool:
    return call.function in RESHAPES and call.args[0].dtype == call.result.dtype


def _as_layer(call: Call, names: Mapping[int, str]) -> Layer | None:
    function, (x, *others) = call.function, call.args
    if function is functional.linear:
        weights = [names.get(id(value)) for value in call.tensors()][1:]
        if x.ndim != 2 or call.kwargs or None in weights:
            return None
        return Linear(str(weights[0]), weights[1] if len(weights) == 2 else None)
    if function in RELUS:
        return ReLU()
    if function is functional.dropout:
        return Dropout(call.kwargs["p"])
    if function in SOFTMAXES:
        axis = others[0] if others else call.kwargs.get("dim")
        if x.ndim != 2 or axis not in (1, -1):
            return None
    elif function not in ACTIVATIONS:
        return None
    kwargs = call.kwargs
    return Activation(lambda rows: function(rows, *others, **kwargs))
