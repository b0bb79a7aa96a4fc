"""The workloads and a site's local training, in plain PyTorch, for all of fedspan's peers."""

import json
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

LR, MOMENTUM, HEAD_EPOCHS, PARTICIPATION = 0.01, 0.5, 10, 0.1
#: The name of the last layer.
HEAD = {"mlp": "3", "cnn": "11"}
BATCH_SIZE = {"mlp": 10, "cnn": 50}


def network(name: str) -> nn.Sequential:
    torch.manual_seed(0)
    if name == "mlp":
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 10))
    return nn.Sequential(
        *(nn.Conv2d(3, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 100), nn.ReLU(), nn.Linear(100, 10)),
    )


def sgd(parameters, lr=LR):
    return torch.optim.SGD(parameters, lr, MOMENTUM, fused=True)


@dataclass(frozen=True)
class Workload:
    """`folder` holds NAME-x.npy and NAME-y.npy, each of shape (sites, rows, ...)."""

    folder: str
    name: str
    method: str

    def arrays(self):
        paths = (Path(self.folder, f"{self.name}-{part}.npy") for part in "xy")
        return [np.load(path, mmap_mode="c") for path in paths]

    def split(self, state):
        """(shared, private)"""
        prefix = f"{HEAD[self.name]}." if self.method == "FedRep" else "none"
        private = {key: value for key, value in state.items() if key.startswith(prefix)}
        return {key: value for key, value in state.items() if key not in private}, private

    def train(self, model, x, y):
        head, body = model[-1], model[:-1]
        phases = [(head, HEAD_EPOCHS), (body, 1)] if self.method == "FedRep" else [(model, 1)]
        for part, epochs in phases:
            model.requires_grad_(False)
            optimizer = sgd(part.requires_grad_().parameters())
            for _ in range(epochs):
                for rows in torch.randperm(len(x)).split(BATCH_SIZE[self.name]):
                    optimizer.zero_grad()
                    cross_entropy(model(x[rows]), y[rows]).backward()
                    optimizer.step()


class Clock:
    """Ticks at the end of each round, so that start-up and the first round are left out."""

    def __init__(self):
        self._ticks = []

    def tick(self):
        self._ticks.append(time.perf_counter())

    def report(self):
        print(json.dumps({"seconds": float(np.diff(self._ticks).min())}), flush=True)
