"""The usual rules for who gets which rows."""

import warnings
from dataclasses import dataclass, replace

import numpy as np

from fedspan.core.checks import check_integer, check_number
from fedspan.core.errors import FedspanWarning, SettingError
from fedspan.core.types import Array
from fedspan.data.datasets.examples import Dataset
from fedspan.data.partition.dealing import apportion, check_enough_rows, class_sizes, deal


@dataclass(frozen=True)
class IID:
    """Rows at random, in sites of equal size.

    Args:
        sites: How many to make.

    Examples:
        >>> rule = IID(sites=100)  # for partition
    """

    sites: int

    def split(self, dataset: Dataset, rng: np.random.Generator) -> Dataset:
        _check_sites(dataset, self.sites)
        return deal(dataset, np.ones((1, self.sites)), rng)


@dataclass(frozen=True)
class Shards:
    """Shards of one class each, dealt at random (McMahan et al. 2017), as in the FedRep paper.

    Args:
        sites: How many to make.
        classes_per_site: The shards of each.
        distinct: Give no site a class twice, which would leave it with fewer classes.

    Examples:
        >>> rule = Shards(sites=100, classes_per_site=2)  # for partition
    """

    sites: int
    classes_per_site: int
    distinct: bool = False

    def split(self, dataset: Dataset, rng: np.random.Generator) -> Dataset:
        sizes = class_sizes(dataset)
        shard_classes = _shard_classes(
            dataset, self.sites, self.classes_per_site, self.distinct, rng
        )
        return deal(dataset, _shard_counts(shard_classes, len(sizes)), rng)


@dataclass(frozen=True)
class Dirichlet:
    """Each class is spread over the sites in shares drawn from Dirichlet(alpha).

    Args:
        sites: How many to make.
        alpha: The smaller it is, the more the sites differ, in their classes and in size.
        min_rows: The fewest rows of a site.

    Examples:
        >>> rule = Dirichlet(sites=100, alpha=0.3)  # for partition
    """

    sites: int
    alpha: float
    min_rows: int = 1

    def split(self, dataset: Dataset, rng: np.random.Generator) -> Dataset:
        check_number("alpha", self.alpha, minimum=1e-100, maximum=1e100)
        _check_sites(dataset, self.sites, self.min_rows)
        shape = (len(class_sizes(dataset)), self.sites)
        # Gamma(α) is Gamma(α + 1) U^(1/α), which underflows for a small α unless in logarithms.
        logs = np.log(rng.gamma(self.alpha + 1, size=shape))
        logs -= rng.exponential(size=shape) / self.alpha
        return deal(dataset, _from_logarithms(logs), rng, self.min_rows)


@dataclass(frozen=True)
class LogNormal:
    """Sites whose sizes are log-normal.

    Args:
        sites: How many to make.
        sigma: The standard deviation of the logarithms of their sizes.
        classes_per_site: Draw each site's rows from only this many classes.
        min_rows: The fewest rows of a site.

    Examples:
        >>> rule = LogNormal(sites=100, sigma=1.5)  # for partition
    """

    sites: int
    sigma: float = 1.0
    classes_per_site: int | None = None
    min_rows: int = 1

    def split(self, dataset: Dataset, rng: np.random.Generator) -> Dataset:
        check_number("sigma", self.sigma, minimum=0, maximum=1e100)
        _check_sites(dataset, self.sites, self.min_rows)
        weights = _from_logarithms(rng.normal(0, self.sigma, (1, self.sites)))
        if self.classes_per_site is not None:
            shard_classes = _shard_classes(dataset, self.sites, self.classes_per_site, True, rng)
            weights = weights * _shard_counts(shard_classes, len(dataset.classes))
        return deal(dataset, weights, rng, self.min_rows)


@dataclass(frozen=True)
class ByColumn:
    """The data set's own groups, such as writers or users, are the sites.

    Examples:
        >>> rule = ByColumn()  # for partition
    """

    def split(self, dataset: Dataset, rng: np.random.Generator) -> Dataset:
        train, test = dataset.train, dataset.test
        if train.groups is None:
            raise SettingError("this data set has no column of sites: choose another partition")
        if test is None:
            return dataset
        if test.groups is not None and np.isin(test.groups, train.groups).any():
            return dataset
        warnings.warn(
            "no test row belongs to a site with training rows, so the test rows are set aside "
            "and each site holds out some of its own",
            FedspanWarning,
            stacklevel=3,
        )
        return replace(dataset, test=None)


def _check_sites(dataset: Dataset, sites: int, min_rows: int = 1) -> None:
    check_integer("sites", sites)
    check_integer("min_rows", min_rows)
    check_enough_rows(dataset, sites * min_rows, f"{sites:,} sites")


def _shard_classes(
    dataset: Dataset, sites: int, each: int, distinct: bool, rng: np.random.Generator
) -> Array:
    """(sites, each) classes of shards. A class has shards in proportion to its rows."""
    check_integer("sites", sites)
    check_integer("classes_per_site", each)
    sizes = class_sizes(dataset)
    present = np.count_nonzero(sizes)
    if each > present:
        raise SettingError(f"classes_per_site is {each}, but there are {present} classes")
    if sites * each < present:
        raise SettingError(f"{sites} sites of {each} classes cannot cover {present} classes")
    check_enough_rows(dataset, sites * each, f"{sites:,} sites of {each} classes")
    most = np.minimum(sizes, sites) if distinct else sizes
    if most.sum() < sites * each:
        raise SettingError(f"the small classes have too few rows to give each site {each} classes")
    shards = np.minimum(sizes, 1)
    # Each pass either places every shard or fills a class.
    while unplaced := sites * each - shards.sum():
        room = np.where(shards < most, sizes, 0)
        shards = np.minimum(shards + apportion(room, unplaced, rng), most)
    if not distinct:
        return rng.permutation(np.repeat(np.arange(len(sizes)), shards)).reshape(sites, each)
    # Each class goes to the sites with the fewest classes so far, which always leaves room.
    shard_classes, filled = np.empty((sites, each), int), np.zeros(sites, int)
    for label in rng.permutation(len(sizes)):
        takers = np.argsort(filled + rng.random(sites))[: shards[label]]
        shard_classes[takers, filled[takers]] = label
        filled[takers] += 1
    return shard_classes


def _shard_counts(shard_classes: Array, n_classes: int) -> Array:
    """(classes, sites): how many shards of each class a site holds."""
    held = np.zeros((n_classes, len(shard_classes)))
    np.add.at(held, (shard_classes, np.arange(len(shard_classes))[:, None]), 1)
    return held


def _from_logarithms(logs: Array) -> Array:
    return np.asarray(np.exp(np.maximum(logs - logs.max(axis=1, keepdims=True), -600)))
