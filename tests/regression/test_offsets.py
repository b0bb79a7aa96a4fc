"""The unit of an exposure changes only the intercept, and costs a study no exchange."""

import numpy as np
import pytest

from fedspan import Study
from tests.fixtures.r_families import table

pytestmark = pytest.mark.filterwarnings("ignore::fedspan.FedspanWarning")


@pytest.mark.parametrize(
    ("outcome", "settings"),
    [
        ("count", {"family": "poisson"}),
        ("count", {"family": "negbin"}),
        ("sick", {"family": "binomial", "link": "cloglog"}),
    ],
)
def test_a_study_takes_an_exposure_in_any_unit(outcome, settings, tmp_path):
    rows = table().query("site >= 's06'")
    years = 1 + rows.index % 3 / 4
    rows = rows.assign(years=years, days=365 * years, millions=years / 1e6)
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    entries = [
        {"name": unit, "model": "FederatedGLM"}
        | {"settings": settings | {"formula": f"{outcome} ~ x + z + offset(log({unit}))"}}
        for unit in ("years", "days", "millions")
    ]
    results = Study({"secure": True, "data": {"site": "site"}, "analysis": entries}).run(path)
    usual = results["years"]
    for unit, factor in {"days": 365, "millions": 1e-6}.items():
        np.testing.assert_allclose(results[unit].coef_, usual.coef_, atol=1e-7)
        assert results[unit].intercept_ == pytest.approx(usual.intercept_ - np.log(factor))
        assert results[unit].n_exchanges_ == usual.n_exchanges_
