"""Competing risks, periods, absolute risks and repeated measures in a study with floors."""

import numpy as np
import pytest

import fedspan
from fedspan import Sites, Study
from fedspan.study.report import summary
from tests.fixtures import r_repeated, r_survival
from tests.support.agreement import assert_same_estimates

pytestmark = pytest.mark.filterwarnings("ignore::fedspan.FedspanWarning")

_GEE = {"correlation": "exchangeable"}
#: By name: the estimator, the formula, the settings, and the most exchanges.
SURVIVAL = {
    "fine-gray": ("FederatedCox", "Surv(time, cause) ~ x + h", {"positive": 1, "competing": 2}, 8),
    "periods": ("FederatedCox", "Surv(time, status) ~ x * h", {"periods": 8, "varying": "x"}, 8),
    "risks": ("FederatedCox", "Surv(time, status) ~ x + h", {"horizon": [5, 20]}, 8),
}
_COMMON = {"baseline": "common", "horizon": 20}
ON_CURVES = {
    "curves": ("FederatedCox", "Surv(exact, status) ~ 1", {"curves": "h", "times": [30]}, 9),
    "common": ("FederatedCox", "Surv(exact, status) ~ x + log(z) + h", _COMMON, 12),
}
REPEATED = {
    "linear": ("FederatedMixed", "y ~ x + arm + (1 | id)", {}, 8),
    "nested": ("FederatedMixed", "y ~ x + arm + (1 | site/id)", {}, 9),
    "logistic": ("FederatedMixed", "sick ~ x + (1 | id)", {"family": "binomial"}, 10),
    "both": ("FederatedMixed", "sick ~ x + (1 | site/id)", {"family": "binomial"}, 10),
    "gee": ("FederatedGLM", "y ~ x + arm + cluster(id)", _GEE, 8),
    "binary-gee": ("FederatedGLM", "sick ~ x + cluster(id)", _GEE | {"family": "binomial"}, 10),
}


def run(rows, models, folder, **plan):
    """The study's results, and the direct fits."""
    files = []
    for site, own in rows.groupby("site"):
        files.append(folder / f"{site}.csv")
        own.drop(columns="site").to_csv(files[-1], index=False)
    entries = [
        {"name": name, "model": kind, "settings": {"formula": formula} | settings}
        for name, (kind, formula, settings, _) in models.items()
    ]
    results = Study({"sites": [file.stem for file in files], "analysis": entries} | plan).run(files)
    direct = {
        entry["name"]: getattr(fedspan, entry["model"])(**entry["settings"]).fit(Sites(files))
        for entry in entries
    }
    return results, direct


def survival_rows():
    return r_survival.table().query("site > 's08'")


def with_common_sizes():
    rows = r_repeated.table()
    return rows[rows.groupby(["site", "id"])["x"].transform("size") > 3]


@pytest.mark.parametrize(
    ("rows", "models"), [(survival_rows, SURVIVAL), (with_common_sizes, REPEATED)]
)
def test_a_secure_study_gives_the_direct_fits(rows, models, tmp_path):
    results, direct = run(rows(), models, tmp_path)
    assert results.failures == {}
    for name, (*_, exchanges) in models.items():
        assert_same_estimates(results[name].coef_table(), direct[name].coef_table())
        assert results[name].n_exchanges_ <= exchanges
        assert "neighbouring number" not in results[name].summary()
    if "risks" in models:
        # In a rehearsal, each site's own baseline is at hand.
        found, exact = results["risks"].baseline_table(), direct["risks"].baseline_table()
        np.testing.assert_allclose(found.dropna(), exact[found["risk"].notna()], 1e-4)
        early = rows().query("time <= 5").groupby("site")["status"].sum()
        assert list(found["risk"].xs(5, level="time").isna()) == list(early < 5)


def test_a_study_reads_its_summaries_and_a_common_baseline_from_blurred_curves(tmp_path):
    results, direct = run(survival_rows(), ON_CURVES, tmp_path)
    assert results.failures == {}
    for name, (*_, most) in ON_CURVES.items():
        assert results[name].n_exchanges_ <= most, name
    assert results["curves"].log_rank_test() == pytest.approx(direct["curves"].log_rank_test())
    for name, table, estimate in [
        ("curves", "restricted_means", "mean"),
        ("common", "coef_table", "coef"),
        ("common", "baseline_table", "risk"),
    ]:
        found, exact = (getattr(each[name], table)() for each in (results, direct))
        assert ((found[estimate] - exact[estimate]).abs() < 0.7 * exact["std_err"]).all()
        np.testing.assert_allclose(found["std_err"], exact["std_err"], 0.2)


def test_readers_get_no_hazard_ratio_that_rests_on_a_periods_few_events(tmp_path):
    rows = survival_rows().copy()
    late = rows.query("h == 'M' and status == 1 and time > 20").index
    rows.loc[late[2:], "status"] = 0
    models = {"thin": ("FederatedCox", "Surv(time, status) ~ x + h", {"periods": 20}, 8)}
    results = run(rows, models, tmp_path)[0]
    assert results["thin"].period_table()["coef"].notna().all()
    shown = summary(results._record, tmp_path)["analyses"]["thin"]["periods"]
    assert {row["term"] for row in shown if np.isfinite(row["coef"] or np.nan)} == {"x"}


@pytest.mark.parametrize(
    ("rows", "models"),
    [
        (lambda: r_survival.table().query("site > 's07'"), SURVIVAL | ON_CURVES),
        (with_common_sizes, REPEATED),
    ],
)
def test_a_site_without_rows_adds_nothing(rows, models, tmp_path):
    rows = rows().assign(kept=lambda own: 1 * (own["site"] != own["site"].min()))
    results = run(rows, models, tmp_path, where="kept == 1")[0]
    assert results.failures == {}
    assert {results[name].n_obs_ for name in models} == {rows["kept"].sum()}


def test_a_period_with_too_few_events_is_refused(tmp_path):
    rows = survival_rows()
    cut = float(np.sort(rows.query("status == 1")["exact"])[-3])
    late = ("FederatedCox", "Surv(exact, status) ~ x", {"periods": cut}, 8)
    assert "period of the event" in run(rows, {"late": late}, tmp_path)[0].failures["late"]


@pytest.mark.parametrize("secure", [True, False])
def test_a_patient_with_a_rare_number_of_rows_is_weighed_as_the_others(secure, tmp_path):
    rows = r_repeated.table().copy()
    rows.loc[(rows["site"] == "s5") & (rows["id"] < 3), "id"] = 0
    models = {name: REPEATED[name] for name in ("linear", "nested", "gee")}
    results, direct = run(rows, models, tmp_path, secure=secure)
    for name in models:
        found, exact = results[name].coef_table(), direct[name].coef_table()
        assert "neighbouring number" in results[name].summary()
        assert results[name].n_obs_ == len(rows)
        apart = ((found["coef"] - exact["coef"]) / exact["std_err"]).abs().max()
        # Without secure sums each site must reach the floor alone, and so joins more.
        assert 1e-4 < apart < (0.25 if secure else 0.4)
        np.testing.assert_allclose(found["std_err"], exact["std_err"], 0.05)


def test_a_gee_keeps_a_patient_who_is_alone_in_a_cell_out_of_its_sandwich(tmp_path):
    rows = with_common_sizes()
    first = rows.query("arm == 'B' and site == 's5'")["id"].min()
    alone = (rows["site"] == "s5") & (rows["id"] == first)
    rows = rows.assign(rare=1 * (alone | ((rows["arm"] == "A") & (rows["id"] % 2 == 0))))
    kind, _, settings, most = REPEATED["binary-gee"]
    models = {"gee": (kind, "sick ~ x + arm + rare + cluster(id)", settings, most)}
    results, direct = run(rows, models, tmp_path)
    found, exact = results["gee"].coef_table(), direct["gee"].coef_table()
    assert "errors are approximate" in results["gee"].summary()
    assert ((found["coef"] - exact["coef"]).abs() < 0.1 * exact["std_err"]).all()
    np.testing.assert_allclose(found["std_err"], exact["std_err"], 0.05)


def test_a_mixed_model_is_refused_where_joining_would_spoil_its_errors(tmp_path):
    rows = r_repeated.table().copy()
    rows["id"] = np.sqrt(4 * rows["id"]).astype(int)
    models = {name: REPEATED[name] for name in ("linear", "gee")}
    failures = run(rows.assign(arm=rows["id"] % 5 == 0), models, tmp_path)[0].failures
    assert list(failures) == ["linear"] and "weighed alike" in failures["linear"]
