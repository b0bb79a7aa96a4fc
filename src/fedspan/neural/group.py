"""Local training at a group of sites, which every method uses."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fedspan.core.errors import SettingError
from fedspan.core.ragged import Ragged
from fedspan.core.types import Array
from fedspan.neural.batches import Batch, Schedule
from fedspan.neural.features import Digests, digest_of
from fedspan.neural.items import Inputs, Items, blocks, joined
from fedspan.neural.network import EVERYTHING, NOTHING, Part
from fedspan.neural.optimizers import OPTIMIZERS, Optimizer
from fedspan.neural.paths.base import Path
from fedspan.neural.paths.dense import Dense, Linear
from fedspan.neural.paths.loop import Loop
from fedspan.neural.paths.own_loss import MethodLoss, OwnLoss
from fedspan.neural.paths.plan import Plan
from fedspan.neural.paths.span import Span, span_pays
from fedspan.neural.paths.vmapped import Vmapped
from fedspan.neural.threads import all_seeded
from fedspan.neural.weights import Weights, dense, is_common

if TYPE_CHECKING:
    from fedspan.neural.trainer import Trainer

#: Sites train together while their weights stay in the processor's cache.
BATCH_WEIGHT_BYTES = 3 << 20
#: Rows go through a fixed network in blocks of about this size.
BLOCK_BYTES = 3 << 18
MAX_BLOCK_ROWS = 512


class Group:
    """Some sites that train side by side. They stand in ascending size, as do their rows."""

    def __init__(
        self,
        trainer: "Trainer",
        x: Inputs,
        y: Tensor,
        sizes: Array,
        keys: Array,
        digests: Digests | None = None,
    ) -> None:
        self.trainer, self.network = trainer, trainer.network
        self.x, self.y, self.sites = x, y, Ragged(sizes)
        self._schedule = Schedule(self.sites, keys, trainer.batch_size, trainer.shuffle, x.device)
        self._losses: list[Tensor] = []
        self._digests = {} if digests is None else digests
        #: The learning rate of this round.
        self.lr = trainer.lr
        #: What training minimises, if the method has a loss of its own.
        self.method_loss: MethodLoss | None = None

    def __len__(self) -> int:
        return len(self.sites)

    @property
    def loss(self) -> Tensor | None:
        """The loss summed over the rows in the last epoch of training, if there was any."""
        return torch.stack(self._losses).sum() if self._losses else None

    @cached_property
    def generators(self) -> list[torch.Generator]:
        """One for each site, seeded by the run, the round and the site's name."""
        keys = self._schedule.keys.tolist()
        return [torch.Generator(self.network.device).manual_seed(key) for key in keys]

    def model(self, weights: Weights) -> Weights:
        """These weights, and the module's initial ones for any that they lack, with no state."""
        weights = weights.only(name for name in weights if name in self.network.initial)
        missing = (name for name in self.network.variables if name not in weights)
        return self.common({name: self.network.initial[name] for name in missing}) | weights.dense()

    def common(self, tensors: dict[str, Tensor]) -> Weights:
        """The same tensors at every site."""
        return Weights({n: value.expand(len(self), *value.shape) for n, value in tensors.items()})

    def train(
        self,
        weights: Weights,
        epochs: int,
        part: Part = EVERYTHING,
        *,
        pull: float = 0.0,
        anchor: Weights | None = None,
        speed: float = 1.0,
        augment: bool = True,
    ) -> Weights:
        """The weights after some epochs on `part`, with the rest frozen in evaluation mode.

        `pull` · (w − `anchor`) is added to each gradient, and `speed` scales the learning rate.
        Without `augment` the rows stay as they are, so a frozen body runs once for all epochs.
        """
        weights, names = self.model(weights), self.network.trained(part)
        if not names or not epochs:
            return weights
        path, features = self.path(weights, part, self.network.names(part), augment)
        anchor = Weights(anchor or {})
        span = self._span(path, features, weights, names, anchor)
        if span is not None:
            path, weights, anchor = span.path, weights | span.start, anchor | span.start
            names = list(dict.fromkeys([*names, *span.start]))
            path.width = self._width(sum(weights[name][0].nbytes for name in names))
        moving = names if isinstance(path, Dense) else self.network.names(part)
        weights = weights | weights.only(moving).copies()
        optimizer = self.optimizer(weights, speed)
        self._losses.clear()
        for batch in self._schedule.batches(epochs, repr(part), path.width, path.pads):
            own = weights.at(batch.sites)
            gradient = self._gradient(path, own, batch, names, track=True)
            if pull:
                for name in names:
                    drift = (own[name] - anchor[name][batch.sites]).mul_(pull)
                    gradient[name] = drift.add_(dense(gradient.get(name, drift.new_zeros(()))))
            optimizer.step(batch.sites, gradient)
        return weights if span is None else span.finish(weights)

    def batches(self, epochs: int, purpose: str = repr(EVERYTHING)) -> Iterator[Batch]:
        """Minibatches for a method that writes its own steps. Each purpose has its own order."""
        return self._schedule.batches(epochs, purpose, self._whole.width, self._whole.pads)

    def steps(self, epochs: int) -> Tensor:
        """Each site's number of minibatches in these epochs."""
        counts = epochs * -(-self.sites.sizes // self.trainer.batch_size)
        return torch.tensor(counts, dtype=self.network.dtype, device=self.network.device)

    def gradient(self, weights: Weights, batch: Batch, track: bool = False) -> Weights:
        """g(w; batch), given the batch's sites' weights. `track` counts it in `loss`."""
        return self._gradient(self._whole, weights, batch, self.network.parameters, track).dense()

    def optimizer(self, weights: Weights, speed: float = 1.0) -> Optimizer:
        """The estimator's optimiser. Its `step(batch.sites, gradient)` changes these weights."""
        own = self.trainer
        kind = OPTIMIZERS[own.optimizer]
        return kind(weights, speed * self.lr, own.momentum, own.weight_decay, own.clip_norm)

    def outputs(self, weights: Weights) -> Tensor:
        """Each row's output under its site's weights, in evaluation mode."""
        rows, blocks = zip(*self.output_blocks(weights), strict=True)
        return joined(blocks)[torch.cat(rows).argsort()]

    def output_blocks(self, weights: Weights) -> Iterator[tuple[Tensor, Tensor]]:
        """The same, a few rows at a time: their positions in order, and their outputs."""
        weights = self.model(weights)
        varying = [name for name, value in weights.items() if not is_common(value)]
        path, _ = self.path(weights, NOTHING, varying)
        # Padding a small site to a whole block would cost more than it saves.
        size = min(self._block_rows, 32) if path.pads and len(self) > 1 else self._block_rows
        schedule = replace(self._schedule, batch_size=size, shuffle=False)
        for batch in schedule.batches(1, "outputs", path.width, path.pads):
            block = path.outputs(weights.at(batch.sites), batch).detach()
            if batch.real is None:
                yield batch.rows.flatten(), block.flatten(0, 1)
            else:
                yield batch.rows[batch.real], block[batch.real]

    def features(self, weights: Weights, entry: str) -> Tensor:
        """What reaches the submodule `entry` for each row, in evaluation mode."""
        weights = self.model(weights)
        plan = self.trainer.plan(NOTHING, self.network.variables, self.x)
        if plan.entry != entry:
            plan = Plan(plan.runner, entry, trunk=self.network.variables)
        return self._features(plan, weights, self.x, self.sites)

    def path(
        self, weights: Weights, training: Part, varying: Sequence[str], augment: bool = True
    ) -> tuple[Path, Tensor | None]:
        """The fastest path for these weights, and its inputs if they are computed only once."""
        plan = self._plan(training, tuple(varying))
        own_loss = None if training == NOTHING else self.method_loss
        if own_loss is not None:
            plan = Plan(replace(plan.runner, images=None))  # it may run the whole module again
        features = None
        inputs: Callable[[Batch], Tensor] = partial(self._augmented, plan, weights)
        if training == NOTHING or not augment or self.trainer.augmentation is None:
            features = self._features(plan, weights, self.x, self.sites) if plan.entry else None
            inputs = partial(Batch.take, per_row=self.x if features is None else features)
        objective, width = self.trainer.objective, self._width(self.network.bytes_of(varying))
        if own_loss is not None:
            targets = torch.split(self.y, self.sites.sizes.tolist())
            return OwnLoss(inputs, objective, 1, plan.runner, "", own_loss, targets), None
        if plan.layers:
            path = Dense(inputs, objective, width, plan.layers, plan.row_shape, plan.frozen)
            return path, features
        if plan.vmaps:
            return Vmapped(inputs, objective, width, plan.runner, plan.entry), features
        return Loop(inputs, objective, 1, plan.runner, plan.entry), features

    def _plan(self, training: Part, varying: tuple[str, ...]) -> Plan:
        """The plan that starts where a frozen body ends, or else the part's own."""
        if self.network.has_frozen:
            plan = self.trainer.plan(training, self.network.variables, self.x)
            if plan.entry and not plan.only_flattens:
                return plan
        return self.trainer.plan(training, varying, self.x)

    @cached_property
    def _whole(self) -> Path:
        return self.path(self.model(Weights()), EVERYTHING, self.network.variables)[0]

    @property
    def _block_rows(self) -> int:
        if isinstance(self.x, Items):
            return self.trainer.batch_size
        rows = BLOCK_BYTES * self.trainer.block_scale // max(1, self.x[0].nbytes)
        return max(1, min(rows, MAX_BLOCK_ROWS * self.trainer.block_scale))

    def _width(self, site_bytes: int) -> int:
        return max(1, BATCH_WEIGHT_BYTES * self.trainer.block_scale // max(1, site_bytes))

    def _gradient(
        self, path: Path, weights: Weights, batch: Batch, names: Sequence[str], track: bool
    ) -> Weights:
        y = batch.take(self.y)
        gradient, outputs = path.gradient(weights, batch, y, names)
        if track and batch.in_last_epoch:
            self._losses.append(path.objective.total(outputs, y, batch.real))
        return gradient

    def _span(
        self, path: Path, x: Tensor | None, weights: Weights, names: list[str], anchor: Weights
    ) -> Span | None:
        if not isinstance(path, Dense) or x is None or self.trainer.optimizer != "sgd":
            return None
        if self.trainer.clip_norm is not None:
            return None
        first = path.layers[0]
        if not isinstance(first, Linear) or first.weight not in names:
            return None
        start = weights[first.weight]
        if not is_common(start) or anchor.get(first.weight, start) is not start:
            return None
        pays = span_pays(int(self.sites.sizes[-1]), *start.shape[1:])
        return Span(path, weights, x, self.sites) if pays else None

    def _features(
        self, plan: Plan, weights: Weights, x: Inputs, sites: Ragged, recur: bool = True
    ) -> Tensor:
        """What the network's fixed start makes of each row, which may `recur` in later rounds."""
        if plan.only_flattens and isinstance(x, Tensor):
            return x.reshape(len(x), -1)
        trunk = [value for name, value in weights.items() if name in plan.trunk]
        runner = plan.runner
        cache = self.trainer.features if recur and self.network.has_frozen and not trunk else None
        together = cache is None and all(map(is_common, trunk))
        parts = []
        for site, (start, stop) in enumerate(pairwise([0, len(x)] if together else sites.offsets)):
            own = {name: value[site] for name, value in weights.items()}
            for block, rows in enumerate(blocks(x[start:stop], self._block_rows)):
                compute = partial(runner.features, own, rows, plan.entry)
                if cache is None:
                    parts.append(compute())
                    continue
                if (site, block) not in self._digests:
                    self._digests[site, block] = digest_of(rows)
                body = plan.entry, runner.training
                parts.append(cache.get(body, self._digests[site, block], compute))
        return torch.cat(parts)

    def _augmented(self, plan: Plan, weights: Weights, batch: Batch) -> Tensor:
        x: Tensor | Items = batch.take(self.x)
        if isinstance(x, Items):
            parts = [x[site].collated for site in range(len(x))]
            if not all(isinstance(part, Tensor) and part.shape == parts[0].shape for part in parts):
                raise SettingError(
                    "augment takes one tensor: augment in the Dataset, or in collate"
                )
            x = torch.stack(parts)
        counts = [x.shape[1]] * len(x) if batch.real is None else batch.real.sum(dim=1).tolist()
        for rows, count, key in zip(x, counts, batch.keys.tolist(), strict=True):
            with all_seeded(key + 1, x.device):  # dropout has the key itself
                changed = self.trainer.augmentation(rows[:count])
            if not isinstance(changed, Tensor) or changed.shape != rows[:count].shape:
                raise SettingError("augment must return a tensor of the same shape as its input")
            rows[:count] = changed
        if not plan.entry:
            return x
        sites = Ragged(torch.full((len(x),), x.shape[1]).numpy())
        features = self._features(plan, weights.at(batch.sites), x.flatten(0, 1), sites, False)
        return torch.unflatten(features, 0, x.shape[:2])
