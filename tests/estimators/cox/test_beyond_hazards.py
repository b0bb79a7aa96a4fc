"""Fine and Gray's model, effects by period and absolute risks, against R."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fedspan
from fedspan import FederatedCox, report
from fedspan.core.errors import DataError, SettingError
from tests.fixtures.r_survival import HORIZON, PREDICTED, expected, table
from tests.support.solo_engine import SoloEngine

pytestmark = pytest.mark.filterwarnings("ignore::fedspan.FedspanWarning")

ROWS = table()
NEW = ROWS.iloc[PREDICTED]
COMPETING = {"positive": 1, "competing": [2, 3]}
#: By name: the formula, the settings, and whether the rows are weighted.
MODELS = {
    "Fine-Gray": ("Surv(time, cause) ~ x + h", COMPETING | {"horizon": HORIZON}, False),
    "one competes": (
        "Surv(exact, cause) ~ x + h + strata(g) + cluster(id)",
        {"positive": 1, "competing": "3"},
        False,
    ),
    "weighted Fine-Gray": ("Surv(time, cause) ~ x + h", COMPETING, True),
    "periods": ("Surv(time, status) ~ x + h", {"periods": [20, 5], "varying": "h"}, False),
    "late periods": ("Surv(start, time, status) ~ x + z + cluster(id)", {"periods": 10}, True),
    "risks": ("Surv(time, status) ~ x + z + g", {"horizon": HORIZON}, False),
}


def fit(name, rows=ROWS, **more):
    formula, settings, weighted = MODELS[name]
    weight = rows["weight"] if weighted else None
    return FederatedCox(formula, **settings | more).fit(rows, None, weight, sites=rows["site"])


def assert_as_in_r(found, name, rtol=1e-5):
    for column in ("coef", "std_err"):
        assert_allclose(found[column], expected(name)[column][-len(found) :], rtol)


@pytest.mark.parametrize("name", MODELS)
def test_the_estimates_and_errors_are_those_of_r(name, tmp_path):
    model = fit(name)
    assert_as_in_r(model.coef_table(), name)
    model.save(tmp_path / "run")
    assert fedspan.load(tmp_path / "run").summary() == model.summary()
    assert report.summary(model._record)["coefficients"] and report.page(model._record).methods


@pytest.mark.parametrize("name", ["Fine-Gray", "periods"])
def test_sites_that_share_nothing_give_the_same_fit(name):
    assert_as_in_r(fit(name, engine=SoloEngine(), by_site="x").coef_table(), name)


def test_at_one_site_the_estimates_are_those_of_cmprsk():
    found = FederatedCox("Surv(exact, cause) ~ x + h", **COMPETING).fit(ROWS).coef_table()
    assert_allclose(found["coef"], expected("crr")["coef"], 1e-6)
    # Its errors also allow for the censorings' curve being estimated.
    assert_allclose(found["std_err"], expected("crr")["std_err"], 2e-3)


def test_the_curves_take_the_same_statuses_as_competing():
    model = FederatedCox("Surv(time, cause) ~ x", positive=1, competing=3, curves=True).fit(ROWS)
    assert report.summary(model._record)["competing_events"] == ["3"]
    assert "'3' competing" in model.summary() and "'2' taken as censored" in model.summary()


def test_each_period_has_its_own_hazard_ratio():
    model, r = fit("periods"), expected("periods")
    found = model.period_table().loc["h=M"]
    assert list(found.index) == ["up to 5", "5 to 20", "after 20"]
    assert_as_in_r(found, "by period")
    own = model.log_likelihood_, model.concordance_, model.proportional_hazards().iloc[-1, 0]
    assert_allclose(own, [r["log_likelihood"], r["concordance"], r["trend"]], 1e-4)
    assert fedspan.likelihood_ratio_test(fit("periods", periods=None, varying=None), model).df == 2
    with pytest.raises(SettingError, match="change with time"):
        model.predict(NEW)


@pytest.mark.parametrize("name", ["risks", "Fine-Gray"])
def test_a_sites_own_risks_are_those_of_survfit(name):
    found = fit(name).predict_risk(NEW, sites=NEW["site"])
    assert list(found.index) == [(row, time) for row in PREDICTED for time in HORIZON]
    assert_allclose(found["risk"], expected(name)["risk"], 1e-5)
    assert_allclose(found["std_err"], expected(name)["risk_error"], 1e-4)


def test_no_risk_is_given_without_events_or_after_follow_up():
    found = fit("risks", horizon=[20, 500]).baseline_table()["risk"]
    assert found.xs(500, level="time").isna().all() and np.isnan(found["s02", 20])
    assert 0 < found["s11", 20] < 1


def test_a_collinear_column_changes_no_risk():
    rows = ROWS.assign(twice=2 * ROWS["x"])
    model = FederatedCox("Surv(time, status) ~ x + twice + z + g", horizon=HORIZON)
    found = model.fit(rows, sites=rows["site"]).predict_risk(rows.loc[PREDICTED], sites=NEW["site"])
    pd.testing.assert_frame_equal(found, fit("risks").predict_risk(NEW, sites=NEW["site"]))


@pytest.mark.parametrize(
    ("sites", "message"), [(None, "name each row's site"), ("elsewhere", "holds no baseline")]
)
def test_a_risk_needs_a_site_that_took_part(sites, message):
    with pytest.raises(SettingError, match=message):
        fit("risks").predict_risk(NEW, sites=sites)


@pytest.mark.parametrize(
    ("formula", "settings", "message"),
    [
        ("Surv(time, cause) ~ x", {"positive": 1, "competing": 1}, "cannot be a competing status"),
        ("Surv(time, cause) ~ x", {"positive": 1, "competing": 7}, "has '0', '2'.*'3'"),
        ("Surv(time, cause) ~ x", {"competing": 2}, "choose the event"),
        ("Surv(time, cause == 1) ~ x", {"competing": 2}, "the status as it is"),
        ("Surv(start, time, cause) ~ x", COMPETING, "takes no start"),
        ("Surv(time, cause) ~ x", COMPETING | {"impute": 5}, "impute cannot be combined"),
        ("Surv(time, status) ~ x", {"varying": "x"}, "varying needs periods"),
        ("Surv(time, status) ~ x", {"periods": [-1]}, "above 0"),
        ("Surv(time, status) ~ 1", {"periods": 5}, "has no term"),
        ("Surv(time, status) ~ x", {"periods": 500}, "'x:change after 500' cannot be estimated"),
        (
            "Surv(time, status) ~ x + size",
            {"periods": 5},
            "'size:change after 5' cannot be estimated",
        ),
        ("Surv(time, status) ~ x + strata(g)", {"horizon": 5}, "make the strata terms"),
    ],
)
def test_what_cannot_be_fitted_is_refused_with_the_cause(formula, settings, message):
    with pytest.raises((SettingError, DataError), match=message):
        FederatedCox(formula, **settings).fit(ROWS, sites=ROWS["site"])
