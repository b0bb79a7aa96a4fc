"""Formulas, the negative binomial, tests of terms and effects by site, on the rows of `trial()`.

The values are from R 4.2 with MASS and metafor, on the pooled rows.
"""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from scipy.special import gammaln

import fedspan
from fedspan import FederatedGLM, FedspanWarning, Sites, likelihood_ratio_test
from fedspan.core.errors import DataError, SettingError
from fedspan.models.glm.negbin import NegativeBinomial
from fedspan.regression.nesting import nested_tests
from tests.support.glm_cases import FAMILIES, trial

pytestmark = pytest.mark.filterwarnings("error::fedspan.FedspanWarning")
ROWS = trial()


def fit(family, terms, rows=ROWS, extras=None, **settings):
    formula = terms if "~" in terms else f"{family} ~ {terms}"
    model = FederatedGLM(family, formula=formula, **settings)
    return model.fit(rows, sites=rows["site"], **(extras or {}))


def assert_table(table, coefficients, errors):
    assert np.abs((table["coef"] - coefficients) / errors).max() < 1e-6
    np.testing.assert_allclose(table["std_err"], errors, rtol=1e-6)


def test_a_negative_binomial_is_glm_nb():
    model = fit("negbin", "age + arm + stage + offset(log(time))")
    assert_table(
        model.coef_table(),
        [-1.815943861, 0.03113617771, -0.4481238706, 0.3296322762, 0.5552687849],
        [0.3833140561, 0.00553795086, 0.104899883, 0.1335798444, 0.1321149843],
    )
    figures = model.theta_, model.aic_, model.deviance_
    assert figures == pytest.approx((1.300266634, 1841.444327, 508.3796568), rel=1e-7)
    assert "θ 1.3 (standard error 0.1495)" in model.summary()
    assert model.n_exchanges_ <= 2 + 10
    smaller = fit("negbin", "age + arm + offset(log(time))")
    assert likelihood_ratio_test(model, smaller)[:2] == pytest.approx((17.58055375, 2))
    exposed = fit("negbin", "age + arm + stage", extras={"exposure": ROWS["time"]})
    np.testing.assert_allclose(exposed.predict(ROWS, exposure=ROWS["time"]), model.predict(ROWS))


def test_a_weighted_negative_binomial_with_site_effects():
    model = fit("negbin", "age + arm", extras={"sample_weight": ROWS["time"]}, site_effects=True)
    assert_table(
        pd.concat([model.site_table(), model.coef_table()]),
        [-0.4793030844, -0.6043742992, -0.5179762547, -0.9951742116, 0.03092663846, -0.5237006669],
        [0.2918501898, 0.3073450346, 0.3122495097, 0.3110868575, 0.004552977551, 0.08275523431],
    )
    assert (model.theta_, model.aic_) == pytest.approx((1.062318731, 3441.671021), rel=1e-7)


def test_the_negative_binomial_of_hospital_stays(shared_data):
    model = FederatedGLM("negbin", formula="los ~ hmo + white + type2 + type3")
    model.fit(Sites(shared_data / "tables" / "medpar.csv", site="provnum"))
    assert_table(model.coef_table().loc[["hmo"]], -0.0679552, 0.0532137)
    assert model.theta_ == pytest.approx(2.243376, abs=1e-6)
    assert model.n_exchanges_ <= 2 + 10


def test_counts_that_vary_too_little_give_the_poisson_model():
    rows = ROWS.assign(negbin=2 + ROWS["binomial"])
    model, poisson = (fit(family, "negbin ~ age", rows) for family in ("negbin", "poisson"))
    assert (model.converged_, model.theta_) == (True, np.inf)
    pd.testing.assert_frame_equal(model.coef_table(), poisson.coef_table())
    assert "θ is infinite" in model.summary()


@pytest.mark.parametrize("alpha", [1e-4, 0.033, 0.034, 2.0])
def test_the_likelihood_and_its_derivatives_in_alpha(alpha):
    y, mean, h = np.array([0.0, 1, 7, 300]), np.array([0.1, 4, 5, 200]), 1e-4 * alpha
    family = NegativeBinomial(alpha=alpha)
    expected = stats.nbinom.logpmf(y, 1 / alpha, 1 / (1 + alpha * mean))
    np.testing.assert_allclose(
        family.in_alpha(np.log(mean), y)[0], expected + gammaln(y + 1), rtol=1e-9
    )
    below, at, above = (
        np.array(NegativeBinomial(alpha=alpha + k * h).in_alpha(np.log(mean), y))
        for k in (-1, 0, 1)
    )
    np.testing.assert_allclose((above - below)[:2] / (2 * h), at[1:], rtol=1e-4, atol=1e-6)


def test_a_formula_with_an_interaction_and_a_spline(tmp_path):
    model = fit("binomial", "arm * stage + ns(age, knots=c(58, 68), Boundary.knots=c(40, 85))")
    assert_table(
        model.coef_table().iloc[[0, 1, 3, 5, 8]],
        [-1.070496144, -0.9741485457, 0.2620331973, 3.258274476, 0.8612647533],
        [0.6184836089, 0.3456425047, 0.3253955982, 1.287126486, 0.4751163938],
    )
    assert model.joint_tests()["df"].tolist() == [2, 3, 2]
    model.save(tmp_path / "run")
    loaded = fedspan.load(tmp_path / "run")
    assert loaded.summary() == model.summary()
    assert loaded.predict(ROWS).sum() == pytest.approx(ROWS["binomial"].sum())


def test_a_formula_computes_its_outcome_and_offset():
    model = fit("gaussian", "log(gamma) ~ age + I(age^2) + arm + offset(time / 10)")
    assert_table(
        model.coef_table(),
        [1.600235721, -0.04154531035, 0.0005412912403, -0.5325417713],
        [1.205916617, 0.03792761868, 0.0002955729646, 0.0748253477],
    )
    y = np.log(ROWS["gamma"])
    assert np.sum((y - model.predict(ROWS)) ** 2) == pytest.approx(model.deviance_)
    assert model.score(ROWS, ROWS["gamma"]) == pytest.approx(1 - model.deviance_ / y.var() / 479)


@pytest.mark.parametrize("terms", ["0 + stage + age", "poly(age, 5, raw=TRUE) + stage"])
@pytest.mark.parametrize("site_effects", [False, True])
def test_formulas_without_an_intercept_or_with_ill_conditioned_columns(terms, site_effects):
    model = fit("gaussian", terms, site_effects=site_effects)
    powers = "".join(f" + I((age / 10 - 6)**{k})" for k in range(2, 6)) * ("poly" in terms)
    pooled = smf.ols(f"gaussian ~ stage + age{powers}{' + site' * site_effects}", ROWS).fit()
    np.testing.assert_allclose(model.predict(ROWS, sites=ROWS["site"]), pooled.predict(), atol=1e-8)


#: For `~ age + arm + stage`: the p-value of anova(test="LRT") and Wald's χ² for stage; Cochran's Q
#: for arm, and its estimate and standard error at site A.
TERMS = {
    "gaussian": (7.615123907e-08, 32.78108897, 5.754770422, -0.2302030396, 0.32814277),
    "binomial": (0.01377144227, 8.487059647, 1.825552595, -0.17479103, 0.7152655213),
    "poisson": (3.390006005e-17, 71.14141631, 19.94299906, 0.1271316087, 0.1739087421),
    "gamma": (6.841227857e-10, 41.62984923, 26.21701786, -0.1631694454, 0.2293947473),
}


@pytest.mark.parametrize("family", TERMS)
def test_tests_of_a_term_and_its_effect_by_site(family):
    larger = fit(family, "age + arm + stage", by_site="arm")
    smaller = FederatedGLM(family).fit(ROWS[["arm", "age"]], ROWS[family], sites=ROWS["site"])
    test, joint = likelihood_ratio_test(smaller, larger), larger.joint_tests().loc["stage"]
    wald = joint["statistic"] * (1 if np.isnan(joint["df_denominator"]) else 2)
    own = larger.by_site_table().loc["A", ["coef", "std_err"]]
    found = test.p_value, wald, larger.heterogeneity().loc["arm=drug", "q"], *own
    np.testing.assert_allclose(found, TERMS[family], rtol=1e-6)
    assert (test.df, test.added) == (2, ("stage",))


@pytest.mark.parametrize("site_effects", [False, True])
def test_heterogeneity_is_metafors(site_effects):
    model = fit("poisson", "age + arm + stage", by_site=["ARM", "stage"], site_effects=site_effects)
    table = model.heterogeneity()
    assert list(table.index) == ["arm=drug", "stage=II", "stage=III"]
    expected = [4, -0.3577468565, 0.06209596627, 19.94299906, 3, 0.0001744225301, 0.849571271]
    np.testing.assert_allclose(table.iloc[0, :7], expected, rtol=1e-6)


def test_a_site_that_cannot_estimate_a_term_alone_is_left_out():
    rows = ROWS.copy()
    rows.loc[rows["site"] == "A", "arm"] = "drug"
    rows.loc[(rows["site"] == "B") & (rows["arm"] == "drug"), "binomial"] = 0
    # At C it is another term that is separated, and at D another that is constant.
    rows.loc[(rows["site"] == "C") & (rows["stage"] == "III"), "binomial"] = 1
    rows.loc[rows["site"] == "D", "age"] = 50
    with pytest.warns(FedspanWarning, match="is always"):
        model = fit("binomial", "age + arm + stage", rows, by_site="arm")
    table = model.by_site_table()
    assert table["coef"].isna().tolist() == [True, True, False, False]
    alone = {
        "C": smf.logit(
            "binomial ~ age + arm + stage", rows.query("site == 'C' and stage != 'III'")
        ),
        "D": smf.logit("binomial ~ arm + stage", rows.query("site == 'D'")),
    }
    for site, own in alone.items():
        own = own.fit(disp=False)
        assert_table(table.loc[[site]], own.params["arm[T.drug]"], own.bse["arm[T.drug]"])
    assert "over the 2 of 4 sites that can estimate it alone" in model.summary()


def test_tiny_sites_do_not_invent_heterogeneity():
    rng = np.random.default_rng(0)
    sites = np.repeat(np.arange(240), [3] * 200 + [25] * 40)
    X, y = rng.normal(size=(1600, 1)), rng.normal(size=1600)
    with pytest.warns(FedspanWarning, match="sites are small"):
        found = FederatedGLM(by_site="x0").fit(X, y, sites=sites).heterogeneity().iloc[0]
    assert found["sites"] == 40
    assert found["p_value"] > 0.01


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("effects", ["", " + site"])
def test_errors_clustered_by_patient(family, effects):
    def pooled(rows, effects=""):
        groups = pd.factorize(rows["site"] + rows["patient"].astype(str))[0]
        model = smf.glm(f"{family} ~ arm + age{effects}", rows, family=FAMILIES[family])
        model.hessian = partial(model.hessian, observed=False)  # as in R's sandwich
        found = model.fit(tol=1e-13, cov_type="cluster", cov_kwds={"groups": groups})
        return found.params["arm[T.drug]"], found.bse["arm[T.drug]"]

    extras = {"cluster": ROWS["patient"]}
    model = fit(family, "arm + age", extras=extras, by_site="arm", site_effects=bool(effects))
    assert_table(model.coef_table().loc[["arm=drug"]], *pooled(ROWS, effects))
    assert_table(model.by_site_table().loc[["D"]], *pooled(ROWS[ROWS["site"] == "D"]))
    assert f"by 'patient' ({ROWS.groupby(['site', 'patient']).ngroups} clusters)" in model.summary()


def test_models_that_cannot_be_compared_say_why():
    model = fit("poisson", "age + arm")
    others = {
        "not nested: only the smaller has 'age'": fit("poisson", "arm + stage"),
        "fitted to 479 and 480 rows": fit("poisson", "age", ROWS[1:]),
        "differ in their rows": fit("poisson", "age", ROWS.assign(age=ROWS["age"] + 1)),
        "differ in their family": fit("negbin", "poisson ~ age"),
        "differ in their .*weights or offsets": fit("poisson", "age + offset(time)"),
        "robust or clustered": fit("poisson", "age", cov_type="robust"),
        "a penalty": fit("poisson", "age", alpha=0.1),
        "no more coefficients": model,
        "takes fitted models": FederatedGLM(),
    }
    for message, other in others.items():
        with pytest.raises(SettingError, match=message):
            likelihood_ratio_test(model, other)


def test_each_model_is_tested_against_the_next_below_it():
    terms = {"crude": "arm", "adjusted": "arm + stage", "varying": "stage * arm", "age": "age"}
    records = {name: fit("binomial", right)._record for name, right in terms.items()}
    records["fewer"] = fit("binomial", "age + time", ROWS[5:])._record
    table, notes = nested_tests(records)
    assert table[["smaller", "larger", "added", "df"]].to_numpy().tolist() == [
        ["crude", "adjusted", "stage", 2],
        ["adjusted", "varying", "stage:arm", 2],
    ]
    assert len(notes) == 1
    assert "'age' is not tested against 'fewer'" in notes[0]


def test_the_event_is_chosen_declared_or_announced():
    X, y = ROWS[["age"]], np.array(["recovered", "died"])[ROWS["binomial"]]
    coded = FederatedGLM("binomial").fit(X, ROWS["binomial"])
    with pytest.warns(FedspanWarning, match="odds of 'y' = 'recovered'.*--positive"):
        np.testing.assert_allclose(FederatedGLM("binomial").fit(X, y).coef_, -coded.coef_)
    declared = pd.Series(pd.Categorical(y, ["recovered", "unused", "died"]))
    for model in (
        FederatedGLM("binomial", positive="Died").fit(X, y),
        FederatedGLM("binomial").fit(X, declared),
        FederatedGLM("binomial").fit(X, declared.array),
    ):
        assert model.classes_.tolist() == ["died", "recovered"]
        np.testing.assert_allclose(model.predict_proba(X)[:, 0], coded.predict(X))
        np.testing.assert_allclose(model.predict(X), coded.predict(X))
        assert model.score(X, y) == pytest.approx(coded.score(X, ROWS["binomial"]))
    overruled = FederatedGLM("binomial", positive="recovered").fit(X, declared)
    np.testing.assert_allclose(overruled.coef_, -coded.coef_)
    survived = FederatedGLM("binomial", positive=False).fit(X, y == "died")
    np.testing.assert_allclose(survived.coef_, -coded.coef_)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("binomial", {"positive": "2"}, "has the classes '0', '1'"),
        ("poisson", {"positive": 1}, "the event of a binomial"),
        ("negbin", {"alpha": 1}, "cannot be combined with a penalty"),
        ("negbin", {"solver": "fedsplit"}, "needs the solver newton"),
        ("gamma", {"by_site": "agee"}, "did you mean 'age'"),
        ("gamma", {"by_site": "intercept"}, "site_effects gives"),
        ("gamma", {"by_site": 1}, "by_site takes column names"),
        ("gamma", {"impute": 1}, "from 2 to 200"),
        ("gamma", {"impute": True}, "impute"),
    ],
    ids=str,
)
def test_a_setting_that_cannot_work_is_refused(family, settings, message):
    with pytest.raises((SettingError, DataError), match=message):
        fit(family, "age", **settings)


def test_overdispersion_is_remarked_on_only_where_there_is_some():
    def remarked(y, **extras):
        return "The counts vary" in FederatedGLM("poisson").fit(X, y, **extras).summary()

    rng = np.random.default_rng(0)
    X, time = rng.normal(size=(2000, 1)), rng.uniform(20, 80, 2000)
    counts, spread = rng.poisson(3, 2000), rng.gamma(2, 0.5, 2000)
    assert not remarked(counts, sample_weight=np.full(2000, 5))
    assert not remarked(rng.poisson(time / 10) / time, sample_weight=time)
    # An event soon after entry adds thousands to Pearson's statistic.
    brief = rng.exponential(size=2000).clip(max=0.3)
    assert not remarked(1 * (brief < 0.3), exposure=np.where(brief == brief.min(), 1e-5, brief))
    assert remarked(rng.poisson(3 * spread))
    assert remarked(rng.poisson(3 * spread), sample_weight=np.full(2000, 5))
    assert remarked(rng.poisson(time / 10 * spread) / time, sample_weight=time)


@pytest.mark.parametrize("theta", [0.05, 1e9])
def test_a_negative_binomial_needs_few_exchanges_however_the_counts_scatter(theta):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(300, 2))
    y = rng.poisson(300 * np.exp(X[:, 0]) * rng.gamma(theta, 1 / theta, 300))
    assert FederatedGLM("negbin").fit(X, y).n_exchanges_ - 2 <= 10


def test_the_summary_gives_a_splines_knots():
    model = FederatedGLM(formula="~ ns(x0, knots=5, Boundary.knots=c(1, 9))")
    text = model.fit(np.arange(12.0)[:, None], np.arange(12) % 5).summary()
    assert "boundary knots at 1 and 9 and inner knots at 5." in text
