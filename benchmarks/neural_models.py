"""Seconds a round of FedAvg on several models, against the fastest plain PyTorch loop.

    python benchmarks/neural_models.py [--only NAME ...] [--one-thread]

The rows are random, since their values do not affect the time. With --one-thread it compares
seconds on the processor, which a busy machine disturbs far less, and has no second process.
"""

import argparse
import multiprocessing
import time
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from measure import print_table
from neural_peers import workload
from torch import nn
from torch.nn.functional import cross_entropy

from fedspan import NeuralClassifier

LR, MOMENTUM, PEER_ROUNDS = 0.01, 0.5, 4


class Size(NamedTuple):
    #: fedspan is timed by its fastest whole fit of this many rounds, with its set-up and features.
    rounds: int
    sites: int = 4
    rows: int = 96
    batch: int = 32


SIZES = {
    "cnn": Size(10, sites=10, rows=500, batch=50),
    "small-frozen": Size(50, sites=8, rows=50),
    "frozen": Size(100),
    "resnet18": Size(3),
    "gru": Size(50),
    "transformer": Size(30),
}
TEXT = ("gru", "transformer")


def convolution(inputs, outputs, size, stride):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.first, self.second = (
            convolution(inputs, outputs, 3, stride),
            convolution(outputs, outputs, 3, 1),
        )
        self.skip = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x):
        return (self.second(self.first(x).relu()) + self.skip(x)).relu()


class Text(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.embedding, self.encoder = nn.Embedding(2000, 64), encoder

    def forward(self, tokens):
        states = self.encoder(self.embedding(tokens))
        return (states[0] if isinstance(states, tuple) else states).mean(dim=1)


def network(name):
    torch.manual_seed(0)
    if name == "gru":
        return nn.Sequential(Text(nn.GRU(64, 64, batch_first=True)), nn.Linear(64, 10))
    if name == "transformer":
        layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        return nn.Sequential(Text(nn.TransformerEncoder(layer, 2)), nn.Linear(64, 10))
    if name == "cnn":
        return workload.network(name)
    if name == "small-frozen":
        widths = [16, 32]
        layers = [convolution(3, 16, 3, 1), nn.ReLU(), nn.MaxPool2d(2)]
        layers += [convolution(16, 32, 3, 1), nn.ReLU()]
    else:
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        layers = [convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
        layers += map(Block, widths, widths[1:])
    body = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return nn.Sequential(
        body.requires_grad_(False).eval() if "frozen" in name else body, nn.Linear(widths[-1], 10)
    )


@cache
def rows(name):
    rng, shape = np.random.default_rng(0), (SIZES[name].sites, SIZES[name].rows)
    if name in TEXT:
        return rng.integers(2000, size=(*shape, 32)), rng.integers(10, size=shape)
    return rng.standard_normal((*shape, 3, 32, 32), np.float32), rng.integers(10, size=shape)


@cache
def set_up(name, layout):
    model = network(name).to(memory_format=layout)
    return model, model[1] if "frozen" in name else model, *map(torch.from_numpy, rows(name))


def train_sites(name, channels_last, shared, sites):
    """The sum of these sites' trained weights."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    (model, trained, x, y), total = set_up(name, layout), dict.fromkeys(shared, 0)
    for site in sites:
        trained.load_state_dict({key: torch.as_tensor(value) for key, value in shared.items()})
        optimizer = torch.optim.SGD(trained.parameters(), LR, MOMENTUM, fused=not channels_last)
        for batch in torch.randperm(SIZES[name].rows).split(SIZES[name].batch):
            optimizer.zero_grad()
            cross_entropy(model(x[site][batch]), y[site][batch]).backward()
            optimizer.step()
        for key, value in trained.state_dict().items():
            total[key] += value.numpy()
    return total


def time_plain(name, channels_last, processes, clock):
    """The fastest round after the first."""
    trained, sites = set_up(name, torch.contiguous_format)[1], SIZES[name].sites
    shared, ticks = {key: value.numpy().copy() for key, value in trained.state_dict().items()}, []
    threads = [max(1, torch.get_num_threads() // processes)]
    context = multiprocessing.get_context("spawn")
    pool = context.Pool(processes, torch.set_num_threads, threads) if processes > 1 else None
    for _ in range(PEER_ROUNDS):
        work = partial(train_sites, name, channels_last, shared)
        totals = list((pool.map if pool else map)(work, np.array_split(range(sites), processes)))
        shared = {key: sum(total[key] for total in totals) / sites for key in shared}
        ticks.append(clock())
    if pool:
        pool.terminate()
    return np.diff(ticks).min()


def time_fedspan(name, clock):
    (x, y), size = rows(name), SIZES[name]
    settings = {"lr": LR, "momentum": MOMENTUM, "normalize": None, "batch_size": size.batch}
    model = NeuralClassifier(network(name), "FedAvg", rounds=size.rounds, **settings)
    started = clock()
    model.fit(x.reshape(-1, *x.shape[2:]), y.ravel(), np.repeat(np.arange(size.sites), size.rows))
    return (clock() - started) / model.rounds


def compare(name, one_thread):
    """A fit follows each peer, so that both meet the same spells of a noisy machine."""
    clock = time.process_time if one_thread else time.perf_counter
    fits, peers = [], {}
    for last in [False] if name in TEXT else [False, True]:
        for processes in [1] if one_thread else [1, 2]:
            label = f"{processes} process(es){', channels-last' * last}"
            peers[label] = time_plain(name, last, processes, clock)
            fits.append(time_fedspan(name, clock))
    own, best = min(fits), min(peers, key=peers.get)
    return name, f"{own:.4f}", best, f"{peers[best]:.4f}", f"{peers[best] / own:.2f}×"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(SIZES), nargs="+")
    parser.add_argument("--one-thread", action="store_true")
    arguments = parser.parse_args()
    if arguments.one_thread:
        torch.set_num_threads(1)
    names = arguments.only or SIZES
    columns = ("Workload", "fedspan, s", "Fastest plain loop", "Its time, s", "Ratio")
    print_table(columns, (compare(name, arguments.one_thread) for name in names))


if __name__ == "__main__":
    main()
