"""Cox fits with extreme columns, infinite coefficients, computed statuses and idle sites."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp

import fedspan
from fedspan import FederatedCox, FedspanWarning, Sites, Study
from fedspan.core.errors import DataError, SettingError
from tests.fixtures.r_values import table

FILES = Path(__file__).parents[2] / "fixtures" / "cox"
ROWS = table()


def fit(formula, rows, **settings):
    return FederatedCox(formula, **settings).fit(rows, sites=rows.get("site"))


def estimates(model):
    return model.coef_table()[["coef", "std_err"]].to_numpy()


def log_likelihood(rows, predictor):
    """Event by event, for times without ties."""
    site, start, time = (rows[name].to_numpy() for name in ("site", "start", "time"))
    return sum(
        predictor[i] - logsumexp(predictor[(site == site[i]) & (start < t) & (t <= time)])
        for i, t in enumerate(time)
        if rows["y"].iloc[i]
    )


def test_a_heavy_tail():
    # coxph(Surv(time, y) ~ x + z + strata(site))
    model = fit("Surv(time, y) ~ x + z", pd.read_csv(FILES / "cox-heavy-tail.csv"))
    expected = np.array([[1.0414, 0.1030], [0.5079, 0.1047]])
    assert estimates(model) == pytest.approx(expected, abs=6e-5)


def test_an_outlier_that_has_its_event_alone_changes_nothing():
    # coxph(Surv(start, time, y) ~ x + z + strata(site), subset = x < 9999); with it, R overflows.
    rows = pd.read_csv(FILES / "cox-outlier-9999.csv")
    with pytest.warns(FedspanWarning, match="'x' holds 9999"):
        model = fit("Surv(start, time, y) ~ x + z", rows)
    expected = np.array([[0.63736, 0.11721], [0.36475, 0.09289]])
    assert estimates(model) == pytest.approx(expected, abs=6e-6)


@pytest.mark.filterwarnings("ignore::fedspan.FedspanWarning")
@pytest.mark.parametrize("seed", range(8))
def test_the_maximum_is_found_however_far_apart_the_risks_are(seed):
    rng = np.random.default_rng(seed)
    x, z = rng.standard_cauchy(90) ** (1 + 2 * (seed % 2)), rng.normal(size=90)
    x = x.clip(-1e5, 1e5)
    time = 1.0 + np.argsort(np.argsort(np.log(rng.exponential(size=90)) - x - z))
    start = np.floor(time * rng.random(90)) * (seed > 3)
    columns = {"x": x, "z": z, "time": time, "start": start, "y": rng.random(90) < 0.8}
    rows = pd.DataFrame(columns | {"site": rng.integers(0, 2, 90)})
    model = fit("Surv(start, time, y) ~ x + z", rows)
    coef, errors = estimates(model).T
    best = log_likelihood(rows, np.c_[x, z] @ coef)
    assert model.converged_
    assert model.log_likelihood_ == pytest.approx(best)
    for move in np.r_[np.diag(errors), -np.diag(errors)] / 1000:
        assert log_likelihood(rows, np.c_[x, z] @ (coef + move)) < best


def test_only_the_infinite_coefficient_is_blamed():
    # coxph(Surv(time, y) ~ x1:g + x2 + strata(h) + strata(site), iter.max = 50). When it runs out
    # of its usual 20 iterations, R's errors are not those of the information at its estimates.
    rows, formula = pd.read_csv(FILES / "cox-monotone.csv"), "Surv(time, y) ~ x1:g + x2 + strata(h)"
    expected = [[-0.19247387, 0.31352602], [1.7064304, 0.92679489], [0.44923098, 0.67154589]]
    for last_bit in (0, 2e-16):
        with pytest.warns(FedspanWarning, match="rises without end along 'x1:g=b', as"):
            found = fit(formula, rows.assign(x1=rows.x1 * (1 + last_bit))).coef_table()
        finite = found.loc[["x2", "x1:g=a", "x1:g=c"], ["coef", "std_err"]]
        assert finite.to_numpy() == pytest.approx(np.array(expected), rel=2e-7)


@pytest.mark.parametrize("cov_type", ["classical", "robust"])
def test_a_reference_level_without_events_leaves_other_terms_their_errors(cov_type):
    rows = ROWS.assign(status=ROWS.status * (ROWS.g != "a"))
    with pytest.warns(FedspanWarning, match="rises without end along 'g=b', 'g=c', as"):
        model = fit("Surv(time, status) ~ x + g", rows, cov_type=cov_type)
    without = fit("Surv(time, status) ~ x + g", rows.query("g != 'a'"), cov_type=cov_type)
    assert estimates(model)[0] == pytest.approx(estimates(without)[0], rel=1e-7)
    tests = (m.proportional_hazards().loc["x", "statistic"] for m in (model, without))
    assert next(tests) == pytest.approx(next(tests), rel=1e-6)


@pytest.mark.parametrize("status", ["1 - CNSR", "I(1 - CNSR)", "s - 1", "(s - 1) * 1"])
def test_a_status_may_be_computed(status):
    # coxph(Surv(AVAL, 1 - CNSR) ~ x)
    rows = pd.read_csv(FILES / "adtte.csv").eval("s = 2 - CNSR")
    assert fit(f"Surv(AVAL, {status}) ~ x", rows).coef_ == pytest.approx([0.57945], abs=1e-5)


def test_a_computed_status_is_1_and_2_or_is_refused():
    rows = pd.read_csv(FILES / "adtte.csv")
    with pytest.warns(FedspanWarning, match="'2' is taken as the event"):
        assert fit("Surv(AVAL, 2 - CNSR) ~ x", rows).coef_ == pytest.approx([0.57945], abs=1e-5)
    rows.loc[:9, "CNSR"] = 2
    with pytest.raises(DataError, match="'1 - CNSR' must come to two codes"):
        fit("Surv(AVAL, 1 - CNSR) ~ x", rows)
    with pytest.raises(DataError, match="says no in every row"):
        fit("Surv(AVAL, 0 * CNSR) ~ x", rows)


def test_likelihoods_of_other_risk_sets_are_not_compared():
    # Every row has an event, and both divisions have the same names and sizes.
    rows = ROWS.assign(status=1, site=ROWS.even)
    small, large = (FederatedCox(f"Surv(exact, status) ~ {terms}") for terms in ("x", "x + z"))
    small.fit(rows, sites=rows.site)
    assert fedspan.likelihood_ratio_test(small, large.fit(rows, sites=1 - rows.site)).df == 1
    for sites in (None, np.sort(rows.site)):
        with pytest.raises(SettingError, match="differ in their sites"):
            fedspan.likelihood_ratio_test(small, large.fit(rows, sites=sites))
    with pytest.raises(SettingError, match="differ in their sites"):
        other_times = rows.assign(exact=np.ceil(rows.exact))
        fedspan.likelihood_ratio_test(small, large.fit(other_times, sites=rows.site))


@pytest.mark.filterwarnings("ignore::fedspan.FedspanWarning")
@pytest.mark.parametrize("secure", [False, True], ids=["plain", "secure"])
def test_sites_with_no_event_or_no_row_add_nothing(secure, tmp_path):
    rows = ROWS.query("site > 's06'").assign(gappy=lambda rows: rows.x.mask(rows.index % 4 == 0))
    rows = rows.assign(status=rows.status * (rows.site != "s08"), used=1 * (rows.site != "s09"))
    if secure:
        rows.loc[rows.index[rows.site == "s07"][1:], "used"] = 0
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    models = {
        "full": {"formula": "Surv(start, time, status) ~ x + z + cluster(id)", "by_site": "x"},
        "robust": {"formula": "Surv(time, 1 - status == 0) ~ x + strata(h)", "cov_type": "robust"},
        "imputed": {"formula": "Surv(time, status) ~ gappy + z", "impute": 2, "impute_cycles": 1},
    }
    plan = [{"name": name, "model": "FederatedCox", "settings": s} for name, s in models.items()]
    data = {"site": "site", "where": "used == 1"}
    study = Study({"data": data, "analysis": plan, "secure": secure})
    assert not study.run(path).failures
    # Under floors an imputation's draws are secret, and so differ from a direct fit's.
    results = study.run(path, min_level_count=1)
    for name, settings in models.items():
        direct, found = FederatedCox(**settings).fit(Sites(path, **data)), results[name]
        assert estimates(found) == pytest.approx(estimates(direct))
        assert found.concordance_ == pytest.approx(direct.concordance_)
        assert found.proportional_hazards().values == pytest.approx(
            direct.proportional_hazards().values, rel=1e-5
        )
    without = fit(models["full"]["formula"], rows.query("used == 1 and site != 's08'"))
    assert estimates(results["full"]) == pytest.approx(estimates(without))
