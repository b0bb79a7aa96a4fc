"""A GRU for several sites at once, with its backward pass written out.

On a processor, torch differentiates a GRU one small operation at a time, and vmap cannot run it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class FusedGRU(TorchFunctionMode):
    """Takes over any `nn.GRU` with biases, on a batch that is not packed, without dropout."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.gru and len(args) == 9 and isinstance(args[2], list | tuple):
            x, starts, weights, biased, layers, dropout, training, both_ways, batch_first = args
            if biased and not (dropout and training and layers > 1):
                x = x.transpose(0, 1) if batch_first else x
                states, last = _layers(x, starts, weights, 2 if both_ways else 1)
                return states.transpose(0, 1) if batch_first else states, last
        return func(*args, **(kwargs or {}))


def _layers(x: Tensor, starts: Tensor, weights: list[Tensor], ways: int) -> tuple[Tensor, Tensor]:
    last = []
    for first in range(0, len(starts), ways):
        outputs = []
        for way in range(ways):
            inward, recurrent, inward_bias, recurrent_bias = weights[4 * (first + way) :][:4]
            rows = x.flip(0) if way else x
            given = rows, starts[first + way], inward, recurrent, inward_bias, recurrent_bias
            states = _Steps.apply(*(part[None] for part in given))[0][0]  # type: ignore[no-untyped-call]
            last.append(states[-1])
            outputs.append(states.flip(0) if way else states)
        x = torch.cat(outputs, dim=2)
    return x, torch.stack(last)


class _Steps(torch.autograd.Function):
    """r, z = σ(Ux + a + Wh + b);  n = tanh(Ux + a + r·(Wh + b));  h ← n + z·(h − n).

    x is (sites, steps, rows, inputs), and the rest have the sites first too.
    """

    @staticmethod
    def forward(
        x: Tensor, start: Tensor, u: Tensor, w: Tensor, a: Tensor, b: Tensor
    ) -> tuple[Tensor, ...]:
        width, recurrent = start.shape[2], w.mT.contiguous()
        gates = (x.flatten(1, 2) @ u.mT).view(*x.shape[:3], -1)
        both, carried = torch.split(gates, 2 * width, dim=-1)
        new = carried + a[:, None, None, 2 * width :]
        both += (a + b)[:, None, None, : 2 * width]
        carried.copy_(b[:, None, None, 2 * width :])
        states, h = torch.empty_like(new), start
        for all_three, r_and_z, r, z, from_h, n, after in _steps(
            gates, both, *gates.chunk(3, dim=-1), new, states
        ):
            all_three.baddbmm_(h, recurrent)
            r_and_z.sigmoid_()
            h = torch.lerp(n.addcmul_(r, from_h).tanh_(), h, z, out=after)
        return states, gates, new, torch.cat([start[:, None], states[:, :-1]], dim=1)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
        context.mark_non_differentiable(*output[1:])
        context.set_materialize_grads(False)
        context.save_for_backward(inputs[0], *inputs[2:4], *output[1:])

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *inputs: Tensor) -> tuple[Any, ...]:
        stacked = (
            part.expand(info.batch_size, *part.shape) if axis is None else part.movedim(axis, 0)
            for part, axis in zip(inputs, axes, strict=True)
        )
        states, *others = _Steps.apply(*(part.flatten(0, 1) for part in stacked))  # type: ignore[no-untyped-call]
        return (states.unflatten(0, (info.batch_size, -1)), *others), (0, None, None, None)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, slope: Tensor, *_: None) -> tuple[Tensor, ...]:
        x, u, w, gates, new, before = context.saved_tensors
        r, z, carried = gates.chunk(3, dim=-1)
        # Each gate's gradient is the state's times a factor that is known for all steps at once.
        slopes, moved = torch.empty_like(gates).view(*z.shape[:3], 3, -1), 1 - z
        by_r, by_z, by_carried = slopes.unbind(-2)
        by_new = torch.ops.aten.tanh_backward(moved, new)
        torch.mul(by_new, r, out=by_carried)
        torch.mul((1 - r).mul_(carried), by_carried, out=by_r)
        torch.mul(moved.mul_(z), before - new, out=by_z)
        totals = torch.cat([torch.zeros_like(slope[:, :1]), slope], dim=1)
        later, flat = totals[:, 1:], slopes.flatten(-2)
        each = _steps(slopes, flat, z, later[..., None, :], later, totals[:, :-1])
        for own, own_flat, kept, spread, total, earlier in reversed(each):
            own.mul_(spread)
            earlier.addcmul_(total, kept).baddbmm_(own_flat, w)
        rows = flat.flatten(1, 2)
        by_w, by_b = rows.mT @ before.flatten(1, 2), rows.sum(dim=1)
        torch.mul(by_new, later, out=by_carried)
        by_x, by_u = (rows @ u).view(x.shape), rows.mT @ x.flatten(1, 2)
        return by_x, totals[:, 0], by_u, by_w, rows.sum(dim=1), by_b


def _steps(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    return list(zip(*(tensor.unbind(1) for tensor in tensors), strict=True))
