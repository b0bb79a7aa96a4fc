"""Dealing rows to sites in given proportions, in a fixed number of steps."""

from dataclasses import replace

import numpy as np

from fedspan.core.errors import SettingError
from fedspan.core.types import Array
from fedspan.data.datasets.examples import Dataset, Examples


def deal(dataset: Dataset, weights: Array, rng: np.random.Generator, min_rows: int = 1) -> Dataset:
    """Give site i the share `weights[c, i]` of class c; one row of weights ignores classes.

    Test rows follow the training rows, so a site is tested on the classes that it trains on.
    """
    n_classes, sites = weights.shape

    def labels_of(part: Examples) -> Array:
        return part.y if n_classes > 1 else np.zeros(len(part), int)

    supply = np.bincount(labels_of(dataset.train), minlength=n_classes)
    counts = allot(weights, supply, rng, min_rows, any_class=True)
    train = assign(dataset.train, labels_of(dataset.train), counts, rng)
    if dataset.test is None:
        return replace(dataset, train=train)
    # A class that has only test rows goes to all sites alike.
    shares = np.where(supply[:, None] > 0, counts, np.ones(sites))
    labels = labels_of(dataset.test)
    counts = allot(shares, np.bincount(labels, minlength=n_classes), rng, 1, any_class=False)
    return replace(dataset, train=train, test=assign(dataset.test, labels, counts, rng))


def check_enough_rows(dataset: Dataset, needed: int, what: str) -> None:
    if len(dataset.train) < needed:
        raise SettingError(
            f"{what} need {needed:,} training rows, but there are {len(dataset.train):,}"
        )


def class_sizes(dataset: Dataset) -> Array:
    if not dataset.classes:
        raise SettingError("this partition needs class labels: use iid, lognormal or column")
    return np.bincount(dataset.train.y, minlength=len(dataset.classes))


def apportion(weights: Array, total: int, rng: np.random.Generator) -> Array:
    """Whole numbers that add up to `total`, each within one of its exact share."""
    if total == 0:
        return np.zeros(len(weights), int)
    cumulative = np.cumsum(weights)
    edges = np.floor(cumulative / cumulative[-1] * total + rng.uniform(0.001, 0.999))
    return np.asarray(np.diff(edges, prepend=0), int)


def allot(
    weights: Array, supply: Array, rng: np.random.Generator, min_rows: int, any_class: bool
) -> Array:
    """(classes, sites) counts in proportion to the weights, with `min_rows` for every site.

    If plain rounding leaves a site short, each site is first set rows of the classes that it
    has most of. With `any_class`, other classes make up for those that have run out.
    """
    counts = np.array([apportion(w, n, rng) for w, n in zip(weights, supply, strict=True)])
    if counts.sum(axis=0).min() >= min_rows:
        return counts
    counts[:], left = 0, supply.copy()
    needed = np.full(weights.shape[1], min_rows)
    for choice in np.lexsort((rng.random(weights.shape), -weights), axis=0):
        short = rng.permutation(np.flatnonzero(needed))
        for label in np.unique(choice[short]):
            sites = short[choice[short] == label]
            sites = sites if any_class else sites[weights[label, sites] > 0]
            given = np.diff(np.minimum(np.cumsum(needed[sites]), left[label]), prepend=0)
            counts[label, sites] += given
            needed[sites] -= given
            left[label] -= given.sum()
    counts += [apportion(w, n, rng) for w, n in zip(weights, left, strict=True)]
    return counts


def assign(part: Examples, labels: Array, counts: Array, rng: np.random.Generator) -> Examples:
    """Draw `counts[c, i]` rows of class c for site i. Rows that no site draws are left out."""
    sites = np.full(len(part), -1)
    order = np.lexsort((rng.random(len(part)), labels))
    starts = np.searchsorted(labels[order], np.arange(len(counts)))
    for start, row in zip(starts, counts, strict=True):
        sites[order[start : start + row.sum()]] = np.repeat(np.arange(len(row)), row)
    width = len(str(counts.shape[1] - 1))
    names = np.array([f"site{number:0{width}}" for number in range(counts.shape[1])])
    dealt = replace(part, groups=names[sites])
    return dealt if (sites >= 0).all() else dealt.select(sites >= 0)
