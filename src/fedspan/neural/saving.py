"""A module's weights as arrays, and back. What its factory can rebuild is left out."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedspan.core.errors import SettingError
from fedspan.core.portable import Factory
from fedspan.core.types import Arrays
from fedspan.neural.items import digest
from fedspan.neural.network import copy_module
from fedspan.neural.trainer import Trainer, build_module


def state_to_save(trainer: Trainer) -> tuple[Arrays, str | None]:
    """The module's initial weights, and the digest of any that are left out.

    Those are the frozen ones that a factory gives alike under another seed, as pretrained ones
    are. Random ones are kept, since another version of torch may draw others.
    """
    network = trainer.network
    tensors, rebuilt = _tensors(network.module), {}
    if isinstance(trainer.module, Factory) and network.has_frozen:
        again = _tensors(build_module(trainer.module, trainer.seed + 1))
        frozen = {n: v for n, v in tensors.items() if n not in network.variables and n in again}
        rebuilt = {n: v for n, v in frozen.items() if v.cpu().equal(again[n].cpu())}
    saved = _arrays({name: value for name, value in tensors.items() if name not in rebuilt})
    return saved, _digest(rebuilt) if rebuilt else None


@torch.inference_mode(False)
def with_state(trainer: Trainer, state: Arrays, rebuilt: str | None = None) -> Trainer:
    """The trainer, with a module of its own that starts from these weights."""
    module = build_module(trainer.module, trainer.seed)
    if rebuilt is not None:
        others = {name: value for name, value in _tensors(module).items() if name not in state}
        if _digest(others) != rebuilt:
            raise SettingError(
                "the module's frozen weights are not those that the run was trained on, and the "
                "run does not hold them: give the same pretrained model, at the same revision"
            )
        state = _arrays(others) | state
    return replace(trainer, module=loaded(module, state))


def state_of(module: nn.Module) -> Arrays:
    """Copies of all that the module would save, with tied tensors once."""
    return _arrays(_tensors(module))


def loaded(module: Any, state: Arrays, partly: bool = False) -> nn.Module:
    """A copy of the module that holds these weights."""
    copied = copy_module(module)
    tensors = _tensors(copied)
    if not partly and (differing := sorted(set(tensors) ^ set(state))):
        owner = "module" if differing[0] in tensors else "run"
        raise SettingError(f"the module is not the run's: only the {owner} has {differing[0]!r}")
    for name, values in state.items():
        tensor = tensors[name]
        if values.shape != (tuple(tensor.shape) or (1,)):
            raise SettingError(
                f"the module is not the run's: its {name} has shape {tuple(tensor.shape)}, "
                f"and the run's {values.shape}"
            )
        tensor.detach().copy_(torch.tensor(values).view(tensor.shape))
    return copied


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    saved = module.state_dict(keep_vars=True)
    return {n: v for n, v in (*module.named_parameters(), *module.named_buffers()) if n in saved}


def _arrays(tensors: Mapping[str, Tensor]) -> Arrays:
    return {name: np.array(value.numpy(force=True), ndmin=1) for name, value in tensors.items()}


def _digest(tensors: Mapping[str, Tensor]) -> str:
    return digest(dict(sorted(tensors.items())))
