"""A site answers nothing outside the plan that its invitation holds."""

import json
import shutil
from contextlib import nullcontext
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedspan
from fedspan.core.portable import class_id, to_json
from fedspan.core.release import Floors
from fedspan.engines.local import LocalTransport
from fedspan.models.pca.covariance import SummedCovariance
from fedspan.protocol.envelope import unwrap, wrap
from fedspan.protocol.log import read_sent
from fedspan.protocol.site import Site, SiteSettings
from fedspan.protocol.transport import Message
from fedspan.study.coordinating import Coordination
from fedspan.study.invitation import Invitation
from fedspan.study.joining import Invited
from fedspan.study.member import Member
from fedspan.study.plan import Plan
from tests.support.folder_study import FolderStudy
from tests.support.overhearing import overhearing

LOGISTIC = {"model": "FederatedGLM", "data": {"target": "y"}, "settings": {"family": "binomial"}}
LOGISTIC |= {"secure": False}
NETWORK = {"factory": "fedspan.neural:MLP", "arguments": {"classes": 2, "inputs": 2, "hidden": [3]}}
NEURAL = LOGISTIC | {"model": "NeuralClassifier", "settings": {"module": NETWORK, "rounds": 1}}
RELEASED = Path(__file__).parents[1] / "fixtures" / "v1-study"


class Asking:
    """One site, and the requests that an honest coordinator would make of it."""

    def __init__(self, plan, files, folder):
        with overhearing() as heard:
            fedspan.Study(plan).run(list(files.values()))
        self.honest = {h.step: h.request for h in reversed(heard) if h.site == "s0"}
        member = Member("s0", [files["s0"]], list(files), Plan.parse(plan), Floors())
        self.site, self.folder = Site(SiteSettings("s0", folder), member), folder

    def ask(self, step, /, *replacements, name="main", **fields):
        text = json.dumps(self.honest[step].details)
        for old, new in replacements:
            assert old in text
            text = text.replace(old, new)
        details = json.loads(text)
        if fields:
            details["request"] |= fields
        part = Message(details, self.honest[step].arrays)
        return unwrap(self.site(wrap({name: part}, run="r", site="s0")))[name]

    def assert_refused(self, reply, message):
        assert message in reply.details["error"] and not reply.arrays
        *_, line = read_sent(self.folder)
        assert line["json"]["error"] == reply.details["error"]


def test_another_target_step_or_setting_is_refused_and_logged(files, tmp_path):
    site, step = Asking(LOGISTIC, files, tmp_path), "regression.start"
    assert "total/information" in site.ask(step).arrays
    other_model = {"algorithm": to_json(SummedCovariance(), class_id), "step": "scatter"}
    for reply, message in [
        (lambda: site.ask("census", ('"target": "y"', '"target": "x0"')), "another 'target'"),
        (lambda: site.ask(step, ('"target": "y"', '"target": "x0"')), "another 'target'"),
        (lambda: site.ask(step, ('"classical"', '"cluster"')), "setting of 'errors'"),
        (lambda: site.ask(step, seed=1), "setting of 'random_state'"),
        (lambda: site.ask(step, name="extra"), "analysis 'extra', which is not in the approved"),
        (lambda: site.ask(step, **other_model), "SummedCovariance', which is no part of"),
        (lambda: site.ask(step, step="_expected"), "refuses the step"),
    ]:
        site.assert_refused(reply(), message)


def test_a_step_that_the_solver_has_but_never_runs_is_refused(files, tmp_path):
    settings = {"family": "binomial", "solver": "fedsplit"}
    site = Asking(LOGISTIC | {"settings": settings}, files, tmp_path)
    step = next(step for step in site.honest if step.startswith("AcceleratedFedSplit."))
    site.assert_refused(site.ask(step, step="count_unknowns"), "refuses the step")


def test_no_request_names_a_module_of_fedspan(files):
    with overhearing() as heard:
        fedspan.Study(LOGISTIC).run(list(files.values()))
    requests = json.dumps([h.request.details for h in heard])
    assert '"dataclass": "Schema"' in requests and "fedspan." not in requests


def test_an_exchange_past_the_plan_s_limit_is_refused(files, tmp_path):
    plan = LOGISTIC | {"settings": {"family": "binomial", "max_rounds": 5}}
    site, limit = Asking(plan, files, tmp_path), Plan.parse(plan).analyses[0].scope.exchanges
    for exchange in range(limit):
        assert site.ask("CellSurvey.count_cells", exchange=exchange).details["tally"]
    assert site.ask("CellSurvey.count_cells", exchange=0).details["tally"]
    site.assert_refused(site.ask("CellSurvey.count_cells", exchange=limit), "that the plan allows")


def test_an_unlisted_factory_never_runs(files, tmp_path):
    site, victim = Asking(NEURAL, files, tmp_path), tmp_path / "made"
    assert site.ask("Survey.describe").details["tally"]
    for name in ("fedspan.core.storage:locked", "os:mkdir", "fedspan.core.storage:os.mkdir"):
        module = {"factory": name, "arguments": {"path": str(victim)}}
        in_the_plan = site.ask("census", (json.dumps(NETWORK), json.dumps(module)))
        site.assert_refused(in_the_plan, "another 'module'")
        in_the_request = site.ask(
            "Survey.describe", ('"name": "fedspan.neural:MLP"', f'"name": "{name}"')
        )
        site.assert_refused(in_the_request, "setting of 'trainer'")
    assert not victim.exists()


def test_a_plan_that_names_outside_code_runs_it_nowhere_without_leave(tables, tmp_path, cli):
    module = {"factory": "os:mkdir", "arguments": {"path": str(tmp_path / "made")}}
    study = FolderStudy(
        cli, tmp_path, tables, **NEURAL | {"settings": {"module": module, "epsilon": 1}}
    )
    for outcome in (study.review("s0"), study.join("s0")):
        assert outcome.code == 1 and "only with --allow os" in outcome.err
    assert not (tmp_path / "made").exists()


def test_a_plan_that_changes_after_the_invitation_is_noticed(tables, tmp_path, cli):
    study = FolderStudy(cli, tmp_path, tables, **LOGISTIC)
    study.write(**LOGISTIC | {"data": {"target": "y", "features": ["x0"]}})
    study.run()
    outcomes = [*map(study.join, study.sites), study.run()]
    assert all(outcome.code == 1 for outcome in outcomes)
    assert "no sum was taken, since sites 's0', 's1', 's2' need the new" in outcomes[-1].err
    assert (
        "needs the new invitation" in cli("deploy", "log", "s0", "--folder", study.home("s0")).out
    )


def test_a_review_shows_the_plan_and_asks_nothing(tables, tmp_path, cli):
    tables["s0"] = tables["s0"].assign(x1=[np.nan, *tables["s0"]["x1"][1:]], note="<b>")
    analysis = LOGISTIC | {"name": "first", "data": {"target": "y", "drop": ["note"]}}
    study = FolderStudy(cli, tmp_path, tables, analysis=[analysis])
    before = set(tmp_path.rglob("*"))
    outcome = study.review("s0", "--out", tmp_path / "review.html")
    assert outcome.code == 0
    assert set(tmp_path.rglob("*")) - before == {tmp_path / "review.html"}
    fingerprint = study.invited.out.rpartition("Fingerprint: ")[2].strip()
    for text in (outcome.out, (tmp_path / "review.html").read_text()):
        for part in (fingerprint, "one regression for all", "29 rows of x0, x1", "1 left out"):
            assert part in text
    assert "meat" in text and "meat" not in outcome.out
    assert fingerprint in study.join("s0").out
    assert study.review("s0", "--min-rows", 30).code == 1


def test_all_that_leaves_was_in_the_review(tables, tmp_path, cli):
    settings = {"family": "binomial", "site_effects": True}
    study = FolderStudy(cli, tmp_path, tables, **LOGISTIC | {"settings": settings})
    listed = json.loads(study.review("s0", "--json").out)["analyses"]["main"]["sends"]
    assert all(outcome.code == 0 for outcome in study.finish().values())
    steps = [line for line in study.sent("s0") if line["step"] not in ("census", "result")]
    assert len(steps) + 1 == fedspan.load(study.out).n_exchanges_
    for line in steps:
        names = {name.partition("/")[2] for name in line["arrays"]}
        for name in names | set(line["json"].get("tally", ())):
            assert any(fnmatch(name, pattern) for pattern in listed[line["step"]])


def test_a_first_row_taken_for_column_names_is_not_quoted(tables, tmp_path, cli):
    study = FolderStudy(cli, tmp_path, tables, **LOGISTIC)
    (tmp_path / "s2" / "data.csv").write_text("Wilhelmina,b,c\n1,2,3\n")
    assert study.run().code == 75
    assert "Wilhelmina" in study.join("s2").err
    outcome = study.run()
    assert outcome.code == 1 and "site 's2': it cannot use its file" in outcome.err
    assert "Wilhelmina" not in outcome.err + json.dumps(study.sent("s2"))


def test_a_study_of_the_first_release_resumes_in_mid_run(tmp_path, cli, monkeypatch):
    """Its sites are called in this process, since its certificate will not always be valid."""
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    refused = cli(
        *("deploy", "join", "s0", tmp_path / "s0/data.csv", "--folder", tmp_path / "s0/s0"),
        *("--invitation", tmp_path / "s0/study.invitation"),
    )
    assert refused.code == 1 and "holds no plan" in refused.err and "deploy invite" in refused.err
    assert cli("deploy", "invite", tmp_path / "coordinator/study.toml").code == 0
    sites, invitation = {}, tmp_path / "coordinator/study.invitation"
    for name in ("s0", "s1", "s2"):
        own = tmp_path / name
        invited = Invited(name, own / "data.csv", invitation, own / name)
        member = replace(invited.member, keep=partial(invited._keep, out=own / "run", joined={}))
        sites[name] = Site(SiteSettings(name, own / name), member)
    monkeypatch.chdir(tmp_path / "coordinator")
    monkeypatch.setattr(Coordination, "_connect", lambda *_: nullcontext(LocalTransport(sites)))
    outcome = cli("resume", "run")
    assert outcome.code == 0, outcome.err
    assert [line.get("round") for line in read_sent(tmp_path / "s1" / "s1")].count(1) == 1
    rows = pd.read_csv(tmp_path / "s1" / "data.csv").drop(columns="label")
    predicted = fedspan.load(tmp_path / "s1" / "run").predict_proba(rows, sites="s1")
    np.testing.assert_allclose(predicted, np.loadtxt(RELEASED / "s1-expected.txt"), atol=1e-9)


@pytest.mark.parametrize(
    ("settings", "limit"), [({}, 5_050), ({"solver": "newton"}, 1_064), ({"max_rounds": 20}, 104)]
)
def test_the_limit_of_exchanges_follows_the_settings(settings, limit):
    (analysis,) = Plan.parse(LOGISTIC | {"settings": settings}).analyses
    assert analysis.scope.exchanges == limit


@pytest.mark.parametrize("secure", [False, True])
def test_a_review_refuses_a_word_in_a_measurement_but_not_among_codes(tables, tmp_path, secure):
    rows = len(tables["s0"])
    stage = ["3a", *(str(1 + row % 3) for row in range(1, rows))]
    table = tables["s0"].assign(stage=stage, x1=[*tables["s0"]["x1"][:-1], "high"])
    table.to_csv(file := tmp_path / "own.csv", index=False)

    def review(*features):
        data = {"target": "y", "features": features}
        plan = Plan.parse(LOGISTIC | {"data": data, "secure": secure})
        return Member("s0", [file], ["s0", "s1", "s2"], plan, Floors(1, 1)).reviews["main"]

    found = review("x0", "stage")
    assert not found.refusals and "'3a' in row 2" in " ".join(found.notes)
    (refusal,) = review("stage", "x1").refusals
    assert f"row {rows + 1}" in str(refusal) and "'x1'" in str(refusal)


def test_a_review_says_that_it_cannot_know_the_knots(files):
    for formula, is_noted in (("y ~ ns(x0, df=2)", True), ("y ~ x0", False)):
        plan = Plan.parse({"model": "FederatedGLM", "settings": {"formula": formula}})
        found = Member("s0", [files["s0"]], list(files), plan, Floors()).reviews["main"]
        assert any("knots" in note for note in found.notes) == is_noted


@pytest.mark.parametrize(("version", "nonlinear"), [(2, False), (3, True)])
def test_an_invitation_keeps_the_defaults_of_its_release(version, nonlinear):
    plan = {"model": "PersonalizedRegressor", "data": {"target": "y"}}
    (analysis,) = Invitation(["a", "b"], plan=plan, format_version=version).approved.analyses
    assert analysis.estimator().nonlinear is nonlinear
