"""What is done to inputs before they reach the module."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedspan.core.errors import DataError


class Normalize(nn.Module):
    """(x − mean)/std as floats, by one number or one for each channel."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float64).reshape(-1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float64).reshape(-1))

    def forward(self, x: Tensor) -> Tensor:
        for given in (len(self.mean), len(self.std)):
            if given not in (1, x.shape[1]):
                raise DataError(f"normalize has {given} values, but X has {x.shape[1]} channels")
        shape = (-1, *[1] * (x.ndim - 2))
        rows = x.to(self.mean.dtype, copy=True)
        return rows.sub_(self.mean.view(shape)).div_(self.std.view(shape))
