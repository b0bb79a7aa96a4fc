"""Standardising inputs and targets from pooled sums, and a module that takes them raw again."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.host import Workload
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import Sum
from fedspan.core.types import Array
from fedspan.neural.ends import Ends
from fedspan.neural.network import copy_module
from fedspan.neural.transforms import Normalize
from fedspan.neural.tuning import Scale, Tuning

#: The scale of images is taken from about this many at each site.
_IMAGES_A_SITE = 200
#: An array this wide, whose columns vary about equally, is a flattened image or an embedding.
_WIDE = 256
_BLOCK_VALUES = 1 << 21


@dataclass(frozen=True)
class Scaling(Workload):
    """One exchange for the means and standard deviations of the training rows."""

    #: The shape of a row, and of its target. None for the one that is left as it is.
    row_shape: Sequence[int] | None
    target_shape: Sequence[int] | None

    def choose(self, federation: Federation, named_columns: bool) -> Tuning:
        if self.row_shape is None and self.target_shape is None:
            return Tuning()
        total = federation.sum(self.moments)
        inputs = total.get("inputs")
        if inputs is not None and (len(inputs.T) == 1 or (not named_columns and _is_wide(inputs))):
            # Values in one unit keep their proportions. On a usual scale they are left alone,
            # since a pretrained network expects its own.
            inputs = inputs.sum(axis=1, keepdims=True)
            is_column = list(self.row_shape or ()) == [1]
            inputs = None if 0.01 < inputs[2, 0] / inputs[0, 0] < 10 and not is_column else inputs
        return Tuning(normalize=_scale(inputs), target_scale=_scale(total.get("targets")))

    @site_step(
        "Scaling.moments",
        sends=dict.fromkeys(("inputs", "targets"), Sum("counts, sums and sums of squares")),
    )
    def moments(self, cohort: Cohort) -> Reply:
        """The count, sum and sum of squares of each column, and of a numeric target."""
        used, send = ~cohort.rows["held_out"], {}
        if self.target_shape is not None:
            send["targets"] = _moments(cohort.rows["y"][used], self.target_shape)
        if (shape := self.row_shape) is not None:
            if len(shape) > 1:
                used &= cohort.rows["draw"] * cohort.spread(cohort.sizes) < _IMAGES_A_SITE
            rows, size = np.flatnonzero(used), -(-_BLOCK_VALUES // math.prod(shape))
            blocks = (cohort.take("X", rows[at : at + size]) for at in range(0, len(rows), size))
            send["inputs"] = sum((_moments(x, shape) for x in blocks), _moments(rows[:0], shape))
        return Reply(send=send)


def _moments(values: Array, shape: Sequence[int]) -> Array:
    """(3, columns), where all values of an image count as one column."""
    x = np.asarray(values, np.float64).reshape(-1, shape[0] if len(shape) == 1 else 1)
    return np.stack([np.full(x.shape[1], len(x)), x.sum(axis=0), np.einsum("ij,ij->j", x, x)])


def _scale(moments: Array | None) -> Scale | None:
    if moments is None:
        return None
    mean, spread = _mean_and_spread(moments)
    return [mean.tolist(), np.where(spread > 0, spread, np.maximum(abs(mean), 1)).tolist()]


def _mean_and_spread(moments: Array) -> tuple[Array, Array]:
    mean, square = moments[1:] / moments[0]
    variance = square - mean**2
    return mean, np.sqrt(np.where(variance > 1e-13 * square, variance, 0))  # or it is rounding


def _is_wide(moments: Array) -> bool:
    _, spread = _mean_and_spread(moments)
    return len(spread) >= _WIDE and bool(spread.max() < 3 * np.quantile(spread, 0.75))


class InUnits(nn.Module):
    """Standardised outputs or targets in the target's own units."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float64))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float64))

    def forward(self, y: Tensor) -> Tensor:
        return (y.reshape(-1, len(self.mean)) * self.std + self.mean).view(y.shape)


def for_raw_rows(module: nn.Module, inputs: Scale | None, target: Scale | None) -> nn.Module:
    """The module between the layers that standardise its inputs and restore its outputs."""
    like = next(value for value in module.parameters() if value.is_floating_point())
    layers = OrderedDict(module=module)
    if inputs is not None:
        layers = OrderedDict(normalize=Normalize(*inputs).to(like), **layers)
    if target is not None:
        layers["in_units"] = InUnits(*target).to(like)
    return nn.Sequential(layers).eval() if len(layers) > 1 else module


@torch.no_grad()
def folded(module: nn.Module, tuning: Tuning, ends: Ends, width: int) -> nn.Module | None:
    """A copy whose first and last linear layers hold the scales, if that gives the same outputs.

    It keeps the module's class, and its `state_dict` predicts from raw rows anywhere.
    """
    copied = copy_module(module)
    like = next(value for value in module.parameters() if value.is_floating_point())
    rows = torch.randn(16, width, generator=torch.Generator().manual_seed(0)).to(like)
    try:
        if tuning.normalize is not None:
            layer = copied.get_submodule(ends.first or "")
            mean, std = torch.tensor(tuning.normalize, dtype=torch.float64).expand(2, width)
            layer.bias.sub_((layer.weight.double() @ (mean / std)).to(like))  # type: ignore[operator]
            layer.weight.div_(std.to(like))  # type: ignore[operator]
            rows = (rows * std + mean).to(like)
        if tuning.target_scale is not None:
            layer = copied.get_submodule(ends.last or "")
            mean, std = torch.tensor(tuning.target_scale, dtype=like.dtype)
            layer.weight.mul_(std[:, None])  # type: ignore[operator]
            layer.bias.mul_(std).add_(mean)  # type: ignore[operator]
        expected = for_raw_rows(module, tuning.normalize, tuning.target_scale)(rows)
        error = (copied(rows) - expected).abs().max()
        return copied if error <= 1e-3 * expected.std(dim=0).max() else None
    except (RuntimeError, AttributeError, TypeError):  # other layers, or none with a bias
        return None
