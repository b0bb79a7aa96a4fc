"""The fit against statsmodels, glum and certified answers."""

import glum
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

from fedspan import FederatedGLM, FedspanWarning
from fedspan.models.glm import solving
from tests.support.certified import PROBLEMS, digits
from tests.support.glm_cases import FAMILIES, REAL_TABLES, disagreement, generated, real
from tests.support.solo_engine import SoloEngine

pytestmark = [
    pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning:fedspan"),
    pytest.mark.filterwarnings("ignore:standard errors clustered"),
    pytest.mark.filterwarnings("ignore:cov_type not fully supported"),
]
solvers = pytest.mark.parametrize("solver", ["newton", "fedsplit"])
families = pytest.mark.parametrize("family", FAMILIES)
SIZES = (12, 40, 40, 90)


@solvers
@pytest.mark.parametrize("name", REAL_TABLES)
def test_real_tables_match_pooled_statsmodels(shared_data, name, solver):
    case = real(shared_data, name)
    model = case.fit(solver=solver)
    assert max(disagreement(model.coef_table(), case.pooled())) < 1e-6
    assert model.converged_
    assert model.n_exchanges_ <= 12 if solver == "newton" else model.n_rounds_ <= 60


@families
@pytest.mark.parametrize("cov_type", ["classical", "robust", "cluster"])
@pytest.mark.parametrize(("solver", "site_effects"), [("newton", True), ("fedsplit", False)])
def test_weights_offsets_and_errors_match_statsmodels(family, cov_type, solver, site_effects):
    exposure = ["exposure"] * (family in ("poisson", "gamma"))
    case = generated(family, SIZES, extras=["sample_weight", "offset", *exposure])
    case.X["group"] = np.array(["b", "a", "c"])[np.arange(len(case.y)) % 3]
    model = case.fit(solver=solver, cov_type=cov_type, site_effects=site_effects)
    pooled = case.pooled(cov_type, site_effects)
    assert model.converged_
    assert max(disagreement(model.coef_table(), pooled)) < 1e-7
    assert (model.deviance_, model.aic_, model.dispersion_, model.df_resid_) == pytest.approx(
        (pooled.deviance, pooled.aic, pooled.scale, pooled.df_resid), rel=1e-7
    )
    del case.extras["sample_weight"]
    predicted = model.predict(case.X, sites=case.sites, **case.extras)
    np.testing.assert_allclose(predicted, pooled.fittedvalues, atol=1e-7)
    if site_effects and cov_type != "cluster":
        assert max(disagreement(model.site_table(), pooled)) < 1e-7


@families
def test_real_sites_give_the_same_table(family):
    case = generated(family, (12, 30, 30), width=2, extras=["sample_weight"])
    settings = {"solver": "fedsplit", "site_effects": family != "gamma", "cov_type": "robust"}
    alone, batched = (case.fit(engine=e, **settings).coef_table() for e in (SoloEngine(), "local"))
    np.testing.assert_allclose(alone, batched, rtol=1e-5)


def test_gaussian_tests_and_intervals_are_those_of_ordinary_least_squares():
    case = generated("gaussian", (3, 4, 5))
    table, pooled = case.fit().coef_table(0.9), sm.OLS(case.y, sm.add_constant(case.X)).fit()
    np.testing.assert_allclose(table["statistic"], pooled.tvalues)
    np.testing.assert_allclose(table["p_value"], pooled.pvalues)
    np.testing.assert_allclose(table[["ci_low", "ci_high"]], pooled.conf_int(0.1))
    assert case.fit().score(case.X, case.y) == pytest.approx(pooled.rsquared)


def test_odds_ratios_and_z_tests():
    case = generated("binomial")
    table, pooled = case.fit(fit_intercept=False).coef_table(), case.pooled(fit_intercept=False)
    np.testing.assert_allclose(table["p_value"], pooled.pvalues, rtol=1e-5)
    np.testing.assert_allclose(table["ratio"], np.exp(pooled.params))
    np.testing.assert_allclose(table[["ratio_low", "ratio_high"]], np.exp(pooled.conf_int()))


def test_few_clusters_warn_and_take_t_with_one_less_degree_of_freedom():
    with pytest.warns(FedspanWarning, match="only 5 sites"):
        table = generated("poisson").fit(cov_type="cluster").coef_table()
    np.testing.assert_allclose(table["p_value"], 2 * stats.t(4).sf(table["statistic"].abs()))


@pytest.mark.parametrize("most_trials", [6, 500], ids=["few shares", "more shares than classes"])
def test_shares_of_successes_with_trials_as_weights(most_trials):
    case, rng = generated("binomial"), np.random.default_rng(0)
    trials = rng.integers(1, most_trials, len(case.y))
    successes = rng.binomial(trials, 1 / (1 + np.exp(-case.X["x0"])))
    model = FederatedGLM("binomial").fit(case.X, successes / trials, trials, sites=case.sites)
    X = sm.add_constant(case.X).rename(columns={"const": "intercept"})
    pooled = sm.GLM(np.c_[successes, trials - successes], X, sm.families.Binomial()).fit(tol=1e-13)
    assert max(disagreement(model.coef_table(), pooled)) < 1e-6
    assert (model.deviance_, model.aic_) == pytest.approx((pooled.deviance, pooled.aic))


def penalized_by_glum(case, **settings):
    family = {"gaussian": "normal"}.get(case.family, case.family)
    model = glum.GeneralizedLinearRegressor(family=family, gradient_tol=1e-9, **settings)
    return model.fit(case.X, case.y, **case.extras)


@families
@solvers
@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
@pytest.mark.filterwarnings("ignore:Line search failed")
def test_penalties_match_glum_with_exact_zeros(family, solver, l1_ratio):
    case = generated(family, SIZES, width=10, extras=["sample_weight", "offset"])
    case.X = case.X * np.linspace(0.2, 3, 10) + 5
    model = case.fit(solver=solver, alpha=0.1, l1_ratio=l1_ratio)
    pooled = penalized_by_glum(case, alpha=0.1, l1_ratio=l1_ratio)
    np.testing.assert_allclose(model.coef_, pooled.coef_, atol=1e-6)
    assert model.intercept_ == pytest.approx(pooled.intercept_, abs=1e-5)
    np.testing.assert_array_equal(model.coef_ == 0, pooled.coef_ == 0)
    assert (model.coef_ == 0).any() == (l1_ratio > 0)
    assert "No standard errors: a penalty" in model.summary()


@solvers
def test_a_lasso_with_more_columns_than_rows(solver):
    case = generated("gaussian", (10, 15), width=60)
    model = case.fit(solver=solver, alpha=0.05, l1_ratio=1)
    pooled = penalized_by_glum(case, alpha=0.05, l1_ratio=1)
    np.testing.assert_allclose(model.coef_, pooled.coef_, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Line search failed")
def test_very_wide_data_is_fitted_without_any_square_matrix():
    case = generated("binomial", (20, 20, 30), width=solving.MAX_DENSE_WIDTH + 1)
    model = case.fit(alpha=0.2, l1_ratio=0.5)
    pooled = penalized_by_glum(case, alpha=0.2, l1_ratio=0.5)
    np.testing.assert_allclose(model.coef_, pooled.coef_, atol=1e-5)
    np.testing.assert_array_equal(model.coef_ == 0, pooled.coef_ == 0)
    sent = [shape for step in model.traffic_["steps"].values() for shape in step["sent"].values()]
    assert max(len(shape) for shape in sent if isinstance(shape, list)) == 1
    assert (model.solver_, model.covariance_) == ("fedsplit", None)


def test_wide_data_without_a_penalty_says_what_it_lacks(monkeypatch):
    monkeypatch.setattr(solving, "MAX_DENSE_WIDTH", 3)
    case = generated("poisson")
    with pytest.warns(FedspanWarning, match="not looked for"):
        model = case.fit(solver="fedsplit")
    np.testing.assert_allclose(model.coef_table()["coef"], case.pooled().params, atol=1e-5)
    assert "too many features" in model.summary()


@solvers
@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.filterwarnings("ignore:the columns are ill-conditioned")
def test_certified_problems_split_over_sites(name, solver):
    problem = PROBLEMS[name]
    sites = np.arange(len(problem.y)) * 4 // len(problem.y)
    model = FederatedGLM(solver=solver).fit(problem.X, problem.y, sites=sites)
    table, wanted = model.coef_table(), {"Filip": 7, "Longley": 12, "Pontius": 12}.get(name, 8)
    assert model.converged_
    assert digits(table["coef"], problem.coefficients) >= wanted
    assert digits(table["std_err"], problem.errors) >= wanted


def test_ill_conditioning_is_reported_as_such():
    with pytest.warns(FedspanWarning, match="all are kept.*about 6 digits"):
        FederatedGLM().fit(PROBLEMS["Filip"].X, PROBLEMS["Filip"].y)


@families
@solvers
@pytest.mark.parametrize("own_constant", [False, True])
@pytest.mark.filterwarnings("ignore:the columns are ill-conditioned")
def test_large_offsets_and_scales_lose_no_accuracy(family, solver, own_constant):
    scales, shifts = np.array([1e-3, 1, 1e6, 1]), np.array([1e3, 1e9, 0, -1e6])
    case, tame = generated(family, SIZES), generated(family, SIZES)
    case.X = case.X * scales + shifts
    tame.X = (case.X - shifts) / scales
    if own_constant:
        case.X.insert(0, "one", 1.0)
    elif family == "gaussian":
        case.y = case.y + 1e10
        tame.y = case.y - 1e10
    model = case.fit(solver=solver, fit_intercept=not own_constant)
    assert model.converged_
    assert (
        max(disagreement(model.coef_table().iloc[1:, :2].mul(scales, axis=0), tame.pooled())) < 1e-7
    )
