"""Ways to split one data set over simulated sites."""

from typing import Protocol

import numpy as np

from fedspan.core import seeding
from fedspan.core.checks import check_integer
from fedspan.data.datasets.examples import Dataset
from fedspan.data.partition.femnist import FemnistLetters
from fedspan.data.partition.rules import IID, ByColumn, Dirichlet, LogNormal, Shards

__all__ = [
    "IID",
    "PARTITIONERS",
    "ByColumn",
    "Dirichlet",
    "FemnistLetters",
    "LogNormal",
    "Partitioner",
    "Shards",
    "partition",
]


class Partitioner(Protocol):
    def split(self, dataset: Dataset, rng: np.random.Generator) -> Dataset: ...


PARTITIONERS: dict[str, type[Partitioner]] = {
    "shards": Shards,
    "dirichlet": Dirichlet,
    "lognormal": LogNormal,
    "iid": IID,
    "column": ByColumn,
    "femnist-letters": FemnistLetters,
}


def partition(dataset: Dataset, partitioner: Partitioner, seed: int = 0) -> Dataset:
    """The data set with each row's site in `train.groups` and `test.groups`.

    Every site gets a training row. Without test rows, a fifth of each site's are held out.
    """
    check_integer("seed", seed, minimum=0)
    return partitioner.split(dataset, seeding.generator(seed, "partition")).with_test(seed=seed)
