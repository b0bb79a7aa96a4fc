"""Ordinal and multinomial models equal R's, as do GLMs under other links."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss

from fedspan import FederatedGLM, FedspanWarning
from fedspan.core.errors import DataError, SettingError
from tests.fixtures.r_families import GRADES, MODELS, TERMS, expected, table

ROWS = table()


def fit(name, rows=ROWS, **changes):
    outcome, settings, weight, _ = MODELS[name]
    model = FederatedGLM(formula=f"{outcome} ~ {TERMS}", **settings | changes)
    return model.fit(rows, sample_weight=weight and rows[weight], sites=rows["site"])


@pytest.mark.parametrize("name", MODELS)
def test_a_model_equals_rs(name):
    model, r = fit(name), expected(name)
    found = model.coef_table()
    # polr and multinom stop a quasi-Newton search, and polr's Hessian is a finite difference.
    within = 1e-6 if r["robust"] else 1e-5
    np.testing.assert_array_less(abs(found["coef"] - r["coef"]) / r["std_err"], within)
    np.testing.assert_allclose(found["std_err"], r["std_err"], rtol=within)
    assert model.deviance_ == pytest.approx(r["deviance"], rel=1e-10)
    if r["robust"]:
        robust = fit(name, cov_type="robust").coef_table()["std_err"]
        np.testing.assert_allclose(robust, r["robust"], rtol=within)
        assert model.predict(ROWS[:1]) == pytest.approx([r["first_row"]])
    else:
        risks = pd.Series(model.predict_proba(ROWS[:1])[0], model.classes_)
        in_rs_order = GRADES if "ordinal" in name else model.classes_
        np.testing.assert_allclose(risks[in_rs_order], r["first_row"], rtol=within)


def test_a_multinomial_models_robust_errors_equal_statsmodels():
    design = sm.add_constant(ROWS[["x", "z"]])
    pooled = sm.MNLogit(ROWS["kind"], design).fit(disp=False, tol=1e-12, cov_type="HC0")
    model = FederatedGLM("multinomial", cov_type="robust")
    found = model.fit(ROWS[["x", "z"]], ROWS["kind"], sites=ROWS["site"]).coef_table()
    np.testing.assert_allclose(found["coef"], pooled.params.T.to_numpy().ravel(), rtol=1e-8)
    np.testing.assert_allclose(found["std_err"], pooled.bse.T.to_numpy().ravel(), rtol=1e-8)


@pytest.mark.parametrize("name", ["ordinal", "multinomial"])
def test_the_probabilities_are_in_the_order_that_scikit_learn_assumes(name):
    model, y = fit(name), ROWS[MODELS[name][0]]
    risks = model.predict_proba(ROWS)
    assert log_loss(y, risks) == pytest.approx(-model.log_likelihood_ / len(ROWS))
    assert (model.predict(ROWS) == model.classes_[risks.argmax(axis=1)]).all()


def test_the_order_of_words_is_never_guessed():
    with pytest.raises(SettingError, match="in which order the classes of 'grade' stand"):
        fit("ordinal", levels=None)
    with pytest.raises(SettingError, match="levels lacks 'severe'"):
        fit("ordinal", levels=GRADES[:3])
    declared = ROWS.assign(grade=pd.Categorical(ROWS["grade"], GRADES, ordered=True))
    numbered = ROWS.assign(grade=ROWS["grade"].map(dict(zip(GRADES, [0, 2, 10, 11], strict=True))))
    for rows in (declared, numbered):
        found = fit("ordinal", rows, levels=None).coef_table()["coef"]
        np.testing.assert_allclose(found, fit("ordinal").coef_table()["coef"])


def test_two_classes_give_a_logistic_model():
    logistic, ordinal, multinomial = (
        FederatedGLM(family, formula="sick ~ x + g").fit(ROWS).coef_table()[["coef", "std_err"]]
        for family in ("binomial", "ordinal", "multinomial")
    )
    np.testing.assert_allclose(multinomial, logistic)
    np.testing.assert_allclose(ordinal[:-1], logistic[1:])
    np.testing.assert_allclose(ordinal.iloc[-1] * [-1, 1], logistic.iloc[0])


def test_a_class_that_a_level_never_has_gets_an_infinite_coefficient():
    rows = ROWS.query("not (g == 'c' and kind == 'foot')")
    with pytest.warns(ConvergenceWarning), pytest.warns(FedspanWarning, match="by 'foot:g=c'"):
        errors = fit("multinomial", rows).coef_table()["std_err"]
    assert list(errors.index[errors.isna()]) == ["foot:g=c"]


def test_a_risk_ratio_that_would_need_a_risk_above_1_says_so():
    rows = pd.DataFrame({"x": np.arange(60.0), "y": np.r_[np.arange(40) % 4 == 0, [1] * 20]})
    with pytest.raises(DataError, match="edge of what the link allows"):
        FederatedGLM("binomial", link="log", formula="y ~ x").fit(rows)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("probit", {"link": "sqrt"}, "the link of the family binomial"),
        ("additive counts", {"link": "probit"}, "the link of the family poisson"),
        ("probit", {"site_effects": True}, "site_effects needs a family under its usual link"),
        ("probit", {"levels": [0, 1]}, "levels is for"),
        ("ordinal", {"alpha": 0.1}, "cannot be combined with a penalty"),
        ("ordinal", {"fit_intercept": False}, "no intercept to leave out"),
        ("ordinal", {"site_effects": True}, "site_effects needs"),
        ("multinomial", {"positive": "car"}, "positive names the event"),
        ("multinomial", {"solver": "fedsplit"}, "needs the solver newton"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(name, changes, message):
    with pytest.raises(SettingError, match=message):
        fit(name, **changes)


def test_the_log_link_refuses_an_outcome_whose_mean_is_negative():
    with pytest.raises(DataError, match="needs a mean above 0"):
        fit("multiplicative gaussian", ROWS.assign(cost=-ROWS["cost"]))


def test_a_measurement_is_not_taken_for_classes():
    with pytest.raises(DataError, match="classes"):
        FederatedGLM("ordinal", formula="y ~ x").fit(ROWS)


def test_the_two_probabilities_add_up_where_a_log_link_passes_1():
    rows = pd.DataFrame({"x": [0] * 10 + [1] * 10, "y": [1] * 2 + [0] * 8 + [1] * 6 + [0] * 4})
    model = FederatedGLM("binomial", link="log", formula="y ~ x").fit(rows)
    np.testing.assert_allclose(model.predict_proba(pd.DataFrame({"x": [2]})), [[-0.8, 1.8]])
