import numpy as np
from scipy import stats

from fedspan.core import seeding
from fedspan.core.cohort import Cohort
from fedspan.core.host import SiteHost
from tests.support.toy import toy_data


def cohort(sites, seed=0, round=1):
    return Cohort(SiteHost(toy_data((4, 4, 6))), np.array(sites), seed, round)


def test_the_mixer_is_splitmix64():
    # The generator's first two outputs from a state of zero.
    states = np.array([1, 2], np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    assert seeding._mix(states).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_each_part_of_the_key_changes_the_stream():
    keys = [(0, "a", 1, "s"), (1, "a", 1, "s"), (0, "b", 1, "s"), (0, "a", 2, "s")]
    keys += [(0, "a", 1, "t"), (0, "a", 11, ""), (0, "a", 1, "1")]
    draws = [seeding.generator(*key).random() for key in keys]
    assert len(set(draws)) == len(keys)
    assert seeding.generator(*keys[0]).random() == draws[0]


def test_draws_are_uniform_and_unrelated_between_sites():
    keys = seeding.site_keys(["site 1", "site 2"])
    first, second = seeding.counter_uniform(3, keys[:, None], np.arange(20_000))
    assert stats.kstest(first, "uniform").pvalue > 0.01
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03
    assert abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < 0.03


def test_a_site_draws_the_same_in_any_cohort():
    together, alone = cohort([0, 1, 2]), cohort([1])
    np.testing.assert_array_equal(together.uniform("p")[4:8], alone.uniform("p"))
    np.testing.assert_array_equal(together.permutation("p")[4:8] - 4, alone.permutation("p"))
    assert together.generators("p")[1].random() == alone.generators("p")[0].random()
    for other in (cohort([0]), cohort([1], seed=1), cohort([1], round=2)):
        assert not np.isin(other.uniform("p"), alone.uniform("p")).any()
