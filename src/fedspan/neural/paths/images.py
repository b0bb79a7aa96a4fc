"""Running a convolutional module with its channels side by side in memory.

Most kernels are fastest that way. The exception is a layer with too few channels to fill a vector
register, such as the first of a small network.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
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

    The pooled result stands in for the convolution's. A ReLU may come between, since it commutes
    with the maximum; any other use of the stand-in raises `RuntimeError`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._stand_ins: dict[int, Tensor] = {}

    def lay_out(self, x: Tensor) -> Tensor:
        return x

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
    outputs, inputs = weight.shape[:2]
    narrow = outputs < LANES or (inputs < LANES and outputs <= 2 * LANES)
    return plain and narrow and x.is_cpu and x.ndim == 4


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
    if any(padding):
        x = functional.pad(x, [padding[1]] * 2 + [padding[0]] * 2)
    lines: Tensor = _ConvolveAndPool.apply(x.permute(2, 1, 3, 0), weight)  # type: ignore[no-untyped-call]
    pooled = lines.view(len(lines), len(weight), -1, len(x)).permute(3, 1, 0, 2)
    return pooled if bias is None else pooled + bias[:, None, None]


class _ConvolveAndPool(torch.autograd.Function):
    """One matrix product for each line of the pooled images.

    The four corners of a pooling window become channels of one convolution with stride 2. Tensors
    lie as (line, channel, column, image), so every copy and maximum runs along the images. Each
    line is cut into the strips that the kernel covers. A kernel's lines are then adjacent, and the
    products read them in place.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        height, width = weight.shape[2:]
        into_corners, _ = _places(weight.shape)
        kernels = functional.pad(weight.flatten(), (0, 1)).take(into_corners)
        strips = x.contiguous().unfold(2, width + 1, 2).movedim(4, 2)
        windows = _windows(strips.contiguous(), height)
        corners = torch.bmm(kernels.expand(len(windows), -1, -1), windows)
        corners = corners.view(len(windows), 2, 2, -1)
        pairs = torch.maximum(*corners.unbind(2))
        context.save_for_backward(kernels, windows, corners, pairs)
        context.shapes = x.shape, weight.shape, strips.shape
        return torch.maximum(*pairs.unbind(1))

    @staticmethod
    @once_differentiable
    def backward(context: Any, slope: Tensor) -> tuple[Tensor | None, Tensor | None]:
        kernels, windows, corners, pairs = context.saved_tensors
        x_shape, weight_shape, strips_shape = context.shapes
        height, width = weight_shape[2:]
        slope = _to_larger(_to_larger(slope, pairs), corners).view(len(windows), len(kernels), -1)
        by_x = by_weight = None
        if context.needs_input_grad[1]:
            # A product with few columns is much faster if those lie side by side.
            columns = slope.mT.contiguous() if len(kernels) < 4 * LANES else slope.mT
            by_kernels = torch.bmm(windows, columns).sum(dim=0).T
            by_weight = by_kernels.take(_places(weight_shape)[1]).sum(dim=0)
        if context.needs_input_grad[0]:
            by_strips, by_x = slope.new_zeros(strips_shape), slope.new_zeros(x_shape)
            backwards = kernels.T
            for window, own in zip(_windows(by_strips, height), slope, strict=True):
                window.addmm_(backwards, own)
            strips = by_x.unfold(2, width + 1, 2).unbind(4)
            for column, own in zip(strips, by_strips.unbind(2), strict=True):
                column.add_(own)
        return by_x, by_weight


def _windows(strips: Tensor, height: int) -> Tensor:
    """Overlapping views: (pooled line, place in the kernel, pooled column and image)."""
    windows = strips.unfold(0, height + 1, 2).movedim(5, 1)
    return windows.view(len(windows), -1, windows.shape[-2] * windows.shape[-1])


def _to_larger(slope: Tensor, pairs: Tensor) -> Tensor:
    """The gradient of a maximum over the last axis but one. The first of a tie gets it all."""
    shares = torch.empty_like(pairs)
    first, second = shares.unbind(-2)
    # Comparing floats into floats is vectorised, where masks are not.
    torch.ge(*pairs.unbind(-2), out=first).mul_(slope)
    torch.sub(slope, first, out=second)
    return shares


@cache
def _places(shape: torch.Size) -> tuple[Tensor, Tensor]:
    """Positions that copy the weights to each corner of a kernel one larger, and the way back.

    The larger kernels are the rows of a matrix. Their empty places point just past the weights.
    """
    count = shape.numel()
    numbers = torch.arange(count).view(shape)
    # In the order in which pooling visits them, so that a tie goes to the same position.
    pads = [(j, 1 - j, i, 1 - i) for i in (0, 1) for j in (0, 1)]
    corners = torch.cat([functional.pad(numbers, pad, value=count) for pad in pads])
    there = corners.transpose(1, 2).flatten(1)
    back = there.flatten().argsort(stable=True)[: 4 * count].view(count, 4)
    return there, back.T.reshape(4, *shape)
