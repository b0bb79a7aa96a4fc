"""`fedspan study`: a plan on files that one person holds."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedspan
from fedspan import FederatedGLM, FederatedPCA, Sites, Study
from fedspan.core.errors import SettingError
from fedspan.study.plan import Plan
from tests.support.agreement import assert_same_runs
from tests.support.consortium import write_toml

LOGISTIC = {
    "name": "logistic",
    "model": "FederatedGLM",
    "data": {"target": "y"},
    "settings": {"family": "binomial"},
}
COMPONENTS = {"name": "components", "model": "FederatedPCA", "data": {"features": ["x0", "x1"]}}
PLAN = {"analysis": [LOGISTIC, COMPONENTS]}
OWN = {
    "name": "shares",
    "model": "own_analysis:ShareAbove",
    "data": {"features": ["x0", "x1"]},
    "settings": {"threshold": 0.5},
}


def study(cli, tmp_path, plan, *arguments):
    path = write_toml(tmp_path / "plan.toml", plan)
    return cli("study", path, *arguments, "--out", tmp_path / "out")


def test_each_analysis_is_its_own_fit_and_they_share_exchanges(files, tmp_path, cli):
    outcome = study(cli, tmp_path, PLAN | {"secure": False}, *files.values(), "--json")
    assert outcome.code == 0, outcome.err
    paths = list(files.values())
    alone = {
        "logistic": FederatedGLM("binomial").fit(Sites(paths, target="y")),
        "components": FederatedPCA().fit(Sites(paths, features=["x0", "x1"])),
    }
    for name, model in alone.items():
        assert_same_runs(fedspan.load(tmp_path / "out" / name)._record, model._record)
        assert f"{name}: " in (tmp_path / "out" / "report.html").read_text()
    assert json.loads(outcome.out)["exchanges"] <= alone["logistic"].n_exchanges_
    again = study(cli, tmp_path, PLAN, *files.values())
    assert again.code == 1 and "already holds a study" in again.err


@pytest.mark.parametrize("name", ["con", "AUX", "nul.1", "report.html"])
def test_an_analysis_needs_a_name_that_every_site_can_give_a_folder(name):
    with pytest.raises(SettingError, match="that name"):
        Study({"analysis": [LOGISTIC | {"name": name}]})


def test_a_column_may_name_the_sites(tables, files, tmp_path):
    pd.concat(tables, names=["ward"]).droplevel(1).to_csv(tmp_path / "all.csv")
    effects = LOGISTIC | {"settings": {"family": "binomial", "site_effects": True}}
    plan = {"analysis": [effects], "per_site": ["effects"]}
    by_column = Study({"data": {"site": "ward"}} | plan).run(tmp_path / "all.csv")
    by_file = Study(plan).run(list(files.values()))
    pd.testing.assert_frame_equal(*(run["logistic"].site_table() for run in (by_column, by_file)))
    assert list(by_file["logistic"].site_table().index) == list(tables)


def test_one_that_fails_is_reported_and_the_others_finish(files, tmp_path, cli):
    assert study(cli, tmp_path, PLAN, *files.values()).code == 0
    broken = {"analysis": [LOGISTIC | {"data": {"target": "yy"}}, COMPONENTS]}
    outcome = study(cli, tmp_path, broken, *files.values(), "--overwrite")
    assert outcome.code == 1
    assert "logistic: site 's0'" in outcome.err and "did you mean 'y'?" in outcome.err
    assert "Failed: logistic" in (tmp_path / "out" / "report.html").read_text()
    assert fedspan.load(tmp_path / "out" / "components").n_samples_ == 135
    assert not (tmp_path / "out" / "logistic").exists()


def test_a_file_with_one_model_gives_one_run_folder(files, tmp_path, cli):
    single = {key: LOGISTIC[key] for key in ("model", "data", "settings")}
    assert study(cli, tmp_path, single, *files.values()).code == 0
    assert fedspan.load(tmp_path / "out").converged_


def test_the_floors_are_those_of_real_sites(files, tmp_path, cli):
    outcome = study(cli, tmp_path, PLAN | {"secure": False}, *files.values(), "--min-rows", 31)
    assert outcome.code == 1
    assert "site 's0': it refuses to answer because there are fewer than 31 usable" in outcome.err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "FederatedGML"}, "'logistic': model must .* did you mean 'FederatedGLM'"),
        ({"model": "glm"}, "did you mean 'FederatedGLM'"),
        ({"setings": {}}, "'logistic': a key .* did you mean 'settings'"),
        ({"data": {"taget": "y"}}, "'logistic': .* did you mean 'target'"),
        ({"data": {}}, "'logistic': name the outcome"),
        ({"settings": {"famly": "binomial"}}, "'logistic': .* did you mean 'family'"),
        ({"settings": {"family": "binomal"}}, "'logistic': .* did you mean 'binomial'"),
        ({"settings": {"alpha": -1}}, "'logistic': alpha must be"),
        ({"name": "Components"}, "two analyses are called"),
        ({"name": "../up"}, "its name is text"),
        ({"name": "checkpoint"}, "needs that name"),
    ],
)
def test_a_mistake_names_its_entry_and_the_nearest_spelling(change, message):
    with pytest.raises(SettingError, match=message):
        Study({"analysis": [LOGISTIC | change, COMPONENTS]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[analysis]\nname = "a"', "with double brackets"),
        ("secur = true", "did you mean 'secure'"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("#" * 2**21, "at most 1 MiB"),
        ('model = "FederatedPCA"\nsettings = {tol = 2026-01-01}', "holds only text, numbers"),
    ],
    ids=["brackets", "key", "deep", "large", "date"],
)
def test_a_file_that_is_no_plan_is_refused(text, message, tmp_path):
    (tmp_path / "plan.toml").write_text(text)
    with pytest.raises(SettingError, match=message):
        Study(tmp_path / "plan.toml")


@pytest.mark.parametrize(
    ("engine", "secure"), [("local", False), ("local", True), ("ray", True), ("flower", False)]
)
def test_an_analysis_from_outside_runs_in_a_study(
    engine, secure, tables, files, tmp_path, cli, monkeypatch
):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    if engine == "ray":
        # Ray's workers keep the path with which it was started, perhaps by an earlier test.
        pytest.importorskip("ray").shutdown()
    plan = {"analysis": [OWN, COMPONENTS], "secure": secure}
    refused = study(cli, tmp_path, plan, *files.values())
    assert refused.code == 1 and "only with --allow own_analysis" in refused.err
    outcome = study(
        cli, tmp_path, plan, *files.values(), "--allow", "own_analysis", "--engine", engine
    )
    assert outcome.code == 0, outcome.err
    expected = (pd.concat(tables)[["x0", "x1"]] > 0.5).mean()
    np.testing.assert_allclose(fedspan.load(tmp_path / "out" / "shares").result_["share"], expected)
    assert "shares: ShareAbove" in (tmp_path / "out" / "report.html").read_text()


def test_another_package_s_model_is_not_replayed_if_it_may_use_values_by_site():
    plans = [Plan.parse({"model": "a_package:Model", "per_site": own}) for own in ([], ["rows"])]
    assert [plan.is_checked(plan.analyses[0]) for plan in plans] == [True, False]
