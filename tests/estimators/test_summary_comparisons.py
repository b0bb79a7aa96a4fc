"""A descriptive table's tests and propensity weights, against R's in fixtures/r_effects.py."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fedspan import FederatedSummary, Study, report
from fedspan.core.errors import SettingError
from fedspan.data.accounting import SINGLED_OUT
from fedspan.study import report as study_report
from tests.fixtures.r_effects import expected, table

pytestmark = pytest.mark.filterwarnings("ignore::fedspan.FedspanWarning")
ROWS, R, PROPENSITY = table(), expected(), "t ~ x + z + g"


def describe(columns, by, rows=ROWS, **settings):
    return FederatedSummary(**settings).fit(rows[columns], rows[by], sites=rows["site"])


def group_means(model):
    lines = model.table_.query("split == 'group' and column in ('x', 'z')")
    return lines.pivot(index="part", columns="column", values="mean")


def test_p_values_equal_rs():
    model = describe(["x", "h"], "g", tests=True, min_level_count=1)
    assert_allclose(model.tests_["p_value"], R["tests"][:2], 1e-8)
    assert report.page(model._record).lead[0].rows[0][-1] == f"{R['tests'][0]:.3f}"
    few = describe(["h"], "t", ROWS[:18], tests=True, min_level_count=1).tests_
    assert few.loc["h"].tolist() == ["Fisher", pytest.approx(R["tests"][2])]


def test_a_hidden_count_gets_no_p_value_or_a_rounded_one():
    # A small site's cells hide the number of missing values, but not the means.
    assert describe(["x"], "g", tests=True).tests_.loc["x", "p_value"] == round(R["tests"][0], 3)
    assert describe(["h"], "t", ROWS[:18], tests=True).tests_["p_value"].isna().all()


def test_weighted_rows_get_no_tests():
    with pytest.raises(SettingError, match="do not hold for weighted rows"):
        describe(["x", "z", "g"], "t", tests=True, propensity=PROPENSITY)


def test_propensity_weighted_means_equal_the_survey_packages():
    rows = ROWS.assign(y=ROWS["y"].mask(ROWS.index < 50))
    model = describe(["x", "z", "g", "y"], "t", rows, propensity=PROPENSITY)
    assert_allclose(group_means(model), R["balance"]["means"], 1e-6)
    assert_allclose(model.balance_table().loc[["x", "z"], "after"], R["balance"]["after"], 1e-6)


def test_only_rows_that_lack_a_propensity_column_are_dropped():
    rows = ROWS.assign(z=ROWS["z"].mask(ROWS.index < 30))
    found = describe(["x", "z", "g"], "t", rows, propensity=PROPENSITY)
    without = describe(["x", "z", "g"], "t", ROWS[30:], propensity=PROPENSITY)
    assert_allclose(group_means(found), group_means(without))


def test_the_weights_of_a_few_who_lack_a_value_cannot_be_subtracted(tmp_path):
    rows = ROWS.query("site >= 's08'")
    rows.assign(y=rows["y"].mask(rows.index == 500)).to_csv(path := tmp_path / "rows.csv")
    data = {"site": "site", "target": "t", "features": ["y"]}
    plan = {"model": "FederatedSummary", "data": data, "settings": {"propensity": PROPENSITY}}
    assert Study(plan).run(path)["main"].dropped_rows_ == {SINGLED_OUT: 1}


def test_a_secure_study_has_both(tmp_path):
    rows = ROWS.query("site >= 's08'")
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    settings = {"tested": {"tests": True}, "weighted": {"propensity": PROPENSITY}}
    entries = [{"name": n, "model": "FederatedSummary", "settings": s} for n, s in settings.items()]
    data = {"site": "site", "target": "t", "features": ["x", "h"]}
    results = Study({"data": data, "analysis": entries}).run(path)
    assert results.failures == {}
    direct = describe(["x", "z", "g"], "t", rows, propensity=PROPENSITY)
    assert_allclose(group_means(results["weighted"]), group_means(direct), 1e-6)
    p_values = describe(["x", "h"], "t", rows, tests=True).tests_["p_value"]
    assert_allclose(results["tested"].tests_["p_value"], p_values, atol=5e-4)
    page = repr(study_report.page(results._record))
    assert f"{np.round(p_values['h'], 3):.3f}" in page and "effective size" in page
