"""Standardised effects, contrasts, curves and subgroups, against R's in fixtures/r_effects.py."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fedspan
from fedspan import FederatedCox, FederatedGLM, FederatedMixed, report
from fedspan.core.errors import SettingError
from fedspan.report.blocks import Table
from fedspan.study import report as study_report
from tests.fixtures.r_effects import expected, table
from tests.fixtures.r_families import GRADES

pytestmark = pytest.mark.filterwarnings("ignore::fedspan.FedspanWarning")
ROWS, R, Z = table(), expected(), 1.959963984540054


def fit(model, rows=ROWS):
    return model.fit(rows, sites=rows["site"])


def assert_standardised(model, answer, unit=1.0, rtol=1e-6):
    found = model._fitted
    assert_allclose(found.standardised.ravel() * unit, answer["means"], rtol)
    assert_allclose(found.standardised_covariance * unit**2, answer["covariance"], 10 * rtol, 1e-10)


def test_risks_their_differences_and_ratios_equal_rs():
    model = fit(FederatedGLM("binomial", formula="sick ~ g * x + h", effect="g"))
    assert_standardised(model, R["risks"])
    found = model.effect_table()
    assert list(found.columns) == ["estimate", "ci_low", "ci_high", "p_value"]
    assert_allclose(found.loc["risk", "estimate"], R["emmeans"]["means"], 1e-6)
    (a, b, _), V = R["risks"]["means"], np.array(R["risks"]["covariance"])[:2, :2]
    margin = Z * np.sqrt([-1, 1] @ V @ [-1, 1])
    assert_allclose(found.loc["risk difference", "b vs a"][:3], b - a + np.r_[0, -margin, margin])
    needed = found.loc["number needed to treat", "b vs a"]
    assert_allclose(needed[:2], [1 / (b - a), 1 / (b - a + margin)])
    assert needed["ci_high"] == (np.inf if margin > b - a else pytest.approx(1 / (b - a - margin)))
    margin = Z * np.sqrt([-1 / a, 1 / b] @ V @ [-1 / a, 1 / b])
    assert_allclose(found.loc["risk ratio", "b vs a"][:3], b / a * np.exp([0, -margin, margin]))
    # With an interaction there is no one odds ratio.
    assert "odds ratio" not in found.index


def test_counts_with_an_exposure_give_rates():
    formula = "count ~ t + x + offset(log(days))"
    model = fit(FederatedGLM("poisson", formula=formula, effect="t", cov_type="robust"))
    assert_standardised(model, R["rates"], unit=ROWS["days"].mean())
    ratio = model.effect_table().loc["rate ratio"].iloc[0, :3]
    assert_allclose(ratio, model.coef_table().loc["t", "ratio":], 1e-7)


@pytest.mark.parametrize(("family", "outcome"), [("binomial", "sick"), ("gaussian", "y")])
def test_site_effects_give_what_the_site_as_a_term_does(family, outcome):
    rows = ROWS.query("site >= 's06'")
    own = FederatedGLM(family, formula=f"{outcome} ~ t * x", effect="t", site_effects=True)
    term = FederatedGLM(family, formula=f"{outcome} ~ t * x + site", effect="t").fit(rows)
    assert_allclose(fit(own, rows).effect_table(), term.effect_table(), 1e-6)


def test_means_are_compared_by_t():
    found = fit(FederatedGLM(formula="y ~ arm * x + h", effect="arm")).effect_table()
    assert_allclose(found.loc["mean difference", "usual vs new"][:3], R["means"][0], 1e-7)


def test_an_ordinal_model_gives_each_classes_risk():
    model = fit(FederatedGLM("ordinal", levels=GRADES, formula="grade ~ t + x", effect="t"))
    assert_standardised(model, R["ordinal"], rtol=1e-4)
    assert f"risk difference of {GRADES[0]}" in model.effect_table().index


def test_an_infinite_coefficient_elsewhere_leaves_the_risks_their_errors():
    rows = ROWS.assign(sick=ROWS["sick"] * (ROWS["g"] != "c"))
    found = fit(FederatedGLM("binomial", formula="sick ~ t + g", effect="t"), rows).effect_table()
    others = rows.query("g != 'c'")
    alone = fit(FederatedGLM("binomial", formula="sick ~ t + g", effect="t"), others).effect_table()
    assert_allclose(found.loc["risk ratio"], alone.loc["risk ratio"], 1e-5)


def test_an_arm_without_events_gets_no_interval():
    rows = ROWS.assign(sick=ROWS["sick"] * (1 - ROWS["t"]))
    found = fit(FederatedGLM("binomial", formula="sick ~ t + x", effect="t"), rows).effect_table()
    assert found.loc["risk difference"].iloc[0].isna().tolist() == [False, True, True, True]


def test_a_treatment_that_other_columns_decide_has_no_effect():
    found = fit(FederatedGLM(formula="y ~ t + arm", effect="t")).effect_table()
    assert found["estimate"].isna().all()


def test_imputations_are_pooled_by_rubins_rules():
    rows = ROWS.assign(x=ROWS["x"].mask(ROWS.index % 3 == 0))
    model = fit(FederatedGLM(formula="y ~ t + x", effect="t", impute=4, impute_cycles=2), rows)
    # In a linear model, the difference of the means is the coefficient.
    found, own = model.effect_table().loc["mean difference"].iloc[0], model.coef_table().loc["t"]
    assert_allclose(found, own[["coef", "ci_low", "ci_high", "p_value"]], 1e-6)


def test_a_contrast_and_a_curve_equal_emmeans():
    formula = "sick ~ g + ns(z, knots=5, Boundary.knots=c(2, 8))"
    model = fit(FederatedGLM("binomial", formula=formula, contrasts="g=b - g=c"))
    assert_allclose(model.contrast_table()[["coef", "std_err", "p_value"]], R["contrast"], 1e-6)
    twice = model.contrast_table("-2 * g=c+2*g=b")["coef"]
    assert_allclose(twice, 2 * model.contrast_table()["coef"])
    curve = model.dose_response("z", at=[3, 7], reference=4)
    assert_allclose(curve[["coef", "std_err"]], R["curve"], 1e-6)
    assert 2 < model.dose_response("z").index.min() < model.dose_response("z").index.max() < 8


def assert_within(found, answer):
    assert_allclose(np.log(found["estimate"]), answer["coef"], 1e-6)
    assert_allclose(np.log(found["ci_high"] / found["estimate"]) / Z, answer["std_err"], 1e-5)
    assert_allclose(found["p_interaction"], answer["p"], 1e-5)


def test_subgroups_equal_emmeans_and_share_the_fits_exchanges(tmp_path):
    settings = {"formula": "sick ~ arm + x + h", "effect": "arm"}
    alone = fit(FederatedGLM("binomial", **settings))
    model = fit(FederatedGLM("binomial", subgroups=["g", "h", "I(z > 5)"], **settings))
    found = model.subgroup_table()
    for name, answer in zip(["g", "h", "I(z > 5)"], R["logistic_subgroups"].values(), strict=True):
        assert_within(found.loc[name], answer)
    cells = ROWS.query("arm == 'new'").groupby("g")["sick"].agg(["size", "sum"])
    assert_allclose(found.loc["g", ["people: new", "events: new"]], cells)
    assert_allclose(model.effect_table(), alone.effect_table(), 1e-7)
    assert model.n_exchanges_ <= alone.n_exchanges_ + 1
    model.save(tmp_path / "run")
    loaded = fedspan.load(tmp_path / "run")
    assert loaded.summary() == model.summary() and "p for interaction" in model.summary()
    assert_allclose(loaded.predict(ROWS[["arm", "x", "h"]]), alone.predict(ROWS), 1e-7)
    assert len(report.summary(model._record)["subgroups"]) == 7


@pytest.mark.parametrize("subgroup", ["g", "even", "I(z > 5)", "cut(z, c(-Inf, 5, Inf))"])
def test_people_who_lack_a_subgroup_stay_in_the_fit_as_a_level_of_their_own(subgroup):
    lacking = ROWS.index % 5 == 0
    rows = ROWS.assign(**{name: ROWS[name].mask(lacking) for name in ("g", "even", "z")})
    settings = {"formula": "sick ~ arm", "effect": "arm"}
    model = fit(FederatedGLM("binomial", subgroups=[subgroup], **settings), rows)
    assert_allclose(model.effect_table(), fit(FederatedGLM("binomial", **settings)).effect_table())
    # With no other term, each level's odds ratio is that of its own rows.
    found = model.subgroup_table()
    known = fit(FederatedGLM("binomial", subgroups=[subgroup], **settings), ROWS[~lacking])
    assert_allclose(found[:-1], known.subgroup_table(), 1e-6)
    own = fit(FederatedGLM("binomial", formula="sick ~ arm"), ROWS[lacking]).coef_table()
    assert found.index[-1][1] == "(missing)"
    assert found["estimate"].iloc[-1] == pytest.approx(own["ratio"].iloc[-1])
    assert found.filter(like="people").iloc[-1].sum() == lacking.sum()


@pytest.mark.parametrize(("lacking", "left_out"), [(60, 0), (2, 2)])
def test_a_study_keeps_those_who_lack_a_subgroup_unless_they_are_few(tmp_path, lacking, left_out):
    rows = ROWS.query("site >= 's08'").sample(frac=1, random_state=0).reset_index(drop=True)
    rows.assign(g=rows["g"].mask(rows.index < lacking)).to_csv(path := tmp_path / "d.csv")
    settings = {"family": "binomial", "formula": "sick ~ t + x", "effect": "t", "subgroups": "g"}
    table = {"model": "FederatedSummary", "data": {"target": "t", "features": ["g", "sick"]}}
    entries = [{"name": "trial", "model": "FederatedGLM", "settings": settings}]
    plan = {"data": {"site": "site"}, "analysis": [*entries, {"name": "table", **table}]}
    results = fedspan.Study(plan).run(path)
    assert results["trial"].n_obs_ == len(rows) - left_out
    direct = FederatedGLM(**settings)
    direct.fit(fedspan.Sites(path, site="site", where="g is not missing" if left_out else None))
    assert_allclose(results["trial"].subgroup_table(), direct.subgroup_table(), 1e-3)
    assert ("g: (missing)" in str(study_report.page(results._record))) == (not left_out)


def test_a_cox_models_subgroups_equal_emmeans():
    model = fit(FederatedCox("Surv(exact, status) ~ arm + x", effect="arm", subgroups="g"))
    assert_within(model.subgroup_table(), R["cox_subgroups"]["g"])
    assert_allclose(model.effect_table().iloc[0, :3], model.coef_table().iloc[0]["ratio":])


def test_a_cox_models_risks_by_a_time_equal_rs():
    settings = {"effect": "t", "horizon": [5, 20, 1000]}
    model = fit(
        FederatedCox("Surv(exact, status) ~ t + x", **settings), ROWS.query("site >= 's08'")
    )
    found, answer, known = model._fitted, R["cox_risks"], [0, 1, 3, 4]
    assert_allclose(found.standardised.ravel()[known], answer["means"], 1e-7)
    assert_allclose(found.standardised_covariance[known][:, known], answer["covariance"], 1e-4)
    table = model.effect_table()["estimate"]
    assert table["risk by 20", "1"] == pytest.approx(answer["survfit"])
    # No site follows anyone for that long.
    assert table["risk difference by 1000"].isna().all()
    assert model.baseline_table()["risk"].notna().sum() == 8


def test_risks_are_not_averaged_over_pieces_of_follow_up():
    model = FederatedCox("Surv(entry, exact, status) ~ t + x", effect="t", horizon=5)
    with pytest.raises(SettingError, match="pieces of one person's follow-up"):
        fit(model, ROWS.assign(entry=0))


def test_risks_do_not_take_a_competing_event_as_a_censoring():
    rows = ROWS.assign(cause=ROWS["status"] * (1 + ROWS.index % 2))
    settings = {"formula": "Surv(exact, cause) ~ t", "positive": 1, "horizon": 5}
    with pytest.raises(SettingError, match=r"'2' in 'cause' may be an event.* too high"):
        fit(FederatedCox(**settings), rows)
    with pytest.raises(SettingError, match=r"several values of 'cause'.* too high"):
        fit(FederatedCox("Surv(exact, cause == 1) ~ t", horizon=5), rows)
    assert fit(FederatedCox(**settings, competing=2), rows)._fitted.cautions() == []

    def risks(formula, **own):
        named = np.array(["alive", "relapse", "lost to follow-up"])[rows["cause"]]
        model = FederatedCox(formula, horizon=5, **own)
        return fit(model, rows.assign(first=rows["cause"] == 1, named=named)).baseline_table()

    first = risks("Surv(exact, first) ~ t")
    assert_allclose(risks("Surv(exact, cause) ~ t", positive=1, censored=[0, 2]), first)
    assert_allclose(risks("Surv(exact, named) ~ t", positive="relapse"), first)
    assert_allclose(risks("Surv(exact, cause > 0) ~ t"), risks("Surv(exact, status) ~ t"))


def test_a_term_that_is_derived_from_the_treatment_is_refused(tmp_path):
    ROWS.to_csv(path := tmp_path / "rows.csv", index=False)
    derive = {"drug": "arm == 'new'", "dose": "drug * x", "square": "dose^2"}
    sites = fedspan.Sites(path, site="site", derive=derive)
    for effect in ("arm", "drug"):
        with pytest.raises(SettingError, match=f"'square' is derived from '{effect}'"):
            FederatedGLM(formula=f"y ~ {effect} + square", effect=effect).fit(sites)
    derived = FederatedGLM(formula="y ~ drug * x", effect="drug").fit(sites)
    plain = fit(FederatedGLM(formula="y ~ t * x", effect="t"))
    assert_allclose(derived.effect_table(), plain.effect_table())


def test_a_mixed_model_keeps_its_own_sites_effects_beside_subgroups():
    model = fit(FederatedMixed("y ~ t + x", effect="t", subgroups="even"))
    assert_allclose(model.site_table(), fit(FederatedMixed("y ~ t + x")).site_table(), 1e-6)
    crossed = fit(FederatedMixed("y ~ t * even + x")).contrast_table("t", "t + t:even")
    assert_allclose(model.subgroup_table()["estimate"], crossed["coef"], 1e-6)


def test_a_subgroup_with_an_empty_cell_has_no_estimates():
    rows = ROWS.query("not (g == 'a' and t == 1)")
    model = fit(FederatedGLM(formula="y ~ t", effect="t", subgroups=["g", "h"]), rows)
    assert model.subgroup_table()["estimate"].isna().tolist() == [True] * 3 + [False] * 2


def test_the_sites_random_effects_summary_equals_metafors(tmp_path):
    rows, settings = ROWS.query("site >= 's06'"), {"formula": "y ~ x + z", "by_site": "x"}
    direct = fit(FederatedGLM(**settings), rows).heterogeneity()
    assert_allclose(direct.loc["x", "tau_squared":], R["sites"], 1e-7)
    assert direct.loc["x", "tau_squared"] > 0
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    plan = {"model": "FederatedGLM", "data": {"site": "site"}, "settings": settings}
    (secure,) = fedspan.Study(plan).run(path).values()
    assert_allclose(secure.heterogeneity(), direct, 1e-7)
    assert secure.by_site_table().empty


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"effect": "h"}, "must be a term"),
        ({"effect": "x"}, "2 to 12 groups"),
        ({"effect": "t", "subgroups": "z"}, "2 to 12 groups"),
        ({"effect": "t", "subgroups": "g + h"}, "one column or condition"),
        ({"effect": "t", "subgroups": "t"}, "names the treatment"),
        ({"effect": "t", "subgroups": "factor(x)"}, "the same way in both"),
        ({"effect": "t", "subgroups": "g", "formula": "y ~ t * x"}, "part of no other"),
        ({"effect": "t", "formula": "y ~ factor(t, levels=c(1, 0))"}, "derived from 't'"),
        ({"effect": "t", "alpha": 0.1}, "penalty"),
        ({"subgroups": "g"}, "name its column in effect"),
        ({"contrasts": "t - tx"}, "from '- tx' on"),
        ({"contrasts": "t - t"}, "is 0 whatever"),
    ],
)
def test_what_has_no_meaning_is_refused(settings, reason):
    with pytest.raises(SettingError, match=reason):
        fit(FederatedGLM(**{"formula": "y ~ t + x"} | settings))


def test_readers_get_no_effect_that_rests_on_a_small_count(tmp_path):
    rows = ROWS.query("site >= 's08'")
    few = rows.query("g == 'c' and t == 1 and sick == 1").index[3:]
    rows.assign(sick=rows["sick"].mask(rows.index.isin(few), 0)).to_csv(path := tmp_path / "d.csv")
    settings = {"family": "binomial", "formula": "sick ~ t", "effect": "t", "subgroups": ["g", "h"]}
    entries = [{"name": "trial", "model": "FederatedGLM", "settings": settings}]
    results = fedspan.Study({"data": {"site": "site"}, "analysis": entries}).run(path)
    page = study_report.page(results._record)
    blocks = [*page.lead, *(block for section in page.sections for block in section.blocks)]
    (table,) = (b for b in blocks if isinstance(b, Table) and b.columns[0] == "Subgroup")
    shown = {row[0]: row[1:] for row in table.rows}
    assert shown["g: c"][1].startswith("<5 / ") and shown["g: c"][2] == "–"
    # The arm's own events would give that count back, if all the other levels were shown.
    assert "*" in shown["g: a"][1] + shown["g: b"][1] and shown["g: a"][3] == "–"
    assert "–" not in shown["h: F"] and "(" in shown["h: M"][2]


@pytest.mark.parametrize(("treated_events", "words"), [(30, "more"), (10, "fewer")])
def test_a_number_needed_to_treat_says_which_way_it_goes(treated_events, words):
    events = [*(np.arange(50) < 20), *(np.arange(50) < treated_events)]
    rows = pd.DataFrame({"t": np.repeat([0, 1], 50), "y": events})
    model = FederatedGLM(formula="y ~ t", family="binomial", effect="t").fit(rows)
    assert f"Number needed to treat, for one event {words}" in model.summary()
