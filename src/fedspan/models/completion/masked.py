"""Matrix completion as a cost on the Stiefel manifold."""

from dataclasses import dataclass, field

import numpy as np

from fedspan.algorithms.riemannian.objective import Minibatch, Objective, by_site
from fedspan.core.cohort import Cohort
from fedspan.core.types import Array
from fedspan.models.completion.factors import FactorModel, Prior
from fedspan.models.completion.observed import CohortRatings


@dataclass(frozen=True)
class MaskedLeastSquares(Objective):
    """fᵢ(X) = min_V ‖maskᵢ(XV − Aᵢ)‖²/2, with gradient maskᵢ(XVᵢ − Aᵢ)Vᵢᵀ (Zhang et al. 2024).

    X is items × rank, and the columns of Aᵢ are site i's users. Rows hold "user", numbered from 0
    at each site, "item" and the rating "y". A minibatch draws users.

    Args:
        item_biases: Subtracted from the ratings; users then get biases too.
        item_uncertainty: What the items' uncertainty adds to their moments.
        prior: Shrinks V. Its noise adds V's uncertainty to the cost, as in probabilistic PCA.
    """

    item_biases: Array | None = field(default=None, kw_only=True)
    item_uncertainty: Array | None = field(default=None, kw_only=True)
    prior: Prior | None = field(default=None, kw_only=True)

    def evaluate(
        self, cohort: Cohort, points: Array, batch: Minibatch | None = None
    ) -> tuple[Array, Array]:
        _, n_items, rank = points.shape
        model = FactorModel(rank, biases=self.item_biases is not None, ridge=0.0)
        prior = self.prior or model.prior(model.spherical_moments(1.0), 0.0)
        ratings = CohortRatings.of(cohort, n_items, apart=True)
        users, observed = ratings.users, ratings.observed
        if batch is not None:
            users, chosen = batch.choose(users, ratings.rows)
            observed = observed.only(chosen)

        items = item_moments(model, points, self.item_biases, self.item_uncertainty)
        items = items.reshape(-1, model.n_moments)
        equations = observed.user_equations(model, items)
        fitted = model.solve(equations, prior)
        by_item = model.equations(*observed.item_sums(model, fitted))
        gradients = by_item.gradient(items[:, model.unknowns])[:, -rank:].reshape(points.shape)

        biases, pull = items[:, 1], prior.ridge @ prior.mean
        costs = observed.squares - 2 * (observed.ratings @ biases) + observed.counts @ biases**2
        costs += pull @ prior.mean - np.sum(
            fitted[:, model.unknowns] * (equations.target + pull), 1
        )
        if prior.noise:
            costs += prior.noise * np.linalg.slogdet(equations.gram + prior.ridge)[1]
        scale = ratings.users.sizes / users.sizes
        gradients = gradients * by_site(scale * np.sqrt(n_items), gradients)
        return scale * users.totals(costs) / 2, gradients

    def curvature(self, cohort: Cohort, points: Array) -> Array:
        """The sum of the squared ratings over the rank, which it is near a close fit."""
        return np.asarray(cohort.totals(cohort.rows["y"] ** 2) / points.shape[-1])


def item_moments(
    model: FactorModel, points: Array, biases: Array | None = None, uncertainty: Array | None = None
) -> Array:
    """The items' moments, with the orthonormal factors scaled to a mean square of one."""
    vectors = np.ones((*points.shape[:-1], model.width))
    vectors[..., 1] = 0 if biases is None else biases
    vectors[..., 2:] = np.sqrt(points.shape[-2]) * points
    return model.moments(vectors) if uncertainty is None else model.moments(vectors) + uncertainty
