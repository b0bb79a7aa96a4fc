"""A study through a folder goes on after its plan, its files or its sites have changed."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import fedspan
from fedspan.core.studyfolder import read_study
from fedspan.study.report import write_reports
from tests.support import heart
from tests.support.amended import Amended, model, trial
from tests.support.folder_study import AWAITING, assert_all_succeed

PRIMARY, DEATHS = (
    model("primary", "y ~ arm + age"),
    model("deaths", "died ~ arm", family="binomial"),
)
EXTRA = model("extra", "y ~ arm + age + bmi")


@pytest.fixture(autouse=True)
def no_pages(monkeypatch):
    """Drawing them would take most of the time."""
    monkeypatch.setattr("fedspan.study.amending.write_reports", lambda record, out: None)


@pytest.fixture
def study(cli, tmp_path):
    study = Amended(cli, tmp_path, trial(), [PRIMARY, DEATHS])
    assert_all_succeed(study.finish())
    return study


def assert_is_pooled_fit(study, name, formula):
    pooled = pd.concat([study.tables[site] for site in study.sites])
    expected = smf.ols(formula, pooled).fit().params
    for folder in (study.out, study.home(study.sites[0]) / "run"):
        fitted = fedspan.load(folder / name)
        assert np.allclose(sorted([fitted.intercept_, *fitted.coef_]), sorted(expected), 1e-9)


def versions(study):
    return {name: run.training["basis"]["versions"] for name, run in study.record().runs.items()}


def test_an_amendment_asks_only_for_what_is_new_and_loses_nothing(study):
    before, asked = study.record(), len(study.asked())
    renamed = PRIMARY | {"name": "main"}
    study.amend([EXTRA, renamed], derive={"old": "age > 65"})

    review = json.loads(study.review("a", "--json").out)
    assert review["changes"] == {"new": ["extra"], "kept": ["main"], "removed": ["deaths"]}
    assert list(review["analyses"]) == ["extra"]
    assert_all_succeed(study.finish())

    assert set(study.asked()[asked:]) == {"extra"}
    assert_is_pooled_fit(study, "extra", "y ~ arm + age + bmi")
    for site in (None, "b"):
        record = study.record(site)
        assert list(record.runs) == ["extra", "main"]
        heart.assert_same_arrays(record.runs["main"], before.runs["primary"], tolerance=0)
        assert [list(edition.runs) for edition in record.earlier] == [["primary", "deaths"]]
    assert "Kept: main." in study.run().out
    assert "asked for nothing new" in study.review("a").out

    # What was removed comes back without being asked for.
    asked = len(study.asked())
    study.amend([EXTRA, renamed, DEATHS])
    assert_all_succeed(study.finish())
    assert study.asked()[asked:] == [] and list(study.record("c").runs)[-1] == "deaths"
    assert list(read_study(study.out / "earlier@2").runs) == ["extra", "main"]


def test_sites_with_different_levels_finish_and_wards_are_refused(cli, tmp_path):
    tables = {site: own.assign(ward=site + own["sex"]) for site, own in trial().items()}
    tables["a"].loc[:59, "arm"] = "other"
    study = Amended(cli, tmp_path, tables, [PRIMARY])
    assert_all_succeed(study.finish())
    assert_is_pooled_fit(study, "primary", "y ~ arm + age")

    study.amend([PRIMARY, EXTRA, model("wards", "y ~ ward")])
    study.finish()
    assert_is_pooled_fit(study, "extra", "y ~ arm + age + bmi")
    assert "no two of them share a level" in study.record().failures["wards"]


def test_a_changed_analysis_is_asked_for_and_its_review_says_how_it_changed(study):
    study.amend([EXTRA | {"name": "primary"}, DEATHS])
    assert "Changed: primary (in 'formula')." in study.review("a").out
    assert_all_succeed(study.finish())
    assert_is_pooled_fit(study, "primary", "y ~ arm + age + bmi")
    assert len(fedspan.load(study.out / "earlier@1" / "primary").coef_) == 2


def test_a_corrected_file_redoes_only_what_rests_on_it(study):
    own, asked = study.tables["b"].copy(), len(study.asked())
    own.loc[:59, "age"] += 3
    study.correct("b", own.sample(frac=1, random_state=0))
    assert "'age' in 60 rows" in " ".join(study.review("b").out.split())
    assert "--corrected" in study.join("b").err and "--corrected" in study.run().err

    assert_all_succeed(study.redo())
    assert set(study.asked()[asked:]) == {"primary"}
    assert_is_pooled_fit(study, "primary", "y ~ arm + age")
    first = dict.fromkeys("abc", 1)
    assert versions(study) == {"primary": first | {"b": 2}, "deaths": first}
    for out in (study.out, study.home("a") / "run"):
        write_reports(read_study(out), out)
        assert "a 1, b 2, c 1" in (out / "report.html").read_text("utf-8")

    # The last run did not sum this column.
    own.loc[0, "died"] = 1 - own.died[0]
    study.correct("b", own)
    assert "'died' in 1 row" in " ".join(study.review("b").out.split())


def test_sites_drop_out_and_join_late(cli, tmp_path):
    study = Amended(cli, tmp_path, trial([150] * 5), [PRIMARY], sites="abcd")
    assert study.run().code == study.join("a").code == AWAITING  # and "d" never answers
    for sites in ("abc", "abce"):
        study.amend(sites=sites)
        said = study.review(sites[-1]).out
        assert_all_succeed(study.finish())
        assert_is_pooled_fit(study, "primary", "y ~ arm + age")
        assert list(versions(study)["primary"]) == list(sites)
    assert "This site joins late" in said


def test_a_stale_invitation_is_named_before_any_sum(study):
    study.amend([PRIMARY, DEATHS, EXTRA], send="ac")
    study.run(), study.join("a")
    stale, named = study.join("b"), study.run()
    assert stale.code == named.code == 1 and "it needs the new invitation" in stale.err
    assert "no sum was taken, since site 'b' needs the new invitation" in named.err
    assert "extra" not in study.asked("b")

    study.send("b")
    assert_all_succeed(study.finish())
    assert_is_pooled_fit(study, "extra", "y ~ arm + age + bmi")


def test_a_site_that_lacks_a_kept_result_has_it_asked_for_again(study):
    shutil.rmtree(study.home("c") / "run")
    study.amend([PRIMARY, DEATHS, EXTRA])
    assert_all_succeed(study.finish())
    assert list(study.record("c").runs) == ["primary", "deaths", "extra"]


def test_a_site_that_has_lost_its_records_does_not_answer_untested(study):
    shutil.rmtree(study.home("c") / "answers")
    study.amend([PRIMARY, DEATHS, EXTRA])
    assert "cannot be tested" in study.join("c").err


def test_a_run_that_ended_with_failures_is_not_under_way(study, monkeypatch):
    study.amend([PRIMARY, DEATHS, EXTRA])
    with monkeypatch.context() as patched:
        patched.setattr("fedspan.disclosure.gate.Gate.census", lambda *given: 1 / 0)
        assert "Try extra again" in study.finish()["coordinator"].err
    assert list(study.record().runs) == ["primary", "deaths"]
    elsewhere = study.cli("deploy", "run", study.path, "--out", study.root / "other", "--once")
    assert elsewhere.code == AWAITING


def test_one_model_becomes_a_plan_of_two(cli, tmp_path):
    study = Amended(cli, tmp_path, trial([60] * 2), [PRIMARY])
    study.write(model="FederatedGLM", settings=PRIMARY["settings"])
    study.run(), study.send("a"), study.send("b")
    assert_all_succeed(study.finish())
    study.amend([PRIMARY, EXTRA])
    assert_all_succeed(study.finish())
    assert study.record().details["kept"] == ["primary"]
    assert_is_pooled_fit(study, "primary", "y ~ arm + age")


@pytest.mark.skipif(sys.platform == "win32", reason="it forks")
def test_kills_at_random_moments_of_an_amendment_change_no_bit(cli, tmp_path):
    tables = trial([150] * 3)
    tables["a"].loc[3, "bmi"] = None
    plan = [PRIMARY, model("deaths", "died ~ arm")]
    study = Amended(cli, tmp_path / "killed", tables, plan)
    assert_all_succeed(study.finish())
    study.amend([*plan, EXTRA])
    study.correct("b", tables["b"].assign(age=tables["b"].age + 1))
    shutil.copytree(study.root, tmp_path / "unbroken")
    unbroken = Amended.existing(cli, tmp_path / "unbroken", study.sites)
    assert_all_succeed(unbroken.finish())

    commands = [study.run_command(), *(study.site_command("join", site) for site in study.sites)]
    listed = json.dumps([[*map(str, command), "--once"] for command in commands])
    program = [sys.executable, "-m", "tests.support.killing", listed]
    done = subprocess.run(program, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert min(json.loads(done.stdout.splitlines()[-1])) >= 4

    for site in (None, *study.sites):
        record, expected = study.record(site), unbroken.record(site)
        assert record.details["kept"] == ["deaths"] and len(record.earlier) == 1
        assert list(record.runs) == ["primary", "deaths", "extra"]
        for name, run in expected.runs.items():
            heart.assert_same_arrays(record.runs[name], run, tolerance=0)
            assert (
                record.runs[name].training["basis"]["versions"] == run.training["basis"]["versions"]
            )
