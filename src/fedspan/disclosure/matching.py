"""Which rows of an earlier version of a site's file are which rows now.

Rows have no ids, and may have been sorted anew, so they are paired by their values. The sums do not
care who is paired with whom. But the more values a pairing finds unchanged, the fewer people it
finds in the difference of two totals, which is the safe side to err on.
"""

import numpy as np
import pandas as pd

from fedspan.core.types import Array
from fedspan.disclosure.cells import Variable


def as_numbers(variable: Variable) -> Array:
    """Its values, with a number for each level that does not depend on the other levels."""
    if variable.levels is None:
        return variable.values
    labels = np.array(variable.levels, object)
    codes = pd.to_numeric(labels, errors="coerce").astype(float)
    numbers = np.where(np.isfinite(codes), codes, pd.util.hash_array(labels) >> np.uint64(16))
    return np.take(np.append(numbers, np.nan), np.nan_to_num(variable.values, nan=-1).astype(int))


def digests(variable: Variable) -> Array:
    """A digest of each value. The last digits are ignored, which an export may change."""
    with np.errstate(over="ignore"):
        rounded = as_numbers(variable).astype(np.float32) + 0.0
    return np.asarray(pd.util.hash_array(np.where(np.isnan(rounded), np.nan, rounded)))


def pair_rows(old: Array, new: Array) -> Array:
    """For each old row the new one that is most like it, or -1 once the new ones have run out.

    Both hold `digests`, with a column for each variable. Equal rows are paired in their order.
    """
    weights = np.random.default_rng(0).integers(0, 2**63, old.shape[1], np.uint64) * 2 + 1
    old, new = old * weights, new * weights
    partners, is_free = np.full(len(old), -1), np.ones(len(new), bool)

    def pair(ignored: Array) -> None:
        ours, theirs = np.flatnonzero(partners < 0), np.flatnonzero(is_free)
        before, after = (
            _numbered(np.delete(rows, ignored, axis=1).sum(axis=1))
            for rows in (old[ours], new[theirs])
        )
        _, first, second = np.intersect1d(before, after, return_indices=True)
        partners[ours[first]], is_free[theirs[second]] = theirs[second], False

    pair(np.empty(0, np.intp))
    left, right = old[partners < 0].T, new[is_free].T
    agreeing = [
        len(np.intersect1d(_numbered(a), _numbered(b))) for a, b in zip(left, right, strict=True)
    ]
    most_changed = np.argsort(agreeing, kind="stable")
    for ignored in most_changed[:, None]:
        pair(ignored)
    for count in range(2, len(most_changed) + 1):
        pair(most_changed[:count])
    return partners


def _numbered(keys: Array) -> Array:
    """The keys made distinct: the second of two equal ones becomes the next number."""
    return np.asarray(keys + pd.Series(keys).groupby(keys).cumcount().to_numpy(np.uint64))
