import numpy as np
import pytest

from fedspan.algorithms.summaries.quantiles import Quantiles
from fedspan.core.release import Floors
from fedspan.core.sitedata import SiteData
from fedspan.engines import connect
from fedspan.engines.local import LocalEngine

QUARTILES = [0.25, 0.5, 0.75]


def columns(rows=2001):
    random = np.random.default_rng(0)
    normal = random.normal(size=rows)
    one_far = np.append(50 + normal[1:], 1e6)
    gappy = np.where(random.random(rows) < 0.6, np.nan, normal)
    whole = np.round(54 + 9 * normal)
    return np.column_stack([whole, normal, np.exp(4 * normal), 1e9 + normal, one_far, gappy])


def find(X, probabilities, exchanges, engine="local"):
    data = SiteData.group({"X": X}, np.arange(len(X)) % 4, list("abcd"))
    with connect(data, engine) as federation:
        moments = np.nanmean(X, axis=0), np.nanstd(X, axis=0)
        found = Quantiles().find(federation, range(X.shape[1]), probabilities, *moments, exchanges)
        assert federation.traffic.exchanges == exchanges + 1  # with the census
    return found


@pytest.mark.parametrize("probabilities", [QUARTILES, [0, 0.05, 0.5, 0.95, 1]])
def test_two_exchanges_agree_with_numpy(probabilities):
    X = columns()[:, : 6 if len(probabilities) == 3 else 2]
    expected = np.nanquantile(X, probabilities, axis=0).T
    spread = np.ptp(np.nanquantile(X, QUARTILES, axis=0), axis=0)
    found = find(X, probabilities, 2)
    assert (np.abs(found - expected).max(axis=1) < 0.01 * spread).all()
    assert found[0].tolist() == expected[0].tolist()


def test_one_exchange_is_within_a_fiftieth_of_a_deviation():
    X = columns()
    error = find(X, QUARTILES, 1) - np.nanquantile(X, QUARTILES, axis=0).T
    assert (np.abs(error).max(axis=1) < 0.021 * np.nanstd(X, axis=0)).all()


def test_constant_columns():
    X = np.column_stack([np.full(8, 3.7), np.zeros(8), np.arange(8.0)])
    found = find(X, [0.5], 2)
    assert found[:, 0].tolist() == [3.7, 0, 3.5]


def test_under_floors_a_quantile_is_off_by_a_few_ranks():
    class Floored(LocalEngine):
        floors = Floors()

    X = columns()
    found = find(X, QUARTILES, 2, Floored())
    for column, quantiles in zip(X.T, found, strict=True):
        values = np.sort(column[~np.isnan(column)])
        ranks = ((len(values) - 1) * np.array(QUARTILES)).astype(int)
        assert (values[ranks - 16] <= quantiles).all()
        assert (quantiles <= values[ranks + 17]).all()
