import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import sklearn
import statsmodels.formula.api as smf
from sklearn.base import is_classifier, is_regressor
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import d2_log_loss_score
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, cross_validate
from sklearn.utils.estimator_checks import check_estimator

import fedspan
from fedspan import FederatedGLM, FedspanWarning
from fedspan.core.errors import DataError, SettingError
from fedspan.models.glm import fedsplit
from tests.support.glm_cases import generated
from tests.support.recording_engine import Recording


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_checks(family):
    outcomes = check_estimator(FederatedGLM(family), on_fail=None)
    assert [o["check_name"] for o in outcomes if o["status"] == "failed"] == []


def test_a_search_routes_sites_to_fit_and_score():
    case = generated("poisson", (60, 60, 90))
    search = GridSearchCV(FederatedGLM("poisson", site_effects=True), {"alpha": [0, 100]}, cv=2)
    with sklearn.config_context(enable_metadata_routing=True):
        assert search.fit(case.X, case.y, sites=case.sites).best_params_ == {"alpha": 0}


def test_the_reference_level_can_be_chosen():
    case = generated("gaussian")
    case.X["stage"] = np.arange(len(case.y)) % 3 + 1
    first = case.fit(categorical=["stage"]).coef_table()["coef"]
    model = case.fit(reference={"Stage": 3})
    assert model.coef_names_[-2:] == ["stage=1", "stage=2"]
    expected = np.array([0, first["stage=2"]]) - first["stage=3"]
    np.testing.assert_allclose(model.coef_[-2:], expected)
    assert "Reference levels: stage=3." in model.summary()
    with pytest.raises(SettingError, match="no level '4'"):
        case.fit(reference={"stage": 4})


@pytest.mark.parametrize("classes", [("no", "yes"), (False, True), (1, 2), (-1, 1)], ids=str)
def test_any_two_labels_are_a_binomial_outcome(classes):
    case = generated("binomial")
    coded, labels = case.fit(), np.array(classes)[case.y]
    model = FederatedGLM("binomial", positive=classes[1]).fit(case.X, labels, sites=case.sites)
    np.testing.assert_array_equal(model.coef_, coded.coef_)
    assert model.classes_.tolist() == list(classes)
    probabilities = model.predict_proba(case.X)
    assert model.score(case.X, labels) == pytest.approx(d2_log_loss_score(case.y, probabilities))


def test_auto_picks_by_width_and_the_summary_says_which():
    assert tuple(map(fedsplit.cheaper_solver, (50, 1500))) == ("newton", "fedsplit")
    assert "Solver: federated Newton;" in generated("gamma").fit().summary()


def test_the_whitener_is_sent_once_unless_the_sites_copies_would_not_fit(monkeypatch):
    case = generated("poisson")
    kept = case.fit(solver="fedsplit")
    monkeypatch.setattr(fedsplit, "MAX_KEPT_BYTES", 0)
    resent = case.fit(solver="fedsplit")
    assert kept.n_exchanges_ == resent.n_exchanges_ + 1
    np.testing.assert_array_equal(kept.coef_, resent.coef_)


def test_site_effects_need_sites_and_warn_of_an_unknown_one():
    case = generated("gaussian")
    model = case.fit(site_effects=True)
    with pytest.raises(SettingError, match="which site"):
        model.predict(case.X)
    with pytest.warns(FedspanWarning, match="no effect for 'elsewhere'"):
        predicted = model.predict(case.X, sites="elsewhere")
    np.testing.assert_allclose(predicted, model.intercept_ + case.X @ model.coef_)
    assert predicted.mean() == pytest.approx(case.y.mean())


def test_a_saved_model_is_the_fitted_one(tmp_path):
    case = generated("poisson", (20, 30), extras=["exposure"])
    model = case.fit(site_effects=True, cov_type="robust")
    model.save(tmp_path / "run")
    loaded = fedspan.load(tmp_path / "run")
    assert loaded.summary() == model.summary()
    pd.testing.assert_frame_equal(loaded.site_table(), model.site_table())
    predictions = (m.predict(case.X, sites=case.sites, **case.extras) for m in (loaded, model))
    np.testing.assert_array_equal(*predictions)


@pytest.mark.parametrize(("solver", "stop"), [("newton", 6), ("fedsplit", 12)])
def test_an_interrupted_fit_resumes_to_the_same_bits(tmp_path, monkeypatch, solver, stop):
    monkeypatch.setenv("FEDSPAN_CHECKPOINT_SECONDS", "0")
    case, settings = generated("gamma"), {"solver": solver, "site_effects": True}
    with pytest.raises(KeyboardInterrupt):
        case.fit(**settings, checkpoint=tmp_path, engine=Recording(stop))
    resumed = case.fit(**settings, checkpoint=tmp_path, engine=(engine := Recording()))
    whole = case.fit(**settings)
    assert (engine.seen[0], resumed.history_) == (stop, whole.history_)
    pd.testing.assert_frame_equal(resumed.site_table(), whole.site_table(), check_exact=True)


def test_what_a_site_imports_is_light():
    code = (
        "import sys, fedspan.models.glm.model, fedspan.regression.sums;"
        "assert not {'sklearn', 'scipy.special', 'scipy.linalg', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("levels", [["unused", "low", "mid", "high"], [9, 3, 1, 2]])
def test_a_categoricals_first_level_is_the_reference_as_in_statsmodels(levels, tmp_path):
    case = generated("gaussian")
    dose = pd.Categorical.from_codes(1 + np.arange(len(case.y)) % 3, levels)
    X = pd.DataFrame({"dose": dose})
    model = FederatedGLM().fit(X, case.y, sites=case.sites)
    pooled = smf.ols("y ~ dose", X.assign(dose=dose.remove_unused_categories(), y=case.y)).fit()
    ours = model.coef_table()["coef"][["intercept", *(f"dose={level}" for level in levels[2:])]]
    np.testing.assert_allclose(ours, pooled.params)
    model.save(tmp_path / "run")
    np.testing.assert_allclose(fedspan.load(tmp_path / "run").predict(X), pooled.fittedvalues)
    chosen = FederatedGLM(reference={"dose": levels[2]}).fit(X, case.y)
    assert f"Reference levels: dose={levels[2]}." in chosen.summary()


def test_polars_orders_the_levels_of_an_enum_only():
    pl = pytest.importorskip("polars")
    X = pl.DataFrame(
        {"enum": ["b", "a"] * 6, "seen": ["b", "b", "a"] * 4},
        {"enum": pl.Enum(["b", "a"]), "seen": pl.Categorical},
    )
    assert FederatedGLM().fit(X, np.arange(12.0)).coef_names_ == ["enum=a", "seen=b"]


@pytest.mark.parametrize("first", ["007", "1.0", "1e3", " a ", "A", "true", "2020-01-01", "a=b"])
def test_predictions_use_the_reference_however_it_is_spelled(first):
    X, y = pd.DataFrame({"g": [first, "y1", "z1"] * 4}), np.tile([1.0, 2.0, 4.0], 4)
    np.testing.assert_allclose(FederatedGLM(categorical=["g"]).fit(X, y).predict(X), y)


def test_a_column_of_ones_called_intercept_does_not_hide_the_intercept():
    case = generated("gaussian")
    with pytest.warns(FedspanWarning, match="'intercept' is constant"):
        table = FederatedGLM().fit(case.X.assign(intercept=1), case.y).coef_table()
    pd.testing.assert_frame_equal(table.dropna(), FederatedGLM().fit(case.X, case.y).coef_table())


def test_one_exposure_can_stand_for_all_rows():
    case = generated("poisson")
    model = FederatedGLM("poisson").fit(case.X, case.y, exposure=10)
    plain = FederatedGLM("poisson").fit(case.X, case.y)
    np.testing.assert_allclose(model.predict(case.X, exposure=1000), 100 * plain.predict(case.X))


@pytest.mark.parametrize("kind", [set, pd.Index, np.array])
def test_categorical_may_be_any_collection_of_names(kind):
    X = pd.DataFrame({"a": np.arange(12) % 2, "b": np.arange(12) % 3})
    model = FederatedGLM(categorical=kind(["a", "b"])).fit(X, np.arange(12.0))
    assert model.coef_names_ == ["a=1", "b=1", "b=2"]


def test_inputs_of_the_wrong_form_are_named():
    X, y = np.arange(8.0)[:, None], np.arange(8) % 2
    for settings in ({"categorical": [0]}, {"reference": {0: 1}}):
        with pytest.raises(SettingError, match="called x0, x1"):
            FederatedGLM(**settings).fit(X, y)
    with pytest.raises(DataError, match="trials as sample_weight"):
        FederatedGLM("binomial").fit(X, np.c_[y, 3 - y])
    with pytest.raises(DataError, match="sample_weight has 2 rows"):
        FederatedGLM().fit(X, y).score(X, y, [1, 2])


@pytest.mark.parametrize(
    ("classes", "positive"), [((0, 1), None), (("no", "yes"), None), (("well", "ill"), "ill")]
)
def test_named_scorers_are_those_of_a_logistic_regression(classes, positive):
    case, scoring = generated("binomial"), ["roc_auc", "neg_log_loss"]
    labels, model = np.array(classes)[case.y], FederatedGLM("binomial", positive=positive)
    assert is_classifier(model) and not is_regressor(model) and is_regressor(FederatedGLM())
    ours, theirs = (
        cross_validate(each, case.X, labels, scoring=scoring, cv=2, error_score="raise")
        for each in (model, LogisticRegression(C=np.inf, tol=1e-10))
    )
    for name in scoring:
        assert ours[f"test_{name}"] == pytest.approx(theirs[f"test_{name}"], rel=1e-5)
    assert model.fit(case.X, labels).predict(case.X).mean() == pytest.approx(case.y.mean())


def test_a_threshold_gives_the_labels_that_accuracy_needs():
    case = generated("binomial")
    ours, theirs = (
        cross_validate(each, case.X, case.y, scoring="accuracy", cv=2)["test_score"]
        for each in (FixedThresholdClassifier(FederatedGLM("binomial")), LogisticRegression(C=1e9))
    )
    assert ours == pytest.approx(theirs)


def test_no_stays_before_yes_with_a_warning_where_it_sorts_later():
    case = generated("binomial")
    model = FederatedGLM("binomial").fit(case.X, np.array(["nein", "ja"])[case.y])
    with pytest.warns(FedspanWarning, match="fit with positive='ja'"):
        assert model.predict_proba(case.X)[:, 1] == pytest.approx(model.predict(case.X))
