from itertools import combinations

import numpy as np
import pytest

from fedspan.core.ragged import Ragged
from fedspan.models.personal.marginal import Marginal
from fedspan.models.personal.nonlinear.support import supported


@pytest.mark.parametrize("width", [4, 22])
def test_the_marginal_covariance_matches_dense_algebra(width):
    rng, sites = np.random.default_rng(0), Ragged(np.array([1, 3, 3, 23, 50]))
    A, B, scales = (rng.normal(size=(80, columns)) for columns in (width, 5, 1))
    owners = sites.spread(np.arange(5))
    inverse = np.linalg.inv(np.eye(80) + A @ A.T * (owners[:, None] == owners))
    marginal = Marginal(sites, A)
    np.testing.assert_allclose(marginal.solve(B), inverse @ B)
    whitened = marginal.whiten(B, scales)
    np.testing.assert_allclose(whitened.T @ whitened, (scales * B).T @ inverse @ (scales * B))
    np.testing.assert_allclose(marginal.diagonal(), inverse.diagonal())


@pytest.mark.parametrize("seed", range(5))
def test_no_combination_of_the_supported_terms_singles_out_a_few_rows(seed):
    x = np.random.default_rng(seed).normal(size=40)
    X, ramps = np.column_stack([np.ones(40), x]), np.maximum(x[:, None] - np.linspace(-2, 2, 30), 0)

    def singles_out(design):
        rank = np.linalg.matrix_rank(design)
        without = np.array([np.delete(design, rows, 0) for rows in combinations(range(40), 2)])
        return (np.linalg.matrix_rank(without) < rank).any()

    kept = supported(X, ramps, np.ones(40, bool), floor=3)
    assert singles_out(np.hstack([X, ramps]))
    assert np.linalg.matrix_rank(np.hstack([X, ramps[:, kept]])) > 2
    assert not singles_out(np.hstack([X, ramps[:, kept]]))
