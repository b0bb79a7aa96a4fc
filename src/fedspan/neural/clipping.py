"""Sums of gradients in which no row counts for more than a given norm."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from fedspan.core.types import Array
from fedspan.neural.batches import Batch
from fedspan.neural.group import Group
from fedspan.neural.network import EVERYTHING
from fedspan.neural.paths.dense import Dense
from fedspan.neural.paths.loop import Loop
from fedspan.neural.paths.plan import Plan, vmap_runs
from fedspan.neural.paths.vmapped import Vmapped
from fedspan.neural.weights import Outer, Weights, dense

#: The rows whose inputs, and the bytes of rows' gradients, that are held at a time.
_BLOCK_ROWS, _GRADIENT_BYTES = 512, 16 << 20


def clipped_sums(group: Group, shared: Weights, own: Weights, limit: float, keys: Array) -> Weights:
    """Σ gᵢ · min(1, `limit`/‖gᵢ‖) over the rows i, where gᵢ is the gradient of row i's loss.

    Shared weights get one sum, and private ones a sum for each site. `keys` has a seed a row.
    """
    network, sites = group.network, torch.tensor(group.sites.site_numbers, device=group.y.device)
    common = {name: value[0] for name, value in shared.items()}
    sums = Weights({name: torch.zeros_like(value) for name, value in (common | own).items()})
    for start in range(0, len(sites), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        # Each row stands as a site of its own, so that it cannot affect another's gradient.
        alone = np.ones(len(keys[block]), np.int64)
        rows = Group(group.trainer, group.x[block], group.y[block], alone, keys[block])
        weights = rows.model(rows.common(common) | {n: v[sites[block]] for n, v in own.items()})
        for part, gradient in _row_gradients(rows, weights, keys[block]):
            for name, slope in clipped(gradient.only(network.parameters), limit).items():
                if name in own:
                    sums[name].index_add_(0, sites[block][part], dense(slope))
                elif isinstance(slope, Outer):
                    sums[name].addmm_(slope.left[:, 0].T, slope.right[:, 0])
                else:
                    sums[name].add_(slope.sum(dim=0))
    return sums


def clipped(stacked: Weights, limit: float) -> Weights:
    """Each unit's entries, shortened together to the limit. One that is not finite becomes zero."""
    if not stacked:
        return stacked
    norms = torch.stack([_norms(value) for value in stacked.values()]).norm(dim=0)
    is_finite = norms.isfinite()
    factors = torch.where(is_finite, (limit / (norms + 1e-6)).clamp(max=1), 0)

    def scaled(value: Tensor, factors: Tensor) -> Tensor:
        value = value if is_finite.all() else value.nan_to_num(0, 0, 0)
        return value * factors.view(-1, *[1] * (value.ndim - 1))

    return Weights(
        {
            name: Outer(scaled(v.left, factors), scaled(v.right, is_finite))
            if isinstance(v, Outer)
            else scaled(v, factors)
            for name, v in stacked.items()
        }
    )


def _norms(value: Tensor | Outer) -> Tensor:
    if isinstance(value, Outer):  # of one row each, so the product need not be formed
        return _norms(value.left) * _norms(value.right)
    norms: Tensor = value.reshape(len(value), -1).norm(dim=1)
    return norms


def _row_gradients(rows: Group, weights: Weights, keys: Array) -> Iterator[tuple[slice, Weights]]:
    network = rows.network
    path, _ = rows.path(weights, EVERYTHING, network.variables)
    if type(path) is Loop and isinstance(rows.x, Tensor) and network.has(nn.Conv1d, nn.Conv2d):
        # For whole minibatches a loop is faster than vmap over convolutions, but not for rows.
        plan = Plan(replace(path.runner, images=None, own_dropout=False), path.entry)
        if vmap_runs(plan, rows.x[:1]):
            path = Vmapped(path.inputs, path.objective, 1, plan.runner, plan.entry)
    width = len(rows) if isinstance(path, Dense) else 1
    if isinstance(path, Vmapped):
        width = max(1, _GRADIENT_BYTES // network.bytes_of(network.variables))
    positions = torch.arange(len(rows), device=network.device)[:, None]
    for start in range(0, len(rows), width):
        part = slice(start, start + width)
        batch, own = Batch(part, positions[part], None, keys[part], False), weights.at(part)
        if not isinstance(path, Dense):
            own |= own.only(network.statistics).copies()  # a forward pass may write to them
        yield part, path.gradient(own, batch, batch.take(rows.y), network.parameters)[0]
