"""Intervals for the AUC and calibration, and a Cox model's validation, against R's."""

import pytest
from numpy.testing import assert_allclose

from fedspan import FederatedCox, FederatedGLM, Study, report
from tests.fixtures.r_effects import expected, table

pytestmark = pytest.mark.filterwarnings("ignore::fedspan.FedspanWarning")
ROWS, R, LEFT_OUT = table().query("site >= 's08'"), expected(), {"validate": "leave-site-out"}
LOGISTIC = {"family": "binomial", "formula": "sick ~ x + z"}
COX = {"formula": "Surv(exact, status) ~ x + z", "horizon": 20}


def fit(model, rows=ROWS, **roles):
    return model.fit(rows, sites=rows["site"], **roles)


def assert_intervals(found, answers, within):
    for name, answer in answers.items():
        figures = [found[name + end] for end in ("", "_low", "_high")]
        assert_allclose(figures, answer, atol=within, err_msg=name)


def test_the_intervals_equal_procs_and_glms():
    model = fit(FederatedGLM(**LOGISTIC, **LEFT_OUT))
    assert_intervals(model.leave_site_out_, R["validation"], 3e-4)
    assert "({:.3f} to".format(R["validation"]["auc"][1]) in repr(report.page(model._record).lead)


def test_survey_weights_do_not_narrow_the_intervals_and_clusters_get_none():
    settings = LOGISTIC | {"validate": "apparent", "cov_type": "robust"}
    plain = fit(FederatedGLM(**settings)).validation_
    weighted = fit(FederatedGLM(**settings), sample_weight=100 + 0 * ROWS["x"]).validation_
    for name in ("auc_low", "calibration_slope_low", "calibration_intercept_low"):
        assert weighted[name] == pytest.approx(plain[name])
    assert "auc_low" not in fit(FederatedGLM(**settings), cluster=ROWS["id"]).validation_


@pytest.mark.parametrize(("case", "times"), [("tied", "time"), ("late", "start, time")])
def test_a_cox_models_concordance_and_slope_equal_rs(case, times):
    model = fit(FederatedCox(f"Surv({times}, status) ~ x + z", **LEFT_OUT))
    assert_intervals(model.leave_site_out_, R["cox_validation"][case], 2e-4)
    assert model.validation_["concordance"] == pytest.approx(model.concordance_)
    assert model.validation_["calibration_slope"] == pytest.approx(1)
    assert len(model.leave_site_out_["sites"]) == 4


def test_a_cox_models_risks_are_scored_with_weights_for_censoring():
    found = fit(FederatedCox(**COX, validate="apparent")).validation_
    assert {name: found[name] for name in R["horizon"]} == pytest.approx(R["horizon"], abs=2e-4)


def test_leave_site_out_opts_out_of_a_secure_study(tmp_path):
    ROWS.to_csv(path := tmp_path / "rows.csv", index=False)
    apparent = {"model": "FederatedCox", "settings": COX | {"validate": "apparent"}}
    entries = [
        {"name": "apparent"} | apparent,
        {"name": "cox", "model": "FederatedCox", "settings": COX | LEFT_OUT, "secure": False},
        {"name": "glm", "model": "FederatedGLM", "settings": LOGISTIC | LEFT_OUT, "secure": False},
    ]
    results = Study({"data": {"site": "site"}, "analysis": entries}).run(path)
    assert results.failures == {}
    assert results["apparent"].validation_["sites"] == {}
    assert results["apparent"].validation_["auc"] == pytest.approx(R["horizon"]["auc"], abs=0.01)
    direct = fit(FederatedCox(**COX, **LEFT_OUT)).leave_site_out_
    for name in ("concordance_low", "calibration_slope_high", "brier"):
        assert results["cox"].leave_site_out_[name] == pytest.approx(direct[name], rel=1e-4)
    # The histograms of risk are blurred.
    assert_intervals(results["glm"].leave_site_out_, R["validation"], 0.04)
