import numpy as np
import pytest
from scipy.optimize import linprog

from fedspan.models.summary.differences import between_means, between_shares
from fedspan.models.summary.suppression import hidden_cells, hidden_parts


def feasible_range(by_group, by_site, masks, groups_hidden, cell):
    """The least and most that a cell can be, given all that is shown.

    Since zeros are seldom hidden, a reader takes a mark for 1 or more, unless its column is too
    small to show any count.
    """
    levels = len(by_group)
    table = np.column_stack([by_group, by_group.sum(axis=1), by_site])
    index = np.arange(table.size).reshape(table.shape)
    middle, lines, totals = by_group.shape[1], [], []

    def equation(plus, total, minus=()):
        line = np.zeros(table.size)
        line[plus], line[list(minus)] = 1, -1
        lines.append(line)
        totals.append(total)

    for level in range(levels):
        equation(index[level, :middle], 0, [index[level, middle]])
        equation(index[level, middle + 1 :], 0, [index[level, middle]])
    for column in set(range(table.shape[1])) - {middle, *np.flatnonzero(groups_hidden)}:
        equation(index[:, column], table[:, column].sum())
    hidden = np.column_stack(masks).ravel()
    blank = np.column_stack(masks).all(axis=0) & ((table.sum(0) < 5) | (table.max(0) < 2))
    blank[:middle] |= groups_hidden
    least = (np.minimum(table, 1) * ~blank).ravel()
    bounds = [
        (low, None if h else low)
        for h, low in zip(hidden, np.where(hidden, least, table.ravel()), strict=True)
    ]
    aim = np.eye(table.size)[cell]
    return [s * linprog(s * aim, A_eq=lines, b_eq=totals, bounds=bounds).fun for s in (1, -1)]


def generated(seed):
    """Counts by level, group and site. Odd seeds have few gaps at each of many sites."""
    random = np.random.default_rng(seed)
    shape = random.integers([2, 1, 1], [5, 4, 8 if seed % 2 else 4])
    cube = random.poisson(np.exp(random.normal(1.5, 1.6, shape)))
    if seed % 2:
        cube[-1] = random.random(shape[1:]) < 0.8 / shape[1]
    return cube


ONE_GAP_AT_EACH_SITE = np.array([[[20, 30, 40, 50, 60]], [[1, 1, 1, 1, 1]]])


@pytest.mark.parametrize("cube", [ONE_GAP_AT_EACH_SITE, *map(generated, range(20))])
def test_no_small_cell_is_shown_or_can_be_worked_out(cube):
    by_group, by_site = cube.sum(axis=2), cube.sum(axis=1)
    groups_hidden = hidden_parts(by_group.sum(axis=0), 5)
    masks = hidden_cells(by_group, by_site, groups_hidden, 5)
    table = np.column_stack([by_group, by_group.sum(axis=1), by_site]).ravel()
    for cell in np.flatnonzero((table > 0) & (table < 5)):
        low, high = feasible_range(by_group, by_site, masks, groups_hidden, cell)
        assert high - low > 0.99


def test_it_hides_no_more_than_one_rectangle_for_one_small_cell():
    by_group = np.array([[2, 30, 50], [20, 10, 60], [90, 90, 90]])
    masks = hidden_cells(by_group, by_group.sum(axis=1)[:, None], np.zeros(3, bool), 5)
    assert masks[0].astype(int).tolist() == [[1, 1, 0], [1, 1, 0], [0, 0, 0]]
    assert not masks[1].any()
    assert not masks[2].any()


def test_hidden_parts_are_several_and_reach_the_floor():
    assert hidden_parts(np.array([0, 3, 40, 9]), 5).tolist() == [False, True, False, True]
    assert hidden_parts(np.array([1, 2, 40, 9]), 5).tolist() == [True, True, False, True]
    assert hidden_parts(np.array([3, 4, 40, 9]), 5).tolist() == [True, True, False, False]


def test_differences_worked_by_hand():
    assert between_means(np.array([10.0, 15.0]), np.array([1.0, 7.0])) == 1
    binary = 0.3 / np.sqrt((0.5 * 0.5 + 0.2 * 0.8) / 2)
    assert between_shares(np.array([[50, 50], [2, 8]])) == pytest.approx(binary)
    assert between_shares(np.array([[50, 0, 50], [2, 0, 8]])) == pytest.approx(binary)
    assert between_shares(np.array([[5, 0], [0, 8]])) == np.inf
