"""The users' side of matrix completion, which every solver shares and which stays at the sites."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.host import Workload
from fedspan.core.messages import Reply, site_step
from fedspan.core.private import ragged
from fedspan.core.release import Counts, summed
from fedspan.core.types import Array
from fedspan.models.completion.factors import FactorModel, Prior
from fedspan.models.completion.observed import CohortRatings


@dataclass(frozen=True)
class UserRegression(Workload):
    """Each user's bias and factors, by ridge regression on the items that they rated."""

    model: FactorModel
    n_items: int

    cohort_bytes: ClassVar[int] = 64 << 20

    def site_bytes(self, width: int) -> int:
        """The matrices of one user, for when each is a site."""
        return 32 * self.model.width**2

    def fit_users(self, cohort: Cohort, items: Array, prior: Prior) -> tuple[CohortRatings, Array]:
        """The cohort's ratings, and its users' moments."""
        ratings = CohortRatings.of(cohort, self.n_items)
        equations = ratings.observed.user_equations(self.model, items)
        return ratings, self.model.solve(equations, prior)

    @site_step("UserRegression.keep_users", sends=summed("users", "error") | {"counts": Counts()})
    def keep_users(
        self, cohort: Cohort, items: Array, mean: Array, ridge: Array, noise: Array
    ) -> Reply:
        """For the report: counts of users and of each item, and sums of errors and of factors."""
        ratings, users = self.fit_users(cohort, items, Prior(mean, ridge, noise))
        width, pairs = self.model.width, np.c_[cohort.rows["user"], cohort.rows["item"]]
        owners = pairs[:, 0] + cohort.spread(ratings.users.offsets[:-1])
        fitted = predict(users[:, :width], items[:, :width], owners, pairs[:, 1])
        used = pairs[:, 1] >= 0
        rated = [own[own[:, 1] >= 0] for own in cohort.split(pairs.astype(np.int32))]
        return Reply(
            keep={
                "users": ragged(ratings.users.split(users[:, 1:width].copy())),
                "rated": ragged(rated),
            },
            send={
                "users": users[:, :width].T @ users[:, :width],
                "counts": np.bincount(pairs[used, 1], minlength=self.n_items),
                "error": np.sum((fitted - cohort.rows["y"])[used] ** 2),
            },
        )


def predict(users: Array, items: Array, user: Array, item: Array) -> Array:
    """The ratings of the pairs (`user`, `item`), which index the vectors z of each side."""
    ratings = users[user, 1] + items[item, 1]
    for factor in range(2, users.shape[1]):
        ratings += users[user, factor] * items[item, factor]
    return np.asarray(ratings)
