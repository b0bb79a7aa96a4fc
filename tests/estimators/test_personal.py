import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import log_loss, root_mean_squared_error

import fedspan
from fedspan import FedspanWarning, PersonalizedClassifier, PersonalizedRegressor
from fedspan.algorithms.personal import principal_angle_distance
from fedspan.core.errors import DataError, RunFolderError, SettingError
from tests.support.personal_cases import low_rank_case
from tests.support.solo_engine import SoloEngine

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def fit(case, **settings):
    kind = PersonalizedRegressor if case.y.dtype.kind == "f" else PersonalizedClassifier
    return kind(nonlinear=False, **settings).fit(case.X, case.y, sites=case.sites)


def outputs(model, case):
    return getattr(model, "predict_proba", model.predict)(case.X, sites=case.sites)


@pytest.mark.parametrize(("rank", "noise"), [(1, 1.0), (2, 0.3), (3, 0.01), (2, 0.0)])
def test_it_finds_the_rank_and_the_representation(rank, noise):
    train, test = low_rank_case(100, 40, features=12, rank=rank, noise=noise).halves()
    model = fit(train)
    assert model.rank_ == rank
    assert model.n_exchanges_ <= 100
    directions = model.components_[:, 1:] / train.X.std(axis=0)
    assert principal_angle_distance(train.basis, directions.T) < 0.2 * noise + 1e-3
    assert root_mean_squared_error(test.y, outputs(model, test)) < 1.15 * noise + 1e-3


def test_alike_sites_get_no_direction():
    assert fit(low_rank_case(rank=0, noise=1)).rank_ == 0


def test_it_agrees_with_a_mixed_model_when_only_intercepts_differ():
    case = low_rank_case(sites=60, rows=12, rank=0, noise=1, mean=3)
    case.y += np.random.default_rng(1).normal(size=60)[case.sites]
    mixed = sm.MixedLM(case.y, sm.add_constant(case.X), case.sites).fit(reml=False)
    model = fit(case)
    np.testing.assert_allclose(model.coef_, mixed.fe_params[1:], atol=0.01)
    assert root_mean_squared_error(mixed.fittedvalues, outputs(model, case)) < 0.06


@pytest.mark.parametrize("classes", [2, 3])
def test_the_classifier_beats_pooled_logistic_regression_on_unlike_sites(classes):
    train, test = low_rank_case(rows=80, classes=classes).halves()
    pooled = LogisticRegression().fit(train.X, train.y).predict_proba(test.X)
    assert log_loss(test.y, outputs(fit(train), test)) < 0.7 * log_loss(test.y, pooled)


@pytest.mark.parametrize("rows, features, correlation", [(60, 300, 0), (900, 560, 0.95)])
@pytest.mark.filterwarnings("ignore:.* far outside")
def test_wide_tables_converge_and_do_as_well_as_tuned_ridge(rows, features, correlation):
    rng = np.random.default_rng(0)
    X, sites = rng.normal(size=(rows + 600, features)), np.arange(rows + 600) % 6
    for j in range(1, features):
        X[:, j] = correlation * X[:, j - 1] + np.sqrt(1 - correlation**2) * X[:, j]
    signal = X @ rng.normal(size=features)
    y = 4 * signal / signal.std() + rng.normal(size=6)[sites] + rng.normal(size=len(X))
    model = PersonalizedRegressor(nonlinear=False).fit(X[:rows], y[:rows], sites[:rows])
    pooled = np.hstack([X, 5 * np.eye(6)[sites]])
    ridge = RidgeCV(np.geomspace(0.01, 1e5, 30)).fit(pooled[:rows], y[:rows])
    lower, upper = model.predict_interval(X[rows:], sites[rows:]).T
    error = root_mean_squared_error(y[rows:], (lower + upper) / 2)
    assert error < 1.1 * root_mean_squared_error(y[rows:], ridge.predict(pooled[rows:]))
    assert model.converged_ and model.n_exchanges_ < 60
    assert ((lower < y[rows:]) & (y[rows:] < upper)).mean() > 0.75


def test_a_very_wide_table_sends_no_square_matrix(monkeypatch):
    monkeypatch.setattr("fedspan.models.personal.shrunk.steps.MAX_DENSE_FEATURES", 512)
    train, test = low_rank_case(100, 80, features=520, noise=0.3, mean=0.3).halves()
    model = fit(train)
    shapes = [s for step in model.traffic_["steps"].values() for s in step["sent"].values()]
    assert max(np.prod(s) for s in shapes if isinstance(s, list)) < 20 * 521
    assert root_mean_squared_error(test.y, outputs(model, test)) < 0.4


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_tiny_sites_train_and_cohorts_of_one_give_the_same_result(classes):
    case = low_rank_case(sites=6, rows=np.array([1, 1, 2, 9, 30, 30]), features=3, classes=classes)
    case.y[case.sites == 3] = case.y[0]
    settings = {"rank": [0, 2], "holdout": 0.3, "max_rounds": 14}
    with warnings.catch_warnings(action="ignore"):
        batch, solo = (fit(case, **settings, engine=e) for e in ("local", SoloEngine()))
    np.testing.assert_allclose(outputs(solo, case), outputs(batch, case), atol=1e-9)
    assert solo.comparison_["error"] == pytest.approx(batch.comparison_["error"], abs=1e-9)
    assert solo.n_exchanges_ == batch.n_exchanges_


def test_messages_hold_only_the_declared_names_and_shapes():
    d, k = 4, 2
    sums = {"totals": (4,), "pulls": (d, 1)}
    gram = {"gram": (d, d), "shares": (1,)}
    declared = {
        "count_cells": {},
        "measure_spread": {"deviations": (d,), "squares": (d,)},
        "survey": gram | {"rows": (), "targets": (1,)},
        "close_pilot": gram | {"scatter": (d, d), "misfit": ()},
        "fit_heads": {
            f"rank {rank}/{name}": shape
            for rank in (0, k)
            for name, shape in (
                sums | dict.fromkeys(["pull_heads", "spread"], (d, rank + 1))
            ).items()
        },
        "measure": {"below": (d - 1, 18), "above": (d - 1, 18), "errors": (481,)},
        "keep_heads": {"misfit": (), "offsets": (d, 1)},
    }
    engine = SoloEngine()
    fit(low_rank_case(sites=3, rows=np.array([7, 11, 13]), features=3), rank=k, engine=engine)
    assert {step for _, step, _ in engine.log} == set(declared)
    for _, step, answer in engine.log:
        assert {name: a.shape for name, a in answer.total.items()}.items() <= declared[step].items()
        assert not (answer.facts or answer.low or answer.high)
        assert not answer.tally or step == "count_cells"


def test_the_order_in_which_sites_interleave_changes_no_bit():
    case = low_rank_case()
    mixed = np.arange(600).reshape(30, 20)[::-1].T.ravel()
    other = PersonalizedRegressor(nonlinear=False).fit(
        case.X[mixed], case.y[mixed], sites=case.sites[mixed]
    )
    np.testing.assert_array_equal(outputs(other, case), outputs(fit(case), case))


def test_unknown_sites_get_the_population_model_and_none_is_an_error():
    case = low_rank_case()
    model = fit(case)
    with pytest.warns(FedspanWarning, match=r"no head \('elsewhere'\)"):
        predicted = model.predict(case.X, sites="elsewhere")
    np.testing.assert_allclose(predicted, case.X @ model.coef_ + model.intercept_)
    for call in (lambda: model.predict(case.X), lambda: model.score(case.X, case.y)):
        with pytest.raises(DataError, match="needs the site of each row"):
            call()


def test_site_coefficients_are_in_the_columns_own_units():
    case = low_rank_case()
    case.X = case.X * [1, 10, 100, 0.01, 5] + 50
    model = fit(case)
    own = model.site_coefficients().loc[case.sites.astype(str)].to_numpy()
    np.testing.assert_allclose(own[:, 0] + (own[:, 1:] * case.X).sum(axis=1), outputs(model, case))


@pytest.mark.parametrize("classes", [0, 2])
def test_adapt_fits_new_heads_and_moves_nothing_else(classes):
    case = low_rank_case(sites=50, rows=60, classes=classes, mean=0.3)
    old, few = case.sites < 40, np.arange(3000) % 60 < 12
    known, seen, unseen = (case.select(rows) for rows in (old, ~old & few, ~old & ~few))
    model = fit(known)
    before, coef = outputs(model, known), model.coef_
    with pytest.warns(FedspanWarning):
        unadapted = model.score(unseen.X, unseen.y, sites=unseen.sites)
    model.adapt(seen.X, seen.y, sites=seen.sites)
    assert model.score(unseen.X, unseen.y, sites=unseen.sites) > unadapted + 0.1
    np.testing.assert_array_equal(outputs(model, known), before)
    np.testing.assert_array_equal(model.coef_, coef)


def test_a_new_process_loads_identical_predictions(tmp_path):
    case = low_rank_case(classes=3)
    model = fit(case).adapt(case.X[:5], case.y[:5], sites="new")
    model.save(tmp_path / "run")
    sites = np.where(case.sites == 3, "new", case.sites.astype(str))
    np.savez(tmp_path / "rows.npz", X=case.X, sites=sites)
    script = (
        "import fedspan, numpy as np; m = fedspan.load('run'); "
        "np.save('out', m.predict_proba(**np.load('rows.npz')))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    case.sites = sites
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), outputs(model, case))
    with pytest.raises(RunFolderError, match="already holds a run"):
        model.save(tmp_path / "run")


@pytest.mark.parametrize(
    "labels", [[True, False], ["b", "a"], [10, 9], ["10", "9"], [2.0, -1.0], ["yes", "No"]], ids=str
)
def test_classes_keep_their_type_and_meaning(labels):
    case = low_rank_case(classes=2, noise=0.05)
    y = np.array(labels)[case.y]
    model = PersonalizedClassifier(nonlinear=False).fit(case.X, y, sites=case.sites)
    np.testing.assert_array_equal(model.classes_, np.unique(y), strict=True)
    assert model.score(case.X, y, sites=case.sites) > 0.9
    second = model.decision_function(case.X, sites=case.sites) > 0
    np.testing.assert_array_equal(model.classes_[second * 1], model.predict(case.X, case.sites))


def mixed_table():
    rng = np.random.default_rng(0)
    site = np.repeat(np.arange(20), 30)
    level = np.where(rng.random(600) < 0.5, "b", np.where(site % 2, "a", "c"))
    X = pd.DataFrame({"level": level, "height": site * 100.0, "dose": rng.normal(size=600)})
    y = X["level"].map({"a": -2, "b": 0, "c": 3}) + site / 2 + X["dose"] + rng.normal(0, 0.05, 600)
    return X, y, site


def test_levels_keep_their_meaning_and_site_level_columns_are_used():
    X, y, site = mixed_table()
    model = PersonalizedRegressor(nonlinear=False).fit(X, y, sites=site)
    row = pd.DataFrame({"dose": [0.0], "level": ["c"], "height": [2500.0], "note": ["x"]})
    with pytest.warns(FedspanWarning, match="no head"):
        assert model.predict(row, sites=25) == pytest.approx(3 + 12.5, abs=0.1)
    with pytest.warns(FedspanWarning, match="'z'"):
        assert np.isfinite(model.predict(row.assign(level="z"), sites=1)).all()


def test_gaps_are_imputed_or_dropped_and_polars_gives_the_same():
    X, y, site = mixed_table()
    X.loc[:9, "dose"], y[20:23] = np.nan, np.nan
    sites = [None, None, *site[2:]]
    model = PersonalizedRegressor(nonlinear=False).fit(X, y, sites=sites)
    assert model.dropped_rows_ == {"missing site": 2, "missing target": 3}
    assert model.terms_[-1] == "dose is missing"
    other = PersonalizedRegressor(nonlinear=False).fit(
        pl.from_pandas(X), pl.Series(y), sites=pl.Series(sites)
    )
    np.testing.assert_array_equal(other.predict(X, sites=site), model.predict(X, sites=site))


@pytest.mark.parametrize("y", [np.full(600, 4.0), np.arange(600) * 1e-9 + 1e3])
def test_a_flat_target_is_predicted(y):
    case = low_rank_case()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model = PersonalizedRegressor(nonlinear=False).fit(case.X, y, sites=case.sites)
    np.testing.assert_allclose(outputs(model, case), y, atol=1e-7, rtol=0)


def test_running_out_of_rounds_warns_and_still_predicts():
    case = low_rank_case()
    with pytest.warns(ConvergenceWarning, match="after 3 rounds"):
        model = fit(case, max_rounds=3)
    assert not model.converged_
    assert model.score(case.X, case.y, sites=case.sites) > 0.8


@pytest.mark.parametrize("rank", [-1, 1.5, "many", [], 7, True])
def test_a_bad_rank_is_refused(rank):
    with pytest.raises(SettingError, match="rank"):
        fit(low_rank_case(), rank=rank)


def test_fit_takes_files(tmp_path):
    case = low_rank_case(sites=3)
    table = case.table()
    for name, rows in table.groupby("site"):
        rows.drop(columns="site").to_parquet(tmp_path / f"{name}.parquet")
    model = PersonalizedRegressor(nonlinear=False).fit(
        fedspan.Sites(sorted(tmp_path.iterdir()), target="y")
    )
    np.testing.assert_allclose(model.predict(table, table["site"]), outputs(fit(case), case))


@pytest.mark.parametrize("labels", [["ja", "nein"], ["no", "yes"], [30, 4, 100]])
def test_site_coefficients_give_the_decision_function(labels):
    case = low_rank_case(sites=4, rows=30, features=3, classes=len(labels))
    case.y = np.array(labels)[case.y]
    model = fit(case)
    own = model.site_coefficients().loc["0"]
    own = (own.loc[model.classes_] if len(labels) > 2 else own).to_numpy().T
    np.testing.assert_allclose(own[0] + case.X @ own[1:], model.decision_function(case.X, "0"))


def test_a_column_s_name_is_not_taken_for_its_values():
    table = low_rank_case(sites=3, rows=8, features=2).table()
    X, y = table.drop(columns="y"), table["y"]
    model = PersonalizedRegressor(nonlinear=False).fit(X, y, sites=X["site"])
    for call in (model.fit, model.adapt):
        with pytest.raises(SettingError, match=r"sites=table\['site'\]"):
            call(X, y, sites="site")
    with pytest.raises(SettingError, match=r"table\['y'\]"):
        model.fit(table, "y")
    with pytest.raises(SettingError, match="only fit takes a Sites"):
        model.predict(fedspan.Sites("data.csv"))
    with pytest.raises(SettingError, match="takes column names"):
        PersonalizedRegressor(categorical=[0], nonlinear=False).fit(X, y)


@pytest.mark.parametrize(
    ("rank", "categorical"), [(range(2), pd.Index(["g"])), (np.arange(2), {"g"})]
)
def test_settings_may_be_any_collection(rank, categorical):
    case = low_rank_case(sites=3, rows=8, features=1, rank=1)
    X = pd.DataFrame({"x": case.X[:, 0], "g": np.arange(24) % 2 + 5})
    model = PersonalizedRegressor(rank, categorical=categorical, nonlinear=False).fit(
        X, case.y, case.sites
    )
    assert model.terms_ == ["x", "g=6"]


@pytest.mark.filterwarnings("ignore:column 'y' is empty")
def test_a_site_with_no_target_at_all_is_named():
    case = low_rank_case()
    case.y[case.sites == 4] = np.nan
    with pytest.warns(FedspanWarning, match="take no part in the fit: '4'"):
        assert "4" not in fit(case).sites_


def test_a_target_of_codes_is_not_silently_regressed(cli, tmp_path):
    rows = pd.DataFrame(
        {"x": np.sin(np.arange(60)), "y": np.arange(60) % 3, "site": ["a", "b"] * 30}
    )
    with pytest.warns(FedspanWarning, match="0 to 2.*use PersonalizedClassifier"):
        PersonalizedRegressor(0, nonlinear=False).fit(rows[["x"]], rows["y"], rows["site"])
    rows.to_csv(tmp_path / "rows.csv", index=False)
    command = ["fit", tmp_path / "rows.csv", "--site", "site", "--target", "y", "--linear"]
    assert "--task classification" in cli(*command, "--out", tmp_path / "run").err
