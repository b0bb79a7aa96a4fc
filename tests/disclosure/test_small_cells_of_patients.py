"""One woman smokes. What do a mixed model, a GEE and propensity weights say about her?"""

import warnings

import numpy as np
import pytest
from scipy.special import expit

import fedspan
from tests.disclosure.test_small_cells import TERMS, coefficients, her_entry, people, rounds
from tests.support.totals import Total, rehearsed

GROUPS = ["site", "patient", "site/patient"]
GEE = {"family": "poisson", "correlation": "exchangeable"}


def visits(seed=0):
    """Two rows for each patient. The "steady" counts vary too little for any random effect."""
    table, rng = people(seed, 150), np.random.default_rng(seed)
    table = table.assign(patient=table.index).loc[table.index.repeat(2)].reset_index(drop=True)
    eta = table.eval("0.5 + 0.5 * female - 0.4 * smoker + 0.4 * a - 0.3 * b")
    own = rng.normal(0, 0.7, 150)[table["patient"]] + table["site"].map({"x": -1, "y": 0, "z": 0.6})
    return table.assign(
        steady=np.round(np.exp(eta + 1)),
        count=rng.poisson(np.exp(eta + own)),
        event=1 * (rng.random(len(table)) < expit(eta + own - 0.5)),
    )


def miss(table, entries, beta):
    """How far off her a and b are, if solved for from entries that are twice her mean count."""
    beta = np.array(beta)
    found = np.linalg.lstsq(beta[:, 3:], np.log(np.divide(entries, 2)) - beta[:, :3].sum(axis=1))[0]
    return np.abs(found - table.loc[0, ["a", "b"]].to_numpy(float)).max()


def without_random_effects(folder, groups, floor):
    """Her entry and the coefficients, at the points where that entry is as in a GLM."""
    settings = {"family": "poisson", "formula": f"steady ~ {TERMS} + (1 | {groups})"}
    points = [
        Total("", total.preparer, {"theta": x}, {"information": hessian[:5, :5]})
        for total in rehearsed(visits(), folder, "FederatedMixed", floor, **settings)[1]
        if total.step.endswith("differentiate")
        for x, spread, hessian in zip(
            total.message["x"], total.message["spread"], total.sums["hessian"], strict=True
        )
        if not spread.any()
    ]
    return [*map(her_entry, points)], [*map(coefficients, points)]


@pytest.mark.parametrize("groups", ["site", "patient"])
def test_a_mixed_models_hessians_do_not_solve_for_her_columns(tmp_path, groups):
    assert miss(visits(), *without_random_effects(tmp_path, groups, floor=1)) < 1e-6
    assert miss(visits(), *without_random_effects(tmp_path, groups, floor=5)) > 1


def test_a_nested_models_hessian_does_not_hold_her_exact_mean(tmp_path):
    def error(floor):
        entries, beta = without_random_effects(tmp_path, "site/patient", floor)
        return abs(np.log(entries[-1] / 2) - beta[-1] @ [1, 1, 1, *visits().loc[0, ["a", "b"]]])

    assert error(floor=1) < 1e-6
    assert error(floor=5) > 1e-5


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize(("outcome", "family"), [("event", "binomial"), ("count", "poisson")])
def test_a_mixed_models_answer_is_still_the_direct_fits(tmp_path, groups, outcome, family):
    settings = {"family": family, "formula": f"{outcome} ~ {TERMS} + (1 | {groups})"}
    results, totals = rehearsed(visits(), tmp_path, "FederatedMixed", **settings)
    with warnings.catch_warnings(action="ignore"):
        direct = fedspan.FederatedMixed(**settings, tol=1e-5).fit(
            fedspan.Sites(tmp_path / "rows.csv", site="site")
        )
    found, expected = results["fit"].coef_table(), direct.coef_table()
    assert "blur" in totals[-1].message
    assert results.n_exchanges <= 11
    assert (abs(found["coef"] - expected["coef"]) < 1e-6 * expected["std_err"]).all()
    np.testing.assert_allclose(found["std_err"], expected["std_err"], rtol=1e-4)


@pytest.mark.parametrize("groups", ["patient", "site/patient"])
def test_a_mixed_model_of_categories_does_not_give_a_lone_patients_events(tmp_path, groups):
    settings = {"family": "poisson", "formula": f"count ~ female + smoker + (1 | {groups})"}
    results, totals = rehearsed(visits(), tmp_path, "FederatedMixed", **settings)
    assert "would give those patients' events" in results.failures["fit"]
    assert not any("hessian" in total.sums for total in totals)


def test_without_floors_it_does(tmp_path):
    table = visits()
    table.loc[:1, "count"] = 4, 3
    settings = {"family": "poisson", "formula": "count ~ female + smoker + (1 | patient)"}
    last = rehearsed(table, tmp_path, "FederatedMixed", floor=1, **settings)[1][-1]
    point = Total("", last.preparer, {"theta": last.message["x"][0]}, {})
    point.sums["information"] = last.sums["hessian"][0][:3, :3]
    # Given n events, her entry is the mean less the variance of her two rows' expected count.
    effects = np.linspace(-6, 6, 2001)
    means = 2 * np.exp(coefficients(point).sum() + last.message["spread"].item() * effects)
    chances = means ** np.arange(20)[:, None] * np.exp(-means - effects**2 / 2)
    first, second = (chances @ means**power / chances.sum(axis=1) for power in (1, 2))
    assert np.abs(first - (second - first**2) - her_entry(point)).argmin() == 7


def test_a_mixed_model_with_no_small_cell_is_not_blurred(tmp_path):
    settings = {"family": "binomial", "formula": "event ~ female + a + (1 | patient)"}
    results, totals = rehearsed(visits(), tmp_path, "FederatedMixed", **settings)
    assert not results.failures
    assert not any("blur" in total.message for total in totals)


def test_a_gees_slow_last_steps_do_not_solve_for_her_columns(tmp_path):
    settings = GEE | {"formula": f"count ~ {TERMS} + cluster(patient)"}
    table = visits()
    # Columns that vary within patients make the steps shrink slowly.
    table.loc[2:, ["a", "b"]] += np.random.default_rng(1).normal(size=(len(table) - 2, 2))

    def attempt(floor):
        results, totals = rehearsed(table, tmp_path, floor=floor, **settings)
        asked = rounds(totals)
        entries = np.array([her_entry(t) * (1 + t.owner.model.correlation) for t in asked])
        beta = [*map(coefficients, asked)]
        # The later rounds alone have less noise.
        misses = [miss(table, entries[first:], beta[first:]) for first in range(len(beta) - 2)]
        return results["fit"].coef_table(), min(misses)

    (exact, plain), (guarded, hidden) = attempt(floor=1), attempt(floor=5)
    assert plain < 1e-6
    assert hidden > 1
    assert (abs(guarded["coef"] - exact["coef"]) < 1e-6 * exact["std_err"]).all()
    np.testing.assert_allclose(guarded["std_err"], exact["std_err"], rtol=0.02)


def test_a_gees_sandwich_does_not_hold_the_one_patient_who_crossed_over(tmp_path):
    table = visits().drop(columns="level")
    table.loc[:1, ["female", "smoker"]] = [[1, 0], [0, 1]]  # no row has both, but she does
    table = table.assign(level=np.r_[9, 9, np.random.default_rng(1).normal(size=len(table) - 2)])
    settings = {
        "correlation": "exchangeable",
        "formula": "level ~ female + smoker + cluster(patient)",
    }

    def guess(floor):
        results, totals = rehearsed(table, tmp_path, floor=floor, **settings)
        last = rounds(totals)[-1]
        # Her entry is the product of her two residuals, each over 1 + ρ.
        residual = abs(her_entry(last, "meat")) ** 0.5 * (1 + last.owner.model.correlation)
        return results["fit"].predict(table[:2]).mean() + residual

    assert guess(floor=1) == pytest.approx(9, abs=0.05)
    assert abs(guess(floor=5) - 9) > 5


def test_the_sums_for_propensity_weights_do_not_hold_her_treatment(tmp_path):
    table = people().rename(columns={"event": "treated"})
    settings = {"formula": "level ~ treated", "propensity": "treated ~ female + smoker"}

    def attempt(floor):
        """Whether any matrix has her squared residual, which is in the model of the treatment."""
        results, totals = rehearsed(table, tmp_path, floor=floor, **settings)
        closing = next(total for total in totals if total.step == "regression.closing")
        (weights,) = closing.preparer.additions
        last = [t for t in rounds(totals) if hasattr(t.preparer, "treatment")][-1]
        assert {name for name in closing.sums if "stacked" in name} == {
            "stacked slopes",
            "stacked cross",
        }
        back = np.linalg.inv(weights.root)
        whole = Total("", last.preparer, {}, {"meat": back.T @ weights.meat @ back})
        square = (table.loc[0, "treated"] - expit(coefficients(last).sum())) ** 2
        return results["fit"], np.isclose(her_entry(whole, "meat"), square, rtol=1e-3)

    (exact, plain), (guarded, hidden) = attempt(floor=1), attempt(floor=5)
    assert (plain, hidden) == (True, False)
    found, expected = guarded.coef_table(), exact.coef_table()
    assert (abs(found["coef"] - expected["coef"]) < 1e-6 * expected["std_err"]).all()
    np.testing.assert_allclose(found["std_err"], expected["std_err"], rtol=0.01)
    assert "are approximate" in guarded.summary()
    assert "are approximate" not in exact.summary()
