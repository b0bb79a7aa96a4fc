"""The log-rank test, medians, restricted means and the common baseline, against R."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fedspan
from fedspan import FederatedCox, report
from fedspan.core.errors import SettingError
from tests.fixtures.r_survival import HORIZON, PREDICTED, expected, table
from tests.support.solo_engine import SoloEngine

pytestmark = pytest.mark.filterwarnings("ignore::fedspan.FedspanWarning")

ROWS = table()
COMMON = "Surv(exact, status) ~ x + g + size"


def fit(formula, weight=None, rows=ROWS, **settings):
    return FederatedCox(formula, **settings).fit(rows, None, weight, sites=rows["site"])


@pytest.mark.parametrize(
    ("name", "formula", "weight"),
    [
        ("log-rank", "Surv(time, status) ~ 1", None),
        ("log-rank in strata", "Surv(time, status) ~ x + strata(h)", None),
        ("robust log-rank", "Surv(start, time, status) ~ cluster(id)", ROWS["weight"]),
    ],
)
def test_the_log_rank_test_is_that_of_r(name, formula, weight):
    model = fit(formula, weight, curves="g")
    found = model.log_rank_test()
    assert (found["statistic"], found["df"]) == (pytest.approx(expected(name)), 2)
    assert "og-rank test of 'g'" in model.summary()


def test_groups_that_never_meet_within_a_site_have_no_test():
    model = fit("Surv(time, status) ~ x", rows=ROWS.assign(big=ROWS["size"] > 0), curves="big")
    with pytest.raises(SettingError, match="groups that meet"):
        model.log_rank_test()


def test_medians_and_restricted_means_are_those_of_survfit():
    model = fit("Surv(time, status) ~ 1", curves="g", times=[10, 30, 500])
    assert_allclose(model.median_table(), np.array(expected("medians"), float))
    means, r = model.restricted_means(), np.array(expected("means"))
    assert_allclose(means[["mean", "std_err"]], r)
    assert_allclose(means["difference"], [np.nan, *(r[1:, 0] - r[0, 0])])
    assert_allclose(np.diff(means.iloc[1, -3:-1]), 2 * 1.959964 * np.hypot(*r[:2, 1]), 1e-6)
    assert model.restricted_means(500)["mean"].isna().all()
    found = report.summary(model._record)
    assert found["restricted_means"][0]["time"] == 30 and found["log_rank"]["df"] == 2
    assert any(each.heading.startswith("Median") for each in report.page(model._record).sections)


def test_a_curve_that_rests_at_a_half_or_never_reaches_it():
    rows = pd.DataFrame({"t": [1, 2, 4, 8] * 2, "d": [1] * 5 + [0] * 3, "g": list("aaaabbbb")})
    model = FederatedCox("Surv(t, d) ~ 1", curves="g").fit(rows)
    assert_allclose(model.median_table()["median"], [3, np.nan])
    assert_allclose(model.restricted_means(8)["mean"], [15 / 4, 1 + 7 * 3 / 4])


def test_competing_events_leave_no_median():
    model = fit("Surv(time, cause) ~ 1", positive=1, curves="g")
    assert "cause-specific hazards" in model.summary()
    with pytest.raises(SettingError, match="competing events"):
        model.median_table()


@pytest.mark.parametrize(
    ("name", "formula", "weight"),
    [
        ("common", COMMON, None),
        ("common, late", "Surv(start, exact, status) ~ x + size + cluster(id)", ROWS["weight"]),
    ],
)
def test_a_common_baseline_is_near_an_unstratified_coxph(name, formula, weight, tmp_path):
    model, r = fit(formula, weight, baseline="common", horizon=HORIZON), expected(name)
    found = model.coef_table()
    assert_allclose((found["coef"] - r["coef"]) / r["std_err"], 0, atol=0.1)
    assert_allclose(found["std_err"], r["std_err"], 0.02)
    model.save(tmp_path / "run")
    assert fedspan.load(tmp_path / "run").summary() == model.summary()
    assert "piecewise exponential" in report.page(model._record).methods


def test_a_common_baseline_gives_the_risks_of_any_site():
    found = fit(COMMON, baseline="common", horizon=[*HORIZON, 500]).predict_risk(
        ROWS.loc[PREDICTED]
    )
    assert found.xs(500, level="time").isna().all(axis=None)
    assert_allclose(found.dropna()["risk"], expected("common")["risk"], atol=0.005)
    assert_allclose(found.dropna()["std_err"], expected("common")["risk_error"], 0.05)


@pytest.mark.parametrize("weight", [1e-4, 1e4])
def test_a_common_baseline_takes_weights_and_offsets_of_any_size(weight):
    own = {"baseline": "common", "horizon": 20, "cov_type": "robust"}
    plain = fit(COMMON, **own)
    model = fit(f"{COMMON} + offset(8 + 0 * z)", np.full(len(ROWS), weight), **own)
    assert model.converged_
    pd.testing.assert_frame_equal(model.coef_table(), plain.coef_table(), rtol=1e-5)
    pd.testing.assert_frame_equal(model.predict_risk(ROWS), plain.predict_risk(ROWS), rtol=1e-5)


@pytest.mark.parametrize("baseline", ["site", "common"])
def test_without_terms_the_risk_is_near_the_curves(baseline):
    model = FederatedCox("Surv(exact, status) ~ 1", baseline=baseline, horizon=20).fit(ROWS)
    curve = fit("Surv(exact, status) ~ 1", curves=True, times=[20]).survival_table().iloc[-1]
    found = model.baseline_table().iloc[0]
    assert found["risk"] == pytest.approx(1 - curve["survival"], abs=0.005)
    assert found["std_err"] == pytest.approx(curve["std_err"], 0.03)


def test_a_common_baseline_is_the_same_however_the_rows_are_divided():
    own = {"baseline": "common", "by_site": "x", "engine": SoloEngine()}
    whole = FederatedCox(COMMON, baseline="common").fit(ROWS).coef_table()
    pd.testing.assert_frame_equal(fit(COMMON, **own).coef_table(), whole, rtol=1e-6)


@pytest.mark.parametrize(
    ("terms", "settings", "message"),
    [
        ("x + strata(g)", {}, "make the strata terms"),
        ("x", {"periods": 5}, "baseline cannot be combined with periods"),
        ("x", {"curves": True}, "analysis of their own"),
    ],
)
def test_what_a_common_baseline_cannot_have_is_refused(terms, settings, message):
    with pytest.raises(SettingError, match=message):
        fit(f"Surv(time, status) ~ {terms}", baseline="common", **settings)
