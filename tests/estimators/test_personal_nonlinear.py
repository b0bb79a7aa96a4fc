import warnings

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LinearRegression
from sklearn.metrics import log_loss, root_mean_squared_error

import fedspan
from fedspan import PersonalizedClassifier, PersonalizedRegressor, report
from fedspan.core.errors import DataError, FedspanWarning
from fedspan.models.personal.shrunk.ranks import RankSelection
from fedspan.models.personal.verdict import unbeaten
from fedspan.report.blocks import Plot
from tests.support.personal_cases import low_rank_case
from tests.support.recording_engine import Recording

NOISE = 0.5


def bent_case(rows=900, sites=15, seed=0):
    """A curve in a, an interaction of b and arm, and sites with their own level and slope."""
    rng = np.random.default_rng(seed)
    site = rng.integers(sites, size=2 * rows)
    X = pd.DataFrame(rng.normal(size=(2 * rows, 4)), columns=list("abcd"))
    X["arm"] = rng.choice(list("pqr"), 2 * rows)
    level, slope = rng.normal(size=(2, sites))[:, site]
    y = np.sin(2 * X.a) + 2 * (X.b > 0) * (X.arm == "p") + level + 0.5 * slope * X.c
    y = y.to_numpy() + NOISE * rng.normal(size=2 * rows)
    return (X[:rows], y[:rows], site[:rows]), (X[rows:], y[rows:], site[rows:])


@pytest.fixture(scope="module")
def fitted():
    train, test = bent_case()
    return PersonalizedRegressor(baselines=True).fit(*train), train, test


def test_it_learns_curves_and_interactions(fitted):
    model, train, (X, y, sites) = fitted
    linear = PersonalizedRegressor(nonlinear=False).fit(*train)
    error = root_mean_squared_error(y, model.predict(X, sites))
    assert error < 1.2 * NOISE < 0.7 * root_mean_squared_error(y, linear.predict(X, sites))
    assert model.site_coefficients().shape == linear.site_coefficients().shape
    assert model.components_.shape[1] == linear.components_.shape[1]
    assert not unbeaten(model.compare(X, y, sites))
    assert model.comparison_["error"]["personalized"] == pytest.approx(error)


def test_the_coefficients_are_least_squares_on_the_model_s_predictions(fitted):
    model, (X, _, _), _ = fitted
    with pytest.warns(FedspanWarning, match="no head"):
        population = model.predict(X, "new")
    design = pd.get_dummies(X).to_numpy(float)
    for predicted, (intercept, *slopes) in [
        (population, [model.intercept_, *model.coef_]),
        (model.predict(X, 3), model.site_coefficients().loc["3"]),
    ]:
        expected = LinearRegression().fit(design, predicted).predict(design)
        np.testing.assert_allclose(intercept + design @ slopes, expected, atol=1e-8)


def test_the_report_names_the_interaction(fitted, tmp_path):
    page = report.page(fitted[0]._record)
    (curves,) = [section for section in page.sections if section.heading.startswith("Curves")]
    assert curves.blocks[-1].rows[0][0] == "b × arm"
    assert "linear summary" in page.lead[-1]


def test_it_is_saved_and_adapts(fitted, tmp_path):
    model, (X, y, sites), _ = fitted
    model.save(tmp_path / "run")
    loaded = fedspan.load(tmp_path / "run").adapt(X[sites == 2], y[sites == 2], "copy")
    np.testing.assert_allclose(loaded.predict_interval(X, "copy"), model.predict_interval(X, 2))


def test_a_stopped_fit_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSPAN_CHECKPOINT_SECONDS", "0")
    train, _ = bent_case(rows=200, sites=4)
    model = PersonalizedRegressor(nonlinear=True, validate="leave-site-out")
    whole = model.fit(*train).site_coefficients(), model.leave_site_out_
    for stop in (9, model.n_exchanges_ - 12):
        with pytest.raises(KeyboardInterrupt):
            model.set_params(checkpoint=tmp_path, engine=Recording(stop)).fit(*train)
    model.set_params(engine="local").fit(*train)
    assert model.site_coefficients().equals(whole[0]) and model.leave_site_out_ == whole[1]


def test_sharp_rules_are_learned_as_well_as_by_boosting():
    rng = np.random.default_rng(0)
    X, sites = rng.normal(size=(4000, 4)), np.arange(4000) % 7
    y = rng.uniform(size=4000) < expit(5 * (X[:, 0] > 0.5) * (X[:, 1] < 0) - 2.5)
    train, test = slice(1500), slice(1500, None)
    model = PersonalizedClassifier(nonlinear=True).fit(X[train], y[train], sites[train])
    boosted = HistGradientBoostingClassifier(max_depth=2, max_iter=60).fit(X[train], y[train])
    error = log_loss(y[test], model.predict_proba(X[test], sites[test]))
    assert error < 1.05 * log_loss(y[test], boosted.predict_proba(X[test]))
    assert model.n_exchanges_ <= 45


@pytest.mark.parametrize("classes", [0, 4])
def test_little_is_lost_where_the_truth_is_linear(classes):
    train, test = low_rank_case(rows=50, rank=2, noise=0.6, classes=classes).halves()
    kind = PersonalizedClassifier if classes else PersonalizedRegressor
    linear, bent = (
        kind(nonlinear=each, baselines=True).fit(train.X, train.y, train.sites)
        for each in (False, True)
    )
    errors = [
        m.compare(test.X, test.y, test.sites)["error"]["personalized"] for m in (linear, bent)
    ]
    assert errors[1] < 1.05 * errors[0]
    assert bent.rank_ == linear.rank_ == 2


@pytest.mark.filterwarnings("ignore:rows from sites with no head")
@pytest.mark.parametrize("nonlinear", [False, True])
def test_intervals_cover_and_widen_at_small_and_unknown_sites(nonlinear):
    sizes = np.array([4] * 150 + [100] * 30)
    train, test = low_rank_case(sites=180, rows=sizes, noise=0.5).halves()
    model = PersonalizedRegressor(nonlinear=nonlinear).fit(train.X, train.y, train.sites)
    lower, upper = model.predict_interval(test.X, test.sites).T
    covered = (lower < test.y) & (test.y < upper)
    assert 0.87 < covered.mean() < 0.93 and covered[test.sites < 150].mean() > 0.85
    large, small, new = (np.ptp(model.predict_interval(test.X, s), 1).mean() for s in (155, 0, "?"))
    assert large < small < new


@pytest.mark.parametrize("nonlinear", [False, True])
def test_it_warns_far_outside_the_training_range(nonlinear):
    (X, y, sites), _ = bent_case(rows=200)
    X = X.assign(d=np.exp(2 * X.d))
    model = PersonalizedClassifier(nonlinear=nonlinear).fit(X, y > 0, sites)
    with warnings.catch_warnings(action="error"):
        model.predict(X, sites)
    with pytest.warns(
        FedspanWarning, match="1 of 2 rows lie far outside the training range of 'b'"
    ):
        model.predict(X[:2].assign(b=[0, -20]), sites[:2])


@pytest.mark.parametrize("nonlinear", [False, True])
def test_alike_sites_with_a_separable_outcome_give_no_win(nonlinear):
    wins = 0
    for seed in range(2):
        X = np.random.default_rng(seed).normal(size=(240, 2))
        model = PersonalizedClassifier(nonlinear=nonlinear, holdout=0.25)
        wins += not unbeaten(model.fit(X, X[:, 0] > 0, np.arange(240) % 6).comparison_)
    assert wins == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda X, y, sites: (X.assign(a=2020.0, b=X.b > 0, c=(X.c > 2) * 1e6), y, sites),
        lambda X, y, sites: (X[["arm"]], y, sites),
        lambda X, y, sites: (X[["a"]].mask(X.b > 1), y, None),
        lambda X, y, sites: (X.assign(b=X.a), 3 * X.a, sites),
        lambda X, y, sites: (X, 0 * y, np.arange(len(y))),
        lambda X, y, sites: (X[:3], y[:3], sites[:3]),
    ],
    ids=["odd columns", "one category", "one site", "exact", "constant", "three rows"],
)
def test_odd_tables_are_fitted(change):
    X, y, sites = change(*bent_case(rows=150)[0])
    model = PersonalizedRegressor(nonlinear=True, holdout=0.25).fit(X, y, sites)
    assert root_mean_squared_error(y, model.predict(X, sites)) <= np.std(y) + 1e-9
    for section in report.page(model._record).sections:
        for block in section.blocks:
            if section.heading.startswith("Curves") and isinstance(block, Plot):
                block.draw(Figure())


@pytest.mark.filterwarnings("ignore::fedspan.core.errors.FedspanWarning")
def test_the_heart_hospitals_fit_under_their_floors_and_alike_with_secure_sums(
    shared_data, tmp_path
):
    table = pd.read_csv(shared_data / "tables/heart_disease.csv", na_values="?")
    table.assign(num=table["num"] > 0).to_csv(tmp_path / "heart.csv", index=False)
    plan = {"model": "PersonalizedClassifier", "settings": {"nonlinear": True, "holdout": 0.25}}
    plan["data"] = {"site": "site", "target": "num", "drop": ["slope", "ca", "thal"]}

    def fits(**floors):
        studies = (fedspan.Study(plan | {"secure": each}) for each in (False, True))
        return [study.run(tmp_path / "heart.csv", **floors)["main"] for study in studies]

    assert all(model.validation_["auc"] > 0.8 for model in fits())
    # Under floors the sites add noise, which they share only under secure sums.
    plain, secure = fits(min_level_count=1)
    assert secure.comparison_["error"] == pytest.approx(plain.comparison_["error"], abs=1e-9)
    np.testing.assert_allclose(secure.coef_, plain.coef_, atol=1e-9)
    assert not secure.site_scores_ and report.page(secure._record).verdict


@pytest.mark.filterwarnings("ignore:.* far outside")
def test_predictions_level_off_far_from_the_rows():
    (X, y, sites), _ = bent_case(rows=300)
    X = X.assign(d=np.append([5, 9], np.zeros(298)))
    model = PersonalizedRegressor(nonlinear=True).fit(X, y, sites)
    far, further = (model.predict(X.assign(a=x, b=-x, d=x), sites) for x in (100, 1e4))
    np.testing.assert_allclose(far, further)


def test_a_category_of_many_levels_leaves_room_for_curves():
    rng = np.random.default_rng(0)
    level, sites = np.arange(1600) % 530, np.arange(1600) // 40
    X = pd.DataFrame({"level": [f"l{n}" for n in level], "x": rng.normal(size=1600)})
    y = 2 * np.abs(X.x) + NOISE * rng.normal(size=1600)
    model = PersonalizedRegressor(nonlinear=True).fit(X[:1200], y[:1200], sites[:1200])
    assert root_mean_squared_error(y[1200:], model.predict(X[1200:], 0)) < 1.2 * NOISE
    assert model.site_coefficients().shape == (30, 532)


def test_a_sharp_interaction_is_placed_though_its_column_has_no_curve():
    rng = np.random.default_rng(0)
    X, sites = rng.normal(size=(4000, 16)), np.arange(4000) % 5
    y = X[:, 0] * np.sign(X[:, 1]) + 0.3 * X[:, 2:].sum(axis=1) + 0.2 * rng.normal(size=4000)
    model = PersonalizedRegressor(nonlinear=True).fit(X[:2000], y[:2000], sites[:2000])
    # A ramp over a quarter of the rows would leave an error of 0.6.
    assert root_mean_squared_error(y[2000:], model.predict(X[2000:], sites[2000:])) < 0.4


def test_the_report_gives_a_yes_no_column_s_whole_effect():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"smoker": rng.choice(["yes", "no"], 400, p=[0.2, 0.8])})
    y = 3 * (X.smoker == "yes") + 0.1 * rng.normal(size=400)
    page = report.page(PersonalizedRegressor(nonlinear=False).fit(X, y, np.arange(400) % 4)._record)
    (section,) = [section for section in page.sections if section.heading == "Shared directions"]
    assert section.blocks[-1].rows[1][:2] == ("smoker=yes", pytest.approx(3, abs=0.05))


@pytest.mark.parametrize("nonlinear", [False, True])
def test_a_target_of_any_scale_is_fitted_or_refused(nonlinear):
    (X, y, sites), _ = bent_case(rows=60, sites=3)
    model = PersonalizedRegressor(nonlinear=nonlinear)
    expected = model.fit(X, y, sites).predict_interval(X, sites)
    for scale in (1e-130, 1e130):
        found = model.fit(X, scale * y, sites).predict_interval(X, sites)
        np.testing.assert_allclose(found / scale, expected, atol=1e-6)
    for scale, words in [(1e-170, "too small"), (1e170, "too large")]:
        with pytest.raises(DataError, match=words):
            model.fit(X, scale * y, sites)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("nonlinear", [False, True])
def test_no_fit_takes_over_100_exchanges(nonlinear, monkeypatch):
    monkeypatch.setattr(RankSelection, "recent_gains", lambda s: dict.fromkeys(s.searches, np.inf))
    X = np.random.default_rng(0).normal(size=(60, 2))
    model = PersonalizedClassifier(1, nonlinear=nonlinear, tol=1e-300)
    assert 80 < model.fit(X, X[:, 0] > 0, np.arange(60) % 3).n_exchanges_ <= 100


@pytest.mark.filterwarnings("ignore:.* far outside")
def test_intervals_hold_with_far_fewer_rows_than_features():
    rng = np.random.default_rng(0)
    X, sites = rng.normal(size=(430, 100)) + rng.normal(size=(430, 1)), np.arange(430) % 5
    y = X @ rng.normal(size=100) / 10 + X[:, 0] + NOISE * rng.normal(size=430)
    model = PersonalizedRegressor(nonlinear=True).fit(X[:30], y[:30], sites[:30])
    lower, upper = model.predict_interval(X[30:], sites[30:]).T
    assert ((lower < y[30:]) & (y[30:] < upper)).mean() > 0.75
