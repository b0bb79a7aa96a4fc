"""Reads the regressions' steps and preparers by their attributes, until they declare them."""

from types import SimpleNamespace
from typing import Any


def workload(owner: object, default: Any) -> Any:
    names = ("threaded", "cohort_bytes")
    return SimpleNamespace(**{n: getattr(owner, n, getattr(default, n)) for n in names})
