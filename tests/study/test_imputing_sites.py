"""What real sites send, and refuse to send, for an imputation."""

import numpy as np
import pandas as pd
import pytest

from fedspan import FederatedGLM, Sites, Study
from fedspan.regression.imputation import pooling

pytestmark = pytest.mark.filterwarnings("ignore::fedspan.FedspanWarning")
SETTINGS = {"formula": "y ~ x + z", "impute": 2, "impute_cycles": 1}


def table(sizes=(60, 60, 60)):
    rng, site = np.random.default_rng(0), np.repeat(list("abcd")[: len(sizes)], sizes)
    x, z = rng.normal(size=(2, len(site)))
    rows = pd.DataFrame({"site": site, "x": x, "z": z, "y": rng.normal(x + z)})
    return rows.assign(x=rows["x"].mask(rows.index % 4 == 0))


def run(rows, path, settings=SETTINGS, secure=False, **floors):
    rows.to_csv(path, index=False)
    entry = {"name": "fit", "model": "FederatedGLM", "settings": settings}
    plan = {"data": {"site": "site"}, "analysis": [entry], "secure": secure}
    return Study(plan).run(path, **floors)


def test_a_site_with_few_complete_rows_sends_no_sums_over_them(tmp_path, monkeypatch):
    rows, starts, find = table(), [], pooling.find_relations
    rows.loc[3:30, "x"] = rows.loc[31:59, "z"] = np.nan
    monkeypatch.setattr(pooling, "find_relations", lambda *g: starts.append(g[2]) or find(*g))
    assert run(rows, tmp_path / "rows.csv")["fit"].n_obs_ == 180
    assert starts[-1]["complete freedom"][0] == starts[-1]["0/rows"][0] == 90


def test_a_term_that_singles_out_a_row_is_refused(tmp_path):
    rows = table()
    rows.loc[1, "x"] = 50
    settings = SETTINGS | {"formula": "y ~ I(x > 40) + z"}
    assert "x > 40" in run(rows, tmp_path / "rows.csv", settings).failures["fit"]


def test_a_tiny_site_and_one_without_usable_rows_take_part_under_secure_sums(tmp_path):
    rows = table((80, 80, 3, 20))
    rows.loc[rows["site"] == "d", "y"] = np.nan
    path = tmp_path / "rows.csv"
    assert run(rows, path, secure=True)["fit"].n_obs_ == 163
    # Without a floor, the draws are not secret.
    found = run(rows, path, secure=True, min_level_count=1)["fit"]
    direct = FederatedGLM(**SETTINGS).fit(Sites(path, site="site"))
    pd.testing.assert_frame_equal(found.coef_table(), direct.coef_table(), rtol=1e-6)


def test_each_site_pools_its_own_fits(tmp_path):
    settings = SETTINGS | {"by_site": "x", "site_effects": True}
    found = run(table(), path := tmp_path / "rows.csv", settings, min_level_count=1)["fit"]
    found = found.by_site_table()
    direct = FederatedGLM(**settings).fit(Sites(path, site="site")).by_site_table()
    assert found["coef"].notna().sum() == 3
    pd.testing.assert_frame_equal(found, direct, rtol=1e-6)
