"""The coordinator's side of fitting a completion."""

from typing import TYPE_CHECKING, Any

import numpy as np

from fedspan.algorithms.riemannian import ProjectedGradient, Stiefel
from fedspan.core.errors import SettingError
from fedspan.core.federation import Federation
from fedspan.core.loop import run
from fedspan.core.scope import Scope
from fedspan.data.ratings import RatingEncoder, RatingSurvey, agree_ratings
from fedspan.estimators.base import Trained
from fedspan.models.completion.als import AlternatingLeastSquares
from fedspan.models.completion.factors import Prior
from fedspan.models.completion.masked import MaskedLeastSquares
from fedspan.models.completion.pairs import as_catalogue
from fedspan.models.completion.projected import ProjectedCompletion
from fedspan.models.completion.result import FittedCompletion
from fedspan.models.completion.serving import factor_model
from fedspan.models.completion.user_regression import UserRegression

if TYPE_CHECKING:
    from fedspan.models.completion.estimator import MatrixCompletion


def scope(estimator: "MatrixCompletion") -> Scope:
    model = {"model": factor_model(estimator.get_params())}
    listing = {"list_items": estimator.items is None}
    parts: dict[type, Any] = {RatingSurvey: listing, RatingEncoder: {}}
    if estimator._solver == "als":
        parts[AlternatingLeastSquares] = model
    else:
        parts |= {ProjectedGradient: estimator._projection, ProjectedCompletion: model}
        parts |= {MaskedLeastSquares: {}, Stiefel: {}}
    parts[UserRegression] = model
    unused = ["ProjectedGradient.descend"]
    return Scope(parts, 2 * estimator.max_rounds + 10, unused, identifiers=True)


def train(estimator: "MatrixCompletion", federation: Federation) -> Trained:
    model, solver = factor_model(estimator.get_params()), estimator._solver
    encoder = agree_ratings(federation, as_catalogue(estimator.items), center=model.biases)
    federation.prepare(encoder)
    n_items = len(encoder.items)

    method: AlternatingLeastSquares | ProjectedCompletion
    if solver == "als":
        method = AlternatingLeastSquares(model, n_items)
    elif model.rank > n_items:
        raise SettingError(
            f"the projected solver needs a rank of at most the {n_items} items, not {model.rank}"
        )
    else:
        manifold = Stiefel(n_items, model.rank)
        descent = ProjectedGradient(MaskedLeastSquares(), manifold, **estimator._projection)
        method = ProjectedCompletion(model, n_items, descent)
    result = run(
        method,
        federation,
        rounds=estimator.max_rounds,
        tolerance=estimator.tol,
        participation=estimator.participation,
        keep_private=True,
    )

    state, prior = result.state, Prior.from_arrays(result.state, "user")
    final = UserRegression(model, n_items).keep_users
    total = federation.sum(final, items=state["items"], **vars(prior))
    n_users = int(total["users"][0, 0])
    moments = total["users"] / n_users
    fit = FittedCompletion(
        solver=solver,
        item_ids=encoder.items,
        center=encoder.center,
        scale=encoder.scale,
        users=n_users,
        training_rmse=encoder.scale * float(np.sqrt(total["error"] / federation.n_rows)),
        items=state["items"],
        item_average=state["items"][total["counts"] > 0, 1 : model.width].mean(axis=0),
        item_counts=total["counts"],
        user_average=moments[0, 1:],
        user_covariance=moments[2:, 2:] - np.outer(moments[0, 2:], moments[0, 2:]),
        user_mean=prior.mean,
        user_ridge=prior.ridge,
        user_noise=prior.noise,
    )
    return Trained(*fit.stored(), result)
