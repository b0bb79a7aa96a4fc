"""Finding the fast paths that a module allows, by trying them on a few rows.

The choice never depends on a clock, so a run gives the same bits every time.
"""

import random
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedspan.neural.network import NOTHING, Network, Part
from fedspan.neural.paths.dense import Layer, Linear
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


def make_plan(network: Network, training: Part, varying: Collection[str], x: Tensor) -> Plan:
    """The fastest plan, given the weights that are trained or differ by site (`varying`)."""
    with seeded(0, x.device) as generator:
        before = generator.get_state()
        trace = _Trace(network, training, x)
        drew = not torch.equal(before, generator.get_state())
        runner = Runner(network, training, random=drew or trace.branches)
        if x.ndim == 4 and network.has(nn.Conv2d):
            runner = replace(runner, images=_image_layout(runner, x, trace.branches))
        if training != NOTHING:
            varying = {name for name in varying if name in network.parameters} | trace.moved
        plan = Plan(runner)
        if trace.branches:
            return plan
        if not trace.changes_input:
            plan = _dense_plan(plan, trace, varying, x) or _head_plan(plan, trace, varying, x)
        if plan.layers or not _vmap_pays(network, plan.entry):
            return plan
        return replace(plan, vmaps=_vmap_runs(plan, x))


class _Trace:
    """One recorded forward pass."""

    def __init__(self, network: Network, training: Part, x: Tensor) -> None:
        weights = network.fresh_weights()
        for name in network.trained(training):
            weights[name].requires_grad_()
        self.recorder, given = Recorder(), x.clone()
        #: For each call of the one submodule in training: its place, arguments and output.
        self.head_calls: list[tuple[Any, ...]] = []
        modules = network.submodules(training)
        self.head = "" if training.inverted or len(modules) != 1 else modules[0]
        head, places = network.replica.module.get_submodule(self.head), []
        chance = _other_generators()
        with (
            head.register_forward_pre_hook(lambda *_: places.append(len(self.recorder.calls))),
            head.register_forward_hook(
                lambda _, *io: self.head_calls.append((places[-1], *io)), with_kwargs=True
            ),
            torch.enable_grad(),
            self.recorder,
        ):
            self.output = network.replica.run(weights, given, training)
        #: Whether another pass might make other calls.
        self.branches = self.recorder.branches or chance != _other_generators()
        self.weights = weights
        self.names = {id(value): name for name, value in weights.items()}
        self.changes_input = given._version > 0
        self.moved = {n for n in network.statistics if not weights[n].equal(network.initial[n])}

    def used_before(self, place: int) -> set[str | None]:
        calls = self.recorder.calls[:place]
        return {self.names.get(id(value)) for call in calls for value in call.tensors()}


def _dense_plan(plan: Plan, trace: _Trace, varying: Collection[str], x: Tensor) -> Plan | None:
    network = plan.runner.network
    # Frozen parameters are the module's own objects, which every replica shares.
    frozen = {id(p): n for n, p in network.module.named_parameters() if n not in trace.weights}
    tail = dense_tail(trace.recorder.calls, trace.output, trace.names | frozen)
    linear = [(place, layer) for place, layer in tail if isinstance(layer, Linear)]
    if not linear:
        return None
    changing = (pair for pair in linear if pair[1].weight in varying or pair[1].bias in varying)
    start, first = next(changing, linear[-1])
    names = [n for at, layer in linear if at >= start for n in (layer.weight, layer.bias) if n]
    entry = first.weight.rpartition(".")[0]
    if (
        len(set(names)) < len(names)
        or trace.moved
        or trace.used_before(start) & {*varying, first.weight}
        or type(network.module.get_submodule(entry)) is not nn.Linear
        or not _is_fixed(plan.runner, entry, x, trace.recorder.calls[start].args[0])
    ):
        return None
    return replace(
        plan,
        entry=entry,
        trunk=trace.used_before(start),
        only_flattens=all(map(is_reshape, trace.recorder.calls[:start])),
        layers=[layer for place, layer in tail if place >= start],
        row_shape=tuple(trace.output.shape[1:]),
        frozen=Weights({n: network.initial[n][None] for n in names if n not in trace.weights}),
    )


def _head_plan(plan: Plan, trace: _Trace, varying: Collection[str], x: Tensor) -> Plan:
    """The plan that runs the head alone on fixed features, if it is the last thing to run."""
    if not trace.head or len(trace.head_calls) != 1:
        return plan
    ((place, inputs, keywords, output),) = trace.head_calls
    ends_the_module = output is trace.output and trace.recorder.calls[-1].result is output
    if (
        ends_the_module
        and len(inputs) == 1
        and not keywords
        and isinstance(inputs[0], Tensor)
        and not trace.used_before(place) & set(varying)
        and _is_fixed(plan.runner, trace.head, x, inputs[0])
    ):
        return replace(plan, entry=trace.head, trunk=trace.used_before(place))
    return plan


def _is_fixed(runner: Runner, entry: str, x: Tensor, traced: Tensor) -> bool:
    """Whether each row's features depend on that row alone, and not on chance."""
    with seeded(1, x.device) as generator:
        before = generator.get_state()
        try:
            weights = runner.network.fresh_weights()
            apart = torch.cat([runner.features(weights, rows, entry) for rows in torch.split(x, 2)])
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


def _vmap_pays(network: Network, entry: str) -> bool:
    layers = list(network.module.get_submodule(entry).modules())
    if any(isinstance(layer, _NEVER_VMAPPED) for layer in layers):
        return False
    if network.device.type != "cpu":
        return True
    prefix = f"{entry}." if entry else ""
    size = network.bytes_of(name for name in network.parameters if name.startswith(prefix))
    return size <= MAX_VMAPPED_BYTES and not any(isinstance(x, _CONVOLUTIONS) for x in layers)


def _vmap_runs(plan: Plan, x: Tensor) -> bool:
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
