"""What people get wrong, or lose, in the weeks that a study through a folder takes."""

import shutil

import pytest

import fedspan
from fedspan.protocol.site_state import MAX_RUNS
from tests.support.folder_study import AWAITING, FolderStudy, assert_all_succeed

LINEAR = {"model": "FederatedGLM", "data": {"target": "x0", "drop": ["y"]}}
PCA = {"name": "pca", "model": "FederatedPCA", "settings": {"n_components": 1}}


@pytest.fixture
def study(tables, tmp_path, cli):
    return FolderStudy(cli, tmp_path, tables, **LINEAR)


def hand_over(study, *options):
    return [study.run(*options), *(study.join(site) for site in study.sites)]


def test_a_mistyped_out_begins_no_second_run(study, cli):
    hand_over(study)
    before = set(study.exchange().rglob("*"))
    outcome = cli("deploy", "run", study.path, "--out", study.coordinator / "rnu", "--once")
    assert outcome.code == 1 and f"under way with --out {study.out}" in outcome.err
    assert set(study.exchange().rglob("*")) == before


def test_a_lost_last_request_is_written_again(study):
    while hand_over(study)[0].code == AWAITING:
        shutil.rmtree(study.root / "before", ignore_errors=True)
        shutil.copytree(study.home("s0"), study.root / "before")
    shutil.rmtree(study.home("s0"))
    shutil.copytree(study.root / "before", study.home("s0"))
    shutil.rmtree(study.exchange() / "s0")
    assert study.join("s0").code == AWAITING
    assert "to s0" in study.run().err
    assert study.join("s0").code == 0
    assert fedspan.load(study.home("s0") / "run").converged_


def test_an_earlier_result_is_neither_passed_off_as_new_nor_lost(study, tables, cli):
    assert_all_succeed(study.finish())
    first = fedspan.load(study.out).coef_.tolist()
    assert study.join("s0", "--overwrite").code == AWAITING
    own = [study.root / site / "data.csv" for site in ("s0", "s1")]
    assert cli("study", study.path, *own, "--out", study.out, "--overwrite").code == 0
    outcome = study.run()
    assert outcome.code == 1 and "already holds" in outcome.err
    assert study.run("--overwrite").code == AWAITING
    assert_all_succeed(study.finish())
    assert fedspan.load(study.home("s0") / "run" / "earlier@1").coef_.tolist() == first
    assert fedspan.load(study.out).coef_.tolist() == first


def test_a_site_needs_the_key_that_it_made(study):
    shutil.rmtree(study.home("s0"))
    outcome = study.join("s0")
    assert outcome.code == 1 and "holds no key" in outcome.err
    assert not study.home("s0").exists()


def test_a_site_that_refuses_is_told_to_carry_its_refusal(tables, tmp_path, cli):
    study = FolderStudy(cli, tmp_path, tables, **LINEAR, secure=False)
    study.run()
    outcome = study.join("s0", "--min-rows", 1000)
    assert outcome.code == 1 and ".reply to the coordinator" in outcome.err


def test_runs_begun_afresh_have_their_own_limit_but_are_few(study):
    for _ in range(MAX_RUNS + 1):
        shutil.rmtree(study.out, ignore_errors=True)
        assert hand_over(study)[0].code == hand_over(study)[0].code == AWAITING
    outcome = study.run()
    assert outcome.code == 1 and "runs that were never finished" in outcome.err
    for site in study.sites:
        study.join(site)
    assert_all_succeed(study.finish())


def test_a_resumed_study_asks_nothing_more_for_a_finished_analysis(tables, tmp_path, cli):
    plan = [PCA | {"data": {"features": ["x0", "x1"]}}]
    plan += [{"name": "glm", "model": "FederatedGLM", "data": {"target": "y"}}]
    plan[1]["settings"] = {"family": "binomial"}
    study = FolderStudy(cli, tmp_path, tables, analysis=plan, secure=False)
    for _ in range(5):
        hand_over(study)
    file = study.root / "s1" / "data.csv"
    whole = file.read_bytes()
    tables["s1"][1:].to_csv(file, index=False)
    assert "its data has changed" in study.finish()["coordinator"].err
    components = fedspan.load(study.out / "pca").components_.tolist()
    file.write_bytes(whole)
    sent = len(study.sent("s0"))
    assert_all_succeed(study.finish())
    assert "pca" not in {line.get("analysis") for line in study.sent("s0")[sent:]}
    assert fedspan.load(study.out / "pca").components_.tolist() == components


def test_overwrite_gives_up_a_run_that_has_failed(study, tables):
    for _ in range(2):
        hand_over(study)
    tables["s1"][25:].to_csv(study.root / "s1" / "data.csv", index=False)
    hand_over(study)
    assert "its data has changed" in study.run().err
    assert study.run("--overwrite").code == AWAITING
    assert_all_succeed(study.finish())
    assert fedspan.load(study.out)._record.n_rows == 110


def replace_key(study, site):
    shutil.rmtree(study.home(site))
    study.cli("deploy", "key", site, "--folder", study.home(site))
    shutil.copy(study.home(site) / f"{site}.pub", study.coordinator / "keys")


def test_a_plain_run_goes_on_when_a_site_sends_a_new_key(tables, tmp_path, cli):
    study = FolderStudy(cli, tmp_path, tables, **LINEAR, secure=False)
    hand_over(study)
    replace_key(study, "s0")
    assert_all_succeed(study.finish(most=12))


def test_a_secure_run_must_begin_afresh_under_a_new_invitation(tables, tmp_path, cli):
    study = FolderStudy(cli, tmp_path, tables, **LINEAR, secure=True)
    hand_over(study)
    replace_key(study, "s0")
    outcome = study.run()
    assert outcome.code == 1 and "another plan or invitation" in outcome.err
    assert "The invitation is new" in study.run("--overwrite").err
    for site in study.sites:
        shutil.copy(study.path.with_suffix(".invitation"), study.root / site)
    assert_all_succeed(study.finish(most=12))


def test_a_site_with_an_outdated_invitation_is_told_so(study):
    study.write(**LINEAR, settings={"cov_type": "robust"})
    assert "needs the new invitation" in hand_over(study)[1].err
    assert "need the new invitation" in study.run().err


def test_status_looks_where_the_run_put_its_requests(study, cli):
    (study.root / "stick").mkdir()
    study.run("--exchange", study.root / "stick")
    assert "Awaited: s0" in cli("deploy", "status", study.path).out


def test_files_saved_on_windows_give_the_same_fingerprint(study, cli):
    fingerprint = study.invited.out.splitlines()[-1].removeprefix("Fingerprint: ")
    key, invitation = study.coordinator / "keys" / "s0.pub", study.root / "s0" / "study.invitation"
    for path in (study.path, key, invitation):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert fingerprint in cli("deploy", "invite", study.path).out
    assert fingerprint in study.review("s0").out
    assert study.run().code == AWAITING


def test_a_name_in_another_letter_case_is_pointed_out(study, tables, tmp_path, cli):
    keys = study.coordinator / "keys"
    (keys / "s0.pub").rename(keys / "S_0.pub")
    assert "No site has the name of 'S_0.pub'" in study.run().err
    study.write(**LINEAR, sites=["s0", "S0"])
    assert "name each site once" in study.run().err
    named = {site: table.assign(at=site.upper()) for site, table in tables.items()}
    plan = LINEAR | {"data": LINEAR["data"] | {"site": "at"}}
    other = FolderStudy(cli, tmp_path / "other", named, **plan)
    assert "its rows are those of 'S0'" in other.review("s0").err


def test_the_log_asked_for_from_another_folder_says_so(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = cli("deploy", "log", "s0")
    assert outcome.code == 1 and "another --folder" in outcome.err
