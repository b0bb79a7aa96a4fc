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
    """A rule for `partition`, whose `split` returns the data set with each row's site in `groups`.

    Examples:
        >>> from dataclasses import replace
        >>> class ByClass:
        ...     def split(self, dataset, rng):
        ...         train = replace(dataset.train, groups=dataset.train.y.astype(str))
        ...         return replace(dataset, train=train, test=None)
    """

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

    Args:
        dataset: The rows to split.
        partitioner: The rule, such as `IID` or `Dirichlet`.
        seed: The seed of its random choices.

    Examples:
        >>> from fedspan.data.datasets import Dataset, Examples
        >>> split = partition(Dataset(Examples(np.eye(10), np.arange(10))), IID(sites=2))
        >>> sorted(split.test.groups.tolist())
        ['site0', 'site1']
    """
    check_integer("seed", seed, minimum=0)
    return partitioner.split(dataset, seeding.generator(seed, "partition")).with_test(seed=seed)
