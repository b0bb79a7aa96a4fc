"""Propensity weights, against a stacked sandwich and R's survey in fixtures/r_effects.py."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fedspan import FederatedCox, FederatedGLM, FederatedMixed, Study
from fedspan.core.errors import DataError, SettingError
from fedspan.data.accounting import SINGLED_OUT
from tests.fixtures.r_effects import expected, table
from tests.support.agreement import assert_same_estimates

pytestmark = pytest.mark.filterwarnings("ignore::fedspan.FedspanWarning")
ROWS, R, PROPENSITY = table(), expected(), "t ~ x + z + g"
BY_NAME = "arm == 'new' ~ x + z + g"
LOGISTIC = {"family": "binomial", "formula": "sick ~ t"}
CASES = {
    "ATE": (FederatedGLM, LOGISTIC),
    "ATT": (FederatedGLM, LOGISTIC | {"estimand": "ATT"}),
    "overlap": (FederatedGLM, LOGISTIC | {"estimand": "overlap"}),
    "trimmed": (FederatedGLM, LOGISTIC | {"formula": "sick ~ t + x", "trim": 4}),
    "linear": (FederatedGLM, {"formula": "y ~ t + h", "estimand": "ATT"}),
    "cox": (FederatedCox, {"formula": "Surv(exact, status) ~ t + cluster(id)"}),
}


def fit(kind=FederatedGLM, rows=ROWS, **settings):
    return kind(**{"propensity": PROPENSITY} | settings).fit(rows, sites=rows["site"])


@pytest.mark.parametrize("case", CASES)
def test_errors_allow_for_the_estimated_weights(case):
    kind, settings = CASES[case]
    found = fit(kind, **settings).coef_table()
    assert_allclose(found["coef"], R["weighted"][case]["coef"], 1e-6)
    assert_allclose(found["std_err"], R["weighted"][case]["std_err"], 1e-5)


def test_subgroups_are_weighted_too():
    first = fit(**LOGISTIC, effect="t", subgroups="h").subgroup_table().iloc[0]
    coef, error = (R["weighted"]["subgroups"][key][1] for key in ("coef", "std_err"))
    assert_allclose(np.log(first[["estimate", "ci_high"]]), [coef, coef + 1.959964 * error], 1e-5)


def test_survival_curves_are_weighted_too():
    model = fit(FederatedCox, formula="Surv(exact, status) ~ t", curves="t", times=[5, 20])
    found = model.survival_table().query("time > 0")["survival"]
    assert_allclose(found, R["curves"], 1e-6)


def test_balance_and_the_effective_size_equal_rs():
    model = fit(**LOGISTIC)
    found = model.balance_table().loc[["x", "z"]]
    assert_allclose(found.T, [R["balance"]["before"], R["balance"]["after"]], 1e-6)
    assert_allclose(model._fitted.weighting["effective"], R["balance"]["effective"], 1e-6)
    assert model.predict(ROWS[["t"]]).shape == (600,)


def test_overlap_weights_balance_every_column_exactly():
    assert_allclose(fit(**LOGISTIC, estimand="overlap").balance_table()["after"], 0, atol=1e-8)


def test_capped_and_extreme_weights_are_counted_and_described():
    assert fit(**LOGISTIC, trim=4)._fitted.weighting["extreme"] == R["balance"]["over_4"]
    rows = ROWS.assign(x=ROWS["x"].mask((ROWS["t"] == 1) & (ROWS.index < 12), -5))
    with pytest.warns(UserWarning, match="arm '1' have weights above .* which has lower x"):
        fit(rows=rows, **LOGISTIC)


def test_the_treated_level_can_be_named():
    settings = {"formula": "y ~ t + h", "estimand": "ATT"}
    named = fit(propensity="arm == 'new' ~ x + z + g", **settings)
    referred = fit(propensity="arm ~ x + z + g", reference={"arm": "usual"}, **settings)
    assert_allclose([named.coef_, referred.coef_], [R["weighted"]["linear"]["coef"][1:]] * 2, 1e-6)


@pytest.mark.parametrize("treated", ["code == 1", "code == '1'", "t == 1", "other == 0"])
def test_either_of_two_codes_can_be_named_as_treated(treated):
    rows = ROWS.assign(code=2 - ROWS["t"], other=1 - ROWS["t"])
    model = fit(rows=rows, formula="y ~ t + h", estimand="ATT", propensity=f"{treated} ~ x + z + g")
    for column, answer in R["weighted"]["linear"].items():
        assert_allclose(model.coef_table()[column], answer, 1e-5)


def test_rows_that_lack_a_propensity_column_are_dropped():
    model = fit(rows=ROWS.assign(z=ROWS["z"].mask(ROWS.index < 30)), **LOGISTIC)
    assert_allclose(model.coef_, fit(rows=ROWS[30:], **LOGISTIC).coef_)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"propensity": "~ x"}, "must name the treatment"),
        ({"propensity": "t ~ ."}, "list its terms"),
        ({"propensity": "g ~ x"}, "two arms"),
        ({"propensity": "t ~ x + y"}, "on both sides"),
        ({"propensity": "arm ~ x", "estimand": "ATT"}, "nothing says which"),
        ({"propensity": "arm == 'old' ~ x"}, "no level 'old'"),
        ({"propensity": None, "trim": 5}, "set propensity too"),
        ({"impute": 5}, "would bias"),
        ({"kind": FederatedMixed}, "follow from its random effects"),
    ],
)
def test_what_has_no_meaning_is_refused(settings, reason):
    with pytest.raises(SettingError, match=reason):
        fit(formula="y ~ t", **settings)


def test_people_who_can_only_be_in_one_arm_are_refused():
    with pytest.raises(DataError, match="'g=c' decide 't'"):
        fit(rows=ROWS.assign(t=ROWS["t"] * (ROWS["g"] != "c")), **LOGISTIC)


def test_a_plan_cannot_set_capped_weights_beside_the_same_ones_uncapped():
    settings = [LOGISTIC | {"propensity": PROPENSITY} | own for own in ({}, {"trim": 4})]
    entries = [
        {"name": n, "model": "FederatedGLM", "settings": s}
        for n, s in zip("ab", settings, strict=True)
    ]
    with pytest.raises(SettingError, match="few people whose weights are capped"):
        Study({"analysis": entries})


def test_a_person_alone_in_a_cell_of_both_models_is_left_out(tmp_path):
    # The sandwich multiplies the two models' scores, and that entry would be their residual.
    rows = ROWS.query("site >= 's08'")
    rows.drop(rows.query("h == 'F' and g == 'c'").index[1:]).to_csv(path := tmp_path / "rows.csv")
    settings = LOGISTIC | {"formula": "sick ~ t + h", "propensity": PROPENSITY}
    plan = {"model": "FederatedGLM", "data": {"site": "site"}, "settings": settings}
    with pytest.warns(UserWarning, match="left out of every analysis: .* a cell of 'g:h' has"):
        (model,) = Study(plan).run(path).values()
    assert model.dropped_rows_[SINGLED_OUT] >= 1


def test_a_secure_study_gives_the_direct_results(tmp_path, caplog):
    rows = ROWS.query("site >= 's08'")
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    effects = LOGISTIC | {"effect": "t", "subgroups": ["h", "I(z > 5)"]}
    settings = {"trial": effects, "cohort": effects | {"propensity": BY_NAME, "trim": 4}}
    entries = [{"name": n, "model": "FederatedGLM", "settings": s} for n, s in settings.items()]
    results = Study({"data": {"site": "site"}, "analysis": entries}).run(path)
    assert results.failures == {} and "'arm'" not in caplog.text
    for name, own in settings.items():
        direct, found = FederatedGLM(**own).fit(rows, sites=rows["site"]), results[name]
        assert_same_estimates(found.coef_table(), direct.coef_table())
        assert_allclose(found.effect_table(), direct.effect_table(), 1e-3)
        assert_allclose(found.subgroup_table(), direct.subgroup_table(), 1e-3)
    assert_allclose(found.balance_table(), direct.balance_table(), atol=1e-6)
    assert all(count == 0 or count >= 5 for count in found._fitted.weighting["extreme"])
    assert results["trial"].n_exchanges_ <= 8 and found.n_exchanges_ <= 13
