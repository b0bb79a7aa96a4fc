"""A cohort's prepared rows as a regression model sees them, and its sums over them."""

from collections import ChainMap
from copy import copy
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from fedspan.algorithms.convex.expansion import weighted_gram
from fedspan.core.cohort import Cohort
from fedspan.core.types import Array

AnyCohort = TypeVar("AnyCohort", bound=Cohort)


@dataclass(frozen=True)
class Rows:
    """The rows of some sites. Their sums are over all of them, or with `by_site` over each.

    Sums by site have the sites along their first axis, and go with parameters that do too.
    """

    cohort: Cohort
    by_site: bool = False

    @property
    def X(self) -> Array:
        """(rows, columns): the design, centred and scaled."""
        return self["X"]

    @property
    def y(self) -> Array:
        return self["y"]

    @property
    def weight(self) -> Array:
        return self["weight"]

    @property
    def offset(self) -> Array:
        return self["offset"]

    def __getitem__(self, name: str) -> Array:
        return np.asarray(self.cohort.rows[name])

    def __contains__(self, name: str) -> bool:
        return name in self.cohort.rows

    def times(self, design: Array, coefficients: Array) -> Array:
        """Each row of the design times the coefficients, which are its own site's if `by_site`."""
        if self.by_site:
            return self.cohort.matmul(design, coefficients)
        return np.asarray(design @ coefficients)

    def total(self, per_row: Array) -> Array:
        return self.cohort.totals(per_row) if self.by_site else np.asarray(per_row.sum(axis=0))

    def cross(self, left: Array, right: Array) -> Array:
        """leftᵀ right, where `right` has one number or several for each row."""
        return self.cohort.cross(left, right) if self.by_site else np.asarray(left.T @ right)

    def gram(self, design: Array, weights: Array) -> Array:
        """designᵀ diag(weights) design."""
        if self.by_site or (weights < 0).any():
            return self.cross(design, weights[:, None] * design)
        return weighted_gram(design, weights)

    def groups(self, name: str) -> Array:
        """Numbers the groups that a prepared code makes within sites, or else the sites."""
        sites = self.cohort.site_numbers
        if name not in self:
            return sites
        return np.asarray(sites * (int(self[name].max(initial=0)) + 1) + self[name])

    def clusters(self) -> Array:
        """Each row's cluster, numbered from 0. Without a column of clusters, it is the site."""
        return np.asarray(np.unique(self.groups("cluster"), return_inverse=True)[1])

    def count_clusters(self) -> Array:
        """The number of clusters that carry weight."""
        weighted = np.flatnonzero(self.weight > 0)
        is_first = np.zeros(len(self.weight), int)
        is_first[weighted[np.unique(self.groups("cluster")[weighted], return_index=True)[1]]] = 1
        return self.total(is_first)


def with_rows(cohort: AnyCohort, **replaced: Any) -> AnyCohort:
    """The same sites, with some of their arrays replaced."""
    view = copy(cohort)
    view.rows = ChainMap(replaced, cohort.rows)  # type: ignore[arg-type]
    return view


def cluster_totals(cluster: Array, per_row: Array) -> Array:
    """(rows, k) → (clusters, k): the sum over each cluster's rows."""
    from scipy.sparse import csr_array

    rows = np.arange(len(cluster))
    shape = (cluster.max(initial=-1) + 1, len(cluster))
    return np.asarray(csr_array((np.ones(len(rows)), (cluster, rows)), shape) @ per_row)
