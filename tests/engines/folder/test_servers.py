"""Folders on real servers: OpenSSH for SFTP, and SeaweedFS for S3 and for a password."""

import json
import os
import random
import shutil
import threading
from contextlib import closing
from types import SimpleNamespace
from urllib.parse import quote

import fsspec
import numpy as np
import pandas as pd
import pytest

import fedspan
from fedspan.core.errors import SettingError, SiteError
from fedspan.engines.folder.files import MARKER, Folder, Unreachable
from tests.support import servers
from tests.support.folder_study import AWAITING, FolderStudy, assert_all_succeed
from tests.support.servers import ACCOUNT, BUCKET, HOST, PASSWORD, USER, Line

LINEAR = {"model": "FederatedGLM", "data": {"target": "x0", "features": ["x1"]}}
LARGE = random.Random(0).randbytes(600_000)


@pytest.fixture(scope="session")
def openssh(tmp_path_factory):
    with servers.openssh(folder := tmp_path_factory.mktemp("sshd")) as (port, public):
        yield folder, port, public


@pytest.fixture(scope="session")
def seaweedfs(tmp_path_factory):
    with servers.seaweedfs(tmp_path_factory.mktemp("weed")) as started:
        yield started


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Keeps the keys, credentials and proxies of whoever runs the tests out of them."""
    (tmp_path / "home" / ".ssh").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in list(os.environ):
        if name.startswith(("AWS_", "SSH_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for protocol in ("sftp", "s3", "s3a"):
        monkeypatch.setitem(fsspec.config.conf, protocol, {})
    return tmp_path / "home"


def trust(home, port, public):
    (home / ".ssh" / "known_hosts").write_text(f"[{HOST}]:{port} {public}\n")


@pytest.fixture
def sftp(openssh, home, tmp_path):
    folder, port, public = openssh
    shutil.copy(folder / "client", home / ".ssh" / "id_ed25519")
    (root := tmp_path / "on the server").mkdir()
    with closing(Line(port)) as line:
        trust(home, line.port, public)
        server = f"sftp://{USER}@{HOST}:{line.port}"
        yield SimpleNamespace(
            line=line,
            server=server,
            address=server + quote(str(root)),
            missing=server + quote(f"{root}-mistyped"),
            files=lambda: [path.name for path in root.rglob("*") if path.is_file()],
        )


@pytest.fixture
def s3(seaweedfs, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", servers.ACCESS_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", servers.SECRET_KEY)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with closing(Line(seaweedfs[0])) as line:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{HOST}:{line.port}")
        files = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
        files.makedirs(BUCKET, exist_ok=True)
        root = f"{BUCKET}/{tmp_path.name}"
        yield SimpleNamespace(
            line=line,
            address=f"s3://{root}",
            missing="s3://mistyped/heart",
            files=lambda: [path.rpartition("/")[2] for path in files.find(root)],
        )


@pytest.fixture(params=["sftp", "s3"])
def server(request):
    return request.getfixturevalue(request.param)


def begun(server, once=True, said=None):
    folder = Folder(server.address, ["s0"], len if said is None else said.append, once)
    folder.check(may_be_new=True)
    return folder


def assert_is_least_squares(study, tables):
    rows = pd.concat(tables.values())
    for run in (study.out, study.home("s1") / "run"):
        assert fedspan.load(run).coef_ == pytest.approx(np.polyfit(rows["x1"], rows["x0"], 1)[:1])


def test_a_study_is_watched_to_its_end_over_a_line_that_is_cut_at_each_exchange(
    server, tables, tmp_path, cli, monkeypatch
):
    study = FolderStudy(cli, tmp_path, tables, **LINEAR, folder=server.address, timeout=60)
    ensure, has_begun = Folder.ensure, threading.Barrier(4, timeout=120)
    checked, check = set(), Folder.check

    def check_together(folder, may_be_new=False):
        """A folder that cannot be reached at the start is an error, so no line is cut till then."""
        check(folder, may_be_new)
        if folder not in checked:
            checked.add(folder)
            has_begun.wait()

    def cut_and_ensure(folder, name, content):
        if name.startswith("s1/") and name.endswith(".request"):
            server.line.cut()
        ensure(folder, name, content)

    monkeypatch.setattr(Folder, "check", check_together)
    monkeypatch.setattr(Folder, "ensure", cut_and_ensure)
    study.watch()
    assert_is_least_squares(study, tables)
    assert server.line.connections >= 8
    assert {name.rpartition(".")[2] for name in server.files()} == {"txt", "request", "reply"}


def test_a_write_that_is_cut_short_leaves_no_other_file_and_is_made_good(server):
    folder, name = begun(server), "s0/large.request"
    server.line.allowance = len(LARGE) // 2
    server.line.cut()
    with pytest.raises(Unreachable):
        folder.ensure(name, LARGE)
    server.line.allowance = float("inf")
    assert set(server.files()) <= {MARKER, "large.request"}
    folder.ensure(name, LARGE)
    assert folder.read(name) == LARGE and folder.names("s0") == [name]


def test_a_mistyped_folder_is_an_error_for_every_party(server, tables, tmp_path, cli):
    study = FolderStudy(cli, tmp_path, tables, **LINEAR, folder=server.address, timeout=5)
    assert study.join("s0").code == AWAITING  # a site may still come first

    def assert_is_refused(address):
        for command in (study.run_command(), [*study.site_command("join", "s0"), "--timeout", 5]):
            outcome = cli(*command, "--exchange", address)
            assert outcome.code == 1 and "does not exist: check the address" in outcome.err

    assert_is_refused(server.missing)
    assert not study.out.exists()
    assert study.run().code == AWAITING
    assert_is_refused(server.address + "x")


def test_s3_credentials_that_are_wrong_or_in_the_address_are_an_error(s3, monkeypatch):
    with pytest.raises(SettingError, match="set AWS_ACCESS_KEY_ID") as refusal:
        Folder(s3.address.replace("//", "//key:Zq7Kv2Wm9@"), ["s0"], len, once=True).check()
    assert "Zq7Kv2Wm9" not in str(refusal.value)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    with pytest.raises(SiteError, match=r"cannot reach s3://studies.*signature"):
        begun(s3, once=False)


def test_s3_is_reached_through_a_proxy_that_the_environment_names(s3, seaweedfs, monkeypatch):
    with closing(Line(seaweedfs[0])) as proxy:
        monkeypatch.setenv("HTTP_PROXY", f"http://{HOST}:{proxy.port}")
        direct = s3.line.connections
        assert begun(s3).read(MARKER)
        assert proxy.connections and s3.line.connections == direct


def test_a_party_that_watches_outlasts_a_server_that_is_down(sftp, capfd):
    folder = begun(sftp, once=False, said=(said := []))
    sftp.line.is_down = True
    sftp.line.cut()
    with folder.patiently():
        folder.ensure("s0/a.reply", b"whole")
    assert len(said) == 1 and said[0].endswith("Still trying.")
    sftp.line.is_down = False
    folder.ensure("s0/a.reply", b"whole")
    assert folder.read("s0/a.reply") == b"whole" and not capfd.readouterr().err


def test_a_line_that_goes_dead_is_opened_again(sftp):
    folder = begun(sftp)
    folder._connection[0]._sftp.get_channel().settimeout(0.2)
    sftp.line.go_dead()
    assert folder.read(MARKER) and sftp.line.connections == 2


def test_a_tilde_stands_for_the_home_folder(sftp, openssh):
    (openssh[0] / "heart").mkdir()
    Folder(f"{sftp.server}/~/heart/", ["s0"], len, once=True).check(may_be_new=True)
    assert (openssh[0] / "heart" / MARKER).exists()


def test_the_user_and_the_key_can_be_set_in_the_environment(sftp, home):
    key = (home / ".ssh" / "id_ed25519").rename(home / "another key")
    with pytest.raises(SiteError, match="refused the login"):
        begun(sftp)
    given = {"FSSPEC_SFTP_USERNAME": USER, "FSSPEC_SFTP_KEY_FILENAME": str(key)}
    fsspec.config.set_conf_env(fsspec.config.conf, given)
    sftp.address = sftp.address.replace(f"{USER}@", "")
    assert begun(sftp).read(MARKER)


def test_no_login_is_tried_at_a_server_whose_key_is_unknown_or_has_changed(sftp, home):
    trust(home, sftp.line.port, servers.new_key(home / "another"))
    with pytest.raises(SiteError, match="shows another key"):
        begun(sftp)
    (home / ".ssh" / "known_hosts").unlink()
    with pytest.raises(SiteError, match=r"is not in ~/\.ssh/known_hosts.*SHA256:"):
        begun(sftp)


def test_a_password_logs_in_and_is_neither_stored_nor_printed(
    seaweedfs, s3, home, tables, tmp_path, cli, monkeypatch
):
    _, port, public = seaweedfs
    trust(home, port, public)
    plain = f"sftp://{ACCOUNT}@{HOST}:{port}/buckets/{BUCKET}"
    secret = plain.replace("@", f":{quote(PASSWORD, safe='')}@")

    def command(*arguments):
        outcome = cli(*arguments)
        files = [path for path in tmp_path.rglob("*") if path.is_file()]
        assert [path for path in files if b"Zq7Kv2Wm9" in path.read_bytes()] == []
        assert "Zq7Kv2Wm9" not in outcome.out + outcome.err
        return outcome

    study = FolderStudy(command, tmp_path, tables, **LINEAR, folder=plain)
    assert (
        "refused the login"
        in study.run("--exchange", secret.replace("Zq7Kv2Wm9", "Zq7Kv2Wm9x")).err
    )
    assert "write / as %2F" in study.run("--exchange", plain.replace("@", f":{PASSWORD}@")).err
    assert study.run("--exchange", secret).code == AWAITING
    assert study.join("s0", "--exchange", secret).code == AWAITING
    assert "set FSSPEC_SFTP_PASSWORD" in command("resume", study.out).err
    fsspec.config.set_conf_env(fsspec.config.conf, {"FSSPEC_SFTP_PASSWORD": PASSWORD})
    assert command("resume", study.out).code == AWAITING
    assert "Awaited: s1" in command("deploy", "status", study.path).out
    assert_all_succeed(study.finish())
    assert_is_least_squares(study, tables)
    assert plain in json.loads((study.out / "manifest.json").read_text())["provenance"]["command"]
