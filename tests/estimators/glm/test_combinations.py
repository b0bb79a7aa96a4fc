"""Settings work together, or are refused with the reason."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import fedspan
from fedspan import FederatedGLM
from fedspan.core.errors import SettingError
from fedspan.models.glm import solving
from tests.support.glm_cases import trial

pytestmark = pytest.mark.filterwarnings("ignore::fedspan.FedspanWarning")
ROWS = trial()


def fit(family, rows=ROWS, terms="age + arm", given=None, **settings):
    model = FederatedGLM(family, formula=f"{family} ~ {terms}", **settings)
    return model.fit(rows, sites=rows["site"], **(given or {}))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"l1_ratio": 1}, "l1_ratio .* set alpha above 0"),
        ({"impute_cycles": 9}, "also set impute"),
        ({"alpha": 1, "cov_type": "robust"}, "cov_type .* penalty .* has none"),
        ({"alpha": 1, "given": {"cluster": ROWS["patient"]}}, "cluster .* penalty .* has none"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(settings, message):
    with pytest.raises(SettingError, match=message):
        fit("poisson", **settings)


def test_a_run_that_was_saved_with_such_a_setting_opens(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(FederatedGLM, "_check_settings", lambda _: None)
        (model := fit("poisson", l1_ratio=1, impute_cycles=9)).save(tmp_path / "run")
    assert fedspan.load(tmp_path / "run").summary() == model.summary()


@pytest.mark.parametrize("settings", [{"cov_type": "robust"}, {"validate": "leave-site-out"}])
def test_what_a_very_wide_model_cannot_give_is_refused(settings, monkeypatch):
    monkeypatch.setattr(solving, "MAX_DENSE_WIDTH", 2)
    with pytest.raises(SettingError, match="needs the 3 × 3 Hessian"):
        fit("poisson", **settings)


def left_out_error(family, rows, terms, weight, **settings):
    """The RMSE of predictions from a fit to the other sites."""
    errors = []
    for _, own in rows.groupby("site"):
        others = rows.drop(own.index)
        model = fit(family, others, terms, {"sample_weight": weight[others.index]}, **settings)
        errors.append(own[family] - model.predict(own))
    return np.sqrt(np.average(pd.concat(errors).sort_index() ** 2, weights=weight))


def test_a_penalty_keeps_to_the_weights_of_the_sites_that_are_left():
    weight = ROWS["time"] * np.where(ROWS["site"] == "A", 20, 1)
    given, terms = {"sample_weight": weight}, "age + arm"
    model = fit("gaussian", ROWS, terms, given, alpha=0.3, validate="leave-site-out")
    expected = left_out_error("gaussian", ROWS, terms, weight, alpha=0.3)
    assert model.leave_site_out_["rmse"] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("family", ["poisson", "negbin"])
def test_rounding_does_not_decide_a_coefficient_that_only_the_site_left_out_has(family):
    rows = ROWS.assign(local=(ROWS["site"] == "B") * ROWS["time"])
    errors = [
        fit(family, own, "age + local", validate="leave-site-out").leave_site_out_["rmse"]
        for own in (rows, rows.assign(age=np.nextafter(rows["age"], 0)), rows[::-1])
    ]
    assert errors == pytest.approx([errors[0]] * 3, rel=1e-6)


def test_validation_scores_a_site_whose_effect_is_infinite():
    rows = ROWS.assign(binomial=ROWS["binomial"] * (ROWS["site"] != "A"))
    model = fit("binomial", rows, site_effects=True, validate="apparent")
    risks = model.predict(rows, sites=rows["site"])
    assert model.validation_["rows"] == len(rows)
    assert model.validation_["brier"] == pytest.approx(np.mean((rows["binomial"] - risks) ** 2))
    assert model.validation_["auc"] == pytest.approx(
        roc_auc_score(rows["binomial"], risks), abs=2e-3
    )
