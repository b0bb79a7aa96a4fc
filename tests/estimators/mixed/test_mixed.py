import warnings

import numpy as np
import pytest
from scipy import stats

import fedspan
from fedspan import FederatedGLM, FederatedMixed, FedspanWarning, Sites
from fedspan.core.errors import DataError, SettingError
from tests.fixtures.r_values import MIXED, from_r, table

ROWS = table()


def fit(formula, rows=ROWS, sample_weight=None, **settings):
    model = FederatedMixed(formula, **settings)
    return model.fit(rows, sample_weight=sample_weight, sites=rows["site"])


@pytest.mark.parametrize("name", MIXED)
def test_it_is_lme4_on_the_pooled_rows(name):
    formula, settings, weight, _ = MIXED[name]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model, r = fit(formula, sample_weight=ROWS.get(weight), **settings), from_r()["mixed"][name]
    singular = (
        np.linalg.eigvalsh(np.reshape(r["covariance"], model.effect_covariance_.shape))[0] < 1e-8
    )
    assert [w.category for w in caught] == [FedspanWarning] * bool(singular)

    found, own = model.coef_table(), model.site_table()
    assert np.abs((found["coef"] - r["coef"]) / r["std_err"]).max() < 1e-4
    assert found["std_err"].tolist() == pytest.approx(r["std_err"], rel=1e-4)
    assert model.effect_covariance_.ravel() == pytest.approx(r["covariance"], rel=2e-4, abs=1e-6)
    assert own["coef"].tolist() == pytest.approx(r["effects"], abs=1e-4)
    assert own["std_err"].tolist() == pytest.approx(r["effect_errors"], abs=1e-4)
    assert model.predict(ROWS[::60]) == pytest.approx(r["fitted"], rel=1e-4, abs=1e-4)

    stored, linear = model._fitted, "family" not in settings
    assert model.n_exchanges_ - 2 <= (10 if linear else 20)
    # With quadrature, lme4 leaves a constant out of a Poisson likelihood.
    if name != "Poisson":
        likelihood = stored.restricted_log_likelihood or model.log_likelihood_
        assert [likelihood] == pytest.approx(r["log_likelihood"], abs=1e-5)
    if linear:
        assert [model.residual_variance_**0.5] == pytest.approx(r["sigma"], rel=1e-5)
        assert stored.freedom == pytest.approx(r["df"], rel=2e-3)
    if r["joint"]:
        joint = model.joint_tests().loc["g", ["df_denominator", "statistic"]]
        assert joint.tolist() == pytest.approx(r["joint"], rel=2e-3)


def test_the_schools_and_districts(shared_data):
    exam = Sites(shared_data / "tables" / "exam.csv")
    model = FederatedMixed("normexam ~ standLRT + sex + (1 + standLRT | school)").fit(exam)
    slope = model.coef_table().loc["standLRT", :"std_err"]
    assert slope.tolist() == pytest.approx([0.5527539, 0.0201585], abs=2e-7)
    variances = model.variance_table()
    assert variances["sd"].tolist() == pytest.approx([0.29657, 0.12304, 0.74174], abs=1e-5)
    assert variances.iloc[1, 2] == pytest.approx(0.528, abs=5e-4)

    women = Sites(shared_data / "tables" / "contraception.csv", site="district")
    model = FederatedMixed("use ~ age + I(age^2) + urban", "binomial").fit(women)
    urban = model.coef_table().loc["urban=Y", :"std_err"]
    assert urban.tolist() == pytest.approx([0.6359852, 0.1189302], abs=2e-6)
    assert model.variance_table()["sd"].item() == pytest.approx(0.46773, abs=1e-5)


def test_equal_sites_give_the_analysis_of_variance():
    rows = ROWS.assign(site=np.arange(600) // 50)
    by_site = rows.groupby("site")["y"]
    between, within = 50 * by_site.mean().var(), by_site.var().mean()
    model = fit("y ~ 1", rows)
    assert model.icc_ == pytest.approx((between - within) / (between + 49 * within))
    interval = stats.ttest_1samp(by_site.mean(), 0).confidence_interval()
    assert model.coef_table().iloc[0, 4:].tolist() == pytest.approx(interval)


def test_a_variance_of_zero_is_exact_and_gives_the_ordinary_regression():
    rows = ROWS.assign(count=ROWS.even + 1)
    with pytest.warns(FedspanWarning, match="estimated as 0"):
        model = fit("count ~ x", rows, family="poisson")
    plain = FederatedGLM("poisson").fit(rows[["x"]], rows["count"], sites=rows.site)
    assert model.effect_covariance_.item() == 0
    assert model.coef_table().to_numpy() == pytest.approx(plain.coef_table().to_numpy(), rel=1e-6)
    assert model.log_likelihood_ == pytest.approx(plain.log_likelihood_)


def test_columns_may_be_passed_in_place_of_a_formula():
    model = FederatedMixed(family="poisson", random="x")
    model.fit(ROWS[["x"]], ROWS["count"], sites=ROWS.site, exposure=ROWS.days)
    r = from_r()["mixed"]["Poisson slope"]
    assert [model.intercept_, *model.coef_] == pytest.approx(r["coef"], abs=1e-5)
    some = ROWS[::60]
    found = model.predict(some[["x"]], sites=some.site, exposure=some.days)
    assert found == pytest.approx(r["fitted"], rel=1e-4)


def test_units_do_not_matter():
    expected = fit("y ~ x", random="x").coef_table().loc["x", :"std_err"]
    found = fit("y ~ x", ROWS.assign(y=ROWS.y * 1e-6 + 1e3, x=ROWS.x * 1e4 + 2e9), random="x")
    assert (1e10 * found.coef_table().loc["x", :"std_err"]).tolist() == pytest.approx(
        expected.tolist(), rel=1e-5
    )


def test_sites_that_differ_far_more_than_rows_converge():
    model = fit("y ~ x", ROWS.assign(y=ROWS.y + 1e5 * ROWS["size"]))
    within = FederatedGLM(site_effects=True).fit(ROWS[["x"]], ROWS.y, sites=ROWS.site)
    assert model.coef_ == pytest.approx(within.coef_, rel=1e-6)
    assert model.n_exchanges_ - 2 <= 10


def test_the_event_can_be_chosen():
    rows = ROWS.assign(sick=np.where(ROWS.sick, "case", "control"))
    with pytest.warns(FedspanWarning, match="'control' is taken as the event"):
        guessed = fit("sick ~ x", rows, family="binomial")
    chosen = fit("sick ~ x", rows, family="binomial", positive="case")
    assert chosen.coef_ == pytest.approx(-guessed.coef_)
    assert chosen.coef_ == pytest.approx(fit("sick ~ x", family="binomial").coef_)


def test_collinear_and_separating_columns_are_named():
    with pytest.warns(FedspanWarning, match=r"'I\(2 \* x\)' is a combination of 'x'"):
        found = fit("y ~ x + I(2*x) + z + g + size").coef_table()["coef"]
    assert found.dropna().tolist() == pytest.approx(
        from_r()["mixed"]["intercept"]["coef"], abs=1e-6
    )
    rows = ROWS.assign(sick=ROWS.sick * (ROWS.g != "c"))
    with pytest.warns(FedspanWarning, match="rises without end along 'g=c',"):
        found = fit("sick ~ x + g", rows, family="binomial").coef_table()
    without = fit("sick ~ x + g", rows.query("g != 'c'"), family="binomial").coef_table()
    assert found.iloc[:3, :2].to_numpy() == pytest.approx(without.iloc[:, :2].to_numpy(), rel=1e-4)


def test_each_site_alone_is_its_own_regression():
    found = fit("sick ~ x + h", family="binomial", by_site="x")
    plain = FederatedGLM("binomial", formula="sick ~ x + h", by_site="x").fit(ROWS, sites=ROWS.site)
    expected = plain.by_site_table().to_numpy()
    assert found.by_site_table().to_numpy() == pytest.approx(expected, rel=1e-5, nan_ok=True)
    assert found.heterogeneity()["q"].item() == pytest.approx(plain.heterogeneity()["q"].item())


def test_nested_models_are_compared_by_maximum_likelihood():
    small, large = (fit(formula, reml=False) for formula in ("y ~ x", "y ~ x + g"))
    gain = 2 * (large.log_likelihood_ - small.log_likelihood_)
    assert fedspan.likelihood_ratio_test(small, large)[:2] == (pytest.approx(gain), 2)
    with pytest.raises(SettingError, match="not REML"):
        fedspan.likelihood_ratio_test(small, fit("y ~ x + g"))
    with pytest.raises(SettingError, match="random effects"):
        fedspan.likelihood_ratio_test(small, fit("y ~ x + g", reml=False, random="x"))


def test_a_new_site_gets_the_fixed_effects(tmp_path):
    fit("y ~ x", random="x").save(tmp_path / "run")
    model = fedspan.load(tmp_path / "run")
    fixed = model.intercept_ + model.coef_ * ROWS.x[:3].to_numpy()
    assert model.predict(ROWS[:3]) == pytest.approx(fixed)
    with pytest.warns(FedspanWarning, match="no effects for 'new'"):
        assert model.predict(ROWS[:3], sites="new") == pytest.approx(fixed)
    own = model.site_table().loc["s00", "coef"].to_numpy() @ [np.ones(3), ROWS.x[:3]]
    assert model.predict(ROWS[:3], sites="s00") == pytest.approx(fixed + own)


@pytest.mark.parametrize(
    ("formula", "change", "settings", "message"),
    [
        ("y ~ x", {"site": "one"}, {}, "at least two sites"),
        ("y ~ x", {"site": range(600)}, {}, "too few"),
        ("y ~ x", {}, {"random": "z"}, "must be a term of the model too"),
        ("y ~ size", {"size": ROWS["size"] > 0}, {"random": "size"}, "varies within sites"),
        ("y ~ x", {"y": 2 * ROWS.x}, {}, "fit the outcome exactly"),
        ("y ~ x", {"y": 2 * ROWS.x + ROWS["size"]}, {}, "fit the outcome exactly"),
        ("y ~ x + (0 + x | site)", {}, {}, "always have a random intercept"),
        ("y ~ x + (1 + x | g)", {}, {}, "is not the site"),
        ("y ~ x + (1 | site) + (1 | g)", {}, {}, "one random part"),
        ("y ~ x + (1 + x || site)", {}, {}, "one bar"),
        ("y ~ x", {}, {"family": "gamma"}, "family"),
        ("g ~ x", {}, {"family": "binomial"}, "third class"),
        ("alike ~ x", {}, {"family": "poisson"}, "cannot be negative"),
    ],
)
def test_bad_input_is_refused(formula, change, settings, message):
    with pytest.raises((DataError, SettingError), match=message):
        fit(formula, ROWS.assign(**change), **settings)


@pytest.mark.filterwarnings("ignore::fedspan.FedspanWarning")
def test_a_term_may_be_typed_as_in_the_formula():
    model = fit("y ~ I(z>5) + factor(h)*x", random="I(z>5)", by_site=["factor(h)", "x:h"])
    assert list(model.variance_table().index) == ["intercept", "I(z > 5)=TRUE", "residual"]
    assert list(model.heterogeneity().index) == ["h=M", "h=M:x"]


@pytest.mark.filterwarnings("ignore::fedspan.FedspanWarning")
def test_few_sites_that_differ_widely_take_few_exchanges():
    rows = ROWS.query("site > 's07'")
    model = fit("y ~ x + z", rows.assign(y=rows.y + 40 * rows["size"]), random=["x", "z"])
    assert model.converged_ and model.n_exchanges_ - 2 <= 10
