"""Ratings as sparse matrices, so that time and memory follow the observed entries."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array

from fedspan.core.cohort import Cohort
from fedspan.core.ragged import Ragged
from fedspan.core.types import Array
from fedspan.models.completion.factors import Equations, FactorModel


@dataclass(frozen=True)
class Observed:
    """The ratings as sparse users × items matrices. A pair rated twice counts twice.

    A rating of the item -1 is left out.
    """

    counts: Any
    ratings: Any
    #: The sum of each user's squared ratings.
    squares: Array

    @classmethod
    def of(cls, users: Array, items: Array, ratings: Array, n_items: int) -> Self:
        # With no rows, bincount gives integers, by which an empty site would stand out.
        squares = np.bincount(users, ratings**2).astype(float, copy=False)
        used = slice(None) if items.min(initial=0) >= 0 else items >= 0
        counts, sums = (
            csr_array((values[used], (users[used], items[used])), shape=(len(squares), n_items))
            for values in (np.ones(len(ratings)), ratings)
        )
        return cls(counts, sums, squares)

    @property
    def nbytes(self) -> int:
        return int(4 * self.counts.data.nbytes + self.squares.nbytes)

    def only(self, users: Array) -> Self:
        return type(self)(self.counts[users], self.ratings[users], self.squares[users])

    def user_equations(self, model: FactorModel, items: Array) -> Equations:
        return model.equations(self.counts @ items, self.ratings @ items[:, : model.width])

    def item_sums(self, model: FactorModel, users: Array) -> tuple[Array, Array]:
        """For each item, its raters' Σ E[zzᵀ] and Σ rating·E[z]."""
        return self.counts.T @ users, self.ratings.T @ users[:, : model.width]


@dataclass(frozen=True)
class CohortRatings:
    """A cohort whose rows hold "user", numbered from 0 at each site, "item" and the rating "y"."""

    #: How many users each site has.
    users: Ragged
    #: One row of each user.
    rows: Array
    observed: Observed

    @classmethod
    def of(cls, cohort: Cohort, n_items: int, apart: bool = False) -> "CohortRatings":
        """The cohort's ratings, cached. With `apart`, each site has its own copy of the items."""

        def gather() -> CohortRatings:
            user, item = cohort.rows["user"], cohort.rows["item"]
            users = Ragged(np.maximum.reduceat(user, cohort.offsets[:-1]) + 1)
            user = user + cohort.spread(users.offsets[:-1])
            if apart:
                item = np.where(item < 0, item, item + cohort.site_numbers * n_items)
            columns = n_items * len(cohort) if apart else n_items
            observed = Observed.of(user, item, cohort.rows["y"], columns)
            return cls(users, np.unique(user, return_index=True)[1], observed)

        return cohort.cached(("ratings", n_items, apart), gather)
