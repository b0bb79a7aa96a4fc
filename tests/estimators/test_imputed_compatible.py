"""Imputation agrees with the analysis's own model, whichever that is."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from fedspan import FederatedCox, FederatedGLM, FederatedMixed, Sites, Study
from fedspan.data.formula.splines import spline_basis
from fedspan.regression import Positive, RowModel, Wording
from fedspan.regression.imputation import pooling
from tests.support.imputed import completed_tables

FEW_SITES = "ignore:with only 6 sites", "ignore:.*totals under many covariances"
pytestmark = pytest.mark.filterwarnings("error", *FEW_SITES)
CURVE = "ns(x, knots=c(-0.6, 0.6), Boundary.knots=c(-2, 2))"


@dataclass(frozen=True)
class Exponential(RowModel):
    needs = Positive
    wording = Wording("Exponential regression", ratio="mean ratio", link="log")

    def derivatives(self, predictors, y):
        scaled = y[:, None] * np.exp(-predictors)
        return -(predictors + scaled)[:, 0], scaled - 1, scaled[:, :, None]

    def predict(self, predictors):
        return np.exp(predictors[:, 0])


def whole_table(size=3000, sites=6):
    """Strong effects and an interaction, in an outcome of each kind."""
    rng = np.random.default_rng(7)
    site, z = np.arange(size) % sites, rng.normal(size=size)
    x = rng.normal(0.4 * z + rng.normal(0, 0.5, sites)[site])
    level, slope = rng.normal(0, 0.7, (2, sites))[:, site]
    eta, stratum = x + 0.5 * z + 0.5 * x * z, rng.integers(0, 2, size)
    weight, start = rng.integers(1, 9, size), rng.random(size) / 4
    event, censoring = rng.exponential([np.exp(-eta - level - stratum), np.full(size, 2)])
    rows = {"site": site, "x": x, "z": z, "w": weight, "stratum": stratum, "start": start}
    return pd.DataFrame(rows).assign(
        positive=np.exp(x / 3),
        survey=100.0 * weight,
        normal=rng.normal(eta),
        precise=rng.normal(eta, 2 / np.sqrt(weight)),
        bent=rng.normal(x**2 + z),
        grouped=rng.normal(eta + level + slope * x),
        relapse=rng.binomial(1, 0.3 * np.exp(np.minimum(0.3 * x, 1.2))),
        event=1 * (rng.logistic(eta + level) > 0),
        share=rng.binomial(weight, 1 / (1 + np.exp(-eta))) / weight,
        count=rng.poisson(np.exp(eta / 2 + level)),
        scattered=rng.poisson(rng.gamma(2, np.exp(eta / 2))),
        cost=rng.gamma(4, np.exp(eta / 2)),
        wait=rng.exponential(np.exp(eta / 2)),
        curved=rng.normal(spline_basis("ns", x, (-2, -0.6, 0.6, 2)) @ [-3, -2, 2] + z),
        grade=np.digitize(rng.logistic(eta), [-1, 0, 1]),
        time=start + np.minimum(event, censoring),
        died=1 * (event < censoring),
    )


def with_gaps(rows, outcome, column="x"):
    """About 40% of the column, and more often where the outcome is high."""
    risk = 2 * rows[outcome].rank(pct=True) - 1.4
    return rows.assign(**{column: rows[column].mask(np.random.default_rng(8).logistic(risk) > 0)})


def glm(family, outcome, terms="x * z", **settings):
    return FederatedGLM(family, formula=f"{outcome} ~ {terms}", **settings), outcome


MODELS = {
    "interaction": glm("gaussian", "normal"),
    "square": glm("gaussian", "bent", "I(x^2) + z"),
    "spline": glm("gaussian", "curved", f"{CURVE} + z"),
    "offset": glm("gaussian", "normal", "x:z + z + offset(x)"),
    "precisions": glm("gaussian", "precise"),
    "survey weights": glm("binomial", "event", cov_type="robust"),
    "trials": glm("binomial", "share"),
    "probit": glm("binomial", "event", link="probit"),
    "site effects": glm("poisson", "count", site_effects=True),
    "overdispersed": glm("poisson", "scattered", cov_type="robust"),
    "risk ratio": glm("poisson", "relapse", cov_type="robust"),
    "negbin": glm("negbin", "scattered"),
    "gamma": glm("gamma", "cost"),
    "ordinal": glm("ordinal", "grade"),
    "multinomial": glm("multinomial", "grade"),
    "own model": glm(Exponential, "wait"),
    "cox": (FederatedCox("Surv(start, time, died) ~ x * z + strata(stratum)"), "died"),
    "random slope": (FederatedMixed("grouped ~ x * z + (1 + x | site)"), "grouped"),
    "logistic mixed": (FederatedMixed("event ~ x * z", family="binomial"), "event"),
}
WEIGHTS = {"precisions": "w", "trials": "w", "survey weights": "survey"}


@pytest.mark.parametrize("name", MODELS)
def test_the_estimates_are_those_of_the_whole_table(name):
    (model, outcome), rows = MODELS[name], whole_table()
    given = {"sites": rows["site"], "sample_weight": rows.get(WEIGHTS.get(name))}
    whole = model.set_params(impute=0).fit(rows, **given).coef_table()
    table = model.set_params(impute=5).fit(with_gaps(rows, outcome), **given).coef_table()
    # The gaps alone move an estimate by about 0.6 of its standard error.
    assert ((table["coef"] - whole["coef"]) / table["std_err"]).abs().max() < 2
    assert (table["std_err"] / whole["std_err"]).between(0.9, 2.5).all()
    assert model.converged_ and model.n_obs_ == len(rows)


def test_the_sites_keep_their_own_slopes():
    rows, model = whole_table(), FederatedMixed("grouped ~ x * z + (1 + x | site)")
    whole = model.fit(rows).effect_covariance_.diagonal()
    model.set_params(impute=3).fit(with_gaps(rows, "grouped"))
    assert model.effect_covariance_.diagonal() == pytest.approx(whole, rel=0.2)


def test_no_value_is_drawn_at_which_a_term_is_undefined(monkeypatch):
    rows, tables = whole_table(), completed_tables(monkeypatch)
    model = FederatedGLM(formula="normal ~ log(positive) * z")
    whole = model.fit(rows).coef_
    model.set_params(impute=3).fit(with_gaps(rows, "normal", "positive"))
    assert all((table["positive"] > 0).all() for table in tables)
    assert model.coef_ == pytest.approx(whole, rel=0.1)


def test_site_effects_and_fits_by_site_are_pooled(monkeypatch):
    rows, tables = whole_table(600), completed_tables(monkeypatch)
    rows = with_gaps(rows.sort_values("site", kind="stable", ignore_index=True), "count")
    model = FederatedGLM("poisson", formula="count ~ x + z", site_effects=True, by_site="x")
    effects = model.set_params(impute=2).fit(rows, sites=rows["site"]).site_table()["coef"]
    plain = clone(model).set_params(impute=0)
    fits = [clone(plain).fit(rows.assign(**table), sites=rows["site"]) for table in tables]
    each = [fit.site_table()["coef"] for fit in fits]
    np.testing.assert_allclose(effects, np.mean(each, axis=0), atol=1e-6)
    slopes, errors = np.transpose([fit.by_site_table()[["coef", "std_err"]] for fit in fits])
    pooled = slopes.mean(1), np.sqrt((errors**2).mean(1) + 1.5 * slopes.var(1, ddof=1))
    assert slopes.shape == (6, 2)
    np.testing.assert_allclose(model.by_site_table()[["coef", "std_err"]].T, pooled, rtol=1e-5)


def test_a_table_without_a_complete_row():
    rows = whole_table().assign(other=lambda rows: np.random.default_rng(9).normal(size=len(rows)))
    rows = rows.sort_values("other", ignore_index=True)
    model = FederatedGLM(formula="normal ~ x * z + other")
    whole = model.fit(rows).coef_table()
    for turn, name in enumerate(["x", "z", "other"]):
        rows.loc[turn::3, name] = np.nan
    table = model.set_params(impute=5).fit(rows).coef_table()
    assert ((table["coef"] - whole["coef"]) / table["std_err"]).abs().max() < 2


def test_chains_that_still_drift_are_reported(monkeypatch):
    monkeypatch.setattr(pooling, "EXTRA_CYCLES", 1)
    model = FederatedGLM("binomial", formula="event ~ x * z", impute=5, impute_cycles=1)
    with pytest.warns(Warning, match="still drift after 3 cycles; raise impute_cycles"):
        assert not model.fit(with_gaps(whole_table(), "event")).converged_


def test_a_secure_study_takes_at_most_twelve_exchanges(tmp_path):
    with_gaps(whole_table(600), "normal").to_csv(path := tmp_path / "rows.csv", index=False)
    analyses = {
        FederatedGLM: {"formula": "event ~ x * z", "family": "binomial", "impute": 20},
        FederatedCox: {"formula": "Surv(time, died) ~ x * z", "impute": 20},
        FederatedMixed: {"formula": "grouped ~ x * z", "impute": 20},
    }
    entries = [
        {"name": k.__name__, "model": k.__name__, "settings": v} for k, v in analyses.items()
    ]
    study = Study({"secure": True, "data": {"site": "site"}, "analysis": entries})
    floored = study.run(path)
    assert not floored.failures and floored.n_exchanges <= 12
    # Under floors the draws are secret, and so differ from a direct fit's.
    results = study.run(path, min_level_count=1)
    for kind, settings in analyses.items():
        found, direct = results[kind.__name__], kind(**settings).fit(Sites(path, site="site"))
        assert found.n_exchanges_ <= 12
        np.testing.assert_allclose(found.coef_, direct.coef_, rtol=1e-6)
        np.testing.assert_allclose(found.covariance_, direct.covariance_, rtol=1e-3, atol=1e-7)
