"""Cross-validation that keeps every site in every training set."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from sklearn.model_selection import BaseCrossValidator

from fedspan.core import seeding
from fedspan.core.checks import check_integer
from fedspan.core.errors import DataError
from fedspan.core.ragged import Ragged
from fedspan.core.types import Array
from fedspan.data.grouping import site_codes
from fedspan.estimators.inputs import check_order


class WithinSiteKFold(BaseCrossValidator):
    """K-fold cross-validation that splits each site's shuffled rows evenly over the folds.

    A site's only row is never tested, since its site would then be unknown. The splitter requests
    `sites` in metadata routing; without routing, pass them as `groups`.

    Args:
        n_splits: The number of folds.
        random_state: The seed of the shuffle.

    Examples:
        >>> sites = np.array(["a", "a", "b", "b"])
        >>> folds = fedspan.WithinSiteKFold(2).split(np.eye(4), groups=sites)
        >>> [sites[test].tolist() for _, test in folds]
        [['a', 'b'], ['a', 'b']]
    """

    __metadata_request__split: ClassVar = {"sites": True}

    def __init__(self, n_splits: int = 5, random_state: int = 0) -> None:
        self.n_splits = n_splits
        self.random_state = random_state

    def get_n_splits(
        self, X: Any = None, y: Any = None, groups: Any = None, sites: Any = None
    ) -> int:
        return self.n_splits

    def split(
        self, X: Any, y: Any = None, groups: Any = None, sites: Any = None
    ) -> Iterator[tuple[Array, Array]]:
        check_integer("n_splits", self.n_splits, minimum=2)
        if sites is None and groups is None:
            raise DataError("WithinSiteKFold needs sites: route them as metadata, or pass groups")
        if sites is not None and groups is not None:
            raise DataError(
                "give sites or groups, not both: groups only stands in for sites, and a group's "
                "rows are not kept together"
            )
        check_order(X, sites=sites, groups=groups)
        codes, _ = site_codes(groups if sites is None else sites, len(X))
        shuffled = seeding.generator(self.random_state, "folds").permutation(len(codes))
        order = shuffled[np.argsort(codes[shuffled], kind="stable")]
        layout = Ragged(np.unique(codes, return_counts=True)[1])
        testable = order[layout.spread(layout.sizes > 1) & (codes[order] >= 0)]
        if len(testable) < self.n_splits:
            raise DataError(
                f"only {len(testable)} rows share a site with another, too few for "
                f"{self.n_splits} folds"
            )
        folds = np.full(len(codes), -1)
        folds[testable] = np.arange(len(testable)) % self.n_splits
        for fold in range(self.n_splits):
            yield np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
