"""A pool of threads, and locks around torch's global random state and warning filters."""

import os
import random
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import TypeVar

import numpy as np
import torch

Item = TypeVar("Item")
Value = TypeVar("Value")

_CPU = torch.device("cpu")
_SHARED = threading.RLock()


def in_parallel(
    work: Callable[[Item], Value], items: Sequence[Item], threads: int
) -> Iterator[Value]:
    """Run `work` on each item, with a core each. Results come in order, whatever the timing."""
    if threads == 1:
        yield from map(work, items)
        return
    pool = _pool(threads, os.getpid())
    pending = [pool.submit(work, item) for item in items][::-1]
    try:
        while pending:
            yield pending[-1].result()
            pending.pop()
    finally:
        for future in pending:
            future.cancel()
        wait(pending)


@contextmanager
def seeded(key: int, device: torch.device = _CPU) -> Iterator[torch.Generator]:
    """Run code that draws from torch's global stream, and leave the caller's stream as it was."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        torch.cuda.init()  # type: ignore[no-untyped-call]
        index = torch.cuda.current_device() if device.index is None else device.index
        generators.append(torch.cuda.default_generators[index])
    with _SHARED:
        states = [generator.get_state() for generator in generators]
        for generator in generators:
            generator.manual_seed(key)
        try:
            yield generators[-1]
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)


@contextmanager
def all_seeded(key: int, device: torch.device = _CPU) -> Iterator[None]:
    """The same for a user's transform, which may draw from Python's or NumPy's stream too."""
    with seeded(key, device):
        states = random.getstate(), np.random.get_state()  # noqa: NPY002
        random.seed(key)
        np.random.seed(key % 2**32)  # noqa: NPY002
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])  # noqa: NPY002


def one_at_a_time() -> AbstractContextManager[bool]:
    return _SHARED


@contextmanager
def strict_vmap() -> Iterator[None]:
    """Raise `UserWarning` where vmap has no rule, and would loop slowly with a warning."""
    with _SHARED, warnings.catch_warnings():
        warnings.filterwarnings("error", "There is a performance drop")
        yield


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Threads that each run torch on one core. A forked process gets a pool of its own."""
    pool = ThreadPoolExecutor(threads, thread_name_prefix="fedspan")
    everyone = threading.Barrier(threads)

    def use_one_core(_: int) -> None:
        torch.get_num_threads()  # a thread's first call takes up the global setting
        torch.set_num_threads(1)
        everyone.wait()

    before = torch.get_num_threads()
    list(pool.map(use_one_core, range(threads)))
    torch.set_num_threads(before)  # the workers also changed the default for new threads
    return pool
