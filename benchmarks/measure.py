"""Measuring time and memory, and printing the results as Markdown."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence

import psutil


def seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The fastest of several runs, which is the one least disturbed by other processes."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def added_memory(work: Callable[[], object]) -> int:
    """The most bytes by which the resident memory rose during the work, sampled every 2 ms."""
    process, done = psutil.Process(), threading.Event()
    before = peak = process.memory_info().rss

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.002):
            peak = max(peak, process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return peak - before


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
