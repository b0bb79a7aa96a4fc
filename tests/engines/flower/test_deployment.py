"""Real processes: a SuperLink with TLS, and a node for each site."""

import json
import shutil
import ssl
import tempfile
import warnings
from dataclasses import replace

import httpx
import numpy as np
import pandas as pd
import psutil
import pytest

import fedspan
from fedspan.core.runfolder import read_run
from fedspan.core.studyfolder import read_study
from fedspan.protocol.keys import PublicKeys, ensure_site_keys
from fedspan.study.invitation import Invitation
from tests.support import heart
from tests.support.agreement import ERRORS, ESTIMATES, assert_same_runs
from tests.support.consortium import Consortium, listening_hosts
from tests.support.glm_cases import disagreement

LOGISTIC = {
    "model": "FederatedGLM",
    "data": {"target": "y"},
    "settings": {"family": "binomial", "solver": "fedsplit"},
}


def test_a_logistic_fit_survives_a_site_and_the_coordinator_being_killed(
    hospitals, tables, tmp_path
):
    with Consortium(tmp_path, tables, **LOGISTIC) as study:
        study.run()
        shutil.copytree(tmp_path / "s0", tmp_path / "stranger", ignore=lambda *_: ["s0"])
        (tmp_path / "stranger" / "s0").mkdir()
        shutil.copy(study.home("s0") / "agreement.key", tmp_path / "stranger" / "s0")
        # It gives itself an invitation that lists its key, so only the coordinator can refuse it.
        own = PublicKeys.read(ensure_site_keys(tmp_path / "stranger" / "s0", "s0")).identity
        real = Invitation.read(study.coordinator / "study.invitation")
        replace(real, signers=real.signers | {"s0": own}).write(tmp_path / "stranger" / "own")
        study.start("stranger", "deploy", "join", "s0", "data.csv", "--invitation", "own")
        assert study.wait("stranger") == 1
        assert "has not registered this site's key" in study.output("stranger")
        assert not (tmp_path / "stranger" / "s0" / "sent.jsonl").exists()
        assert_only_the_fleet_api_is_served(study)

        for site in study.sites:
            study.join(site)
        study.wait_for_round("s1", 2)
        started = [p for party in ("coordinator", *study.sites) for p in study.family(party)]
        assert listening_hosts(started) == {"127.0.0.1"}
        study.kill("s1")
        study.join("s1")

        study.wait_for_round("s1", 5)
        study.kill("coordinator")
        study.start("coordinator", "resume", "run")
        study.finish()

    shared = fedspan.load(study.coordinator / "run")
    estimates, errors = disagreement(shared.coef_table(), hospitals.pooled())
    assert estimates < ESTIMATES and errors < ERRORS
    assert (study.coordinator / "run" / "report.html").exists()
    np.testing.assert_array_equal(fedspan.load(study.home("s1") / "run").coef_, shared.coef_)
    assert [line.get("round") for line in study.sent("s1")].count(1) == 1


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "secure"])
def test_the_heart_hospitals_run_a_plan_in_one_sitting(secure, shared_data, tmp_path):
    personal = heart.PERSONAL | {"settings": {"nonlinear": False}}
    tables, plan = heart.hospitals(shared_data), [heart.GLM, personal, heart.PCA]
    with Consortium(tmp_path, tables, analysis=plan, secure=secure) as study:
        study.run()
        for site in study.sites:
            study.join(site, "--min-level-count", 1)  # or nine people are left out
        study.finish()
    files, longest = heart.write_files(tables, tmp_path), 0
    for analysis in plan:
        model = getattr(fedspan, analysis["model"])(**analysis.get("settings", {}))
        complete = analysis["model"] == "FederatedPCA"
        with warnings.catch_warnings(action="ignore"):
            model.fit(fedspan.Sites(files, **analysis["data"], complete=complete))
        for folder in (study.coordinator / "run", study.home("va") / "run"):
            assert_same_runs(read_run(folder / analysis["name"]), model._record)
        longest = max(longest, model.n_exchanges_)
    # With the one that carries the results.
    assert read_study(study.coordinator / "run").details["exchanges"] + 1 <= longest + 2
    assert (study.home("va") / "run" / "report.html").exists()


def test_a_site_s_refusal_is_reported_while_another_is_still_away(tables, tmp_path):
    with Consortium(tmp_path, tables, **LOGISTIC, secure=False) as study:
        study.run()
        study.wait_for("coordinator", "Listening")
        study.join("s0", "--min-rows", 31)
        assert (study.wait("s0"), study.wait("coordinator")) == (1, 1)
    assert "site 's0': it refuses to answer" in study.output("coordinator")
    assert "fewer than 31" in study.output("coordinator")


def assert_only_the_fleet_api_is_served(study):
    authority = json.loads((study.coordinator / "study.invitation").read_text())["authority"]
    trusting = ssl.create_default_context(cadata=authority)
    with httpx.Client(base_url=f"https://{study.address}", verify=trusting, trust_env=False) as web:
        for path in ("/v1/control/list-nodes", "/docs"):
            assert web.post(path, timeout=60).status_code == 403


def test_a_run_whose_site_never_comes_exits_non_zero_with_its_name(tables, tmp_path):
    with Consortium(tmp_path, {"s0": tables["s0"]}, **LOGISTIC, timeout=0.5) as study:
        study.run()
        assert study.wait("coordinator") == 1
    assert "error: site 's0' did not answer within 0.5 s" in study.output("coordinator")
    assert "fedspan resume run" in study.output("coordinator")


def test_a_rehearsal_predicts_for_every_site_and_leaves_nothing(tables, tmp_path, cli, monkeypatch):
    data, scratch = tmp_path / "all.csv", tmp_path / "scratch"
    pd.concat({site: tables[site] for site in ("s0", "s1")}, names=["site"]).droplevel(1).to_csv(
        data
    )
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    before = set(psutil.Process().children())
    predictions = []
    for engine in ("local", "flower"):
        run, out = tmp_path / engine, tmp_path / f"{engine}.csv"
        options = ("--site", "site", "--target", "y", "--family", "binomial", "--site-effects")
        fitted = cli("glm", data, *options, "--engine", engine, "--out", run)
        assert fitted.code == 0, fitted.err
        assert cli("predict", run, data, "--out", out).code == 0
        predictions.append(pd.read_csv(out))
    pd.testing.assert_frame_equal(*predictions, rtol=1e-9)
    assert not list(scratch.iterdir())
    assert set(psutil.Process().children()) <= before
