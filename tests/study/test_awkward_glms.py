"""Every kind of GLM fit from sites with no row, one row, no event, a constant or a level fewer."""

import pandas as pd
import pytest

from fedspan import FederatedGLM, Sites, Study
from tests.support.agreement import assert_same_estimates
from tests.support.glm_cases import trial

pytestmark = pytest.mark.filterwarnings("ignore")
TERMS = "~ age + arm + stage"
SHORT = {"impute": 2, "impute_cycles": 1}
#: By name: the family, the settings and the roles.
FITS = {
    "validated": ("binomial", {"by_site": "arm", "validate": "apparent"}, {}),
    "split": ("poisson", {"solver": "fedsplit", "cov_type": "cluster", "tol": 1e-4}, {}),
    "lasso": ("gaussian", {"solver": "fedsplit", "alpha": 0.05, "l1_ratio": 1, "tol": 1e-3}, {}),
    "effects": ("binomial", {"site_effects": True, "cov_type": "robust"}, {}),
    "counts": ("negbin", {"site_effects": True, "by_site": "age"}, {"exposure": "time"}),
    "clustered": ("gamma", {"by_site": "arm"}, {"cluster": "patient", "weight": "time"}),
    "powers": ("gaussian", {"formula": "gaussian ~ poly(age, 5, raw=TRUE)"}, {}),
    "separated": ("poisson", {"formula": "untreated ~ age + arm"}, {}),
    "imputed": ("poisson", {"formula": "poisson ~ gappy + months + grade"} | SHORT, {}),
}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    rows = trial()
    rows.loc[rows["site"] == "A", ["binomial", "poisson", "negbin"]] = 0
    rows.loc[rows["site"] == "B", "arm"] = "drug"
    rows.loc[(rows["site"] == "C") & (rows["stage"] == "III"), "stage"] = "I"
    rows.loc[:29, "site"] = ["none", "one"] * 15
    rows["used"] = 1 * (rows.index >= 29)
    rows["untreated"] = rows["poisson"] * (rows["arm"] == "control")
    rows["gappy"] = rows["age"].mask(rows.index % 4 == 1)
    rows["months"], rows["grade"] = 12 * rows["gappy"], rows["stage"].mask(rows.index % 5 == 0)
    rows.to_csv(path := tmp_path_factory.mktemp("awkward") / "rows.csv", index=False)
    return path


@pytest.mark.parametrize("name", FITS)
def test_a_secure_study_gives_the_direct_fit(name, table):
    family, settings, roles = FITS[name]
    settings = {"family": family, "formula": f"{family} {TERMS}"} | settings
    data = {"site": "site", "where": "used == 1", "roles": roles}
    entry = {"name": name, "model": "FederatedGLM", "settings": settings, "data": data}
    # Under a floor, an imputation's draws are secret.
    floor = 1 if "impute" in settings else 5
    results = Study({"secure": True, "analysis": [entry]}).run(table, min_level_count=floor)
    assert results.failures == {}
    found, direct = results[name], FederatedGLM(**settings).fit(Sites(table, **data))
    assert_same_estimates(found.coef_table(), direct.coef_table())
    if "by_site" in settings:
        pd.testing.assert_frame_equal(found.heterogeneity(), direct.heterogeneity())
