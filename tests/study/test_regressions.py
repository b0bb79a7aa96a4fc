"""Each addition to the GLM keeps to its scope, passes the gate, and works from secure sums."""

import numpy as np
import pandas as pd
import pytest

from fedspan import FederatedGLM, FederatedPCA, Sites, Study
from fedspan.study import report as study
from tests.support.agreement import assert_same_estimates
from tests.support.glm_cases import trial

pytestmark = pytest.mark.filterwarnings("ignore")
#: By name: the settings, and the data's keys.
ANALYSES = {
    "crude": ({"family": "binomial", "formula": "binomial ~ arm"}, {}),
    "adjusted": ({"family": "binomial", "formula": "binomial ~ arm + stage", "by_site": "arm"}, {}),
    "counts": (
        {"family": "negbin", "formula": "negbin ~ arm * age", "site_effects": True},
        {"roles": {"exposure": "time", "cluster": "patient"}},
    ),
    "imputed": ({"formula": "gaussian ~ gappy + arm", "impute": 2, "impute_cycles": 2}, {}),
    "split": ({"formula": "gaussian ~ .", "solver": "fedsplit"}, {"features": ["age", "time"]}),
    "separated": ({"family": "poisson", "formula": "untreated ~ arm + age"}, {}),
    "idle": ({"family": "poisson", "formula": "elsewhere ~ age", "site_effects": True}, {}),
}


@pytest.fixture
def table(tmp_path):
    rows = trial()
    rows["gappy"] = rows["age"].mask(np.arange(len(rows)) % 4 == 0)
    rows["untreated"] = rows["poisson"] * (rows["arm"] == "control")
    rows["elsewhere"] = rows["poisson"] * (rows["site"] != "A")
    rows.to_csv(tmp_path / "rows.csv", index=False)
    return tmp_path / "rows.csv"


def run(table, names, **keys):
    entries = [
        {"name": name, "model": "FederatedGLM", "settings": settings, "data": data}
        for name, (settings, data) in ANALYSES.items()
        if name in names
    ]
    return Study({"data": {"site": "site"}, "analysis": entries, **keys}).run(table)


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "secure"])
def test_a_plan_gives_the_local_results(secure, table):
    results = run(table, ANALYSES, secure=secure)
    assert results.failures == {}
    for name, (settings, data) in ANALYSES.items():
        local = FederatedGLM(**settings).fit(Sites(table, site="site", **data))
        if name == "imputed":  # under a floor, the draws are secret
            assert results[name].n_obs_ == local.n_obs_
        else:
            assert_same_estimates(results[name].coef_table(), local.coef_table())
        if name == "adjusted":
            pd.testing.assert_frame_equal(results[name].heterogeneity(), local.heterogeneity())
    assert len(results["adjusted"].by_site_table()) == (0 if secure else 4)
    assert "predicted perfectly by 'arm=drug'" in results["separated"].summary()
    assert ("holds for 1 of the sites" if secure else ": 'A'") in results["idle"].summary()
    page = repr(study.page(results._record))
    assert ("withholds the estimates" in page) == secure
    assert "Likelihood-ratio tests" in page


def test_a_secure_plan_may_list_the_sites_effects(table):
    results = run(table, ["adjusted"], secure=True, per_site=["effects"])
    assert results["adjusted"].by_site_table()["coef"].notna().sum() == 4


@pytest.mark.parametrize("solver", ["krylov", "projected"])
def test_components_from_secure_sums_cost_no_more_exchanges(solver, table, tmp_path):
    data = {"site": "site", "features": ["gaussian", "time", "poisson"]}
    settings = {"n_components": 1, "solver": solver, "scale": True, "tol": 1e-4}
    entry = {"name": "pca", "model": "FederatedPCA", "data": data, "settings": settings}
    found = Study({"secure": True, "analysis": [entry]}).run(table, tmp_path / "out")["pca"]
    local = FederatedPCA(**settings).fit(Sites(table, **data))
    np.testing.assert_allclose(found.components_, local.components_, atol=1e-8)
    assert found.n_exchanges_ <= local.n_exchanges_


def test_sites_are_left_out_in_turn_as_they_are_locally(table):
    settings = {"family": "binomial", "formula": "binomial ~ age", "validate": "leave-site-out"}
    plan = {"model": "FederatedGLM", "data": {"site": "site"}, "settings": settings}
    (found,) = Study(plan | {"secure": False}).run(table, min_level_count=1).values()
    local = FederatedGLM(**settings).fit(Sites(table, site="site"))
    for measure in ("brier", "auc"):
        assert found.leave_site_out_[measure] == pytest.approx(local.leave_site_out_[measure])
