"""Seconds a round of neural FedRep and FedAvg, against a plain PyTorch loop, pfl and Flower.

    python benchmarks/neural.py DATA --fashion FOLDER --peers PYTHON

DATA holds images/cifar10-jpeg.tar.xz. PYTHON is an interpreter that has torch, pfl and
flwr[simulation]; without it only the plain loop is compared.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from measure import print_table, seconds
from neural_peers import workload as setting

from fedspan import NeuralClassifier
from fedspan.data.datasets import load_dataset, read_dataset
from fedspan.data.partition import Shards, partition
from fedspan.neural import FedAvg, FedRep

PEERS = Path(__file__).parent / "neural_peers"
SITES = {"mlp": 1000, "cnn": 100}
#: A peer is timed by its fastest round after the first, and fedspan by its fastest whole fit.
PEER_ROUNDS = {"FedAvg": 6, "FedRep": 3}
OWN_ROUNDS = {"mlp": 50, "cnn": 15}
QUIET = {"FLWR_TELEMETRY_ENABLED": "0", "RAY_USAGE_STATS_ENABLED": "0", "PYTHONPATH": str(PEERS)}


def write_sites(dataset, workload):
    train = partition(dataset, Shards(SITES[workload.name], 2)).train
    order = np.argsort(train.groups, kind="stable")
    x = (train.X[order].astype(np.float32) - 127.5) / 64
    for part, values in (("x", x), ("y", train.y[order])):
        by_site = values.reshape(SITES[workload.name], -1, *values.shape[1:])
        np.save(Path(workload.folder, f"{workload.name}-{part}.npy"), by_site)


def time_fedspan(workload):
    """The whole of `fit`, with its checks and set-up, divided by its rounds."""
    x, y = map(np.array, workload.arrays())
    sites = np.repeat(np.arange(len(y)), y.shape[1])
    model = NeuralClassifier(
        setting.network(workload.name),
        FedRep(setting.HEAD[workload.name]) if workload.method == "FedRep" else FedAvg(),
        rounds=OWN_ROUNDS[workload.name],
        participation=setting.PARTICIPATION,
        batch_size=setting.BATCH_SIZE[workload.name],
        lr=setting.LR,
        momentum=setting.MOMENTUM,
        normalize=None,
    )
    rows = x.reshape(-1, *x.shape[2:])
    return seconds(lambda: model.fit(rows, y.ravel(), sites), repeats=1) / model.rounds


def peers(workload, python):
    """Each peer's name and command."""
    given = [workload.folder, workload.name, workload.method, str(PEER_ROUNDS[workload.method])]
    plain = [sys.executable, PEERS / "plain.py", *given]
    yield "plain loop", [*plain, "1"]
    yield "plain loop, 2 processes", [*plain, "2"]
    if workload.name == "cnn":
        yield "plain loop, channels-last", [*plain, "1", "channels-last"]
        yield "plain loop, 2 processes, channels-last", [*plain, "2", "channels-last"]
        return
    yield "plain loop, 1 thread", [*plain, "1", "one-thread"]
    if python and workload.method == "FedRep":
        yield "Flower simulation", [python, PEERS / "with_flower.py", *given]
    elif python:
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        yield "pfl", [python, PEERS / "with_pfl.py", *given]
        yield "pfl, 2 processes", [python, *torchrun, PEERS / "with_pfl.py", *given]


def time_peer(command):
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | QUIET)
    for line in done.stdout.splitlines():
        if line.startswith('{"seconds"'):
            return json.loads(line)["seconds"]
    raise SystemExit(f"{command} failed:\n{done.stderr[-3000:]}")


def compare(workload, python):
    """A fit goes before each peer, so that both meet the same spells of a noisy machine."""
    fits, others = [], {}
    for name, command in peers(workload, python):
        fits.append(time_fedspan(workload))
        others[name] = time_peer(command)
    own = min(fits)
    for name, theirs in others.items():
        label = f"{workload.name.upper()}, {workload.method}"
        yield label, f"{own:.3f}", name, f"{theirs:.3f}", f"{theirs / own:.1f}×"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--fashion", default="/usr/share/datasets", help="holds Fashion-MNIST")
    parser.add_argument("--cifar", type=Path, help="another copy of CIFAR-10")
    parser.add_argument("--peers", metavar="PYTHON")
    parser.add_argument("--only", choices=list(SITES))
    parser.add_argument("--method", choices=["FedRep", "FedAvg"])
    arguments = parser.parse_args()
    cifar = arguments.cifar or arguments.data / "images" / "cifar10-jpeg.tar.xz"

    def rows(folder):
        for name in [arguments.only] if arguments.only else SITES:
            is_mlp = name == "mlp"
            data = (
                load_dataset("fashion-mnist", arguments.fashion) if is_mlp else read_dataset(cifar)
            )
            write_sites(data, setting.Workload(folder, name, ""))
            for method in [arguments.method] if arguments.method else ["FedRep", "FedAvg"]:
                yield from compare(setting.Workload(folder, name, method), arguments.peers)

    with tempfile.TemporaryDirectory() as folder:
        print_table(("Workload", "fedspan, s", "Peer", "Peer, s", "Ratio"), rows(folder))


if __name__ == "__main__":
    main()
