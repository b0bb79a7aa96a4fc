import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import KFold, cross_val_score

import fedspan
from benchmarks.ratings import held_out, pooled_als, rmse, sparse_ratings
from fedspan import FedspanWarning, MatrixCompletion
from fedspan.core.errors import DataError, SettingError
from fedspan.core.private import PrivateState
from fedspan.experiments.papers.manifolds_problems import low_rank_entries
from tests.support.interruption import interrupted_after
from tests.support.solo_engine import SoloEngine

TABLE = sparse_ratings(60, 25, 700, taste=1.0)
PAIRS, STARS = TABLE[["user", "item"]], TABLE["rating"]
REGION = np.array(["north", "south", "west"])[np.minimum(TABLE["user"] % 7, 2)]
every_solver = pytest.mark.parametrize("solver", ["als", "projected"])


@pytest.fixture
def model():
    return MatrixCompletion(2).fit(PAIRS, STARS, sites=REGION)


@pytest.mark.parametrize(
    "settings", [{"solver": "projected", "biases": False, "ridge": 0}, {"solver": "projected"}, {}]
)
def test_a_noiseless_matrix_is_recovered(settings):
    matrix, item, user = low_rank_entries(100, 1000, 2, 0.22, seed=0)
    model = MatrixCompletion(2, max_rounds=100, **settings)
    model.fit(np.c_[user, item], matrix[item, user], sites=user // 100)
    filled = model.predict(np.argwhere(np.ones((1000, 100)))).reshape(1000, 100)
    assert model.converged_
    assert np.linalg.norm(filled.T - matrix) <= 1e-6 * np.linalg.norm(matrix)


@every_solver
def test_sparse_ratings_need_no_tuning(solver):
    train, test = held_out(sparse_ratings(500, 300, 15_000, taste=0.7))
    grid = [(rank, ridge, 4) for rank in (2, 5) for ridge in (5, 8, 12, 18)]
    tuned = min(rmse(pooled_als(train, test, *settings), test["rating"]) for settings in grid)
    model = MatrixCompletion(solver=solver)
    model.fit(train[["user", "item"]], train["rating"], sites=train["user"] % 4)
    with pytest.warns(FedspanWarning, match="does not know"):
        assert rmse(model.predict(test), test["rating"]) <= 1.01 * tuned


@every_solver
def test_jester(solver, shared_data):
    train, test = held_out(pd.read_csv(shared_data / "ratings" / "jester5k.csv.gz"))
    model = MatrixCompletion(5, solver=solver)
    model.fit(train[["user", "joke"]], train["rating"], sites=pd.factorize(train["user"])[0] % 10)
    assert rmse(model.predict(test), test["rating"]) <= 4.05


def test_als_does_not_depend_on_how_users_are_spread(model):
    for sites in (None, PAIRS["user"]):
        other = MatrixCompletion(2).fit(PAIRS, STARS, sites=sites)
        assert_allclose(other.predict(PAIRS), model.predict(PAIRS), atol=1e-9)


def test_the_attributes_make_the_predictions(model):
    user = pd.Index(model.user_ids_).get_indexer(PAIRS["user"])
    item = pd.Index(model.item_ids_).get_indexer(PAIRS["item"])
    biases = model.intercept_ + model.user_biases_[user] + model.item_biases_[item]
    product = np.sum(model.user_factors_[user] * model.item_factors_[item], axis=1)
    assert_allclose(model.predict(PAIRS), biases + product)
    assert_array_equal(model.user_sites_[user], REGION)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "settings", [{}, {"solver": "projected"}, {"batch_size": 5, "participation": 0.7}]
)
def test_real_sites_agree_and_no_user_id_leaves_them(settings):
    named, engine = PAIRS.assign(user="person " + PAIRS["user"].astype(str)), SoloEngine()
    alone, together = (
        MatrixCompletion(2, max_rounds=8, engine=where, **settings).fit(named, STARS, sites=REGION)
        for where in (engine, "local")
    )
    assert_allclose(alone.predict(named), together.predict(named), atol=1e-8)
    assert "person" not in json.dumps([answer.pack()[0] for *_, answer in engine.log])
    assert "person" not in json.dumps([alone._record.facts, alone._record.training])


def test_sampling_and_minibatches_come_close_to_the_full_fit(model):
    sampled = MatrixCompletion(2, participation=0.7, batch_size=15, max_rounds=150, tol=0)
    with pytest.warns(UserWarning, match="did not converge"):
        sampled.fit(PAIRS, STARS, sites=REGION)
    assert sampled.solver_ == "projected"
    assert rmse(sampled.predict(PAIRS), STARS) < 1.1 * rmse(model.predict(PAIRS), STARS)


@every_solver
def test_a_saved_model_and_a_resumed_fit_agree(solver, tmp_path):
    def fit(**settings):
        return MatrixCompletion(2, solver=solver, **settings).fit(PAIRS, STARS, sites=REGION)

    model = fit()
    model.save(tmp_path / "run")
    with interrupted_after(10), pytest.raises(KeyboardInterrupt):
        fit(checkpoint=tmp_path / "checkpoint")
    for other in (fedspan.load(tmp_path / "run"), fit(checkpoint=tmp_path / "checkpoint")):
        assert_array_equal(other.predict(PAIRS), model.predict(PAIRS))
        assert other.recommend([3, 4]).equals(model.recommend([3, 4]))


def test_recommendations_are_the_best_unrated_items(model):
    for user, listed in model.recommend([5, 9], n=4).groupby("user"):
        unrated = np.setdiff1d(model.item_ids_, PAIRS["item"][PAIRS["user"] == user])
        ratings = model.predict([(user, item) for item in unrated])
        assert list(listed["item"]) == list(unrated[np.argsort(-ratings)[:4]])
        assert_allclose(listed["prediction"], np.sort(ratings)[::-1][:4])
    assert len(model.recommend(5, n=99)) == len(model.item_ids_) - (PAIRS["user"] == 5).sum()
    assert len(model.recommend(5, n=99, exclude_rated=False)) == len(model.item_ids_)


@every_solver
def test_a_new_user_with_the_same_ratings_gets_the_same_predictions(solver, tmp_path):
    model = MatrixCompletion(2, solver=solver).fit(PAIRS, STARS, sites=REGION)
    before, theirs = model.predict(PAIRS), PAIRS["user"] == 5
    twin = PAIRS[theirs].assign(user="twin")
    model.adapt(twin, STARS[theirs]).save(tmp_path / "run")
    for adapted in (model, fedspan.load(tmp_path / "run")):
        assert_allclose(adapted.predict(twin), before[theirs])
        assert_array_equal(adapted.predict(PAIRS), before)
        assert list(adapted.recommend("twin")["item"]) == list(adapted.recommend(5)["item"])


def test_adapting_a_known_user_replaces_only_that_user(model):
    before, others = model.predict(PAIRS), PAIRS["user"] != 5
    listed, count = model.recommend(range(6, 60)), len(model.user_ids_)
    model.adapt([(5, item) for item in range(5)], [1] * 5)
    assert len(model.user_ids_) == count
    assert (model.predict(PAIRS)[~others] < before[~others]).mean() > 0.8
    assert_array_equal(model.predict(PAIRS)[others], before[others])
    assert model.recommend(range(6, 60)).equals(listed)


def test_unknown_users_and_items_count_as_average_ones(model):
    with pytest.warns(FedspanWarning, match=r"users that the model does not know \('new'\)"):
        predicted = model.predict([("new", 3)])
    assert predicted == pytest.approx(model.predict([(u, 3) for u in model.user_ids_]).mean())
    with pytest.warns(FedspanWarning, match="items that the model does not know"):
        predicted = model.predict([(3, "new")])
    assert predicted == pytest.approx(model.predict([(3, i) for i in model.item_ids_]).mean())
    with pytest.raises(DataError, match="an item that the model knows"):
        model.adapt([("new", "new")], [3])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@every_solver
@pytest.mark.parametrize("ridge", ["auto", 0])
@pytest.mark.parametrize("ratings", [[0, 0, 0, 0, 0], [4, 4, 4, 4, 4], [0, 1e9, -3e9, 0, 2e9]])
def test_single_ratings_zeros_and_duplicates_stay_finite(solver, ridge, ratings):
    pairs = [("NA", "007"), ("NA", "007"), ("NA", "7"), ("b", "7"), ("c", "é")]
    model = MatrixCompletion(2, solver=solver, ridge=ridge, max_rounds=40)
    model.fit(pairs, ratings, sites=["x", "x", "x", "y", "y"])
    assert sorted(model.item_ids_) == ["007", "7", "é"]
    predicted = model.predict([(user, item) for user in ("NA", "b", "c") for item in ("007", "é")])
    assert np.isfinite(predicted).all()
    if len(set(ratings)) == 1:
        assert_allclose(predicted, ratings[0], atol=1e-6)


def test_a_zero_is_a_rating_and_a_repeated_pair_is_averaged():
    model = MatrixCompletion(1, ridge=0, biases=False).fit([("a", "x")] * 3, [0, 3, None])
    assert model.predict([("a", "x")]) == pytest.approx(1.5)
    assert model.dropped_rows_ == {"missing target": 1}


def test_one_id_at_two_sites_is_two_users():
    local = PAIRS.assign(user=PAIRS["user"] // 2)
    model = MatrixCompletion(2).fit(local, STARS, sites=PAIRS["user"] % 2)
    expected = MatrixCompletion(2).fit(PAIRS, STARS).predict(PAIRS)
    assert_allclose(model.predict(local, sites=PAIRS["user"] % 2), expected, atol=1e-9)
    with pytest.raises(DataError, match="several sites"):
        model.predict(local)


@every_solver
def test_a_catalogue_replaces_the_union_of_item_ids(solver):
    engine = SoloEngine()
    model = MatrixCompletion(2, solver=solver, items=np.arange(30), engine=engine, tol=0.1)
    assert np.isfinite(model.fit(PAIRS, STARS).predict([(0, 29)])).all()
    assert not any(answer.tally for *_, answer in engine.log)
    with pytest.raises(DataError, match=r"row \d+: the item is not in the catalogue"):
        MatrixCompletion(items=[1, 2]).fit(PAIRS, STARS)


def test_bounds_clip_predictions():
    predicted = MatrixCompletion(2, bounds=(2, 4)).fit(PAIRS, STARS).predict(PAIRS)
    assert (predicted.min(), predicted.max()) == (2, 4)


@pytest.mark.filterwarnings("ignore::fedspan.FedspanWarning")
def test_it_can_be_cross_validated():
    scores = cross_val_score(
        MatrixCompletion(2), PAIRS, STARS, cv=KFold(3), params={"sites": REGION}
    )
    assert scores.min() > 0.1


@pytest.mark.parametrize(
    ("settings", "X", "y", "error", "message"),
    [
        ({}, TABLE, STARS, DataError, "two columns"),
        ({}, PAIRS, None, DataError, "needs the ratings"),
        ({}, [("a", "x"), (None, "x")], [1, 2], DataError, "row 1: the user is missing"),
        ({}, [("a", "x"), ("b", "x")], [1, np.inf], DataError, "row 1: .* infinity"),
        ({}, fedspan.Sites("r.csv", target="y"), None, SettingError, "three columns"),
        ({"rank": 0}, PAIRS, STARS, SettingError, "rank must be"),
        ({"rank": 30, "solver": "projected"}, PAIRS, STARS, SettingError, "rank of at most"),
        ({"ridge": "strong"}, PAIRS, STARS, SettingError, "a number or 'auto'"),
        ({"bounds": (5, 1)}, PAIRS, STARS, SettingError, "upper bound"),
        ({"solver": "als", "participation": 0.5}, PAIRS, STARS, SettingError, "only to the proj"),
    ],
)
def test_bad_input_is_named(settings, X, y, error, message):
    with pytest.raises(error, match=message):
        MatrixCompletion(**settings).fit(X, y)


def test_a_coordinators_model_has_no_users_and_can_adapt_some(model):
    theirs = PAIRS["user"] == 5
    expected = model.predict(PAIRS[theirs])
    model._adopt(replace(model._record, private=PrivateState()))
    with pytest.warns(FedspanWarning, match="holds no users"):
        assert np.isfinite(model.predict(PAIRS, sites=REGION)).all()
    assert_allclose(model.adapt(PAIRS[theirs], STARS[theirs]).predict(PAIRS[theirs]), expected)


@pytest.mark.parametrize("dtype", ["float64", "uint32", "category"])
def test_ids_that_are_whole_numbers_come_back_as_numbers(dtype):
    model = MatrixCompletion(2).fit(PAIRS.astype(dtype), STARS)
    assert set(model.item_ids_) == set(PAIRS["item"])
    best = model.recommend({1, 2}, n=1)
    assert sorted(best["user"]) == [1, 2]
    assert best["item"].isin(PAIRS["item"]).all()


@pytest.mark.parametrize("newcomer", ["007", "9" * 25])
def test_a_new_id_that_only_looks_like_a_number_is_kept_as_it_is(model, newcomer):
    model.adapt([(newcomer, 1)], [4.0])
    assert newcomer in list(model.user_ids_)


@pytest.mark.parametrize(("shift", "unit"), [(1e9, 1), (0, 1e-130), (-1e100, 1e92)])
def test_the_origin_and_unit_of_the_ratings_do_not_matter(shift, unit, model):
    moved = MatrixCompletion(2).fit(PAIRS, shift + unit * STARS, sites=REGION)
    assert_allclose((moved.predict(PAIRS) - shift) / unit, model.predict(PAIRS), atol=1e-5)


def test_tiny_ratings_and_a_huge_rank_are_refused():
    with pytest.raises(DataError, match="'rating' are too small"):
        MatrixCompletion(2).fit(PAIRS, 1e-170 * STARS)
    with pytest.raises(SettingError, match="rank is 5,000, and the limit is 500"):
        MatrixCompletion(5000).fit(PAIRS, STARS)
