import numpy as np
import pytest
from numpy.testing import assert_allclose

import fedspan
from fedspan.algorithms.riemannian import ProjectedGradient, Stiefel, check_gradient
from fedspan.experiments.papers import manifolds_problems as problems
from fedspan.models.completion.als import AlternatingLeastSquares
from fedspan.models.completion.factors import FactorModel, Prior
from fedspan.models.completion.masked import MaskedLeastSquares, item_moments

PROBLEM = problems.completion(items=12, users=40, sites=3, observed=0.6, seed=0)
ROWS = PROBLEM.data.columns
USER = (
    ROWS["user"] * 3
    + np.repeat([int(n) for n in PROBLEM.data.names], PROBLEM.data.sizes)[
        np.argsort(PROBLEM.data.order)
    ]
)


def test_the_cost_is_the_papers_masked_least_squares():
    point = Stiefel(12, 2).random_point(np.random.default_rng(1))
    squares = [
        np.linalg.lstsq(point[ROWS["item"][user == USER]], ROWS["y"][user == USER])[1].sum()
        for user in range(40)
    ]
    method = ProjectedGradient(MaskedLeastSquares(), Stiefel(12, 2), step=1e-3, initial=point)
    with fedspan.connect(PROBLEM.data) as federation:
        cost = fedspan.run(method, federation, rounds=1).state["cost"]
    assert 3 * cost == pytest.approx(sum(squares) / 2, rel=1e-8)


def test_the_gradient_is_that_of_the_cost_with_and_without_shrinkage():
    model, rng = FactorModel(2), np.random.default_rng(0)
    shrunk = MaskedLeastSquares(
        item_biases=rng.normal(size=12),
        item_uncertainty=model.spread(rng.random((12, 1, 1)) * (np.eye(3) + 0.2)),
        prior=Prior(rng.normal(size=3), np.eye(3) + 0.5, np.array(0.3)),
    )
    with fedspan.connect(PROBLEM.data) as federation:
        for objective in (MaskedLeastSquares(), shrunk):
            assert check_gradient(objective, Stiefel(12, 2), federation) < 1e-6


def test_a_round_of_als_is_two_pooled_ridge_regressions():
    def regress(owners, others, vectors):
        fits = []
        for owner in range(owners.max() + 1):
            known = vectors[others[owners == owner]]
            inputs, targets = known[:, [0, 2, 3]], ROWS["y"][owners == owner] - known[:, 1]
            fit = np.linalg.solve(inputs.T @ inputs + 0.7 * np.eye(3), inputs.T @ targets)
            fits.append([1, *fit])
        return np.array(fits)

    model, rng = FactorModel(2, ridge=0.7), np.random.default_rng(0)
    items = item_moments(model, rng.normal(size=(12, 2)), rng.normal(size=12))
    users = regress(USER, ROWS["item"], items[:, :4])
    expected = regress(ROWS["item"], USER, users)
    left, right = users[USER], expected[ROWS["item"]]
    errors = left[:, 1] + right[:, 1] + np.sum(left[:, 2:] * right[:, 2:], axis=1) - ROWS["y"]

    prior = model.prior(model.spherical_moments(1), 0)
    start = {"items": items, **prior.to_arrays("user"), **prior.to_arrays("item")}
    with fedspan.connect(PROBLEM.data) as federation:
        result = fedspan.run(AlternatingLeastSquares(model, 12), federation, rounds=1, start=start)
    assert_allclose(result.state["items"][:, :4], expected, atol=1e-12)
    assert result.state["noise"] == pytest.approx(np.sqrt(np.mean(errors**2)))
