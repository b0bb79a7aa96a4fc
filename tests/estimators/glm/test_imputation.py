import numpy as np
import pandas as pd
import pytest

import fedspan
from fedspan import FederatedGLM, FedspanWarning
from fedspan.core.errors import DataError
from fedspan.regression.imputation.rubin import Pooled
from tests.support.glm_cases import gappy, trial
from tests.support.imputed import completed_tables
from tests.support.recording_engine import Recording

pytestmark = pytest.mark.filterwarnings("error::fedspan.FedspanWarning")


def test_rubins_rules_are_those_of_mice():
    """The values are from R's mice::pool.scalar and mitml's D1."""
    draws = np.array([[1, 1.4, 0.7, 1.2], [-0.5, -0.2, -0.6, -0.1]])
    spread = np.array([[0.2, 0.05], [0.05, 0.1]]) + 1.25 * np.cov(draws), np.cov(draws), 4
    large, small = (Pooled(draws.mean(axis=1), *spread, df) for df in (None, 50))
    np.testing.assert_allclose(large.freedom, [23.42588872, 17.44982699])
    np.testing.assert_allclose(small.freedom, [13.32355324, 10.77427212])
    np.testing.assert_allclose(large.joint_test(np.arange(2)), [3.3778217822, 14.8153776128])


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_imputation_removes_the_bias_of_complete_rows(family):
    whole, X, y, sites = gappy(family, 0, sizes=(800, 1200, 2000, 4000))
    truth = FederatedGLM(family).fit(whole, y, sites=sites).coef_table()
    complete = FederatedGLM(family).fit(X, y, sites=sites).coef_table()
    model = FederatedGLM(family, impute=5).fit(X, y, sites=sites)
    imputed = model.coef_table()
    assert (model.n_obs_, model.dropped_rows_) == (8000, {})
    assert ((imputed["coef"] - truth["coef"]) / imputed["std_err"]).abs().max() < 2
    assert ((complete["coef"] - truth["coef"]) / complete["std_err"]).abs().max() > 5
    assert (imputed["std_err"] > truth["std_err"]).all()


@pytest.mark.parametrize(
    ("family", "settings"),
    [("binomial", {}), ("negbin", {"site_effects": True}), ("gamma", {"cov_type": "robust"})],
)
def test_the_result_pools_the_fits_to_the_completed_tables(family, settings, monkeypatch):
    rows = trial().sort_values("site", kind="stable", ignore_index=True)
    X = rows[["age", "arm", "stage"]].mask(np.random.default_rng(0).random((480, 3)) < 0.15)
    tables = completed_tables(monkeypatch)
    model = FederatedGLM(family, impute=3, **settings).fit(X, rows[family], sites=rows["site"])
    for table in tables:
        assert ((table[X.columns].astype(object) == X) | X.isna()).all(axis=None)
    fits = [
        FederatedGLM(family, **settings).fit(t, rows[family], sites=rows["site"]) for t in tables
    ]
    estimates = np.array([fit.coef_table()["coef"] for fit in fits])
    total = np.mean([fit.covariance_ for fit in fits], axis=0) + 4 / 3 * np.cov(estimates.T)
    np.testing.assert_allclose(model.coef_table()["coef"], estimates.mean(axis=0), atol=1e-7)
    np.testing.assert_allclose(model.covariance_, total, rtol=1e-5, atol=1e-10)


def test_imputations_share_their_exchanges_and_resume_to_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSPAN_CHECKPOINT_SECONDS", "0")
    _, X, y, sites = gappy("binomial", 1)

    def fit(impute, **settings):
        model = FederatedGLM("binomial", impute=impute, impute_cycles=2, by_site="age", **settings)
        return model.fit(X, y, sites=sites)

    whole = fit(2)
    assert fit(8).n_exchanges_ <= whole.n_exchanges_ + 1
    for stop in (5, whole.n_exchanges_ - 3):
        with pytest.raises(KeyboardInterrupt):
            fit(2, checkpoint=tmp_path / str(stop), engine=Recording(stop))
        assert fit(2, checkpoint=tmp_path / str(stop)).summary() == whole.summary()
    whole.save(tmp_path / "run")
    loaded = fedspan.load(tmp_path / "run")
    pd.testing.assert_frame_equal(loaded.coef_table(), whole.coef_table())
    assert not loaded._record.private.values


def test_the_rounds_go_on_until_the_tolerance_is_met():
    _, X, y, sites = gappy("binomial", 3)
    for tol in (1e-2, 1e-5, 1e-8):
        model = FederatedGLM("binomial", impute=2, impute_cycles=1, tol=tol).fit(X, y, sites=sites)
        assert model.converged_ and model.history_[-1]["residual"] <= tol


def test_a_column_that_one_site_lacks_and_dates_and_constants_are_imputed():
    whole, _, y, sites = gappy("gaussian", 2)
    X = whole.assign(marker=whole["marker"].mask(sites == 0), kind="only")
    X["seen"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(600) % 97, unit="D")
    X.loc[::7, ["seen", "kind"]] = None
    with pytest.warns(FedspanWarning, match="is empty at site"):
        table = FederatedGLM(impute=5).fit(X, y, sites=sites).coef_table()
    assert table.loc["marker", "ci_low"] < 0.6 < table.loc["marker", "ci_high"]
    assert abs(table.loc["seen", "statistic"]) < 3


def test_what_imputation_cannot_do_is_said():
    whole, X, y, _ = gappy("binomial", 3)
    assert "nothing was imputed" in FederatedGLM(impute=2).fit(whole, y).summary()
    with pytest.raises(DataError, match="'age' is filled in 3 rows"):
        FederatedGLM(impute=2).fit(X.assign(age=X["age"][:3]), y)
    with pytest.raises(DataError, match="separation"):
        FederatedGLM("binomial", impute=2).fit(X.assign(sure=y * (X["age"] > 1)), y)
