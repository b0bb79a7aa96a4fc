import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedspan.core.ragged import Ragged


def test_two_sites_by_hand():
    sites = Ragged(np.array([1, 2]))
    rows = np.array([[1.0, 2], [3, 4], [5, 6]])
    assert sites.matmul(rows, np.array([[1.0, 0], [0, 2]])).tolist() == [1, 8, 12]
    assert sites.cross(rows, np.array([2.0, 1, -1])).tolist() == [[2, 4], [-2, -2]]
    assert sites.totals(rows).tolist() == [[1, 2], [8, 10]]
    assert sites.spread(np.array([7, 9])).tolist() == [7, 9, 9]
    assert sites.row_numbers.tolist() == [0, 0, 1]


@pytest.mark.parametrize("order", ["C", "F"])
@settings(derandomize=True, deadline=None, max_examples=30)
@given(sizes=st.lists(st.integers(1, 4), min_size=1, max_size=8), width=st.integers(0, 3))
def test_products_equal_a_loop_over_sites(order, sizes, width):
    rng, sites = np.random.default_rng(0), Ragged(np.array(sizes))
    X, Y = (np.asarray(rng.normal(size=(sum(sizes), n)), order=order) for n in (width, 2))
    W = rng.normal(size=(len(sizes), width, 2))
    Xs, Ys = (np.split(rows, np.cumsum(sizes)[:-1]) for rows in (X, Y))
    np.testing.assert_allclose(sites.matmul(X, W), np.vstack(list(map(np.dot, Xs, W))))
    np.testing.assert_allclose(sites.cross(X, Y), [x.T @ y for x, y in zip(Xs, Ys, strict=True)])


def test_equal_sites_form_one_stack_without_a_copy():
    rows = np.zeros((11, 3))
    stacks = [stack for _, (stack,) in Ragged(np.array([2, 2, 2, 5])).stacks(rows)]
    assert [stack.shape for stack in stacks] == [(3, 2, 3), (1, 5, 3)]
    assert all(np.shares_memory(stack, rows) for stack in stacks)
