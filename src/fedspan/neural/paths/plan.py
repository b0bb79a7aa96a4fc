"""Finding the fast paths that a module allows, by trying them on a few rows.

The choice never depends on a clock, so a run gives the same bits every time.
"""

import random
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedspan.neural.items import Inputs, Items, blocks
from fedspan.neural.network import NOTHING, Network, Part
from fedspan.neural.paths.dense import Dropout, Layer, Linear
from fedspan.neural.paths.dropout import OwnDropout
from fedspan.neural.paths.images import ChannelsLast, PooledConvolutions, has_narrow_convolution
from fedspan.neural.paths.loop import Runner
from fedspan.neural.paths.tracing import Recorder, dense_tail, is_reshape
from fedspan.neural.threads import seeded, strict_vmap
from fedspan.neural.weights import Weights

PROBE_ROWS = 5
#: On a processor, vmap pays only while a site's step is mostly Python's overhead.
MAX_VMAPPED_BYTES = 1 << 20
#: Layers for which vmap has no rule, or one that is slower than a loop on a processor.
_NEVER_VMAPPED = (nn.RNNBase, nn.RNNCellBase, nn.EmbeddingBag, nn.MultiheadAttention)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d)


@dataclass(frozen=True)
class Plan:
    runner: Runner
    #: All that comes before this submodule is fixed, and can be computed once. "" if nothing is.
    entry: str = ""
    #: The weights that are used before `entry`, and whether the rows reach it merely flattened.
    trunk: Collection[str | None] = ()
    only_flattens: bool = False
    #: The module from `entry` on, if that is a chain of linear layers.
    layers: Sequence[Layer] = ()
    row_shape: tuple[int, ...] = ()
    vmaps: bool = False
    #: The frozen weights among the layers', each with a leading axis of one.
    frozen: Weights = field(default_factory=Weights)


def make_plan(network: Network, training: Part, varying: Collection[str], x: Inputs) -> Plan:
    """The fastest plan, given the weights that are trained or differ by site (`varying`)."""
    with seeded(0, x.device) as generator:
        before = generator.get_state()
        trace = _Trace(network, training, x, _enclosing(network.parameters, varying))
        drew = not torch.equal(before, generator.get_state())
        runner = Runner(network, training, drew or trace.branches, trace.recorder.recomputes)
        if isinstance(x, Tensor) and x.ndim == 4 and network.has(nn.Conv2d):
            runner = replace(runner, images=_image_layout(runner, x, trace.branches))
        if training != NOTHING:
            varying = {name for name in varying if name in network.parameters} | trace.moved
        plan = Plan(runner)
        if trace.branches:
            return plan
        if not trace.changes_input:
            plan = _dense_plan(plan, trace, varying, x) or _head_plan(plan, trace, varying, x)
        if plan.layers:
            return plan
        tunes = training != NOTHING and network.device.type == "cpu"
        if tunes and network.has(nn.GRU):
            plan = replace(plan, runner=replace(runner, fuses_gru=_gru_fuses(runner, x)))
        stacks = isinstance(x, Tensor) or plan.entry
        if stacks and _vmap_pays(plan.runner, plan.entry) and vmap_runs(plan, x):
            return replace(plan, vmaps=True)
        if tunes and runner.random and _draws_only_dropout(plan.runner, x):
            return replace(plan, runner=replace(plan.runner, own_dropout=True))
        return plan


class _Trace:
    """One recorded forward pass."""

    def __init__(self, network: Network, training: Part, x: Inputs, heads: Sequence[str]) -> None:
        weights = network.fresh_weights()
        for name in network.trained(training):
            weights[name].requires_grad_()
        self.recorder, given, self.heads = Recorder(), x.clone(), heads
        if isinstance(given, Items):
            _ = given.collated  # now, since what a collate function reads is no branch
        #: For each call of a head or a dropout layer: its place, arguments and output.
        self.calls_of: dict[str, list[tuple[Any, ...]]] = {}
        chance = _other_generators()
        with ExitStack() as hooks:
            for name, layer in network.replica.module.named_modules():
                if name in heads or type(layer) is nn.Dropout:
                    self._watch(name, layer, hooks)
            with torch.enable_grad(), self.recorder:
                self.output = network.replica.run(weights, given, training)
        #: Whether another pass, or the backward one, might make other calls.
        self.branches = (
            self.recorder.branches or self.recorder.recomputes or chance != _other_generators()
        )
        self.weights = weights
        self.names = {id(value): name for name, value in weights.items()}
        self.changes_input = isinstance(given, Tensor) and given._version > 0
        self.moved = {n for n in network.statistics if not weights[n].equal(network.initial[n])}

    def used_before(self, place: int) -> set[str | None]:
        calls = self.recorder.calls[:place]
        return {self.names.get(id(value)) for call in calls for value in call.tensors()}

    def _watch(self, name: str, layer: nn.Module, hooks: ExitStack) -> None:
        places, calls = [], self.calls_of.setdefault(name, [])
        for hook in (
            layer.register_forward_pre_hook(lambda *_: places.append(len(self.recorder.calls))),
            layer.register_forward_hook(
                lambda _, *io: calls.append((places[-1], *io)), with_kwargs=True
            ),
        ):
            hooks.enter_context(hook)


def _enclosing(parameters: Collection[str], varying: Collection[str]) -> list[str]:
    """The submodules that hold all the varying parameters, innermost first."""
    paths = [name.split(".")[:-1] for name in varying if name in parameters]
    levels = takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    common = [names[0] for names in levels]
    return [".".join(common[:depth]) for depth in range(len(common), 0, -1)]


def _dense_plan(plan: Plan, trace: _Trace, varying: Collection[str], x: Inputs) -> Plan | None:
    """The plan that runs the linear layers at the module's end on fixed features."""
    network = plan.runner.network
    # Frozen parameters are the module's own objects, which every replica shares.
    frozen = {id(p): n for n, p in network.module.named_parameters() if n not in trace.weights}
    tail = dense_tail(trace.recorder.calls, trace.output, trace.names | frozen)
    linear = [(place, layer) for place, layer in tail if isinstance(layer, Linear)]
    if not linear or trace.moved:
        return None
    changing = (pair for pair in linear if pair[1].weight in varying or pair[1].bias in varying)
    place, first = next(changing, linear[-1])
    names = [n for at, layer in linear if at >= place for n in (layer.weight, layer.bias) if n]
    if len(set(names)) < len(names) or trace.used_before(place) & {*varying, first.weight}:
        return None
    for start, entry in _entries(network, trace, tail, place, first):
        if _is_fixed(plan.runner, entry, x, trace.recorder.calls[start].args[0]):
            before = trace.recorder.calls[:start]
            fixed = (n for n in names if n not in trace.weights)
            return replace(
                plan,
                entry=entry,
                trunk=trace.used_before(start),
                only_flattens=isinstance(x, Tensor) and all(map(is_reshape, before)),
                layers=[layer for at, layer in tail if at >= start],
                row_shape=tuple(trace.output.shape[1:]),
                frozen=Weights({name: network.initial[name][None] for name in fixed}),
            )
    return None


def _entries(
    network: Network, trace: _Trace, tail: Sequence[tuple[int, Layer]], place: int, first: Linear
) -> Iterator[tuple[int, str]]:
    """Where a chain may begin: at its first changing layer, or at a dropout just before that."""
    entry = first.weight.rpartition(".")[0]
    if type(network.module.get_submodule(entry)) is nn.Linear:
        yield place, entry
    for start, layer in [pair for pair in tail if pair[0] < place][-1:]:
        for name, calls in trace.calls_of.items():
            alone = [at for at, *_ in calls] == [start] and name not in trace.heads
            if (
                alone
                and isinstance(layer, Dropout)
                and trace.recorder.calls[start].result.ndim == 2
            ):
                yield start, name


def _head_plan(plan: Plan, trace: _Trace, varying: Collection[str], x: Inputs) -> Plan:
    """The plan that runs the head alone on fixed features, if it is the last thing to run."""
    for head in (name for name in trace.heads if len(trace.calls_of.get(name, ())) == 1):
        ((place, inputs, keywords, output),) = trace.calls_of[head]
        ends_the_module = output is trace.output and trace.recorder.calls[-1].result is output
        if (
            ends_the_module
            and len(inputs) == 1
            and not keywords
            and isinstance(inputs[0], Tensor)
            and (isinstance(x, Tensor) or inputs[0].ndim == 2)  # or padding changes its shape
            and not trace.used_before(place) & set(varying)
            and _is_fixed(plan.runner, head, x, inputs[0])
        ):
            return replace(plan, entry=head, trunk=trace.used_before(place))
    return plan


def _is_fixed(runner: Runner, entry: str, x: Inputs, traced: Tensor) -> bool:
    """Whether each row's features depend on that row alone, and not on chance."""
    with seeded(1, x.device) as generator:
        before = generator.get_state()
        try:
            weights = runner.network.fresh_weights()
            apart = torch.cat([runner.features(weights, rows, entry) for rows in blocks(x, 2)])
        except (RuntimeError, ValueError, IndexError):
            return False
        drew = not torch.equal(before, generator.get_state())
    return not drew and len(apart) == len(x) and _close(apart, traced.detach())


def _image_layout(runner: Runner, x: Tensor, branches: bool) -> type[ChannelsLast] | None:
    """The fastest layout under which the module runs and gives the same outputs."""
    network = runner.network

    def outputs(training: Part, images: type[ChannelsLast] | None) -> Tensor:
        return Runner(network, training, images=images).outputs(network.fresh_weights(), x.clone())

    may_pool = network.device.type == "cpu" and has_narrow_convolution(network.module)
    expected = outputs(NOTHING, None)
    pooled = [PooledConvolutions] if may_pool and not branches else []
    for layout in [*pooled, ChannelsLast]:
        with suppress(RuntimeError):
            outputs(runner.training, layout)
            if _close(outputs(NOTHING, layout), expected):
                return layout
    return None


def _gru_fuses(runner: Runner, x: Inputs) -> bool:
    try:
        return _close(_gradient(replace(runner, fuses_gru=True), x), _gradient(runner, x))
    except RuntimeError:
        return False


def _gradient(runner: Runner, x: Inputs) -> Tensor:
    weights = runner.network.fresh_weights()
    leaves = [weights[name].requires_grad_() for name in runner.network.trained(runner.training)]
    with seeded(0), torch.enable_grad():
        loss = runner.outputs(weights, x.clone()).square().sum()
        slopes = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return torch.cat([slope.flatten() for slope in slopes])


def _draws_only_dropout(runner: Runner, x: Inputs) -> bool:
    with seeded(0) as generator, suppress(RuntimeError, TypeError):
        before = generator.get_state()
        with OwnDropout(0):
            runner.outputs(runner.network.fresh_weights(), x.clone())
        return torch.equal(before, generator.get_state())
    return False


def _vmap_pays(runner: Runner, entry: str) -> bool:
    network = runner.network
    layers = list(network.module.get_submodule(entry).modules())
    layers = [layer for layer in layers if not (runner.fuses_gru and isinstance(layer, nn.GRU))]
    if any(isinstance(layer, _NEVER_VMAPPED) for layer in layers):
        return False
    if network.device.type != "cpu":
        return True
    prefix = f"{entry}." if entry else ""
    size = network.bytes_of(name for name in network.parameters if name.startswith(prefix))
    return size <= MAX_VMAPPED_BYTES and not any(isinstance(x, _CONVOLUTIONS) for x in layers)


def vmap_runs(plan: Plan, x: Any) -> bool:
    runner, weights = plan.runner, plan.runner.network.fresh_weights()
    if plan.entry:
        x = runner.features(weights, x, plan.entry)
    pair = {name: torch.stack([value, value]) for name, value in weights.items()}
    forward = torch.vmap(partial(runner.outputs, entry=plan.entry), randomness="different")
    try:
        with torch.enable_grad(), strict_vmap():
            for name in runner.network.parameters:
                pair[name].requires_grad_()
            torch.autograd.backward(forward(pair, torch.stack([x, x])).sum())
    except (RuntimeError, ValueError, TypeError, UserWarning):
        return False
    return True


def _other_generators() -> str:
    """Changes when code draws from Python's or NumPy's global stream, as to skip a layer."""
    return repr((random.getstate(), np.random.get_state(legacy=True)))  # noqa: NPY002


def _close(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    return bool((first - second).abs().max() <= 1e-4 * second.abs().max())
