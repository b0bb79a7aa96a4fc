"""Running cohorts side by side, where BLAS gains nothing from threads on their narrow products."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Value = TypeVar("Value")

#: With fewer items than this a thread, BLAS makes the better use of the cores.
MIN_ITEMS_PER_THREAD = 2
#: This many results a thread are held at once.
RESULTS_PER_THREAD = 6


def map_in_threads(
    work: Callable[[Item], Value], items: Sequence[Item], threaded: bool
) -> Iterator[Value]:
    """`map`, on as many threads as BLAS would use. No work runs while the caller has a value."""
    threads = _blas_threads() if threaded and len(items) >= 2 * MIN_ITEMS_PER_THREAD else 1
    threads = min(threads, len(items) // MIN_ITEMS_PER_THREAD)
    if threads < 2:
        yield from map(work, items)
        return
    batch = RESULTS_PER_THREAD * threads
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(items), batch):
            with _blas().limit(limits=1):
                values = list(pool.map(work, items[start : start + batch]))
            yield from values


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


def _blas_threads() -> int:
    return min((int(library["num_threads"]) for library in _blas().info()), default=1)
