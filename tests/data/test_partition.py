import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedspan import FedspanWarning
from fedspan.core.errors import SettingError
from fedspan.data.datasets import Dataset, Examples
from fedspan.data.partition import (
    IID,
    ByColumn,
    Dirichlet,
    FemnistLetters,
    LogNormal,
    Shards,
    partition,
)
from tests.data.support import seeded


def dataset(train, test=None):
    """With these rows of each class. X numbers the rows."""

    def examples(sizes, first):
        y = np.repeat(np.arange(len(sizes)), sizes)
        return Examples(np.arange(len(y)) + first, y)

    return Dataset.numbered(examples(train, 0), test and examples(test, sum(train)))


def counts(part):
    return pd.crosstab(part.groups, part.y)


BALANCED = dataset([1000] * 10, [200] * 10)


@pytest.mark.parametrize("distinct", [False, True])
def test_shards_are_equal_and_test_shards_follow_them(distinct):
    split = partition(BALANCED, Shards(100, 2, distinct))
    train = counts(split.train)
    assert train.shape == (100, 10)
    assert set(train.sum(axis=1)) == {100}
    assert set((train > 0).sum(axis=1)) == ({2} if distinct else {1, 2})
    pd.testing.assert_frame_equal(counts(split.test) * 5, train)


@pytest.mark.parametrize("alpha", [0.2, 5])
def test_dirichlet_shares_have_the_right_variance(alpha):
    shares = counts(partition(dataset([2000] * 100), Dirichlet(10, alpha)).train) / 1600
    assert shares.to_numpy().var() == pytest.approx(0.1 * 0.9 / (10 * alpha + 1), rel=0.2)


def test_lognormal_sizes_have_the_right_spread():
    split = partition(dataset([100_000], [1000]), LogNormal(500, sigma=0.8))
    assert np.log(counts(split.train)[0]).std() == pytest.approx(0.8, rel=0.1)
    assert set((counts(partition(BALANCED, LogNormal(20, 1, 3)).train) > 0).sum(axis=1)) == {3}


def test_iid_needs_no_classes_and_a_seed_repeats():
    measured = Dataset.numbered(Examples(np.arange(100), np.linspace(0, 1, 100)), None)
    first, again, other = (partition(measured, IID(10), seed) for seed in (1, 1, 2))
    assert set(pd.Series(first.test.groups).value_counts()) == {2}
    assert first.train.groups.tolist() == again.train.groups.tolist() != other.train.groups.tolist()
    with pytest.raises(SettingError, match="needs class labels"):
        partition(measured, Shards(10, 1))


@seeded
@given(
    sizes=st.lists(st.integers(0, 60), min_size=1, max_size=6).filter(any),
    sites=st.integers(1, 40),
    each=st.integers(1, 3),
    alpha=st.sampled_from([1e-9, 0.01, 1, 1e6]),
)
def test_no_site_is_empty_and_no_row_is_lost(sizes, sites, each, alpha):
    whole = dataset(sizes, [3] * len(sizes))
    rules = [IID(sites), Dirichlet(sites, alpha, each), LogNormal(sites, 30, min_rows=each)]
    rules += [Shards(sites, each), Shards(sites, each, True), LogNormal(sites, 3, each)]
    for rule in rules:
        try:
            split = partition(whole, rule)
        except SettingError:
            assert hasattr(rule, "classes_per_site") or sum(sizes) < sites * each
            continue
        held = counts(split.train)
        assert len(held) == sites
        assert held.sum(axis=1).min() >= getattr(rule, "min_rows", 1)
        assert (len(split.train), len(split.test)) == (len(whole.train), len(whole.test))
        if isinstance(rule, Shards):
            classes = (held > 0).sum(axis=1)
            assert each >= classes.max() >= classes.min() >= (each if rule.distinct else 1)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (IID(10_001), "10,001 sites need 10,001 training rows"),
        (IID(0), "sites must be"),
        (Shards(2, 2), "cannot cover 10 classes"),
        (Shards(2, 11), "there are 10 classes"),
        (Dirichlet(5, 0), "alpha must be"),
        (ByColumn(), "no column of sites"),
        (FemnistLetters(), "classes 36 to 45"),
    ],
)
def test_impossible_settings(rule, message):
    with pytest.raises(SettingError, match=message):
        partition(BALANCED, rule)


def test_by_column_holds_rows_out_when_no_test_row_has_a_known_site():
    train = Examples(np.arange(11), np.zeros(11, int), np.array([*"a", *"b" * 10]))
    strangers = Examples(np.arange(1), np.zeros(1, int), np.array(["z"]))
    assert partition(Dataset(train, train), ByColumn()).test is train
    with pytest.warns(FedspanWarning, match="set aside"):
        split = partition(Dataset(train, strangers), ByColumn())
    assert split.test.groups.tolist() == ["b", "b"]


def test_the_papers_femnist_split():
    whole = dataset([3000] * 62, [100] * 62)
    split = partition(whole, FemnistLetters())
    held = counts(split.train)
    assert held.shape == (150, 10)
    assert held.sum(axis=1).mean() == pytest.approx(148, abs=1)
    assert held.sum(axis=1).max() > 2 * held.sum(axis=1).median()
    assert set((held > 0).sum(axis=1)) == {3}
    assert len(counts(split.test)) == 150
    assert not set(split.train.X) & set(split.test.X)
    original = np.concatenate([whole.train.y, whole.test.y])[split.train.X]
    np.testing.assert_array_equal(split.train.y + 36, original)
    assert len(counts(partition(dataset([40] * 62), FemnistLetters()).test)) == 150
