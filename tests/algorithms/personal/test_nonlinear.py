from itertools import combinations

import numpy as np
import pytest

from fedspan.algorithms.personal.marginal import Marginal
from fedspan.algorithms.personal.nonlinear.support import supported
from fedspan.core.ragged import Ragged


def test_the_marginal_covariance_matches_dense_algebra():
    rng, sites = np.random.default_rng(0), Ragged(np.array([1, 3, 3, 9]))
    A, B = rng.normal(size=(16, 4)), rng.normal(size=(16, 5))
    owners = sites.spread(np.arange(4))
    inverse = np.linalg.inv(np.eye(16) + A @ A.T * (owners[:, None] == owners))
    marginal = Marginal(sites, A)
    np.testing.assert_allclose(marginal.solve(B), inverse @ B)
    np.testing.assert_allclose(marginal.whiten(B).T @ marginal.whiten(B), B.T @ inverse @ B)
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
