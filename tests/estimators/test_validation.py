import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import logit
from sklearn.metrics import brier_score_loss, log_loss, roc_auc_score, root_mean_squared_error

import fedspan
from fedspan import FederatedGLM, PersonalizedClassifier, PersonalizedRegressor, report
from fedspan.core.errors import SettingError
from fedspan.report.html import write_html
from tests.support.personal_cases import low_rank_case


def expected(y, risks):
    slope = sm.Logit(y, sm.add_constant(logit(risks))).fit(disp=False).params[1]
    measures = {"auc": roc_auc_score(y, risks), "brier": brier_score_loss(y, risks)}
    measures |= {"log_loss": log_loss(y, risks), "calibration_slope": slope}
    return measures | {"rows": len(y), "observed": y.mean(), "predicted": risks.mean()}


def assert_measures(result, y, risks, sites):
    wanted = expected(y, risks)
    assert {name: result[name] for name in wanted} == pytest.approx(wanted, abs=5e-4)
    assert sum(point["rows"] * point["observed"] for point in result["curve"]) == pytest.approx(
        y.sum()
    )
    for site, own in result["sites"].items():
        rows = sites == int(site)
        assert own == pytest.approx(expected(y[rows], risks[rows]), abs=1e-4)
    assert len(result["sites"]) == len(set(sites))


def test_a_glm_is_validated_as_by_pooled_refits(tmp_path):
    case = low_rank_case(sites=4, rows=150, features=2, noise=1, classes=2)
    X, y, sites = case.X.round(), case.y, case.sites
    model = FederatedGLM("binomial", validate="leave-site-out").fit(X, y, sites=sites)
    assert_measures(model.validation_, y, model.predict_proba(X)[:, 1], sites)
    design, risks = sm.add_constant(X), np.empty(len(y))
    for out in sites == np.arange(4)[:, None]:
        risks[out] = sm.Logit(y[~out], design[~out]).fit(disp=False).predict(design[out])
    assert_measures(model.leave_site_out_, y, risks, sites)
    assert model.n_exchanges_ <= FederatedGLM("binomial").fit(X, y, sites=sites).n_exchanges_ + 7
    write_html(report.page(model._record), tmp_path / "report.html")


@pytest.mark.parametrize("family", ["gaussian", "negbin"])
def test_a_level_of_one_site_alone_does_not_spoil_its_refit(family):
    rng = np.random.default_rng(0)
    sites, x = np.arange(300) % 3, rng.normal(size=300)
    X = pd.DataFrame({"x": x, "ward": np.where((sites == 0) & (x > 0), "b", "a")})
    y = rng.negative_binomial(3, 3 / (3 + np.exp(1 + 0.3 * x)))
    model = FederatedGLM(family, validate="leave-site-out").fit(X, y, sites=sites)
    assert 1 < model.leave_site_out_["rmse"] / model.validation_["rmse"] < 1.1


def test_a_classifier_is_validated_on_its_test_rows():
    train, test = low_rank_case(sites=4, rows=200, noise=1, classes=2).halves()
    model = PersonalizedClassifier(baselines=True, nonlinear=False).fit(
        train.X, train.y, train.sites
    )
    model.compare(test.X, test.y, test.sites)
    risks = model.predict_proba(test.X, test.sites)[:, 1]
    assert_measures(model.validation_, test.y, risks, test.sites)


@pytest.mark.filterwarnings("ignore:rows from sites with no head")
def test_sites_left_out_are_scored_by_refits_that_share_exchanges():
    case = low_rank_case(sites=12, rows=np.arange(20, 32), features=3)
    plain = PersonalizedRegressor(nonlinear=False).fit(case.X, case.y, case.sites)
    model = PersonalizedRegressor(validate="leave-site-out", nonlinear=False).fit(
        case.X, case.y, case.sites
    )
    out, own = np.isin(case.sites, [0, 10]), case.sites == 10
    refit = PersonalizedRegressor(nonlinear=False).fit(case.X[~out], case.y[~out], case.sites[~out])
    error = root_mean_squared_error(case.y[own], refit.predict(case.X[own], "new"))
    assert model.leave_site_out_["sites"]["10"]["rmse"] == pytest.approx(error, rel=0.005)
    assert model.leave_site_out_["folds"] == 10
    assert model.n_exchanges_ < 3 * plain.n_exchanges_
    assert model.site_coefficients().equals(plain.site_coefficients())


def test_a_secure_plan_cannot_leave_sites_out():
    plan = {"model": "FederatedGLM", "data": {"target": "y"}, "secure": True}
    with pytest.raises(SettingError, match="cannot run with secure sums"):
        fedspan.Study(plan | {"settings": {"validate": "leave-site-out"}})


@pytest.mark.filterwarnings("ignore::fedspan.core.errors.FedspanWarning")
@pytest.mark.parametrize("model", ["FederatedGLM", "PersonalizedRegressor"])
def test_a_study_leaves_sites_out(model, tmp_path):
    case = low_rank_case(sites=3, rows=40, features=2)
    case.table().to_csv(tmp_path / "rows.csv", index=False)
    settings = {"validate": "leave-site-out"}
    if model == "PersonalizedRegressor":
        settings["nonlinear"] = False  # under floors, the nonlinear one has noise
    plan = {"model": model, "settings": settings, "data": {"site": "site", "target": "y"}}
    studied = fedspan.Study(plan | {"secure": False}).run(tmp_path / "rows.csv")["main"]
    local = getattr(fedspan, model)(**settings).fit(case.X, case.y, sites=case.sites)
    assert studied.leave_site_out_["rmse"] == pytest.approx(local.leave_site_out_["rmse"])
