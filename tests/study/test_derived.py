"""Derived variables in a plan: what the sites compute, and what their stewards are shown."""

import json

import numpy as np
import pandas as pd
import pytest

from fedspan import Study
from fedspan.core.errors import SettingError
from fedspan.study.plan import Plan
from tests.data.test_derive import GROUP, LOGISTIC, people
from tests.support.folder_study import FolderStudy

SHARED = {"derive": {"metres2": "h^2", "group": GROUP, "spare": "absent + 1"}}
LOGIT = {
    "name": "logit",
    "model": "FederatedGLM",
    "data": {"derive": {"bmi": "w / metres2"}, "where": "bmi < 38"},
    "settings": {"formula": "died ~ group + bmi", "family": "binomial"},
}
COX = {"name": "cox", "model": "FederatedCox"}
COX |= {"settings": {"formula": "Surv(days / 365.25, died) ~ group"}}


def tables():
    return {f"s{n}": own.drop(columns="site") for n, own in people().groupby("site")}


def test_a_secure_study_equals_r_and_predicts_from_raw_rows(tmp_path):
    for site, table in tables().items():
        table.to_csv(tmp_path / f"{site}.csv", index=False)
    results = Study({"data": SHARED, "analysis": [LOGIT]}).run(sorted(tmp_path.glob("*.csv")))
    table = results["logit"].coef_table()
    assert list(table.index[1:]) == ["group=(50,65]", "group=(65,Inf]", "bmi"]
    np.testing.assert_allclose(table["coef"], LOGISTIC, atol=1e-4)
    risk = results["logit"].predict(pd.DataFrame({"age": [40], "w": 80, "h": 2}))
    assert risk == pytest.approx([1 / (1 + np.exp(-np.dot(LOGISTIC, [1, 0, 0, 20])))], abs=1e-4)


def test_the_review_shows_each_variable_and_the_columns_that_it_reads(cli, tmp_path):
    study = FolderStudy(cli, tmp_path, tables(), data=SHARED, analysis=[LOGIT, COX])
    command = study.site_command("review", "s0")
    found = json.loads(cli(*command, "--json").out)["analyses"]
    reads = {n: {v: d["reads"] for v, d in own["derived"].items()} for n, own in found.items()}
    assert reads == {
        "logit": {"metres2": ["h"], "group": ["age"], "bmi": ["w", "h"]},
        "cox": {"group": ["age"], "days/365.25": ["days"]},
    }
    printed = cli(*command).out
    assert "bmi w / metres2 w, h logit" in " ".join(printed.split())


def test_one_name_cannot_stand_for_two_things():
    other = LOGIT | {"name": "other", "data": {"derive": {"BMI": "w / h"}}}
    with pytest.raises(SettingError, match="'other': it derives 'BMI' as 'w / h', and another"):
        Plan.parse({"data": SHARED, "analysis": [LOGIT, other]})


def test_a_plan_that_derives_nothing_does_not_mention_it():
    plan = Plan.parse({"analysis": [COX]})
    assert plan.to_json()["analysis"] == [COX | {"data": {}}]
