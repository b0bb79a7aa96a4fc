"""Robust and clustered errors against R 4.2's sandwich package, on the rows of `trial()`.

Each model is `m <- glm(y ~ age + arm + offset(time/10), weights=time)`, or `MASS::glm.nb`.
"""

from pathlib import Path

import numpy as np
import pytest

from fedspan import FederatedGLM, Sites
from tests.support.glm_cases import trial

pytestmark = pytest.mark.filterwarnings("ignore:standard errors clustered")
ROWS = trial()
#: In turn: sandwich(m); vcovCL(m, site, type="HC1"); vcovCL(m, paste(site, patient), type="HC1");
#: and with `0 + site` in the formula, sandwich(m) for site A's intercept and the slopes.
ERRORS = {
    "gaussian": [
        [0.372812075, 0.00555853361, 0.110100167],
        [0.542152997, 0.00781756705, 0.116839287],
        [0.376069533, 0.00565918661, 0.114539005],
        [0.361879969, 0.00575783995, 0.107270321],
    ],
    "binomial": [
        [0.697108429, 0.0105644176, 0.202153775],
        [0.544420759, 0.00829377891, 0.142987447],
        [0.698305317, 0.0101324155, 0.205021754],
        [0.744515482, 0.0112359823, 0.204941904],
    ],
    "poisson": [
        [0.357295935, 0.00521847714, 0.108448549],
        [0.531433307, 0.00854963059, 0.143802799],
        [0.374303097, 0.00561590875, 0.101236575],
        [0.337212719, 0.00519571015, 0.103750381],
    ],
    "negbin": [
        [0.53904935, 0.00803790892, 0.135422284],
        [0.509997768, 0.00833995494, 0.0664947545],
        [0.538463351, 0.00802288416, 0.114886999],
        [0.532865645, 0.00801183964, 0.131212799],
    ],
    "gamma": [
        [0.307025075, 0.00481001088, 0.0854536614],
        [0.255668635, 0.00414061783, 0.207450887],
        [0.299506349, 0.00468125618, 0.0897695632],
        [0.290911445, 0.00437823811, 0.0792157858],
    ],
}


def fit(family, cluster=None, **settings):
    model = FederatedGLM(family, formula=f"{family} ~ age + arm + offset(time / 10)", **settings)
    return model.fit(ROWS, sample_weight=ROWS["time"], sites=ROWS["site"], cluster=cluster)


@pytest.mark.parametrize("family", ERRORS)
def test_robust_and_clustered_errors_with_weights_and_offsets(family):
    models = (
        fit(family, cov_type="robust"),
        fit(family, cov_type="cluster"),
        fit(family, cluster=ROWS["patient"]),
    )
    found = [model.coef_table()["std_err"] for model in models]
    np.testing.assert_allclose(found, ERRORS[family][:3], rtol=1e-6)


@pytest.mark.parametrize("family", ERRORS)
def test_robust_errors_with_site_effects(family):
    model = fit(family, cov_type="robust", site_effects=True)
    found = [model.site_table().loc["A", "std_err"], *model.coef_table()["std_err"]]
    np.testing.assert_allclose(found, ERRORS[family][3], rtol=1e-6)


def test_a_site_s_own_robust_error():
    """sandwich(update(m, subset = site == "D"))"""
    table = fit("gamma", cov_type="robust", by_site="arm").by_site_table()
    assert table.loc["D", "std_err"] == pytest.approx(0.12587487, rel=1e-6)


def test_a_gamma_model_with_columns_in_the_billions():
    """sandwich(glm(y ~ g/x1 + offset(off), Gamma("log"), weights=w))"""
    path = Path(__file__).parents[2] / "fixtures" / "files" / "gamma-robust.csv"
    model = FederatedGLM("gamma", formula="y ~ g/x1 + offset(off)", cov_type="robust")
    model.fit(Sites(path, site="site", roles={"weight": "w"}))
    expected = [0.2434371, 0.325087026, 0.410782704, 3.7464991e-10, 2.6821799e-10, 3.4036956e-10]
    np.testing.assert_allclose(model.coef_table()["std_err"], expected, rtol=1e-6)
