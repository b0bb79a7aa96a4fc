"""Small modules and data for the neural tests. Sites can import the builders by name."""

import numpy as np
import torch
from torch import nn


class Mlp(nn.Module):
    def __init__(self, inputs=4, hidden=6, outputs=3):
        super().__init__()
        self.body = nn.Linear(inputs, hidden)
        self.head = nn.Linear(hidden, outputs)

    def forward(self, x):
        return self.head(self.body(x.view(x.size(0), -1)).relu())


def mlp(inputs=4, hidden=6, outputs=3):
    return Mlp(inputs, hidden, outputs).double()


def with_head(*layers, head=None):
    module = nn.Sequential()
    module.body, module.head = nn.Sequential(*layers), head or nn.Linear(6, 3)
    return module.double()


def normalised():
    return with_head(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU())


def fixed_body():
    """Its first layer is the same under any seed, as if pretrained. Its second is frozen too."""
    module = with_head(nn.Linear(4, 5, bias=False), nn.Tanh(), nn.Linear(5, 6))
    module.body[0].weight.data = torch.arange(20.0).double().view(5, 4).sin()
    module.body.requires_grad_(False)
    return module


def read_pairs(path, scale=1):
    with np.load(path) as arrays:
        return torch.utils.data.TensorDataset(
            *map(torch.tensor, (scale * arrays["x"], arrays["y"]))
        )


def built(make, *arguments):
    torch.manual_seed(0)
    return make(*arguments)


def site_rows(sizes=(1, 3, 7, 7, 12), shape=(4,), classes=3, seed=0):
    """X, y and sites, with the sites' rows interleaved."""
    rng = np.random.default_rng(seed)
    sites = rng.permutation(np.repeat([f"s{i}" for i in range(len(sizes))], sizes))
    return rng.normal(size=(len(sites), *shape)), rng.integers(classes, size=len(sites)), sites


def assert_same_models(first, second, tolerance=1e-10):
    for site in first.sites_:
        torch.testing.assert_close(
            first.module_for(site).state_dict(),
            second.module_for(site).state_dict(),
            rtol=tolerance,
            atol=tolerance,
        )
