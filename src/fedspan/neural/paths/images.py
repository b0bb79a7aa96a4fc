"""Running a convolutional module with its channels side by side in memory.

Most kernels are fastest that way. The exception is a layer with too few channels to fill a vector
register, such as the first of a small network.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedspan.neural.paths.calls import RELUS, tensors_in

LANES = 8


class ChannelsLast(TorchFunctionMode):
    def lay_out(self, x: Tensor) -> Tensor:
        return x.to(memory_format=torch.channels_last)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.view and not args[0].is_contiguous():
            args = (args[0].contiguous(), *args[1:])  # such as x.view(rows, -1)
        return func(*args, **kwargs)


class PooledConvolutions(ChannelsLast):
    """Runs a narrow convolution and the 2×2 max-pooling after it as one step.

    The four positions of a pooling window become channels of one strided convolution, which then
    fills the registers. The pooled result stands in for the convolution's. A ReLU may come between,
    since it commutes with the maximum; any other use of the stand-in raises `RuntimeError`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._stand_ins: dict[int, Tensor] = {}

    def lay_out(self, x: Tensor) -> Tensor:
        return x.contiguous()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(id(tensor) in self._stand_ins for tensor in tensors_in(args, kwargs)):
            if func in RELUS:
                return self._stand_in(func(*args, **kwargs))
            if func is functional.max_pool2d and _halves(*args, **kwargs):
                return args[0].view_as(args[0])
            raise RuntimeError("a narrow convolution is not followed by pooling alone")
        if func is not torch.conv2d or not args:
            return super().__torch_function__(func, types, args, kwargs)
        if len(args) == 7 and _is_narrow_and_plain(*args):
            return self._stand_in(_convolve_and_pool(*args))
        if not args[0].requires_grad:
            return func(super().lay_out(args[0]), *args[1:], **kwargs)
        # The gradient by the input is faster in the usual layout, which is restored just once.
        output = func(*args, **kwargs)
        if output.requires_grad and output.is_contiguous():
            output.register_hook(Tensor.contiguous)  # type: ignore[no-untyped-call]
        return super().lay_out(output)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        self._stand_ins[id(tensor)] = tensor
        return tensor


def has_narrow_convolution(module: nn.Module) -> bool:
    return any(isinstance(m, nn.Conv2d) and m.out_channels < LANES for m in module.modules())


def _is_narrow_and_plain(
    x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> bool:
    plain = (stride, dilation, groups) == ((1, 1), (1, 1), 1) and not isinstance(padding, str)
    return plain and x.is_cpu and x.ndim == 4 and len(weight) < LANES


def _halves(x: Tensor, kernel_size: Any, stride: Any = None, *others: Any, **named: Any) -> bool:
    plain = {"padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False}
    return (
        kernel_size in (2, (2, 2))
        and stride in (None, 2, (2, 2))
        and not others
        and named.items() <= plain.items()
    )


def _convolve_and_pool(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, *_: Any
) -> Tensor:
    outputs, inputs, height, width = weight.shape
    shifted = weight.reshape(-1, height * width) @ _shifts(height, width, weight.dtype)
    kernels = shifted.view(4 * outputs, inputs, height + 1, width + 1)
    biases = None if bias is None else torch.cat([bias] * 4)
    windows = torch.conv2d(x, kernels, biases, 2, padding).contiguous()
    positions = windows.view(len(x), 4, -1)
    if positions.requires_grad:
        pooled: Tensor = _Largest.apply(positions)  # type: ignore[no-untyped-call]
    else:
        pooled = positions.amax(dim=1)
    return pooled.view(len(x), outputs, *windows.shape[2:])


class _Largest(torch.autograd.Function):
    """The maximum over axis 1 of three. As in pooling, the first of a tie gets the gradient."""

    @staticmethod
    def forward(context: Any, positions: Tensor) -> Tensor:
        # Pooling finds the winners fastest, but its backward pass would transpose the gradient.
        stacked = positions.unsqueeze(1).permute(0, 3, 1, 2)
        winners = functional.max_pool2d(stacked, (1, 4), return_indices=True)[1]
        context.save_for_backward(winners.view(len(positions), 1, -1).to(positions.dtype))
        return positions.amax(dim=1)

    @staticmethod
    def backward(context: Any, slope: Tensor) -> Tensor:
        (winners,) = context.saved_tensors
        won = slope.new_empty(len(slope), 4, slope.shape[1])
        # Comparing floats into floats is vectorised, where scattering is not.
        torch.eq(winners, torch.arange(4, dtype=winners.dtype)[:, None], out=won)
        return won.mul_(slope[:, None])


@cache
def _shifts(height: int, width: int, dtype: torch.dtype) -> Tensor:
    """Four matrices that each move a flattened kernel to one corner of a kernel one larger."""
    units = torch.eye(height * width, dtype=dtype).view(-1, height, width)
    # In the order in which pooling visits them, so that a tie goes to the same position.
    corners = [functional.pad(units, (j, 1 - j, i, 1 - i)) for i in (0, 1) for j in (0, 1)]
    return torch.stack(corners).flatten(2)
