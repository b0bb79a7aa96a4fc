"""A site's linear head on fixed features, shrunk toward a trained head."""

from itertools import product

import torch
from torch import Tensor

from fedspan.neural.objectives import RowLoss

#: Each prior's factor on the trained head, and the variances that biases and weights add to an
#: output. The first leaves the head as it is, and those with the factor 0 forget it.
PRIORS = (
    *product([1], [0, 1, 10], [0, 1, 4, 16]),
    *product([0.5], [10], [4, 16, 64]),
    *product([0], [10], [16, 64, 256]),
)
STEPS = 30
#: A linear layer's weight and bias.
Head = tuple[Tensor, Tensor | None]


def shrunk_heads(
    features: Tensor, y: Tensor, head: Head, loss: RowLoss, priors: Tensor
) -> tuple[Tensor, Tensor]:
    """The weights (priors, outputs, features) and biases (priors, outputs) that minimise

        Σᵢ ℓ(α(W₀fᵢ + b₀) + Wzᵢ + b, yᵢ) + ‖b‖²/2u + ‖W‖²/2v

    for each prior (α, u, v), where z is f centred and scaled to a mean squared length of 1. In
    the principal axes of z, the bound on the Hessian (Böhning 1992) is diagonal. It scales
    `STEPS` of Nesterov's method, the first of which is exact for squared error.
    """
    weight, bias = head
    factor, u, v = priors.to(features).T[..., None]
    centre = features.mean(dim=0) * (bias is not None)
    if bias is None:
        bias, u = weight.new_zeros(len(weight)), 0 * u
    spread = (features - centre).square().sum(dim=1).mean().sqrt().clamp(min=1e-6)
    left, lengths, axes = torch.linalg.svd((features - centre) / spread, full_matrices=False)
    z = torch.cat([torch.ones_like(left[:, :1]), left * lengths], dim=1)
    variance = torch.cat([u, v.expand(-1, len(lengths))], dim=1)[..., None]
    bound = loss.curvature(len(weight)) * z.square().sum(dim=0)[:, None]
    rate = variance / (1 + variance * bound)
    offset = factor[..., None] * (features @ weight.T + bias)
    targets = y.expand(len(priors), *y.shape)
    theta = ahead = z.new_zeros(len(priors), z.shape[1], len(weight))
    for step in range(STEPS):
        slope = z.T @ loss.slope_of_rows(offset + z @ ahead, targets)
        theta, before = rate * (bound * ahead - slope), theta
        ahead = theta + step / (step + 3) * (theta - before)
    change = theta[:, 1:].mT @ axes / spread
    return factor[..., None] * weight + change, factor * bias + theta[:, 0] - change @ centre
