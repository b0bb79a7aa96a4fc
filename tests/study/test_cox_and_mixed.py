"""The Cox and mixed models in a plan, under the sites' floors and with secure sums."""

import pytest

import fedspan
from fedspan import Sites, Study
from tests.fixtures.r_values import table

COX = {"formula": "Surv(start, time, status) ~ x*h + strata(g) + cluster(id)", "by_site": "x"}
MODELS = {
    "cox": ("FederatedCox", COX | {"curves": "h"}),
    "linear": ("FederatedMixed", {"formula": "y ~ x + g + (1 + x | site)", "by_site": "x"}),
    "poisson": ("FederatedMixed", {"formula": "count ~ offset(log(days))", "family": "poisson"}),
}
PLAN = [{"name": name, "model": kind, "settings": s} for name, (kind, s) in MODELS.items()]
TABLES = {site: own.drop(columns="site") for site, own in table().groupby("site") if site > "s08"}

pytestmark = pytest.mark.filterwarnings("ignore::fedspan.FedspanWarning")


@pytest.fixture
def files(tmp_path):
    for site, own in TABLES.items():
        own.to_csv(tmp_path / f"{site}.csv", index=False)
    return sorted(tmp_path.iterdir())


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "secure"])
def test_a_plan_gives_the_pooled_answers(secure, files):
    results = Study({"sites": list(TABLES), "analysis": PLAN, "secure": secure}).run(files)
    for name, (kind, settings) in MODELS.items():
        local, found = getattr(fedspan, kind)(**settings).fit(Sites(files)), results[name]
        assert found.coef_table().values == pytest.approx(local.coef_table().values)
        if "by_site" in settings:
            assert found.heterogeneity().values == pytest.approx(local.heterogeneity().values)
            assert len(found.by_site_table()) == (0 if secure else 3)
        if kind == "FederatedCox":
            apart = (found.survival_table() - local.survival_table())["survival"].dropna()
            assert len(apart) > 0
            # Without masks these small sites fill few intervals, and the errors allow for that.
            assert apart.abs().max() < (0.025 if secure else 0.05)
            assert (apart / found.survival_table()["std_err"]).abs().max() < 1


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "secure"])
def test_a_formula_cannot_compute_an_outcome_that_singles_out_a_row(secure, files):
    top = max(own["z"].max() for own in TABLES.values())
    plan = {
        "outcome": ("FederatedCox", {"formula": f"Surv(time, z >= {top}) ~ x"}),
        "offset": ("FederatedMixed", {"formula": f"y ~ x + offset(z >= {top})"}),
    }
    entries = [{"name": name, "model": kind, "settings": s} for name, (kind, s) in plan.items()]
    failures = (
        Study({"sites": list(TABLES), "analysis": entries, "secure": secure}).run(files).failures
    )
    assert f"a level of column 'z >= {top}' has fewer than 5 rows" in failures["outcome"]
    assert f"'offset(z >= {top})' has one value in all but fewer" in failures["offset"]


def test_a_secure_plan_imputes_as_a_fit_to_the_files_does(tmp_path):
    for site, own in TABLES.items():
        own.assign(x=own.x.mask(own.even == 0)).to_csv(tmp_path / f"{site}.csv", index=False)
    files, chains = sorted(tmp_path.iterdir()), {"impute": 2, "impute_cycles": 1}
    formulas = {"FederatedCox": "Surv(time, status) ~ x + z", "FederatedMixed": "y ~ x + z"}
    entries = [
        {"name": kind, "model": kind, "settings": chains | {"formula": formula}}
        for kind, formula in formulas.items()
    ]
    results = Study({"sites": list(TABLES), "analysis": entries, "secure": True}).run(
        files, min_level_count=1
    )
    for kind, formula in formulas.items():
        local = getattr(fedspan, kind)(formula, **chains).fit(Sites(files))
        assert results[kind].n_obs_ == 397
        assert results[kind].coef_table().values == pytest.approx(local.coef_table().values)
