import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits, load_wine
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import fedspan
from fedspan import FederatedPCA
from fedspan.algorithms.subspace import principal_angle_distance
from fedspan.core.errors import DataError, SettingError
from tests.support.interruption import interrupted_after
from tests.support.solo_engine import SoloEngine

DIGITS, DIGIT = load_digits(return_X_y=True)
WINE, GROWER = load_wine(return_X_y=True)
ATTRIBUTES = [name for name in vars(PCA(1).fit(WINE)) if name.endswith("_")]
every_solver = pytest.mark.parametrize("solver", ["covariance", "krylov", "projected"])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_it_is_a_scikit_learn_estimator():
    check_estimator(FederatedPCA())


@every_solver
def test_it_equals_pooled_pca(solver):
    ours = FederatedPCA(4, solver=solver, whiten=True).fit(DIGITS, sites=DIGIT)
    pooled = PCA(4, svd_solver="full", whiten=True).fit(DIGITS)
    assert ours.converged_
    for name in ATTRIBUTES:
        assert_allclose(getattr(ours, name), getattr(pooled, name), atol=1e-6, err_msg=name)
    scores = ours.transform(DIGITS)
    assert_allclose(scores, pooled.transform(DIGITS), atol=1e-5)
    assert_allclose(ours.inverse_transform(scores), pooled.inverse_transform(scores), atol=1e-4)


@every_solver
def test_scaling_is_standard_scalers_even_with_a_constant_column(solver):
    X = np.c_[WINE, np.full(len(WINE), 0.1)]
    ours = FederatedPCA(3, solver=solver, scale=True).fit(X, sites=GROWER)
    expected = PCA(3).fit_transform(StandardScaler().fit_transform(X))
    assert_allclose(ours.transform(X), expected, atol=1e-5)


def test_all_components_give_the_rows_back():
    model = FederatedPCA(scale=True, whiten=True).fit(WINE, sites=GROWER)
    assert_allclose(model.inverse_transform(model.transform(WINE)), WINE)


@pytest.mark.parametrize("solver", ["covariance", "krylov"])
def test_a_share_of_the_variance_picks_scikit_learns_count(solver):
    ours = FederatedPCA(0.9, solver=solver).fit(DIGITS, sites=DIGIT)
    assert ours.n_components_ == PCA(0.9).fit(DIGITS).n_components_


@every_solver
def test_float32_with_a_large_mean_loses_nothing(solver):
    X = (DIGITS + 1e6).astype(np.float32)
    ours, pooled = FederatedPCA(2, solver=solver).fit(X, sites=DIGIT), PCA(2).fit(DIGITS)
    assert_allclose(ours.components_, pooled.components_, atol=1e-6)
    assert ours.transform(X).dtype == np.float32
    assert_allclose(ours.transform(X), pooled.transform(DIGITS), atol=1e-4)


def test_auto_takes_few_exchanges_and_forms_no_square_matrix_of_wide_data():
    assert FederatedPCA(3).fit(DIGITS, sites=DIGIT).n_exchanges_ == 4
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 3)) @ rng.normal(size=(3, 4000)) + rng.normal(size=(60, 4000))
    tracemalloc.start()
    model = FederatedPCA(3).fit(X, sites=np.arange(60) % 4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (model.solver_, model.n_exchanges_ <= 15) == ("krylov", True)
    assert peak < 8 * 4000**2 / 3
    assert_allclose(model.components_, PCA(3, svd_solver="full").fit(X).components_, atol=1e-7)


def test_krylov_restarts_on_a_flat_spectrum():
    X = np.random.default_rng(0).normal(size=(600, 300))
    model = FederatedPCA(2, solver="krylov").fit(X, sites=np.arange(600) % 3)
    assert model.n_rounds_ > 12
    assert_allclose(model.components_, PCA(2, svd_solver="full").fit(X).components_, atol=1e-5)


@every_solver
@pytest.mark.parametrize("X", [np.ones((6, 3)), np.outer(np.arange(6.0), [1, 2, 2])])
def test_fewer_directions_than_components_stay_finite(solver, X):
    model = FederatedPCA(2, solver=solver, whiten=True).fit(X, sites=[0, 0, 0, 1, 1, 2])
    assert_allclose(model.components_ @ model.components_.T, np.eye(2), atol=1e-12)
    assert_allclose(model.explained_variance_, [X.var(axis=0, ddof=1).sum(), 0], atol=1e-9)
    assert np.abs(model.transform(X)).max() < 2


def test_the_projected_solver_owns_up_to_very_unequal_variances():
    X = np.random.default_rng(0).normal(size=(50, 4)) * [1e4, 3, 2, 1]
    with pytest.warns(ConvergenceWarning, match="scaling evens them out"):
        FederatedPCA(2, solver="projected", max_rounds=100).fit(X, sites=np.arange(50) % 2)


def unequal_columns(largest):
    draws = np.random.default_rng(0).normal(size=(100, 6))
    return draws @ (np.eye(6) + 0.3) * [1, 2, largest, 1e-3, 3, 1e-2]


@pytest.mark.parametrize("largest", [1e3, 1e6, 1e10])
def test_summed_covariances_keep_small_components_beside_a_huge_column(largest):
    X = unequal_columns(largest)
    model = FederatedPCA(5, whiten=True).fit(X, sites=np.arange(100) % 3)
    # An SVD resolves the small columns best when the large ones come first.
    pooled = PCA(5, svd_solver="full").fit(X[:, np.argsort(-X.std(axis=0))])
    assert_allclose(model.explained_variance_, pooled.explained_variance_, rtol=1e-8)
    assert_allclose(model.noise_variance_, pooled.noise_variance_, rtol=1e-8)
    assert_allclose(np.cov(model.transform(X).T), np.eye(5), atol=1e-8)


@pytest.mark.parametrize("solver", ["krylov", "projected"])
@pytest.mark.parametrize("largest", [1e3, 1e4, 1e5, 1e6, 1e8, 1e12])
def test_an_iterative_solver_is_right_about_unequal_variances_or_warns(solver, largest):
    X = unequal_columns(largest)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = FederatedPCA(3, solver=solver, max_rounds=30).fit(X, sites=np.arange(100) % 3)
    if model.converged_:
        assert_allclose(model.components_, FederatedPCA(3).fit(X).components_, atol=1e-4)
    else:
        assert "scaling evens them out" in str(caught[0].message)


@pytest.mark.parametrize("solver", ["covariance", "krylov"])
def test_components_beyond_the_rank_are_no_failure_and_are_not_whitened(solver):
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=(12, 40)) * np.logspace(-2, 2, 40), np.ones(12)]
    model = FederatedPCA(solver=solver, whiten=True).fit(X, sites=np.arange(12) % 2)
    assert model.converged_
    assert_allclose(model.transform(X).std(axis=0, ddof=1), [1] * 11 + [0], atol=1e-4)


@every_solver
def test_real_sites_a_saved_model_and_a_resumed_fit_agree(solver, tmp_path):
    def fit(**settings):
        return FederatedPCA(1, solver=solver, **settings).fit(DIGITS[:200], sites=DIGIT[:200] % 3)

    model = fit()
    assert_allclose(fit(engine=SoloEngine()).components_, model.components_, atol=1e-6)
    model.save(tmp_path / "run")
    assert_array_equal(fedspan.load(tmp_path / "run").transform(DIGITS), model.transform(DIGITS))
    with interrupted_after(model.n_exchanges_ // 2 + 1), pytest.raises(KeyboardInterrupt):
        fit(checkpoint=tmp_path / "checkpoint")
    assert_array_equal(fit(checkpoint=tmp_path / "checkpoint").components_, model.components_)


def test_frames_are_matched_by_name_and_yes_is_one():
    frame = pd.DataFrame(WINE[:, :3], columns=["a", "b", "c"]).assign(red=GROWER % 2)
    worded = frame.assign(red=np.where(frame["red"], "yes", "no"))
    model = FederatedPCA(2, scale=True).set_output(transform="pandas").fit(worded, sites=GROWER)
    scores = model.transform(worded[["red", "c", "a", "b"]])
    assert list(scores) == ["federatedpca0", "federatedpca1"]
    assert_allclose(scores, FederatedPCA(2, scale=True).fit_transform(frame), atol=1e-12)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_components": 14}, "at most 13 components"),
        ({"n_components": 2.0}, "as a share"),
        ({"n_components": 0.5, "solver": "projected"}, "as a count"),
        ({"solver": "svd"}, "solver must be one of"),
        ({"batch_size": 5}, "batch_size applies only to the projected solver"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(SettingError, match=message):
        FederatedPCA(**settings).fit(WINE)


def test_gaps_and_categories_are_named():
    with pytest.raises(DataError, match="column 'b' is missing"):
        FederatedPCA().fit(pd.DataFrame({"a": [1, 2, 3], "b": [1, None, 2]}))
    with pytest.raises(DataError, match="categories in 'b'"):
        FederatedPCA().fit(pd.DataFrame({"a": [1, 2, 3], "b": ["red", "red", "blue"]}))


def test_mnist_by_digit(shared_data):
    with np.load(shared_data / "images" / "mnist.npz") as arrays:
        X, digit = arrays["x_train"].reshape(60_000, -1)[::10], arrays["y_train"][::10]
    pooled = PCA(5, svd_solver="covariance_eigh").fit(X).components_
    for solver, exchanges in [("projected", 105), ("krylov", 15)]:
        model = FederatedPCA(5, solver=solver).fit(X, sites=digit)
        assert model.n_exchanges_ <= exchanges
        assert principal_angle_distance(pooled.T, model.components_.T) <= 1e-6
