"""Ray against the local engine: seconds a round on the CNN workload, and bytes to the driver.

Usage: python benchmarks/ray_engine.py CIFAR10 [time | bytes]

CIFAR10 is any copy that `read_dataset` takes, such as images/cifar10-jpeg.tar.xz.
"""

import pickle
import sys
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import ray
from measure import print_table
from neural_peers import workload as setting

from fedspan import Factory, NeuralClassifier
from fedspan.data.datasets import read_dataset
from fedspan.data.partition import Shards, partition
from fedspan.engines import RayEngine
from fedspan.engines.local import LocalEngine
from fedspan.neural import FedAvg, FedRep

#: The first rounds also import and warm up torch on the workers.
WARM_UP, ROUNDS, REPEATS = 2, 10, 2


def fit(engine, method, train, rounds, clock):
    """How far the clock moves in a round, on average."""
    readings, commit = [], engine.commit

    def commit_and_read():
        commit()
        readings.append(clock())

    with patch.object(engine, "commit", commit_and_read):
        NeuralClassifier(
            Factory("fedspan.neural:CNN"),
            method,
            rounds=WARM_UP + rounds,
            participation=setting.PARTICIPATION,
            batch_size=setting.BATCH_SIZE["cnn"],
            lr=setting.LR,
            momentum=setting.MOMENTUM,
            normalize=(127.5, 64),
            engine=engine,
        ).fit(train.X, train.y, train.groups)
    return (readings[-1] - readings[-1 - rounds]) / rounds


def compare_times(dataset):
    train = partition(dataset, Shards(100, 2)).train
    for method in (FedRep("head"), FedAvg()):
        times = [
            [
                fit(kind(), method, train, ROUNDS, time.perf_counter)
                for kind in (LocalEngine, RayEngine)
            ]
            for _ in range(REPEATS)
        ]
        local, on_ray = np.min(times, axis=0)
        yield type(method).__name__, f"{local:.3f}", f"{on_ray:.3f}", f"{on_ray / local:.2f}×"


def count_bytes(dataset):
    received, get = 0, ray.get

    def get_and_count(reference):
        nonlocal received
        value = get(reference)
        received += len(pickle.dumps(value))
        return value

    for sites, workers in [(200, 2), (1000, 2), (5000, 2), (1000, 1), (1000, 4)]:
        train = partition(dataset, Shards(sites, 2)).train
        with patch.object(ray, "get", get_and_count):
            engine = RayEngine(workers=workers)
            size = fit(engine, FedRep("head", head_epochs=1), train, 1, lambda: received)
        yield f"{sites:,}", workers, f"{size:,.0f}"


def main(cifar, only=None):
    dataset = read_dataset(Path(cifar))
    if only != "bytes":
        print_table(("Method", "Local, s", "Ray, s", "Ray / local"), compare_times(dataset))
    if only != "time":
        print_table(("Sites", "Workers", "Bytes to the driver a round"), count_bytes(dataset))


if __name__ == "__main__":
    main(*sys.argv[1:])
