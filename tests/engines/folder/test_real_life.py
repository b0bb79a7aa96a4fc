"""Drives that are not mounted, wrong clocks, restored backups, passwords and clutter."""

import json
import shutil
from pathlib import Path

import pytest

import fedspan
from fedspan.core.errors import SiteError
from fedspan.core.provenance import without_password
from fedspan.engines.folder import files
from fedspan.engines.folder.files import Folder
from fedspan.engines.folder.order import run_after
from fedspan.study.studyfile import StudyFile
from fedspan.study.through_folder import seals
from tests.support.folder_study import AWAITING, FolderStudy, assert_all_succeed

LINEAR = {"model": "FederatedGLM", "data": {"target": "x0", "drop": ["y"]}, "secure": False}
RELEASED = Path(__file__).parents[2] / "fixtures" / "v2-plain-study"


@pytest.fixture
def study(tables, tmp_path, cli):
    return FolderStudy(cli, tmp_path, tables, **LINEAR)


@pytest.fixture
def released(tmp_path, cli, monkeypatch):
    """A study that the last release left in mid-run, with runs named by their date."""
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return FolderStudy.existing(cli, tmp_path, ["s0", "s1", "s2"])


def hand_over(study, *options):
    outcome = study.run(*options)
    for site in study.sites:
        study._carry("coordinator", site, site)
        study.join(site)
        study._carry(site, "coordinator", site)
    return outcome


def watching(study):
    """Both ends as they would watch. Each gives up in the end, so that a wait fails the test."""
    study.path.write_text("timeout = 5\n" + study.path.read_text())
    return study.run_command(), [*study.site_command("join", "s0"), "--timeout", 5]


def test_a_mistyped_folder_is_an_error_and_is_not_made(study, cli):
    for command in watching(study):
        outcome = cli(*command, "--exchange", study.root / "exchagne")
        assert outcome.code == 1 and "exchagne does not exist" in outcome.err
    assert not (study.root / "exchagne").exists() and not study.out.exists()
    study.run()
    for outcome in (
        study.run("--exchange", study.exchange() / "s0"),
        study.join("s0", "--exchange", study.exchange() / "s0"),
        cli("deploy", "status", study.path, "--exchange", study.exchange() / "s0"),
    ):
        assert outcome.code == 1 and "is not the study's folder" in outcome.err


@pytest.mark.parametrize("within", ["", "heart"], ids=["the drive", "a folder on it"])
@pytest.mark.parametrize("exchanges", [0, 1])
def test_an_unmounted_drive_is_an_error_and_nothing_is_written_in_its_place(
    within, exchanges, tables, tmp_path, cli
):
    drive, away = tmp_path / "drive", tmp_path / "away"
    (drive / within).mkdir(parents=True)
    study = FolderStudy(cli, tmp_path, tables, **LINEAR, folder=str(drive / within))
    for _ in range(exchanges):
        hand_over(study)
    drive.rename(away)
    drive.mkdir()
    for command in watching(study):
        outcome = cli(*command)
        assert outcome.code == 1 and "that any drive is mounted" in outcome.err
    assert "that any drive is mounted" in cli("deploy", "invite", study.path).err
    drive.rmdir()  # which needs it to be empty
    away.rename(drive)
    assert study.run().code == study.join("s0").code == AWAITING


def test_a_lost_folder_beside_the_plan_is_made_again_unless_the_plan_has_moved(study, cli):
    study.run()
    shutil.rmtree(study.exchange())
    assert "does not exist" in cli("deploy", "status", study.path).err
    assert study.run().code == study.join("s0").code == AWAITING
    moved = shutil.copytree(study.coordinator, study.root / "elsewhere" / "coordinator")
    outcome = cli("deploy", "run", moved / "study.toml", "--out", study.out, "--once")
    assert outcome.code == 1 and "does not exist" in outcome.err


def test_a_drive_that_goes_while_it_is_watched_ends_the_wait(tmp_path):
    folder = Folder(str(tmp_path), ["s0"], len, once=False)
    folder.check(may_be_new=True)
    (tmp_path / files.MARKER).unlink()
    for use in (lambda: folder.names("s0"), lambda: folder.ensure("s0/a.reply", b"")):
        with pytest.raises(SiteError, match="mounted"), folder.patiently():
            use()
    assert not any(tmp_path.iterdir())


def test_a_file_that_is_still_arriving_is_not_named_at_once(study, monkeypatch):
    study.run()
    folder = Folder(str(study.exchange()), ["s0"], (said := []).append, once=False)
    (study.exchange() / "s0" / "a.reply").write_bytes(b"fedspan")
    seal = seals(StudyFile.read(study.path))["s0"]
    assert folder.open("s0/a.reply", seal) is None and not said
    monkeypatch.setattr(files, "SETTLING_SECONDS", -1)
    assert folder.open("s0/a.reply", seal) is None and "is incomplete" in said[0]


def test_a_sync_service_s_conflicted_copies_change_nothing(study):
    hand_over(study)
    for path in list(study.exchange().rglob("*.re*")):
        for mark in (" (conflicted copy)", "-LAPTOP", ".sync-conflict-1"):
            shutil.copy(path, path.with_stem(path.stem + mark))
    assert "Exchange 2 awaits" in hand_over(study).out
    assert "Exchange 3 awaits" in study.run().out


def test_runs_are_ordered_by_number_and_after_any_date():
    names = ["29991231T235959999999-ffffffff"]
    for _ in range(12):
        names.append(run_after(names[-1]))
    assert names == sorted(names) and names[-1].startswith("run0012-")


def test_a_new_run_follows_one_that_the_last_release_began_whatever_the_date(released):
    shutil.rmtree(released.out)
    assert_all_succeed(released.finish(most=12))
    assert max((released.exchange() / "s0").iterdir()).name.startswith("run0001-")


@pytest.mark.parametrize("shared", [True, False], ids=["shared", "carried"])
@pytest.mark.parametrize("since", ["one exchange", "two exchanges", "another run"])
def test_a_coordinator_restored_from_a_backup_is_told_and_can_begin_anew(
    since, shared, tables, tmp_path, cli
):
    study = FolderStudy(cli, tmp_path, tables, shared=shared, **LINEAR)
    hand_over(study)
    shutil.copytree(study.coordinator, tmp_path / "backup")
    if since == "another run":
        shutil.rmtree(study.out)
    for _ in range(1 + (since == "two exchanges")):
        assert hand_over(study).code == AWAITING
    shutil.rmtree(study.coordinator)
    shutil.copytree(tmp_path / "backup", study.coordinator)
    if not shared:  # only what is carried back can tell it
        assert hand_over(study).code == AWAITING
    before = {path: path.read_bytes() for path in study.exchange().rglob("*.re*")}
    outcome = cli(*watching(study)[0])
    assert outcome.code == 1 and "has been superseded" in outcome.err
    assert before == {path: path.read_bytes() for path in study.exchange().rglob("*.re*")}
    assert hand_over(study, "--overwrite").code == AWAITING
    assert_all_succeed(study.finish(most=12))


def test_a_second_coordinator_takes_over_only_when_told_to_and_the_first_is_told(study, cli):
    shutil.copytree(study.coordinator, study.root / "laptop")
    second = "deploy", "run", study.root / "laptop/study.toml", "--out", study.root / "laptop/run"
    study.run()
    assert "holds a later run" in cli(*second, "--once").err
    assert cli(*second, "--once", "--overwrite").code == AWAITING
    assert "has been superseded" in study.run().err


def test_a_run_that_was_given_up_for_another_out_is_told(study, cli):
    study.run()
    other = "deploy", "run", study.path, "--out", study.root / "other", "--once"
    assert cli(*other, "--overwrite").code == AWAITING
    shutil.rmtree(study.root / "other")
    assert "has been superseded" in cli("resume", study.out).err


def test_an_unsigned_file_with_a_later_name_supersedes_nobody(study):
    (study.exchange() / "s0").mkdir()
    (study.exchange() / "s0" / "run9999-00000000-000001.reply").write_bytes(b"junk")
    assert study.run().code == study.run().code == AWAITING
    assert next((study.exchange() / "s1").iterdir()).name.startswith("run0001-")


@pytest.mark.parametrize(
    ("typed", "kept"),
    [
        ("sftp://ann:Zq7@host:22/x", "sftp://ann@host:22/x"),
        ("sftp://ann@lab.org:Zq7@host/x", "sftp://ann@lab.org@host/x"),
        ("ftp://ann:Z/q @7:'#?@host/x", "ftp://ann@host/x"),
        ("--exchange=cached::ftp://:Zq7@host", "--exchange=cached::ftp://@host"),
        ("az://heart/x?sv=1&sig=Zq7", "az://heart/x"),
        ("sftp://ann@host:22/x", "sftp://ann@host:22/x"),
        ("s3://heart/ann@lab.org", "s3://heart/ann@lab.org"),
        ("C:/ann@lab.org", "C:/ann@lab.org"),
    ],
)
def test_a_password_is_dropped_whatever_signs_it_holds(typed, kept):
    assert without_password(typed) == kept


@pytest.mark.parametrize("address", ["sftp://ann:Zq7@127.0.0.1/x", "a::ftp://a:Zq7/@127.0.0.1"])
def test_a_password_reaches_no_invitation(address, study, cli):
    study.write(**LINEAR, folder=address)
    outcome = cli("deploy", "invite", study.path)
    assert "must not hold a password" in outcome.err and "Zq7" not in outcome.err
    assert "Zq7" not in study.path.with_suffix(".invitation").read_text()


def test_a_password_typed_in_the_wrong_place_is_not_printed(study, cli):
    address = "memory://ann:Zq7@host/x"
    for outcome in (
        study.run(address),
        study.run("--exchange", address.replace("//", "/")),
        cli(*study.site_command("join", "s0")[:-1], address),
        cli("deploy", "status", address),
    ):
        assert outcome.code == 1 and "Zq7" not in outcome.out + outcome.err


@pytest.mark.parametrize("command", ["status", "resume", "run"])
def test_passwords_that_the_last_release_stored_go_when_the_files_are_opened(
    command, released, cli
):
    job, latest = (
        released.out / "checkpoint/job.json",
        Path("coordinator/study.tls/latest-run.json"),
    )
    address, noted = "memory://ann:Zq7@host/x", json.loads(job.read_text())
    noted["with"] |= {"exchange": address, "study": str(released.path)}
    job.write_text(json.dumps(noted | {"typed": "fedspan --exchange memory://ann:Zq7/@host/x"}))
    changes = {"exchange": address, "out": str(released.out)}
    latest.write_text(json.dumps(json.loads(latest.read_text()) | changes))
    typed = {
        "status": ["deploy", "status", released.path],
        "resume": ["resume", released.out],
        "run": [*released.run_command(), "--once", "--overwrite"],
    }
    outcome = cli(*typed[command])
    assert "Zq7" not in job.read_text() + latest.read_text() + outcome.out + outcome.err
    assert released.run().code == AWAITING


def test_private_files_in_the_exchange_folder_are_pointed_out(study):
    assert "warning" not in study.run().err + study.join("s0").err
    shutil.copy(study.home("s1") / "site.key", study.exchange() / "s1")
    assert "site.key holds a private key" in study.run().err
    warned = study.join("s0", "--exchange", study.root).err
    assert "this site's private keys" in warned and "this site's data" in warned
    assert "the coordinator's private key" in study.run("--exchange", study.root).err


def test_what_macos_leaves_in_folders_is_ignored(study):
    def browse():
        for path in list(study.root.rglob("*")):
            if not path.name.startswith("."):
                path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
                path.with_name(".DS_Store").write_bytes(b"\0\0\0\1Bud1")

    for folder in (study.out / "checkpoint", study.home("s0") / "run"):
        folder.mkdir(parents=True)
        (folder / ".DS_Store").touch()
    outcomes = []
    while not outcomes or outcomes[-4].code == AWAITING:
        for command in (study.run, *(lambda s=s: study.join(s) for s in study.sites)):
            browse()
            outcomes.append(command())
    assert [o.code for o in outcomes[-4:]] == [0] * 4
    assert not any("._" in o.err or "DS_Store" in o.err for o in outcomes)
    assert fedspan.load(study.home("s0") / "run").converged_
    (study.coordinator / "keys" / "s0.pub").unlink()
    assert "._" not in study.run().err
