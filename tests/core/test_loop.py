from dataclasses import dataclass

import numpy as np
import pytest

from fedspan import Reply, SiteData, connect, run, site_step
from fedspan.core.errors import DataError, NonFiniteError, SettingError
from tests.support.solo_engine import SoloEngine
from tests.support.toy import Drift, toy_data


@dataclass(frozen=True)
class Halve:
    def start(self, federation):
        return {"residual": np.array(1.0)}

    def round(self, federation, state):
        total = federation.sum(self.add, shift=np.zeros(3))
        return {"residual": state["residual"] / 2, "total": total["X"]}

    @site_step
    def add(self, cohort, shift):
        """Column sums."""
        return Reply(send={"X": cohort.rows["X"].sum(axis=0)})

    def unmarked(self, cohort):
        return Reply()


def fit(algorithm, data=None, engine="local", **options):
    with connect(data or toy_data(), engine, seed=3) as federation:
        return run(algorithm, federation, **options), federation.collect(), federation.traffic


def test_it_stops_at_the_tolerance_and_says_why():
    result, _, _ = fit(Halve(), rounds=10, tolerance=0.125)
    assert (result.n_rounds, result.converged) == (3, True)
    result, _, _ = fit(Halve(), rounds=2, tolerance=0.125)
    assert not result.converged
    assert "residual is 0.25, still above" in result.reason


def test_exchanges_and_bytes_are_counted_for_each_site():
    _, _, traffic = fit(Halve(), rounds=4)
    assert traffic.exchanges == 1 + 4
    assert traffic.bytes_down == 4 * 6 * 3 * 8
    assert traffic.steps["Halve.add"] == {
        "about": "Column sums.",
        "exchanges": 4,
        "bytes_up": 4 * 6 * 2 * 8,
        "sent": {"X": [2]},
    }


def test_only_sampled_sites_hold_private_state():
    _, private, _ = fit(Drift(), rounds=1, participation=0.5)
    assert private.written["z"].sum() == 3


@pytest.mark.parametrize("participation", [1.0, 0.5])
def test_cohorts_of_one_agree_with_the_batch(participation):
    batch, kept, _ = fit(Drift(), rounds=8, participation=participation)
    solo, solo_kept, _ = fit(Drift(), engine=SoloEngine(), rounds=8, participation=participation)
    np.testing.assert_allclose(solo.state["x"], batch.state["x"], rtol=1e-12)
    np.testing.assert_allclose(solo_kept.values["z"], kept.values["z"], rtol=1e-12)


def test_interleaving_the_sites_rows_changes_no_bit():
    X = np.random.default_rng(0).normal(size=(12, 2))
    codes = np.repeat([0, 1, 2], 4)
    mixed = np.arange(12).reshape(3, 4)[::-1].T.ravel()
    first, _, _ = fit(Drift(), SiteData.group({"X": X}, codes, "abc"), rounds=3)
    second, _, _ = fit(Drift(), SiteData.group({"X": X[mixed]}, codes[mixed], "abc"), rounds=3)
    assert first.state["x"].tobytes() == second.state["x"].tobytes()


def test_a_non_finite_update_names_its_site_and_round_and_is_undone():
    _, good, _ = fit(Drift(), rounds=2)
    with connect(toy_data(), seed=3) as federation:
        with pytest.raises(NonFiniteError, match=r"site 's4' .* in round 3"):
            run(Drift(poisoned_round=3), federation, rounds=5)
        np.testing.assert_array_equal(federation.collect().values["z"], good.values["z"])


def test_a_second_loop_starts_without_the_first_one_s_private_state():
    with connect(toy_data()) as federation:
        first, second = (run(Drift(), federation, rounds=3) for _ in range(2))
    np.testing.assert_array_equal(first.state["x"], second.state["x"])


def test_only_marked_steps_run():
    with connect(toy_data()) as federation, pytest.raises(TypeError, match="@site_step"):
        federation.sum(Halve().unmarked)


@pytest.mark.parametrize("participation", [0, 1.5, float("nan"), "all"])
def test_bad_participation_is_quoted(participation):
    with pytest.raises(SettingError, match=f"participation .* not {participation!r}"):
        fit(Halve(), rounds=1, participation=participation)


def test_no_rows_is_an_error():
    with pytest.raises(DataError, match="no usable rows"):
        fit(Halve(), SiteData.group({"X": np.ones((2, 1))}, np.array([-1, -1]), []), rounds=1)
