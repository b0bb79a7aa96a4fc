import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import fedspan
from fedspan import FederatedCox, FedspanWarning, Sites
from fedspan.core.errors import DataError, SettingError
from fedspan.models.cox.concordance import count_pairs
from fedspan.models.cox.risk_sets import RiskSets
from tests.fixtures.r_values import COX, from_r, table

ROWS = table()


def fit(formula, rows=ROWS, sample_weight=None, **settings):
    model = FederatedCox(formula, **settings)
    return model.fit(rows, sample_weight=sample_weight, sites=rows["site"])


def assert_close(model, coef, std_err, within=1e-6):
    found = model.coef_table()
    assert np.abs((found["coef"] - coef) / std_err).max() < within
    assert found["std_err"].tolist() == pytest.approx(std_err, rel=within)


@pytest.mark.filterwarnings("ignore:robust standard errors from only 12")
@pytest.mark.parametrize("name", COX)
def test_it_is_coxph_on_the_pooled_rows(name):
    formula, settings, weight, _ = COX[name]
    model, r = fit(formula, sample_weight=ROWS.get(weight), **settings), from_r()["cox"][name]
    assert_close(model, r["coef"], r["std_err"])
    assert [model.log_likelihood_] == pytest.approx(r["log_likelihood"], rel=1e-9)
    assert [model.concordance_] == pytest.approx(r["concordance"], rel=1e-8)
    assert model.proportional_hazards()["statistic"].tolist() == pytest.approx(r["zph"], rel=1e-4)
    assert model.n_exchanges_ - 2 <= 8


def test_the_lung_and_cgd_trials(shared_data):
    lung = Sites(shared_data / "tables" / "lung.csv", site="inst")
    model = FederatedCox("Surv(time, status) ~ age + sex + ph.ecog", positive=2).fit(lung)
    errors = [0.010291851, 0.181844719, 0.137822833]
    assert_close(model, [0.009561342, -0.547356677, 0.597253245], errors)
    assert model.proportional_hazards()["statistic"].iloc[-1] == pytest.approx(3.776, abs=5e-4)
    assert (model.n_obs_, model.n_exchanges_) == (226, 2 + 5)

    cgd = Sites(shared_data / "tables" / "cgd.csv", site="center")
    model = FederatedCox("Surv(tstart, tstop, status) ~ treat + age + cluster(id)").fit(cgd)
    assert model.coef_table().iloc[0, :2].tolist() == pytest.approx([-1.229137159, 0.296365450])


def test_columns_may_be_passed_in_place_of_a_formula():
    model = FederatedCox().fit(
        ROWS[["x", "z"]], ROWS.status, time=ROWS.time, strata=ROWS[["g", "h"]], sites=ROWS.site
    )
    r = from_r()["cox"]["strata"]
    assert_close(model, r["coef"], r["std_err"])
    assert "stratified by site and 'g' and 'h'" in model.summary()
    assert clone(model).get_params() == model.get_params()


def test_each_site_alone_is_its_own_coxph():
    model = fit("Surv(time, status) ~ x + h + cluster(id)", by_site="h")
    own, r = model.by_site_table(), from_r()["alone"]
    assert own.loc[list(r), ["coef", "std_err"]].to_numpy() == pytest.approx(
        np.array([*r.values()])
    )
    assert own.loc["s02"].isna().all()
    usable = own.dropna()
    weights = usable["std_err"] ** -2
    q = weights @ (usable["coef"] - np.average(usable["coef"], weights=weights)) ** 2
    assert model.heterogeneity().loc["h=M", ["sites", "q"]].tolist() == pytest.approx(
        [len(usable), q]
    )


def test_curves_are_kaplan_and_meiers():
    model = fit("Surv(start, time, status) ~ x", curves="h", times=range(1, 81))
    found = model.survival_table().loc[(["F", "M"], [5, 10, 20, 40]), :]
    for column, values in from_r()["curves"].items():
        assert found[column].tolist() == pytest.approx(values)
    followed = ROWS.query("h == 'F' and start <= 10 < time")
    assert found.loc[("F", 10), "at_risk"] == len(followed)


def test_curves_need_no_terms_and_choose_a_round_grid():
    curve = fit("Surv(exact, status) ~ 1", curves=True).survival_table().loc["all"]
    assert curve.index[:3].tolist() == [0, 2, 4]
    assert curve["events"].sum() == ROWS.status.sum()


def test_pairs_are_counted_as_by_brute_force():
    rng = np.random.default_rng(0)
    stratum, start, predictor = rng.integers(0, 4, (3, 80))
    stop, event, weight = start + rng.integers(1, 5, 80), rng.random(80) < 0.6, rng.random(80)
    i, j = np.indices((80, 80))
    later = (stop[j] > stop[i]) | ((stop[j] == stop[i]) & ~event[j])
    pairs = weight[i] * weight[j] * (event[i] & later & (start[j] < stop[i]))
    pairs *= stratum[i] == stratum[j]
    signs = np.sign(predictor[i] - predictor[j])
    found = count_pairs(
        RiskSets.of(stratum, 1.0 * start, 1.0 * stop, event), 1.0 * predictor, weight
    )
    assert found == pytest.approx([pairs[signs == sign].sum() for sign in (1, -1, 0)])


def test_times_that_differ_by_rounding_are_tied():
    rows = ROWS.assign(time=(ROWS.time + ROWS.z) - ROWS.z)
    assert (rows.time != ROWS.time).any()
    r = from_r()["cox"]["ties"]
    assert_close(fit(COX["ties"][0], rows), r["coef"], r["std_err"])


def test_a_column_that_differs_hugely_between_sites_costs_no_accuracy():
    rows = ROWS.assign(x=ROWS.x + 300 * ROWS["size"])
    r = from_r()["cox"]["ties"]
    assert_close(fit(COX["ties"][0], rows), r["coef"], r["std_err"])


def test_columns_that_add_nothing_are_left_out():
    with pytest.warns(FedspanWarning, match=r"'size' does not vary within any site.*of 'x', 'z'"):
        model = fit("Surv(time, status) ~ x + z + size + I(x - 2*z) + g")
    found = model.coef_table()["coef"]
    assert found.isna().tolist() == [False, False, True, True, False, False]
    assert found.dropna().tolist() == pytest.approx(from_r()["cox"]["ties"]["coef"])


def test_a_level_without_events_has_no_finite_estimate():
    rows = ROWS.assign(status=ROWS.status * (ROWS.g != "c"))
    with pytest.warns(FedspanWarning, match="rises without end along 'g=c'"):
        found = fit("Surv(time, status) ~ x + g", rows).coef_table()
    without = fit("Surv(time, status) ~ x + g", rows.query("g != 'c'")).coef_table()
    assert np.isnan(found.loc["g=c", "std_err"])
    assert found.iloc[:2, :2].to_numpy() == pytest.approx(without.iloc[:, :2].to_numpy(), rel=1e-5)


def test_the_event_is_chosen_or_named():
    expected = fit("Surv(time, status) ~ x").coef_
    words = ROWS.assign(
        status=np.where(ROWS.status, "dead", np.where(ROWS.h == "F", "lost", "well"))
    )
    chosen = fit("Surv(time, status) ~ x", words, positive="Dead")
    assert chosen.coef_ == pytest.approx(expected)
    assert "with 'lost', 'well' taken as censored" in chosen.summary()
    assert fit("Surv(time, status == 'dead') ~ x", words).coef_ == pytest.approx(expected)
    with pytest.raises(DataError, match=r"3 levels.*--positive"):
        fit("Surv(time, status) ~ x", words)
    with pytest.warns(FedspanWarning, match="'2' is taken as the event"):
        assert fit("Surv(time, status) ~ x", ROWS.assign(status=ROWS.status + 1)).coef_ == expected


@pytest.mark.parametrize(
    "labels", [["survived", "died"], ["no event", "event"], ["censored", "not censored"]]
)
@pytest.mark.parametrize("is_ordered", [False, True])
@pytest.mark.filterwarnings("error")
def test_a_label_that_says_no_event_is_not_the_event(labels, is_ordered):
    status = np.array(labels)[ROWS.status]
    rows = ROWS.assign(status=pd.Categorical(status, labels[::-1]) if is_ordered else status)
    # coxph(Surv(time, status) ~ x + strata(site))
    assert_close(fit("Surv(time, status) ~ x", rows), [0.4698396982], [0.05911281875])


@pytest.mark.filterwarnings("ignore:classical standard errors")
def test_weights_that_are_not_whole_make_the_errors_robust():
    # coxph(Surv(time, status) ~ x + strata(site), weights = ...), and last with robust = FALSE
    model = fit("Surv(time, status) ~ x", sample_weight=ROWS.weight)
    assert_close(model, [0.4829935183], [0.0610759496])
    assert "errors are robust" in model.summary() and not model._fitted.cautions()
    model.fit(ROWS, sample_weight=ROWS.trials, sites=ROWS.site)
    assert_close(model, [0.4853302268], [0.02864712587])
    model = fit("Surv(time, status) ~ x", sample_weight=ROWS.weight, cov_type="classical")
    assert_close(model, [0.4829935183], [0.04585727533])


def test_a_declared_order_gives_the_reference_and_the_event():
    rows = ROWS.assign(g=pd.Categorical(ROWS.g, ["c", "b", "a"]))
    rows["status"] = pd.Categorical.from_codes(ROWS.status, ["well", "ill"])
    model = fit("Surv(time, status) ~ g", rows)
    assert (model.coef_names_, model.n_events_) == (["g=a", "g=b"], ROWS.status.sum())


def test_predictions_are_hazard_ratios_and_survive_saving(tmp_path):
    model = fit("Surv(time, status) ~ x + log(z)", curves="g", by_site="x")
    model.save(tmp_path / "run")
    loaded, columns = fedspan.load(tmp_path / "run"), np.c_[ROWS.x, np.log(ROWS.z)]
    assert loaded.predict(ROWS) == pytest.approx(np.exp((columns - columns.mean(0)) @ model.coef_))
    assert loaded.summary() == model.summary()
    assert loaded.survival_table().equals(model.survival_table())
    with pytest.warns(FedspanWarning, match="1 of 2 rows lack a value"):
        assert np.isnan(loaded.predict(pd.DataFrame({"x": [1, 2], "z": [None, 2]}))).tolist() == [
            1,
            0,
        ]


def test_nested_models_are_compared_within_the_same_strata():
    small, large = (fit(f"Surv(time, status) ~ {terms}") for terms in ("x", "x + g"))
    gain = 2 * (large.log_likelihood_ - small.log_likelihood_)
    assert fedspan.likelihood_ratio_test(small, large)[:2] == (pytest.approx(gain), 2)
    with pytest.raises(SettingError, match="strata"):
        fedspan.likelihood_ratio_test(small, fit("Surv(time, status) ~ x + g + strata(h)"))


def test_the_size_of_the_weights_does_not_matter():
    model = fit(COX["weights"][0], sample_weight=ROWS.weight * 1e-12, cov_type="robust")
    assert_close(model, *(from_r()["cox"]["weights"][name] for name in ("coef", "std_err")))


def test_a_columns_name_is_not_taken_for_one_site():
    with pytest.raises(SettingError, match="pass the column itself"):
        FederatedCox("Surv(time, status) ~ x").fit(ROWS, sites="site")


def test_stopping_early_is_reported():
    with pytest.warns(ConvergenceWarning):
        assert not fit("Surv(time, status) ~ x", max_rounds=1).converged_


@pytest.mark.parametrize(
    ("formula", "change", "settings", "message"),
    [
        ("Surv(time, status) ~ x", {"status": 0}, {}, "says no in every row"),
        ("Surv(time, status) ~ x", {"time": ROWS.time - 2}, {}, r"row \d+: the time 'time' is neg"),
        ("Surv(start, time, status) ~ x", {"start": 3}, {}, "is not after 'start'"),
        ("Surv(time, status) ~ x", {"time": "soon"}, {}, "column 'time'"),
        ("status ~ x", {}, {}, "needs a time"),
        ("Surv(time, status) ~ x + (1 | site)", {}, {}, "for a mixed model"),
        ("Surv(time, status) ~ x", {}, {"positive": 7}, "no level 7"),
        ("Surv(time, status) ~ x", {}, {"curves": "z"}, "more than 12 values"),
        ("Surv(time, status) ~ x", {}, {"curves": True, "times": [-1, 5]}, "above 0"),
        ("Surv(time, status) ~ x", {}, {"by_site": "age"}, "no column 'age'"),
    ],
)
def test_bad_input_is_refused(formula, change, settings, message):
    with pytest.raises((DataError, SettingError), match=message):
        fit(formula, ROWS.assign(**change), **settings)
