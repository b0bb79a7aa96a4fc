"""The settings of local training, and the division of a cohort's sites among the cores."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fedspan.core.checks import check_choice, check_integer, check_number
from fedspan.core.errors import DataError, SettingError
from fedspan.core.portable import Factory, import_name, resolve
from fedspan.core.ragged import Ragged
from fedspan.core.types import Array
from fedspan.neural.devices import check_present, deterministic, is_present, parse_device
from fedspan.neural.features import Digests, FeatureCache
from fedspan.neural.group import Group
from fedspan.neural.items import Inputs, Items, Key, as_array, map_arrays
from fedspan.neural.network import NOTHING, Network, Part, copy_module, first_line
from fedspan.neural.objectives import LOSSES, Objective, RowLoss, UserLoss
from fedspan.neural.optimizers import OPTIMIZERS
from fedspan.neural.paths.loop import Runner
from fedspan.neural.paths.plan import PROBE_ROWS, Plan, make_plan
from fedspan.neural.tasks import ONE_CLASS, TASKS, Places
from fedspan.neural.threads import in_parallel, one_at_a_time, seeded
from fedspan.neural.transforms import Normalize
from fedspan.neural.tuning import Scale, Tuning

Value = TypeVar("Value")

#: The rows and weights that one thread holds at a time.
GROUP_BYTES = 48 << 20
#: Below this many rows times weights, a second thread costs more in waiting than it saves.
THREADED_WORK = 1 << 23


@dataclass(frozen=True)
class Rows:
    """Some rows of each of several sites, read only when their group's turn comes."""

    #: X and y at given positions.
    read: Callable[[Array], Array | Items]
    read_y: Callable[[Array], Array]
    #: The positions in use, site after site, and how many of them each site has.
    positions: Array
    sizes: Array
    #: One seed a site.
    keys: Array
    #: By group, the digests that are known from an earlier reading of these same rows.
    digests: dict[bytes, Digests] = field(default_factory=dict)


@dataclass(frozen=True)
class Trainer:
    """A module and how sites train it. See `NeuralClassifier` for the settings."""

    module: nn.Module | Factory
    loss: Any
    optimizer: str = "sgd"
    lr: float = 0.01
    momentum: float = 0.0
    weight_decay: float = 0.0
    batch_size: int = 32
    shuffle: bool = True
    augment: Any = None
    normalize: Any = None
    statistics: str = "average"
    device: str = "cpu"
    path: str = "auto"
    #: Seeds a factory, so that every site builds the same initial weights.
    seed: int = 0
    clip_norm: float | None = None
    output_key: Key | None = None
    metrics: Mapping[str, Any] = field(default_factory=dict)
    #: Whether a frozen body's features are kept from round to round.
    keeps_features: bool = True
    #: What a regression's target is standardised by.
    target_scale: Scale | None = None
    #: The kind of a classifier's targets.
    task: str = ONE_CLASS

    def __post_init__(self) -> None:
        check_choice("optimizer", self.optimizer, OPTIMIZERS)
        check_number("lr", self.lr, above=0)
        check_number("momentum", self.momentum, minimum=0, below=1)
        check_number("weight_decay", self.weight_decay, minimum=0)
        check_integer("batch_size", self.batch_size)
        check_choice("statistics", self.statistics, ["average", "private"])
        check_choice("path", self.path, ["auto", "loop"])
        if self.clip_norm is not None:
            check_number("clip_norm", self.clip_norm, above=0)
        if self.optimizer != "sgd" and self.momentum:
            raise SettingError("momentum is a setting of SGD: leave it at 0 with Adam")

    def __getstate__(self) -> dict[str, Any]:
        """A worker in another process builds its own network."""
        return {own.name: getattr(self, own.name) for own in fields(self)}

    def tuned(self, tuning: Tuning) -> "Trainer":
        """The trainer with what a fit chose. It shares the network, and all that is known of it."""
        if not tuning.chosen:
            return self
        tuned = replace(self, **tuning.chosen)
        vars(tuned).update(network=self.network, features=self.features, _plans=self._plans)
        return tuned

    @cached_property
    def network(self) -> Network:
        """The module on its device, or on the CPU at a coordinator that lacks the sites' GPU."""
        device = parse_device(self.device if is_present(self.device) else "cpu")
        return Network(build_module(self.module, self.seed), device, self.output_key)

    @cached_property
    def objective(self) -> Objective:
        task, loss = TASKS[self.task], self.loss
        if isinstance(loss, str):
            check_choice("loss", loss, LOSSES)
            loss = task.loss if loss == "cross_entropy" else LOSSES[loss]
        if isinstance(loss, RowLoss):
            return loss
        line_up = [task.lined_up] if isinstance(task, Places) else []
        return UserLoss(as_function("loss", loss), self.network.device, *line_up)

    @cached_property
    def augmentation(self) -> Any:
        return None if self.augment is None else as_function("augment", self.augment)

    @cached_property
    def metric_functions(self) -> dict[str, Callable[[Tensor, Tensor], Any]]:
        return {name: as_function(f"the metric {name}", f) for name, f in self.metrics.items()}

    @cached_property
    def features(self) -> FeatureCache | None:
        return FeatureCache() if self.keeps_features else None

    @property
    def block_scale(self) -> int:
        """The factor on sizes of blocks: a GPU wants far more than a processor's cache holds."""
        return 1 if self.network.device.type == "cpu" else 32

    def inputs(self, x: Array | Items) -> Inputs:
        """Rows as the module takes them, on its device."""
        if isinstance(x, Items):
            return Items(x.items, partial(self._collated, x.batch), self.network.device)
        return self._tensor(x)

    def _collated(self, batch: Callable[[list[Any]], Any], items: list[Any]) -> Any:
        def on_device(array: Array) -> Tensor:
            dtype = self.network.dtype if array.dtype.kind == "f" else None
            return torch.tensor(array, dtype=dtype, device=self.network.device)

        with one_at_a_time():  # a tokenizer cannot serve two threads
            given = batch(items)
        if isinstance(given, Tensor | np.ndarray):
            return self._tensor(as_array(given))
        if self.normalize is not None:
            raise SettingError(
                "normalize takes one tensor: normalise in the Dataset, or in collate"
            )
        return map_arrays(on_device, given)

    def _tensor(self, x: Array) -> Tensor:
        """X as a tensor: of token numbers if the module embeds them, and else of floats."""
        network = self.network
        given = torch.from_numpy(np.require(x, x.dtype.newbyteorder("="), ["C", "W"]))
        tokens = x.dtype.kind in "iu" and not (x.dtype == np.uint8 and x.ndim > 2)
        if tokens and self.normalize is None and network.has(nn.Embedding, nn.EmbeddingBag):
            return given.to(network.device, torch.int64)
        if x.dtype.kind == "f" and self.normalize is None and self._needs_tokens(x.shape[1:]):
            if (x % 1).any():
                raise DataError("the module takes token numbers, but X holds a fraction")
            return given.to(network.device, torch.int64)
        return self._floats(given.to(network.device))

    def targets(self, y: Array) -> Tensor:
        if self.target_scale is not None:
            mean, spread = self.target_scale
            y = ((y.reshape(-1, len(mean)) - mean) / spread).reshape(y.shape)
        dtype = self.network.dtype if y.dtype.kind == "f" else torch.int64
        if y.ndim > 2 and y.dtype in (bool, np.uint8):  # masks are too large to widen at once
            dtype = torch.uint8
        return torch.from_numpy(np.array(y)).to(self.network.device, dtype)

    def plan(self, training: Part, varying: tuple[str, ...], x: Inputs) -> Plan:
        if self.path == "loop":
            return Plan(Runner(self.network, training))
        # Too few rows cannot show that rows affect each other, so their plan is kept apart.
        key = (training, varying, x.shape[1:], min(len(x), PROBE_ROWS))
        if key not in self._plans:
            probe = x[torch.arange(PROBE_ROWS) * len(x) // PROBE_ROWS]
            self._plans[key] = make_plan(self.network, training, varying, probe)
        return self._plans[key]

    def each_group(
        self, rows: Rows, work: Callable[[Group, Array], Value]
    ) -> Iterator[tuple[Array, Value]]:
        """Run `work(group, its sites)` on all cores. Yields the sites and results in order."""
        check_present(self.device)
        if not len(rows.positions):
            return iter(())
        offsets = Ragged(rows.sizes).offsets
        threads = torch.get_num_threads() if self.network.device.type == "cpu" else 1

        def run(sites: Array) -> tuple[Array, Value]:
            group = Ragged(rows.sizes[sites])
            positions = rows.positions[group.spread(offsets[sites]) + group.row_numbers]
            x, y = self.inputs(rows.read(positions)), self.targets(rows.read_y(positions))
            digests = rows.digests.setdefault(sites.tobytes(), {})
            try:
                with deterministic(self.network.device):
                    return sites, work(
                        Group(self, x, y, group.sizes, rows.keys[sites], digests), sites
                    )
            except IndexError as error:
                if not self.network.has(nn.Embedding) or "out of range in self" not in str(error):
                    raise
                raise DataError("X has a token for which the embedding has no row") from error

        is_small = self._is_small(len(rows.positions))
        groups = self._divide(rows, 1 if is_small else threads)
        if len(groups) == 1 and not is_small:
            return map(run, groups)  # torch itself spreads each operation over the cores
        return in_parallel(run, groups, threads)

    @cached_property
    def _plans(self) -> dict[Any, Plan]:
        return {}

    @cached_property
    def _token_shapes(self) -> dict[tuple[int, ...], bool]:
        return {}

    def _needs_tokens(self, shape: tuple[int, ...]) -> bool:
        """Whether the module needs integers, although a table's numbers arrive as floats."""
        network = self.network

        def runs(dtype: torch.dtype) -> bool:
            x = torch.zeros((2, *shape), dtype=dtype, device=network.device)
            try:
                with seeded(0, network.device):
                    network.replica.run(network.fresh_weights(), x, NOTHING)
            except (RuntimeError, ValueError, IndexError, TypeError):
                return False
            return True

        if shape not in self._token_shapes:
            embeds = network.has(nn.Embedding, nn.EmbeddingBag)
            self._token_shapes[shape] = embeds and not runs(network.dtype) and runs(torch.int64)
        return self._token_shapes[shape]

    def _floats(self, x: Tensor) -> Tensor:
        if self.normalize is None:
            return x.to(self.network.dtype)
        # Single precision would lose the digits of a column such as a timestamp.
        exact = torch.float64 if x.dtype in (torch.float64, torch.int64) else self.network.dtype
        return Normalize(*self.normalize).to(x.device, exact).forward(x).to(self.network.dtype)

    def _is_small(self, rows: int) -> bool:
        weights = self.network.initial
        # A convolution in training uses each of its weights many times for a row.
        convolves = any(weights[name].ndim > 2 for name in self.network.parameters)
        return not convolves and rows * sum(map(Tensor.numel, weights.values())) < THREADED_WORK

    def _divide(self, rows: Rows, threads: int) -> list[Array]:
        """Groups of similar sites with about equal work, a whole number of them a thread."""
        sites = np.argsort(rows.sizes, kind="stable")[np.count_nonzero(rows.sizes == 0) :]
        sizes, network = rows.sizes[sites], self.network
        row_bytes = rows.read(rows.positions[:1]).size * network.dtype.itemsize
        memory = sizes * row_bytes + 2 * network.bytes_of(network.variables)
        count = threads * -(-int(memory.sum()) // (GROUP_BYTES * self.block_scale * threads))
        # Time goes by rows, but many small sites must not outgrow a group's memory.
        cost = sizes / sizes.sum() + memory / memory.sum()
        bins = ((np.cumsum(cost) - cost / 2) * count / 2).astype(int)
        edges = [0, *(np.flatnonzero(np.diff(bins)) + 1), len(sites)]
        return [sites[start:stop] for start, stop in pairwise(edges)][::-1]


def build_module(module: Any, seed: int) -> nn.Module:
    """The module itself, or a new one from its factory under this seed."""
    if isinstance(module, Factory):
        make = import_name(module.name)
        with seeded(seed):
            try:
                module = make(**module.arguments)
            except (TypeError, ValueError, RuntimeError) as error:
                raise SettingError(f"cannot call {module.name}: {first_line(error)}") from error
    if not isinstance(module, nn.Module):
        raise SettingError(
            "module must be a torch.nn.Module, or name a function that returns one, "
            f"not a {type(module).__name__}"
        )
    # Many pretrained models come in half precision, which neither NumPy nor the sums can hold.
    if any(value.dtype in (torch.float16, torch.bfloat16) for value in module.parameters()):
        return copy_module(module).float()
    return module


def as_function(name: str, value: Any) -> Any:
    if not callable(function := resolve(value)):
        raise SettingError(f"{name} must be callable, or a Factory that builds a callable")
    return function
