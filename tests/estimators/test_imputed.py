"""Multiple imputation for the Cox and mixed models."""

import numpy as np
import pandas as pd
import pytest
from fedspan.estimators.cox.design import SurvivalImputer

import fedspan
from fedspan.core.errors import DataError, SettingError
from fedspan.regression.imputation.table import TableImputer
from tests.support.glm_cases import gappy, gappy_model
from tests.support.recording_engine import Recording

pytestmark = pytest.mark.filterwarnings("error", "ignore:imputation for a Cox model")
both = pytest.mark.parametrize("family", ["cox", "mixed"])


@both
def test_the_result_pools_the_fits_to_the_completed_tables(family, monkeypatch):
    _, X, y, sites = gappy(family, 0)
    tables, frames = {}, TableImputer.frames

    def recording(self, cohort, first):
        tables[first] = next(frames(self, cohort, first))
        return iter([tables[first]])

    monkeypatch.setattr(TableImputer, "frames", recording)
    model = gappy_model(family, impute=3, impute_cycles=2).fit(X, y, sites=sites)
    fits = [gappy_model(family).fit(X.assign(**t), y, sites=sites) for t in tables.values()]
    estimates = np.array([fit.coef_table()["coef"] for fit in fits])
    total = np.mean([fit.covariance_ for fit in fits], axis=0) + 4 / 3 * np.cov(estimates.T)
    assert model.n_obs_ == 600 and np.ptp(estimates, axis=0).all()
    np.testing.assert_allclose(model.coef_table()["coef"], estimates.mean(axis=0), atol=1e-6)
    np.testing.assert_allclose(model.covariance_, total, rtol=1e-4, atol=1e-8)
    if family == "cox":
        assert model.concordance_ == pytest.approx(np.mean([fit.concordance_ for fit in fits]))
    else:
        effects = np.mean([fit.site_table()["coef"] for fit in fits], axis=0)
        np.testing.assert_allclose(model.site_table()["coef"], effects, atol=1e-6)
    with pytest.raises(SettingError, match=r"imputations|REML"):
        fedspan.likelihood_ratio_test(model, fits[0])


def test_the_hazard_is_nelson_and_aalens_within_each_site(monkeypatch):
    _, X, y, sites = gappy("cox", 0)
    seen, auxiliary = [], SurvivalImputer.auxiliary
    monkeypatch.setattr(
        SurvivalImputer, "auxiliary", lambda *given: seen.append(auxiliary(*given)) or seen[-1]
    )
    y = y * (sites > 0)
    with pytest.warns(fedspan.FedspanWarning, match=r"'y' is always '0'|approximate"):
        gappy_model("cox", impute=2, impute_cycles=1).fit(X, y, sites=sites)
    time = X["time"].to_numpy()
    at_risk = (time[:, None] >= time) & (sites[:, None] == sites)
    np.testing.assert_allclose(seen[0]["hazard"], at_risk @ (y / at_risk.sum(axis=0)))


@both
def test_it_resumes_and_loads_to_the_same_bits(family, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSPAN_CHECKPOINT_SECONDS", "0")
    _, X, y, sites = gappy(family, 1)

    def fit(**settings):
        return gappy_model(family, impute=2, impute_cycles=1, **settings).fit(X, y, sites=sites)

    whole = fit()
    with pytest.raises(KeyboardInterrupt):
        fit(checkpoint=tmp_path / "stopped", engine=Recording(whole.n_exchanges_ - 3))
    fit(checkpoint=tmp_path / "stopped").save(tmp_path / "run")
    loaded = fedspan.load(tmp_path / "run")
    assert loaded.summary() == whole.summary() and "Pooled from 2 imputations" in whole.summary()
    assert ("pulled towards zero" in whole.summary()) == (family == "cox")
    if family == "mixed":
        pd.testing.assert_frame_equal(loaded.site_table(), whole.site_table(), check_exact=True)


def test_what_cannot_be_pooled_is_refused():
    _, X, y, sites = gappy("cox", 2)
    with pytest.raises(SettingError, match="only in a GLM"):
        gappy_model("cox", impute=2, by_site="age").fit(X, y, sites=sites)
    with pytest.raises(DataError, match="no finite estimate"):
        gappy_model("cox", impute=2, impute_cycles=1).fit(X.assign(age=1 - y), y, sites=sites)
    with pytest.raises(DataError, match=r"log\(marker\) is undefined.*from an imputed value"):
        fedspan.FederatedMixed("~ log(marker)", impute=2).fit(np.exp(X[["marker"]]), y, sites=sites)
