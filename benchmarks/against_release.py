"""The local engine's speed beside another checkout's, on a workload of each model.

Usage: python benchmarks/against_release.py OTHER_CHECKOUT [WORKLOAD...]

The two take turns, each in a process of its own. A figure is the fastest of all its fits.
"""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
from measure import print_table, seconds

import fedspan

TURNS = 3


def table(rows, width, sites):
    rng = np.random.default_rng(0)
    X, site = rng.normal(size=(rows, width)), rng.integers(sites, size=rows)
    signal = X @ rng.normal(size=width) / width**0.5 + rng.normal(size=sites)[site] * (1 + X[:, 0])
    return X, signal + rng.logistic(size=rows), site


def glm(rows, width, sites, **settings):
    X, y, site = table(rows, width, sites)
    return lambda: fedspan.FederatedGLM("binomial", **settings).fit(X, y > 0, sites=site)


def cox():
    X, y, site = table(300_000, 10, 300)
    time, event = np.exp(-y / 2).round(2), np.arange(len(y)) % 3 > 0
    return lambda: fedspan.FederatedCox().fit(X, event, time=time, sites=site)


def mixed(family, rows):
    X, y, site = table(rows, 10, 1000)
    y = y > 0 if family == "binomial" else y
    return lambda: fedspan.FederatedMixed(family=family).fit(X, y, sites=site)


def personal(kind, rows, width, sites):
    X, y, site = table(rows, width, sites)
    y = y > 0 if kind == "PersonalizedClassifier" else y
    return lambda: getattr(fedspan, kind)(rank=2, nonlinear=False).fit(X, y, sites=site)


def pca():
    X, _, site = table(60_000, 784, 10)
    return lambda: fedspan.FederatedPCA(5).fit(X, sites=site)


def completion():
    rng = np.random.default_rng(0)
    pairs = np.c_[rng.integers(3000, size=200_000), rng.integers(200, size=200_000)]
    model = fedspan.MatrixCompletion(5, max_rounds=15)
    return lambda: model.fit(pairs, np.sin(pairs[:, 0]) * np.cos(pairs[:, 1]), sites=pairs[:, 0])


def network():
    X, y, site = table(50_000, 784, 1000)
    module = fedspan.Factory("fedspan.neural:MLP", {"classes": 2, "inputs": 784, "hidden": [64]})
    method = {"name": "FedRep", "head": "head"}
    model = fedspan.NeuralClassifier(module, method, rounds=10, participation=0.1, batch_size=10)
    model.set_params(lr=0.01, normalize=None)
    return lambda: model.fit(X.astype(np.float32), y > 0, sites=site)


WORKLOADS = {
    "glm-newton": lambda: glm(1_000_000, 50, 1000),
    "glm-fedsplit": lambda: glm(100_000, 20, 200, solver="fedsplit"),
    "cox": cox,
    "linear-mixed": lambda: mixed("gaussian", 1_000_000),
    "logistic-mixed": lambda: mixed("binomial", 50_000),
    "personal-small-sites": lambda: personal("PersonalizedRegressor", 31_000, 4, 2400),
    "personal-classes": lambda: personal("PersonalizedClassifier", 50_000, 20, 500),
    "pca": pca,
    "completion": completion,
    "mlp-fedrep": network,
}


def time_in(checkout, name):
    environment = os.environ | {"PYTHONPATH": str(checkout / "src")}
    command = [sys.executable, __file__, "--one", name]
    return float(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)


def compare(other, name):
    checkouts = [other, Path(__file__).resolve().parents[1]]
    theirs, ours = np.min([[time_in(c, name) for c in checkouts] for _ in range(TURNS)], axis=0)
    return name, f"{theirs:.3f}", f"{ours:.3f}", f"{ours / theirs:.2f}×"


if __name__ == "__main__":
    if sys.argv[1] == "--one":
        with warnings.catch_warnings(action="ignore"):
            print(seconds(WORKLOADS[sys.argv[2]](), 3))
    else:
        lines = (compare(Path(sys.argv[1]), name) for name in sys.argv[2:] or WORKLOADS)
        print_table(["Workload", "Other, s", "This, s", "This / other"], lines)
