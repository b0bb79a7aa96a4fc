"""The projected method for real ratings, which need biases and shrinkage."""

from dataclasses import dataclass, replace

import numpy as np

from fedspan.algorithms.riemannian.projected import ProjectedGradient
from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import summed
from fedspan.core.types import Array, Arrays
from fedspan.models.completion.factors import FIRST_NOISE, MIN_VARIANCE, WARM_UP, Prior, residual
from fedspan.models.completion.masked import MaskedLeastSquares, item_moments
from fedspan.models.completion.user_regression import UserRegression

#: The entries of the state from which a site builds its cost.
_CONTEXT = ("biases", "counts", "users", "item_ridge", "user_mean", "user_ridge", "user_noise")


@dataclass(frozen=True)
class ProjectedCompletion(UserRegression):
    """A round of `ProjectedGradient` on `MaskedLeastSquares`, with the cost itself being learned.

    In the same exchange the sites send each item's count and summed error, and the users' summed
    moments. From these the coordinator takes a Newton step on each item's bias, and re-estimates
    the priors and the noise. A rarely rated item is uncertain, so users lean on it less. With no
    biases and a ridge of 0, this is the paper's method alone.

    The state is read as that of `AlternatingLeastSquares`.
    """

    method: ProjectedGradient

    def site_bytes(self, width: int) -> int:
        """The memory of one site, which has its own copy of the items' moments and equations."""
        return self.method.site_bytes(width) + 24 * self.n_items * self.model.width**2

    def start(self, federation: Federation) -> Arrays:
        model, state = self.model, self.method.start(federation)
        users = model.spherical_moments(1 / model.rank)
        return state | {
            **model.prior(users, FIRST_NOISE).to_arrays("user"),
            **model.prior(model.spherical_moments(1.0), FIRST_NOISE).to_arrays("item"),
            "items": item_moments(model, state["point"]),
            "biases": np.zeros(self.n_items),
            "counts": np.full(self.n_items, federation.n_rows / self.n_items),
            "users": users,
            "noise": np.sqrt(FIRST_NOISE),
        }

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        model, before = self.model, state
        context = {name: state[name] for name in _CONTEXT}
        total = federation.sum(self.descend, **self.method.broadcast(federation, state), **context)
        state = self.method.advance(federation, state, total)
        del state["residual"]

        # A sample of the sites moves each estimate only by its share of the way.
        share = total["counts"].sum() / federation.n_rows
        state["counts"] = (1 - share) * state["counts"] + total["counts"]
        state["users"] = (1 - share) * state["users"] + share * total["users"] / total["users"][0]
        variance = (1 - share) * state["noise"] ** 2 + total["error"] / federation.n_rows
        variance = max(variance, MIN_VARIANCE)
        state["noise"] = np.sqrt(variance)
        if model.biases:
            ridge, biases = state["item_ridge"][0, 0], state["biases"]
            slopes = total["slopes"] + share * ridge * (biases - state["item_mean"][0])
            state["biases"] = biases - slopes / (state["counts"] + ridge)
        state["items"] = item_moments(
            model, state["point"], state["biases"], self._item_uncertainty(state)
        )
        if federation.round <= WARM_UP:
            return state

        spread = model.square(state["items"].mean(axis=0))
        # The biases take their step alone, so their prior must not lean on the factors.
        spread[1, 2:] = spread[0, 1] * spread[0, 2:]
        state |= model.prior(spread[np.triu_indices(model.width)], variance).to_arrays("item")
        state |= model.prior(state["users"], variance).to_arrays("user")
        change = residual(model, before, state, self._grams(state), federation.n_rows)
        # Strides are uneven, and one short stride is not convergence.
        return state | {"residual": np.maximum(change, 0.7 * before.get("residual", 1.0))}

    @site_step(
        "ProjectedCompletion.descend",
        sends=summed(
            "move", "squares", "weight", "cost", "sites", "users", "error", "counts", "slopes"
        ),
    )
    def descend(self, cohort: Cohort, **message: Array) -> Reply:
        """The site's move of the item factors, each item's count and error, and sums over users."""
        model, context = self.model, {name: message.pop(name) for name in _CONTEXT}
        prior, uncertainty = Prior.from_arrays(context, "user"), self._item_uncertainty(context)
        biases = context["biases"] if model.biases else None
        objective = MaskedLeastSquares(
            item_biases=biases, item_uncertainty=uncertainty, prior=prior
        )
        reply = replace(self.method, objective=objective).descend(cohort, **message)

        items = item_moments(model, self.method.geometry.project(message["x"]), biases, uncertainty)
        ratings, users = self.fit_users(cohort, items, prior)
        moments, weighted = ratings.observed.item_sums(model, users)
        error = model.squared_error(items, moments, weighted, ratings.observed.squares.sum())
        send = {**reply.send, "users": users.sum(axis=0), "error": error, "counts": moments[:, 0]}
        if model.biases:
            equations = model.equations(moments, weighted)
            send["slopes"] = equations.gradient(items[:, model.unknowns])[:, 0]
        return Reply(keep=reply.keep, send=send)

    def _grams(self, state: Arrays) -> Array:
        """Each item's matrix of normal equations, as if its raters were average."""
        average = self.model.equations(state["users"][None], np.zeros((1, self.model.width)))
        return np.asarray(state["counts"][:, None, None] * average.gram)

    def _item_uncertainty(self, state: Arrays) -> Array:
        inverse = np.linalg.inv(self._grams(state) + state["item_ridge"])
        return self.model.spread(state["user_noise"] * inverse)
