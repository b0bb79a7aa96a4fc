import numpy as np
import pytest
from scipy.linalg import subspace_angles

from fedspan import SiteData, connect, run
from fedspan.algorithms.personal import GDGD, FedAvg, FedRep, Local, principal_angle_distance
from fedspan.core.errors import SettingError
from tests.support.personal_cases import low_rank_case
from tests.support.solo_engine import SoloEngine

TWO_SITES = SiteData.from_sites(
    {
        "a": {"X": np.array([[1.0, 0.0], [1.0, 1.0]]), "y": np.array([1.0, 3.0])},
        "b": {"X": np.array([[2.0, 1.0]]), "y": np.array([2.0])},
    }
)
FIRST_AXIS = {"basis": np.array([[1.0], [0.0]])}


def data_of(case):
    names = [str(site) for site in np.unique(case.sites)]
    return SiteData.group({"X": case.X, "y": case.y}, case.sites, names)


def fit(algorithm, data, engine="local", **options):
    with connect(data, engine) as federation:
        return run(algorithm, federation, **options), federation.collect()


def test_one_round_of_fedrep_worked_by_hand():
    # Site a: w = 2, residuals (1, -1), gradient Xᵀr·w/m = (0, -1). Site b fits exactly with w = 1.
    result, private = fit(FedRep(rank=1, step=1.5), TWO_SITES, rounds=1, start=FIRST_AXIS)
    np.testing.assert_allclose(private.values["head"], [[2], [1]])
    np.testing.assert_allclose(result.state["basis"], [[0.8], [0.6]])
    assert result.history[0]["loss"] == pytest.approx(0.25)


def test_one_round_of_gd_gd_worked_by_hand():
    # From w = 0 the heads' gradients are -2 and -4. Then B's are (-1, -1) and (8, 4).
    result, private = fit(GDGD(1, step=1, head_step=0.5), TWO_SITES, rounds=1, start=FIRST_AXIS)
    np.testing.assert_allclose(private.values["head"], [[1], [2]])
    np.testing.assert_allclose(result.state["basis"][:, 0], np.array([-2.5, -1.5]) / 8.5**0.5)


@pytest.mark.parametrize("start_from", ["moments", "projected", "random"])
@pytest.mark.parametrize("batch_size", [None, 10])
def test_noiseless_fedrep_recovers_the_representation(start_from, batch_size):
    case = low_rank_case(100, 30 if batch_size else 10, features=20, rank=2, noise=0, mean=0)
    algorithm = FedRep(rank=2, batch_size=batch_size, start_from=start_from)
    result, _ = fit(algorithm, data_of(case), rounds=80, tolerance=1e-10)
    assert result.converged
    assert principal_angle_distance(case.basis, result.state["basis"]) < 1e-8


def test_more_head_steps_come_closer_in_the_same_rounds():
    case = low_rank_case(100, 5, features=10, rank=2, noise=0, mean=0)
    algorithms = [GDGD(2, 0.1), GDGD(2, 0.1, head_steps=10), FedRep(2, 0.1, start_from="projected")]
    bases = [
        fit(a, data_of(case), rounds=100, participation=0.2)[0].state["basis"] for a in algorithms
    ]
    one, ten, exact = (principal_angle_distance(case.basis, basis) for basis in bases)
    assert one > ten > exact


def test_fedavg_with_one_local_step_reaches_pooled_least_squares():
    case = low_rank_case(sites=4, rows=np.array([3, 10, 20, 40]))
    result, _ = fit(FedAvg(step=0.5), data_of(case), rounds=300, tolerance=1e-13)
    np.testing.assert_allclose(result.state["model"], np.linalg.lstsq(case.X, case.y)[0])


def test_local_gives_each_site_its_shortest_least_squares_fit():
    case = low_rank_case(sites=3, rows=np.array([1, 3, 9]))
    _, private = fit(Local(), data_of(case), rounds=1)
    for site in range(3):
        own = case.sites == site
        expected = np.linalg.lstsq(case.X[own], case.y[own])[0]
        np.testing.assert_allclose(private.values["model"][site], expected)


@pytest.mark.parametrize(
    "algorithm",
    [FedRep(2, batch_size=4), GDGD(2, 0.1, head_steps=3), FedAvg(local_steps=2)],
    ids=repr,
)
def test_cohorts_of_one_give_the_same_result(algorithm):
    data = data_of(low_rank_case(sites=6, rows=np.array([1, 5, 5, 8, 9, 12]), rank=2))
    batch, solo = (
        fit(algorithm, data, e, rounds=5, participation=0.7)[0] for e in ("local", SoloEngine())
    )
    for name, value in batch.state.items():
        np.testing.assert_allclose(solo.state[name], value, atol=1e-10)


def test_the_distance_is_the_sine_of_scipy_s_largest_angle():
    first, second = np.random.default_rng(0).normal(size=(2, 7, 3))
    expected = np.sin(subspace_angles(first, second).max())
    assert principal_angle_distance(first, second) == pytest.approx(expected)


def test_a_rank_above_the_features_is_refused():
    with pytest.raises(SettingError, match="rank 3 exceeds the 2 features"):
        fit(FedRep(rank=3), TWO_SITES, rounds=1)
