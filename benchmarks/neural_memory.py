"""Resident memory, round by round, of FedRep on 100,000 sites with the 784-100-10 MLP."""

import resource
import time
from unittest import mock

import numpy as np
import psutil
from measure import print_table

from fedspan import NeuralClassifier
from fedspan.neural import MLP, FedRep
from fedspan.neural.algorithm import Training

SITES, ROWS, ROUNDS, PARTICIPATION = 100_000, 5, 40, 0.01


def main():
    rng = np.random.default_rng(0)
    X = rng.integers(256, size=(SITES * ROWS, 784), dtype=np.uint8)
    y, sites = rng.integers(10, size=len(X)), np.arange(len(X)) // ROWS
    model = NeuralClassifier(
        MLP(hidden=[100]),
        FedRep("head"),
        rounds=ROUNDS,
        participation=PARTICIPATION,
        batch_size=10,
        lr=0.01,
        momentum=0.5,
        normalize=(127.5, 74),
    )
    process, real_round, marks = psutil.Process(), Training.round, []

    def watched(*arguments):
        state = real_round(*arguments)
        marks.append((process.memory_info().rss, time.perf_counter()))
        return state

    before = process.memory_info().rss
    with mock.patch.object(Training, "round", watched):
        model.fit(X, y, sites)
    sizes = {
        "before the fit, with the rows": before,
        **{f"after round {n}": marks[n - 1][0] for n in (1, 10, 20, ROUNDS)},
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "of which the heads": model._record.private.site_bytes * SITES,
    }
    print_table(("When", "MB"), [(when, f"{size / 1e6:,.0f}") for when, size in sizes.items()])
    print(f"\n{np.median(np.diff([mark[1] for mark in marks])):.2f} s a round")


if __name__ == "__main__":
    main()
