"""Running a convolutional module with its channels side by side in memory.

Most kernels are fastest that way. The exceptions here are all for fewer channels than fill a
vector register, as in the first layers of a small network.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

LANES = 8


class ChannelsLast(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.view and not args[0].is_contiguous():
            args = (args[0].contiguous(), *args[1:])  # such as x.view(rows, -1)
        elif func is functional.max_pool2d and _is_narrow(args) and _halves(*args, **kwargs):
            return _halved(args[0])
        return func(*args, **kwargs)


def _is_narrow(args: Any) -> bool:
    return bool(args and args[0].is_cpu and args[0].ndim == 4 and args[0].shape[1] < LANES)


def _halves(x: Tensor, kernel_size: Any, stride: Any = None, *others: Any, **named: Any) -> bool:
    """Whether this is plain 2×2 pooling with no gradient, which would have to break ties."""
    plain = {"padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False}
    return (
        not (x.requires_grad or others or x.shape[2] % 2 or x.shape[3] % 2)
        and kernel_size in (2, (2, 2))
        and stride in (None, 2, (2, 2))
        and named.items() <= plain.items()
    )


def _halved(x: Tensor) -> Tensor:
    rows = torch.maximum(x[:, :, 0::2], x[:, :, 1::2])
    return torch.maximum(rows[..., 0::2], rows[..., 1::2])
