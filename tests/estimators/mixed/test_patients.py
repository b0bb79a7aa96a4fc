"""Patients' random intercepts against lme4, and the GEE against geepack."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fedspan
from fedspan import FederatedGLM, FederatedMixed, Sites, report
from fedspan.core.errors import DataError, SettingError
from fedspan.regression.patients import _runs
from tests.fixtures.r_repeated import GEE, MIXED, expected, table
from tests.support.solo_engine import SoloEngine

pytestmark = pytest.mark.filterwarnings("ignore::fedspan.FedspanWarning")

#: A patient's rows need not stand together.
ROWS = table().sample(frac=1, random_state=0)


def estimator(name, **more):
    if name in GEE:
        y, settings = GEE[name][:2]
        own = {"formula": f"{y} ~ x + arm + cluster(id)", "correlation": "exchangeable"}
        return FederatedGLM(**own | settings | more)
    y, groups, settings = MIXED[name][:3]
    return FederatedMixed(f"{y} ~ x + arm + (1 | {groups})", **settings | more)


def fit(name, rows=ROWS, **more):
    weight = rows["weight"] if (GEE | MIXED)[name][-2] else None
    return estimator(name, **more).fit(rows, None, weight, sites=rows["site"])


def check(model, name, tolerance, folder):
    assert model.converged_
    for column in ("coef", "std_err"):
        assert_allclose(model.coef_table()[column], expected(name)[column], tolerance, 1e-7)
    model.save(folder / "run")
    assert fedspan.load(folder / "run").summary() == model.summary()
    assert report.summary(model._record)["coefficients"] and report.page(model._record).methods


@pytest.mark.parametrize("name", MIXED)
def test_a_mixed_model_is_that_of_lme4(name, tmp_path):
    model, r = fit(name), expected(name)
    check(model, name, 1e-4, tmp_path)
    assert_allclose(model.variance_table()["sd"], r["sd"], 1e-4, 1e-6)
    assert_allclose(model.site_table()["coef"], r["sites"] or [], 1e-4, 1e-6)
    found = report.summary(model._record)
    likelihood = found["log_likelihood"] or found["restricted_log_likelihood"]
    assert likelihood == pytest.approx(r["log_likelihood"], abs=1e-5)


@pytest.mark.parametrize("name", GEE)
def test_a_gee_is_that_of_geepack(name, tmp_path):
    check(model := fit(name), name, 1e-6, tmp_path)
    assert model.correlation_ == pytest.approx(expected(name)["correlation"], 1e-6)
    assert np.isnan(model.aic_) and model._fitted.statistic == "z"


@pytest.mark.parametrize("name", ["linear", "linear, nested", "binomial"])
def test_sites_that_share_nothing_give_the_same_fit(name):
    found = fit(name, engine=SoloEngine(), validate="leave-site-out").coef_table()
    pd.testing.assert_frame_equal(found, fit(name).coef_table(), rtol=1e-5)


@pytest.mark.parametrize("name", ["linear", "linear, nested", "gaussian"])
def test_a_row_without_weight_is_as_good_as_absent(name):
    used = (ROWS["x"] < 1) & (ROWS["id"] != 3)
    found = estimator(name).fit(ROWS, None, 1.0 * used, sites=ROWS["site"]).coef_table()
    pd.testing.assert_frame_equal(found, fit(name, ROWS[used]).coef_table(), rtol=1e-5)


def test_a_balanced_design_has_the_degrees_of_freedom_of_its_analysis_of_variance():
    rng, index = np.random.default_rng(0), np.arange(120)
    rows = pd.DataFrame({"site": index // 24, "id": index // 4, "visit": index % 4})
    rows = rows.assign(arm=rows["id"] % 2, y=3 * rows["site"] + rng.normal(size=120))
    rows["y"] += rng.normal(size=30)[rows["id"]]
    model = FederatedMixed("y ~ visit + arm + (1 | site/id)").fit(rows)
    assert_allclose(model._fitted.freedom[1:], [120 - 30 - 1, 30 - 5 - 1], 1e-4)


@pytest.mark.parametrize("name", ["linear", "linear, nested"])
def test_where_each_file_is_a_site_the_groups_are_patients(name, tmp_path):
    for site, own in ROWS.groupby("site"):
        own.drop(columns="site").to_csv(tmp_path / f"{site}.csv", index=False)
    model = estimator(name).fit(Sites(sorted(tmp_path.iterdir())))
    assert_allclose(model.coef_table()["std_err"], expected(name)["std_err"], 1e-4)
    assert "240 patients" in model.summary()


def test_a_prediction_has_the_sites_effect_and_a_typical_patients():
    new = ROWS.iloc[:5]
    plain, nested = fit("linear"), fit("linear, nested")
    fixed = np.c_[np.ones(5), new["x"], new["arm"] == "B"]
    assert_allclose(plain.predict(new, sites=new["site"]), fixed @ plain.coef_table()["coef"])
    effects = nested.site_table()["coef"].droplevel("term")[new["site"]]
    assert_allclose(nested.predict(new), fixed @ nested.coef_table()["coef"] + effects)


def test_a_gee_gives_standardised_risks():
    model = fit("binomial", effect="arm")
    risks = [model.predict(ROWS.assign(arm=arm)).mean() for arm in "AB"]
    assert_allclose(model.effect_table()["estimate"][:2], risks)


def test_a_propensity_weighted_gee_is_the_gee_with_those_weights():
    chance = FederatedGLM("binomial", formula="arm ~ weight").fit(ROWS).predict(ROWS)
    weight = 1 / np.where(ROWS["arm"] == "B", chance, 1 - chance)
    given = estimator("binomial").fit(ROWS, None, weight, sites=ROWS["site"]).coef_table()
    found = fit("binomial", propensity="arm ~ weight").coef_table()
    assert_allclose(found["coef"], given["coef"], 1e-5)
    assert_allclose(found["std_err"], given["std_err"], 0.05)


def test_rare_numbers_of_rows_join_their_neighbours():
    def runs(*cells):
        """Given the patients with 1, 2, 4, 5 and 9 rows in each cell."""
        table = np.c_[np.sum(cells, axis=0), np.transpose(cells)]
        return list(_runs(dict(zip([1, 2, 4, 5, 9], table, strict=True)), 5).values())

    assert runs([2, 4, 30, 6, 1]) == [2, 2, 4, 5, 5]
    assert runs([9, 9, 30, 9, 9], [0, 1, 6, 0, 0]) == [1, 4, 4, 5, 9]
    assert runs([9, 9, 30, 9, 9], [0, 0, 3, 0, 0]) == [1, 2, 4, 5, 9]
    assert runs([9, 9, 30, 9, 9], [6, 0, 0, 0, 1]) == [4] * 5


_GEE = {"formula": "y ~ x + cluster(id)", "correlation": "exchangeable"}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (FederatedMixed("y ~ x + (1 + x | id)"), "random intercepts only"),
        (FederatedMixed("y ~ x + (1 | site/id)", random="x"), "random intercepts only"),
        (FederatedMixed("y ~ x + (1 | arm/id)"), "outer groups must be the sites"),
        (FederatedMixed("y ~ x + (1 | site) + (1 | id)"), r"\(1 \| site/patient\)"),
        (FederatedMixed("y ~ x + (1 | site/arm/id)"), "where a column's name belongs"),
        (FederatedMixed("y ~ x + (1 | id)", impute=5), "impute cannot be combined"),
        (FederatedMixed("sick ~ arm + (1 | id)", "binomial", effect="arm"), "averages over"),
        (FederatedMixed("y ~ arm + (1 | row)"), "no patient has more than one row"),
        (FederatedGLM(**_GEE | {"formula": "y ~ x"}), "name their column"),
        (FederatedGLM(**_GEE | {"formula": "flat ~ arm + cluster(id)"}), "too extreme"),
        (FederatedGLM("negbin", **_GEE), "takes the families"),
        (FederatedGLM(**_GEE, alpha=0.1), "cannot be combined with alpha"),
        (FederatedGLM(**_GEE, site_effects=True), "cannot be combined with site_effects"),
    ],
)
def test_what_cannot_be_fitted_is_refused_with_the_cause(model, message):
    flat = ROWS.groupby(["site", "id"])["x"].transform("size") ** 3 * (ROWS["weight"] - 1.25)
    with pytest.raises((SettingError, DataError), match=message):
        model.fit(ROWS.assign(row=ROWS.index, flat=flat), sites=ROWS["site"])
