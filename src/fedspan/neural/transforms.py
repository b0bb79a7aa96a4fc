"""What is done to inputs before they reach the module."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedspan.core.checks import check_integer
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


class CropAndFlip:
    """An `augment` that shifts each image by up to `padding` pixels, and mirrors half of them.

    What is shifted in is zero, which after `normalize` is the mean colour.
    """

    def __init__(self, padding: int = 4) -> None:
        check_integer("padding", padding, minimum=0)
        self.padding = padding

    def __call__(self, images: Tensor) -> Tensor:
        if images.ndim != 4:
            raise DataError(
                f"CropAndFlip takes images with channels, not {tuple(images.shape[1:])}"
            )
        (count, _, height, width), padding = images.shape, self.padding
        top, left = torch.randint(2 * padding + 1, (2, count))
        crops = nn.functional.pad(images, [padding] * 4).unfold(2, height, 1).unfold(3, width, 1)
        chosen, mirrored = crops[torch.arange(count), :, top, left], torch.rand(count) < 0.5
        chosen[mirrored] = chosen[mirrored].flip(3)
        return chosen
