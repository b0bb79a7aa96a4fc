import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Lasso

import fedspan
from fedspan.algorithms.convex import (
    AcceleratedFedSplit,
    ElasticNet,
    FederatedNewton,
    LeastSquares,
    Logistic,
)
from fedspan.core.errors import DataError, SettingError

X = np.random.default_rng(0).normal(size=(40, 3))
Y = X @ [0.5, -0.3, 0.01]


def solve(method, y=Y, **options):
    halves = {"a": {"X": X[:20], "y": y[:20]}, "b": {"X": X[20:], "y": y[20:]}}
    with fedspan.connect(fedspan.SiteData.from_sites(halves)) as federation:
        return fedspan.run(method, federation, rounds=100, tolerance=1e-9, **options).state["x"]


@pytest.mark.parametrize("method", [FederatedNewton, AcceleratedFedSplit])
def test_a_start_and_strengths_may_be_lists_of_whole_numbers(method):
    found = solve(method(LeastSquares(), penalty=ElasticNet([2, 2, 2])), start={"x": [0, 0, 0]})
    pooled = Lasso(2 / len(X), fit_intercept=False, tol=1e-12).fit(X, Y)
    assert_allclose(found, pooled.coef_, atol=1e-8)


def test_a_penalty_of_the_wrong_length_and_a_loss_that_is_a_class_are_named():
    with pytest.raises(SettingError, match="each of the 3 coefficients"):
        solve(FederatedNewton(LeastSquares(), ElasticNet(np.ones(2))))
    with pytest.raises(SettingError, match="loss must be a ConvexLoss"):
        solve(FederatedNewton(LeastSquares))


def test_outcomes_that_a_loss_would_misread_are_refused():
    with pytest.raises(DataError, match="labels 0 and 1"):
        solve(FederatedNewton(Logistic()), 1 + (Y > 0))
    with pytest.raises(DataError, match="flat array"):
        solve(FederatedNewton(LeastSquares()), Y[:, None])
