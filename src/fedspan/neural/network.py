"""The user's module: its weights by name, its parts, and running it with any site's weights."""

import copy
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from fedspan.core.errors import SettingError
from fedspan.core.types import Array, Arrays
from fedspan.neural.items import Inputs, Key, call, chosen_output
from fedspan.neural.weights import weight_of


@dataclass(frozen=True)
class Part:
    """Some submodules, by name or by a pattern with `*`. `~part` is the rest of the module."""

    modules: tuple[str, ...] = ()
    inverted: bool = False

    @classmethod
    def of(cls, names: str | Iterable[str]) -> "Part":
        return cls((names,) if isinstance(names, str) else tuple(names))

    def __invert__(self) -> "Part":
        return Part(self.modules, not self.inverted)


NOTHING = Part()
EVERYTHING = ~NOTHING
_RECURRENT = (nn.RNN, nn.LSTM, nn.GRU)


class Network:
    """A copy of the module, whose weights fall into three kinds.

    `parameters` are trained. `statistics` are the buffers that a forward pass may move, such as
    BatchNorm's. The rest never change and are never sent: the frozen parameters, and the buffers
    of the `frozen_layers`, which stay in evaluation mode.
    """

    def __init__(
        self, module: nn.Module, device: torch.device, output_key: Key | None = None
    ) -> None:
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise SettingError("the module has lazy layers: call it once on a batch before fitting")
        layers = module.modules()
        if any(isinstance(m, torch.jit.ScriptModule) or hasattr(m, "_orig_mod") for m in layers):
            raise SettingError("the module is scripted or compiled: pass the plain one")
        self.device, self.output_key = device, output_key
        self.module = copy_module(module).to(device)
        saved = self.module.state_dict(keep_vars=True)
        parameters = dict(self.module.named_parameters())
        buffers = {name: value for name, value in self.module.named_buffers() if name in saved}
        self.parameters = tuple(name for name, value in parameters.items() if value.requires_grad)
        self.frozen_layers = _frozen_layers(self.module)
        frozen = map(self.module.get_submodule, self.frozen_layers)
        fixed = {id(value) for layer in frozen for value in layer.buffers(recurse=False)}
        self.statistics = tuple(
            name for name, v in buffers.items() if id(v) not in fixed and _can_average(v)
        )
        self.has_frozen = len(self.parameters) < len(parameters)
        self.variables = self.parameters + self.statistics
        self.name_of = {id(value): name for name, value in (parameters | buffers).items()}
        self._parts: dict[Part, tuple[str, ...]] = {}
        self.initial = {name: value.detach() for name, value in (parameters | buffers).items()}
        types = {self.initial[name].dtype for name in self.parameters}
        if not types:
            raise SettingError("the module has no parameter to train")
        if types not in ({torch.float32}, {torch.float64}):
            raise SettingError("the module's parameters must all be float32, or all float64")
        self.dtype = types.pop()
        self.module.requires_grad_(False)
        self._layers = dict(list(self.module.named_modules(remove_duplicate=False))[1:])
        self._threads = threading.local()

    def names(self, part: Part) -> tuple[str, ...]:
        """The parameters and statistics of a part."""
        if part not in self._parts:
            inside = self._inside(self.submodules(part))
            self._parts[part] = tuple(n for n in self.variables if (n in inside) != part.inverted)
        return self._parts[part]

    def submodules(self, part: Part) -> tuple[str, ...]:
        """The exact names behind a part's names and patterns."""
        known, found = self._layers, []
        for pattern in part.modules:
            matches = [pattern] if pattern in known else _outermost(known, pattern)
            if not matches:
                right = [name for name, layer in known.items() if list(layer.parameters())]
                right = right if len(right) <= 20 else ["...", *right[-20:]]
                raise SettingError(
                    f"the module has no submodule {pattern!r}; those with parameters are "
                    f"{', '.join(map(repr, right)) or 'none'}"
                )
            found += matches
        return tuple(found)

    def trained(self, part: Part) -> list[str]:
        """The parameters of a part."""
        return [name for name in self.names(part) if name not in self.statistics]

    def has(self, *kinds: type) -> bool:
        return any(isinstance(layer, kinds) for layer in self.module.modules())

    def bytes_of(self, names: Iterable[str]) -> int:
        return sum(self.initial[weight_of(name)].nbytes for name in names)

    def arrays(self, names: Iterable[str]) -> Arrays:
        """These weights' initial values, with zeros for a method's state.

        Each has at least one axis, since the round loop would log a scalar as a measure.
        """
        arrays = {n: np.array(self.initial[weight_of(n)].cpu().numpy(), ndmin=1) for n in names}
        return {n: v if n in self.initial else np.zeros_like(v) for n, v in arrays.items()}

    def fresh_weights(self) -> dict[str, Tensor]:
        """A copy of the initial parameters and statistics."""
        return {name: self.initial[name].clone() for name in self.variables}

    def tensor(self, name: str, array: Array, *leading: int) -> Tensor:
        """The inverse of `arrays`, as a copy, after any leading axes."""
        like = self.initial[weight_of(name)]
        return torch.from_numpy(np.array(array)).view((*leading, *like.shape)).to(like)

    @property
    def replica(self) -> "Replica":
        """The calling thread's own copy of the module."""
        if not hasattr(self._threads, "replica"):
            self._threads.replica = Replica(self)
        replica: Replica = self._threads.replica
        return replica

    def _inside(self, modules: tuple[str, ...]) -> set[str]:
        prefixes = tuple(f"{name}." for name in modules)
        sides: dict[bool, set[str]] = {True: set(), False: set()}
        for path, value in self.module.state_dict(keep_vars=True).items():
            if id(value) in self.name_of:
                sides[path.startswith(prefixes)].add(self.name_of[id(value)])
        if tied := sorted(sides[True] & sides[False] & set(self.parameters)):
            raise SettingError(f"{tied[0]!r} is tied between {', '.join(modules)} and the rest")
        if modules and not sides[True] & set(self.parameters):
            raise SettingError(f"{', '.join(map(repr, modules))} has no parameter to train")
        return sides[True]


class Replica:
    """A module whose tensors are swapped for a site's, as `torch.func.functional_call` does.

    The slots are found once, which makes a swap some twenty times cheaper.
    """

    def __init__(self, network: Network) -> None:
        module, names = network.module, network.name_of
        self.module = copy.deepcopy(module, {id(value): value for value in module.parameters()})
        self._network, self._statistics = network, network.statistics
        layers: Iterable[Any] = self.module.modules()
        self._recurrent = [(m, m.dropout) for m in layers if type(m) in _RECURRENT]
        self._mode: Part | None = None
        self._slots: dict[str, list[tuple[dict[str, Any], str]]] = defaultdict(list)
        for original, layer in zip(module.modules(), self.module.modules(), strict=True):
            for table in ("_parameters", "_buffers"):
                for key, value in getattr(original, table).items():
                    if id(value) in names:
                        self._slots[names[id(value)]].append((getattr(layer, table), key))
            if isinstance(layer, _BatchNorm):
                layer.forward = partial(_batch_norm, layer)  # type: ignore[method-assign]
            elif isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                layer.sparse = False

    def run(self, weights: Mapping[str, Tensor], x: Inputs, training: Part, entry: str = "") -> Any:
        """The output of the submodule `entry`, with only `training` in training mode."""
        if training != self._mode:
            self._set_mode(training)
        for name, value in weights.items():
            for table, key in self._slots[name]:
                table[key] = value
        output = chosen_output(call(self.module.get_submodule(entry), x), self._network.output_key)
        for name in self._statistics:
            table, key = self._slots[name][0]
            if table[key] is not weights[name]:  # assigned to, and not changed in place
                weights[name].copy_(table[key].detach())
        return output

    def input_of(self, entry: str, weights: Mapping[str, Tensor], x: Inputs, mode: Part) -> Tensor:
        """What reaches the submodule `entry`. Nothing after it is run."""

        def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            raise _Reached(inputs[0])

        with self.module.get_submodule(entry).register_forward_pre_hook(stop, prepend=True):
            try:
                self.run(weights, x, mode)
            except _Reached as reached:
                features: Tensor = reached.args[0]
                return features
        raise SettingError(f"the module calls {entry!r} for some rows only: use path='loop'")

    def _set_mode(self, training: Part) -> None:
        self.module.train(training.inverted)
        for name in self._network.submodules(training):
            self.module.get_submodule(name).train(not training.inverted)
        for name in self._network.frozen_layers:
            self.module.get_submodule(name).training = False
        # cuDNN has no backward pass in evaluation mode, which only turns the dropout off.
        for layer, dropout in self._recurrent:
            layer.dropout = dropout if layer.training else 0.0
            layer.training = training != NOTHING
        self._mode = training


def copy_module(module: nn.Module) -> nn.Module:
    # Hooks such as weight_norm's leave a computed tensor behind, which deepcopy refuses.
    held = (value for layer in module.modules() for value in vars(layer).values())
    computed = {id(v): v.detach().clone() for v in held if isinstance(v, Tensor) and not v.is_leaf}
    try:
        return copy.deepcopy(module, computed)
    except (RuntimeError, TypeError) as error:
        raise SettingError(f"the module cannot be copied: {first_line(error)}") from error


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


class _Reached(Exception):
    pass


def _outermost(names: Iterable[str], pattern: str) -> list[str]:
    """The submodules that match, without those that lie inside another match."""
    matches = [name for name in names if fnmatchcase(name, pattern)]
    inside = tuple(f"{name}." for name in matches)
    return [name for name in matches if not name.startswith(inside)]


def _frozen_layers(module: nn.Module) -> list[str]:
    """The layers that never go into training mode.

    Within a submodule that has nothing to train, they are those with buffers and those that came
    in evaluation mode. Elsewhere, they are normalisations that alone were put in evaluation mode.
    """
    frozen: set[nn.Module] = set()
    for parent in module.modules():
        trains = [value.requires_grad for value in parent.parameters()]
        if trains and not any(trains):
            frozen |= {m for m in parent.modules() if not m.training or m._buffers}
        elif parent.training:
            frozen |= {m for m in parent.children() if isinstance(m, _NormBase) and not m.training}
    return [name for name, layer in module.named_modules() if layer in frozen]


def _can_average(buffer: Tensor) -> bool:
    return buffer.dtype != torch.bool and bool(torch.isfinite(buffer).all())


def _batch_norm(layer: Any, x: Tensor) -> Any:
    """BatchNorm's forward pass, by the running statistics if a channel has only one value."""
    forward = type(layer).forward
    if x.numel() > layer.num_features:
        return forward(layer, x)
    if layer.running_mean is None:
        return forward(layer, torch.cat([x, x]))[:1]
    training, layer.training = layer.training, False
    try:
        return forward(layer, x)
    finally:
        layer.training = training
