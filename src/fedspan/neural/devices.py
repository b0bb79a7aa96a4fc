"""The device that a site trains on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fedspan.core.errors import SettingError


def parse_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise SettingError(f"device must be cpu, cuda or cuda:N, not {name!r}")
    return device


def is_present(name: str) -> bool:
    device = parse_device(name)
    return device.type == "cpu" or (device.index or 0) < torch.cuda.device_count()


def check_present(name: str) -> None:
    if not is_present(name):
        raise SettingError(f"device is {name!r}, but torch finds no such GPU on this machine")


@contextmanager
def deterministic(device: torch.device) -> Iterator[None]:
    """Within this, a GPU uses kernels that repeat bit for bit, and warns where it has none."""
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    benchmark, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        torch.backends.cudnn.benchmark = benchmark
