import json
import shutil

import numpy as np
import pandas as pd
import pytest

import fedspan
from fedspan.estimators import ESTIMATORS
from tests.fixtures.saved_runs import CASES, RUNS, STOPPED, VARIANTS, fit, output
from tests.support.folder_study import FolderStudy, assert_all_succeed


def assert_as_recorded(name, model):
    np.testing.assert_allclose(output(name, model), np.loadtxt(RUNS / f"{name}.txt"), atol=1e-5)


def test_every_estimator_has_a_saved_run():
    assert {type(fedspan.load(RUNS / name)).__name__ for name in CASES} == set(ESTIMATORS)


@pytest.mark.parametrize("name", CASES)
def test_a_saved_run_opens_whole(name, cli, tmp_path):
    assert_as_recorded(name, fedspan.load(RUNS / name))
    assert cli("report", RUNS / name, "--out", tmp_path / "report.html").code == 0


@pytest.mark.parametrize("name", [*STOPPED, *VARIANTS])
def test_a_saved_checkpoint_resumes(name, tmp_path):
    shutil.copytree(RUNS / f"{name}-checkpoint", tmp_path / "checkpoint")
    case, settings = VARIANTS.get(name, (name, {}))
    model = fit(case, checkpoint=tmp_path / "checkpoint", **settings)
    np.testing.assert_allclose(output(case, model), np.loadtxt(RUNS / f"{name}.txt"), atol=1e-5)


@pytest.mark.parametrize("name", ["v1-glm", "v1-regressor", "v1-pca"])
def test_a_first_release_s_manifest_that_lacks_an_entry_is_named_or_harmless(name, cli, tmp_path):
    run = shutil.copytree(RUNS / name, tmp_path / "run")
    whole, refused = (run / "manifest.json").read_text(), 0
    for part in ("facts", "training"):
        for key in json.loads(whole)[part]:
            manifest = json.loads(whole)
            del manifest[part][key]
            (run / "manifest.json").write_text(json.dumps(manifest))
            predict = ["predict", run, RUNS / "rows.csv", "--out", tmp_path / "p.csv"]
            for command in (["report", run, "--list"], predict):
                outcome = cli(*command)
                assert outcome.code == 0 or "error: " in outcome.err
                refused += "is damaged" in outcome.err
    assert refused


def test_an_edited_checkpoint_is_not_resumed(tmp_path):
    fit("v1-glm", checkpoint=tmp_path)
    index = json.loads((tmp_path / "checkpoint.json").read_text())
    (tmp_path / "checkpoint.json").write_text(json.dumps(index | {"seed": 7}))
    with pytest.raises(fedspan.FedspanError, match="edited or is damaged"):
        fit("v1-glm", checkpoint=tmp_path)


def test_a_secure_study_of_the_last_release_finishes_with_its_invitation(
    cli, tmp_path, monkeypatch
):
    """One site had answered the sixth exchange. Its network goes on, and the rest start again."""
    shutil.copytree(RUNS.with_name("v2-study"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    study = FolderStudy.existing(cli, tmp_path, ["s0", "s1", "s2"])
    assert "Another release of fedspan began this study" in study.run().err
    assert "Another release" not in study.run().err
    assert_all_succeed(study.finish())
    tables = [fedspan.load(study.out / name).coef_table() for name in ("glm", "cox", "mixed")]
    found = np.concatenate([table["coef"] for table in tables])
    errors = np.concatenate([table["std_err"] for table in tables])
    np.testing.assert_array_less(abs(found - np.loadtxt("coefficients.txt")) / errors, 1e-6)
    trained = [line["round"] for line in study.sent("s1") if line["step"] == "Training.train"]
    assert trained.count(1) == 1
    network, rows = fedspan.load(study.home("s1") / "run/network"), pd.read_csv("s1/data.csv")
    predicted = network.predict_proba(rows[["a", "b"]], sites="s1")
    np.testing.assert_allclose(predicted, np.loadtxt("s1-network.txt"), atol=1e-5)


def test_a_study_of_the_last_release_that_never_mentions_secure_finishes_with_plain_sums(
    cli, tmp_path, monkeypatch
):
    """One of its three sites had answered the second exchange."""
    shutil.copytree(RUNS.with_name("v2-plain-study"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    study = FolderStudy.existing(cli, tmp_path, ["s0", "s1", "s2"])
    invitation = study.path.with_suffix(".invitation")
    sent, invited = invitation.read_bytes(), cli("deploy", "invite", study.path)
    assert "The sums stay plain" in invited.err
    assert (tmp_path / "fingerprint.txt").read_text() in invited.out
    assert_all_succeed(study.finish())
    assert invitation.read_bytes() == sent
    assert not any("masked" in line for line in study.sent("s0"))
    rows = pd.concat(pd.read_csv(f"{site}/data.csv") for site in study.sites)
    assert fedspan.load(study.out).coef_ == pytest.approx(np.polyfit(rows["x"], rows["y"], 1)[:1])
    study.write(model="FederatedPCA")
    assert cli("deploy", "invite", study.path).code == 0
    assert json.loads(invitation.read_text())["plan"]["secure"]
