"""Alternating least squares from sums."""

from dataclasses import dataclass, replace

import numpy as np

from fedspan.core import seeding
from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import summed
from fedspan.core.types import Array, Arrays
from fedspan.models.completion.factors import FIRST_NOISE, MIN_VARIANCE, WARM_UP, Prior, residual
from fedspan.models.completion.user_regression import UserRegression


@dataclass(frozen=True)
class AlternatingLeastSquares(UserRegression):
    """Matrix completion in one exchange a round. With z = (1, bias, factors):

        site:         fit each user to their items;  for each item send Σ E[zzᵀ] and Σ rating·E[z]
                      over its raters
        coordinator:  fit each item from those sums;  re-estimate both sides' priors and the noise

    The rounds are those of a pooled fit, however the users are spread over sites. The state holds
    the items' moments. `residual` is how far the last round moved the fitted ratings, relative to
    the `noise` that is left in them.
    """

    def start(self, federation: Federation) -> Arrays:
        model = self.model
        variance = model.rank**-0.5
        draws = seeding.generator(federation.seed, "start").standard_normal
        vectors = np.sqrt(variance) * draws((self.n_items, model.width))
        vectors[:, :2] = 1, 0
        # Even under a fixed ridge: with too little of it, a random start can run away.
        prior = replace(model, ridge=None).prior(model.spherical_moments(variance), FIRST_NOISE)
        return {
            "items": model.moments(vectors),
            **prior.to_arrays("user"),
            **prior.to_arrays("item"),
        }

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        model, prior = self.model, Prior.from_arrays(state, "user")
        total = federation.sum(self.regress, items=state["items"], **vars(prior))
        equations = model.equations(total["moments"], total["weighted"])
        items = model.solve(equations, Prior.from_arrays(state, "item"))

        counts = total["moments"][:, 0]
        error = model.squared_error(items, total["moments"], total["weighted"], total["squares"])
        variance = max(error / counts.sum(), MIN_VARIANCE)
        after = state | {"items": items, "noise": np.sqrt(variance)}
        if federation.round <= WARM_UP:
            return after
        after |= model.prior(total["users"] / total["users"][0], variance).to_arrays("user")
        after |= model.prior(items[counts > 0].mean(axis=0), variance).to_arrays("item")
        if federation.round > WARM_UP + 1:  # Coming to rest under the first priors does not count.
            after["residual"] = residual(model, state, after, equations.gram, federation.n_rows)
        return after

    @site_step(
        "AlternatingLeastSquares.regress", sends=summed("moments", "weighted", "users", "squares")
    )
    def regress(
        self, cohort: Cohort, items: Array, mean: Array, ridge: Array, noise: Array
    ) -> Reply:
        """For each item, sums over its raters of factors × factors and of rating × factors."""
        ratings, users = self.fit_users(cohort, items, Prior(mean, ridge, noise))
        moments, weighted = ratings.observed.item_sums(self.model, users)
        return Reply(
            send={
                "moments": moments,
                "weighted": weighted,
                "users": users.sum(axis=0),
                "squares": ratings.observed.squares.sum(),
            }
        )
