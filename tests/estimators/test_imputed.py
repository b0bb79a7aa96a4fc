"""Multiple imputation for the Cox and mixed models."""

import numpy as np
import pandas as pd
import pytest

import fedspan
from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError, SettingError
from fedspan.core.host import SiteHost
from fedspan.models.cox.model import Cox
from fedspan.regression.rows import Rows
from tests.support.glm_cases import gappy, gappy_model
from tests.support.imputed import completed_tables
from tests.support.recording_engine import Recording

pytestmark = pytest.mark.filterwarnings("error")
both = pytest.mark.parametrize("family", ["cox", "mixed"])


@both
def test_the_result_pools_the_fits_to_the_completed_tables(family, monkeypatch):
    _, X, y, sites = gappy(family, 0)
    tables = completed_tables(monkeypatch)
    model = gappy_model(family, impute=3, impute_cycles=2).fit(X, y, sites=sites)
    fits = [gappy_model(family).fit(X.assign(**t), y, sites=sites) for t in tables]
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


def test_the_hazard_is_breslows_within_each_site_and_stratum_and_after_entry():
    rng = np.random.default_rng(0)
    site, stratum, x = np.arange(60) // 30, rng.integers(0, 2, 60), rng.normal(size=60)
    start, weight = rng.random(60), rng.integers(1, 4, 60) * 1.0
    time, y = start + rng.exponential(size=60), 1.0 * (rng.random(60) < 0.7) * site
    columns = {"X": x[:, None], "y": y, "weight": weight, "offset": 0 * x}
    columns |= {"time": time, "start": start, "stratum": stratum}
    by_site = {str(j): {name: v[site == j] for name, v in columns.items()} for j in (0, 1)}
    cohort = Cohort(SiteHost(fedspan.SiteData.from_sites(by_site)), np.arange(2), 0, 0)
    # A draw of 1/e leaves each jump at its estimate.
    given = np.full((2, 1), 0.7), np.ones(2), np.full(60, np.exp(-1))
    found = np.exp(Cox().draw_baseline(Rows(cohort, by_site=True), *given))
    alike = (site[:, None] == site) & (stratum[:, None] == stratum)
    at_risk = alike & (start[:, None] < time) & (time[:, None] >= time)
    jumps = weight * y / (weight * np.exp(0.7 * x) @ at_risk)
    np.testing.assert_allclose(found, at_risk @ jumps, atol=1e-12)


def test_a_site_without_events_is_imputed():
    _, X, y, sites = gappy("cox", 0)
    with pytest.warns(fedspan.FedspanWarning, match="'y' is always '0'"):
        model = gappy_model("cox", impute=2, impute_cycles=1).fit(X, y * (sites > 0), sites=sites)
    assert model.n_obs_ == 600 and model.converged_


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
    assert "Warning" not in whole.summary()
    if family == "mixed":
        pd.testing.assert_frame_equal(loaded.site_table(), whole.site_table(), check_exact=True)


def test_what_cannot_be_pooled_is_refused():
    _, X, y, sites = gappy("cox", 2)
    with pytest.raises(DataError, match="no finite estimate"):
        gappy_model("cox", impute=2, impute_cycles=1).fit(X.assign(age=1 - y), y, sites=sites)
