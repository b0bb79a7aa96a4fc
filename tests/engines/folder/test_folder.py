"""A study through a folder of sealed files."""

import io
import json
import shutil
import subprocess
import sys

import fsspec
import pytest

import fedspan
from fedspan.core.runfolder import read_run
from fedspan.engines.folder.files import MARKER
from fedspan.protocol.keys import agreement_key
from fedspan.protocol.secure.masks import Masks
from tests.support import heart
from tests.support.agreement import assert_same_runs
from tests.support.folder_study import AWAITING, FolderStudy, assert_all_succeed

LINEAR = {"model": "FederatedGLM", "data": {"target": "x0", "drop": ["y"]}}


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "secure"])
def test_a_logistic_glm_and_a_pca_end_within_12_hand_overs(secure, shared_data, tmp_path, cli):
    tables, plan = heart.hospitals(shared_data), {"analysis": [heart.GLM, heart.PCA]}
    study = FolderStudy(cli, tmp_path, tables, shared=False, **plan, secure=secure)
    assert_all_succeed(study.finish())
    assert study.passes <= 12
    local = fedspan.Study(plan | {"secure": secure}).run(heart.write_files(tables, tmp_path))
    for name, model in local.items():
        for folder in (study.out, study.home("va") / "run"):
            assert_same_runs(read_run(folder / name), model._record)
    files = [path for path in study.exchange().rglob("*") if path.is_file()]
    assert len(files) >= 2 * 4 * (study.passes - 1)
    for word in (b"thalach", b"disease", b"primary", b"Federated", b"census"):
        assert not any(word in path.read_bytes() for path in files)


def test_each_side_says_what_to_carry_and_knows_when_it_is_done(tables, tmp_path, cli):
    study = FolderStudy(cli, tmp_path, tables, **LINEAR)
    early = study.join("s0")
    assert early.code == AWAITING and "no request has come yet" in early.out
    asked = study.run()
    (request,) = (study.exchange() / "s1").iterdir()
    assert "awaits s0, s1, s2" in asked.out and f"{request.name} to s1" in asked.out
    assert f"{request.stem}.reply to the coordinator" in study.join("s1").out
    assert "awaits s0, s2" in study.run().out
    for arguments in ([study.path], [study.out]):
        shown = json.loads(cli("deploy", "status", *arguments, "--json").out)
        assert [(s["site"], s["state"], s["steps"]) for s in shown] == [
            ("s0", "awaited", {}),
            ("s1", "answered", {"main": "census"}),
            ("s2", "awaited", {}),
        ]
    assert_all_succeed(study.finish())
    assert [line["step"] for line in study.sent("s1")].count("census") == 1
    before = {path: path.read_bytes() for path in study.exchange().rglob("*.re*")}
    assert (study.run().code, study.join("s0").code) == (0, 0)
    assert before == {path: path.read_bytes() for path in study.exchange().rglob("*.re*")}
    assert "No site is awaited" in cli("deploy", "status", study.path).out


def test_by_default_both_sides_watch_an_fsspec_address_to_the_end(tables, tmp_path, cli):
    study = FolderStudy(cli, tmp_path, tables, **LINEAR)
    fsspec.filesystem("memory").pipe_file(f"{tmp_path.name}/{MARKER}", b"begun")
    study.watch(f"memory://{tmp_path.name}")
    own, shared = (fedspan.load(run) for run in (study.home("s2") / "run", study.out))
    assert own.coef_.tolist() == shared.coef_.tolist()
    assert not any(study.exchange().rglob("*.request"))


def latest(study, site, suffix):
    return max((study.exchange() / site).glob(f"*.{suffix}"))


def flipped(content, position):
    return content[:position] + bytes([content[position] ^ 1]) + content[position:][1:]


def test_a_bad_file_is_named_and_never_counted(tables, tmp_path, cli):
    study = FolderStudy(cli, tmp_path / "ours", tables, **LINEAR)
    other = FolderStudy(cli, tmp_path / "other", tables, **LINEAR)
    for each in (study, other, study):
        assert each.run().code == AWAITING
        assert all(each.join(site).code == AWAITING for site in each.sites)

    def spoilt(suffix):
        good = latest(study, "s0", suffix).read_bytes()
        return {
            "is incomplete": [b"", good[:10], good[:-1], good[: len(good) // 2]],
            "altered": [flipped(good, -200), flipped(good, -30), flipped(good, -1), good + b"\n"],
            "replayed or swapped": [
                min((study.exchange() / "s0").glob(f"*.{suffix}")).read_bytes(),
                latest(study, "s1", suffix).read_bytes(),
            ],
            "is from another study": [latest(other, "s0", suffix).read_bytes()],
        }

    reply = latest(study, "s0", "reply")
    for why, contents in spoilt("reply").items():
        for content in contents:
            reply.write_bytes(content)
            outcome = study.run()
            assert outcome.code == AWAITING and "awaits s0." in outcome.out
            assert reply.name in outcome.err and why in outcome.err
    assert "is written again" in study.join("s0").err
    assert "awaits s0, s1, s2" in study.run().out

    request, sent = latest(study, "s0", "request"), len(study.sent("s0"))
    for why, contents in spoilt("request").items():
        for content in contents:
            request.write_bytes(content)
            outcome = study.join("s0")
            assert outcome.code == AWAITING and request.name in outcome.err and why in outcome.err
    assert len(study.sent("s0")) == sent

    for suffix, outcome in {"reply": study.run, "request": lambda: study.join("s1")}.items():
        stray = shutil.copy(latest(other, "s1", suffix), study.exchange() / "s1" / f"x.{suffix}")
        assert "is from another study" in outcome().err
        stray.unlink()
    assert_all_succeed(study.finish())
    assert_all_succeed(other.finish())
    assert fedspan.load(study.out).coef_.tolist() == fedspan.load(other.out).coef_.tolist()


def test_with_confirm_nothing_is_written_until_the_reply_is_approved(
    tables, tmp_path, cli, monkeypatch
):
    study = FolderStudy(cli, tmp_path, tables, **LINEAR)
    study.run()
    for site in study.sites:
        study.join(site)
    study.run()
    sent, replies = study.sent("s0"), set(study.exchange().rglob("*.reply"))
    for typed in ("n\n", ""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        outcome = study.join("s0", "--confirm")
        assert outcome.code == 1 and "nothing was sent" in outcome.err
        assert (study.sent("s0"), set(study.exchange().rglob("*.reply"))) == (sent, replies)
    assert "regression.start" in outcome.out and "information (2×2)" in outcome.out
    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))
    assert study.join("s0", "--confirm").code == AWAITING
    assert len(study.sent("s0")) == len(sent) + 1


def test_one_refused_analysis_leaves_the_others_their_results(tables, tmp_path, cli):
    tables["s1"] = tables["s1"].assign(x1=[1] + [0] * 44)
    plan = [
        {"name": name, "model": "FederatedGLM", "data": {"target": "y", "features": [name]}}
        for name in ("x0", "x1")
    ]
    study = FolderStudy(cli, tmp_path, tables, analysis=plan, secure=False)
    outcomes = study.finish()
    assert [outcome.code for outcome in outcomes.values()] == [1] * 4
    assert "x1: site 's1': it refuses" in outcomes["coordinator"].err
    for folder in (study.out, study.home("s0") / "run", study.home("s1") / "run"):
        assert fedspan.load(folder / "x0").converged_ and not (folder / "x1").exists()
    assert (
        "s1"
        not in json.loads((study.home("s0") / "run/study.json").read_text())["analyses"][1]["error"]
    )
    assert (study.run().code, study.join("s0").code) == (1, 1)


@pytest.mark.skipif(sys.platform == "win32", reason="it forks")
def test_fifty_kills_at_random_moments_change_no_bit(tables, tmp_path, cli, monkeypatch):
    settings = {"rank": 1, "max_rounds": 4, "nonlinear": False}
    personal = {"model": "PersonalizedClassifier", "settings": settings}
    logistic = {"model": "FederatedGLM", "settings": {"family": "binomial"}}
    plan = {
        "analysis": [personal | {"name": "personal"}, logistic | {"name": "logistic"}],
        "data": {"target": "y"},
        "secure": True,
    }
    study = FolderStudy(cli, tmp_path, tables, **plan)
    commands = [study.run_command(), *(study.site_command("join", site) for site in study.sites)]
    listed = json.dumps([[*map(str, command), "--once"] for command in commands])
    program = [sys.executable, "-m", "tests.support.killing", listed]
    done = subprocess.run(program, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    killed = json.loads(done.stdout.splitlines()[-1])
    assert sum(killed) >= 50

    # A total's last bit depends on the sites' keys.
    secrets = {site: Masks(site, agreement_key(study.home(site)), {}, "").secret for site in tables}
    monkeypatch.setattr("fedspan.study.rehearsal._secret_of", secrets.get)
    with pytest.warns(UserWarning, match="did not converge"):
        unbroken = fedspan.Study(plan).run([tmp_path / site / "data.csv" for site in tables])
    for name, model in unbroken.items():
        heart.assert_same_arrays(read_run(study.out / name), model._record, tolerance=0)
    own, expected = read_run(study.home("s1") / "run/personal"), unbroken["personal"]._record
    assert (
        own.private.values["personal"].tobytes() == expected.private.values["personal"][1].tobytes()
    )
