"""`fedspan deploy` up to the point where it would start a process."""

import socket
import stat
from pathlib import Path

import pytest

from fedspan import Factory
from fedspan.study.invitation import Invitation
from fedspan.study.studyfile import StudyFile
from tests.support.consortium import as_toml

STUDY = {
    "model": "FederatedGLM",
    "address": "127.0.0.1:9092",
    "sites": ["north", "south"],
    "data": {"target": "y"},
}


def write_study(**changes):
    given = {key: value for key, value in (STUDY | changes).items() if value is not None}
    Path("study.toml").write_text("".join(f"{k} = {as_toml(v)}\n" for k, v in given.items()))


def hand_over(cli, *sites):
    Path("keys").mkdir(exist_ok=True)
    for site in sites:
        cli("deploy", "key", site)
        Path(f"keys/{site}.pub").write_text(Path(site, f"{site}.pub").read_text())


@pytest.fixture(autouse=True)
def in_a_folder_with_a_study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_study()


def assert_refused(outcome, message):
    assert outcome.code == 1
    assert message in outcome.err.splitlines()[-1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": None}, "it needs `model`"),
        ({"model": "GLM"}, "model must be one of"),
        ({"adress": "a:1"}, "not 'adress'"),
        ({"address": "hub"}, "must be HOST:PORT, not 'hub'"),
        ({"address": "https://hub:1"}, "must be HOST:PORT"),
        ({"sites": "north"}, "sites must be a list"),
        ({"sites": ["a", "a"]}, "name each site once"),
        ({"sites": ["../a"]}, "not '../a'"),
        ({"timeout": 0}, "timeout must be a finite number above 0"),
        ({"data": {"paths": "a.csv"}}, "not 'paths'"),
        ({"data": {"drop": 3}}, "must give columns by name"),
        ({"settings": {"engine": "ray"}}, "not 'engine'"),
        ({"model": "NeuralClassifier"}, "needs `module`"),
    ],
)
def test_a_bad_study_is_refused_with_its_cause(cli, changes, message):
    write_study(**changes)
    assert_refused(cli("deploy", "invite", "study.toml"), message)
    assert not Path("study.invitation").exists()


def test_a_study_that_is_not_toml_is_named(cli):
    Path("study.toml").write_text("model: glm")
    assert_refused(cli("deploy", "invite", "study.toml"), "study.toml is not valid TOML: Exp")


def test_a_study_names_code_as_a_factory():
    module = {"factory": "models:build", "arguments": {"width": 3}}
    write_study(model="NeuralClassifier", settings={"module": module})
    assert StudyFile.read(Path("study.toml")).plan.analyses[0].estimator().module == Factory(
        "models:build", {"width": 3}
    )


def test_secrets_are_made_once_and_only_their_owner_can_read_them(cli):
    made = []
    for _ in range(2):
        assert cli("deploy", "key", "north").code == cli("deploy", "invite", "study.toml").code == 0
        made.append([Path(name).read_text() for name in ("north/north.pub", "study.invitation")])
    assert made[0] == made[1]
    assert "PRIVATE" not in "".join(made[0])
    for secret in ("north/site.key", "north/agreement.key", "study.tls/server.key"):
        assert stat.S_IMODE(Path(secret).stat().st_mode) == 0o600


def test_a_new_host_gets_a_new_certificate(cli):
    authorities = set()
    for address in ("127.0.0.1:1", "127.0.0.1:2", "localhost:2"):
        write_study(address=address)
        cli("deploy", "invite", "study.toml")
        authorities.add(Invitation.read(Path("study.invitation")).authority)
    assert len(authorities) == 2


def test_a_run_needs_each_site_s_own_public_key(cli):
    def run():
        return cli("deploy", "run", "study.toml", "--out", "run")

    hand_over(cli, "north")
    assert_refused(run(), "lacks south.pub")
    Path("keys/south.pub").write_text(Path("north/site.key").read_text())
    assert_refused(run(), "south.pub is not a public key")
    Path("keys/south.pub").write_text(Path("north/north.pub").read_text())
    assert_refused(run(), "need keys of their own")
    assert not Path("run").exists()


def test_a_port_that_is_taken_is_named(cli):
    hand_over(cli, "north", "south")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        write_study(address=address)
        outcome = cli("deploy", "run", "study.toml", "--out", "run")
    assert_refused(outcome, f"cannot listen on {address}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("east data.csv --invitation study.invitation", "are north, south, and not 'east'"),
        ("north absent.csv --invitation study.invitation", "absent.csv is not a file"),
        ("north data.csv --invitation study.toml", "study.toml is not an invitation"),
        ("north data.csv --invitation study.invitation --min-rows 0", "--min-rows must be"),
        ("north data.csv --invitation study.invitation --out .", "holds other files"),
    ],
)
def test_a_site_s_mistakes_are_refused_before_it_connects(cli, arguments, message):
    cli("deploy", "invite", "study.toml")
    Path("data.csv").write_text("x,y\n")
    assert_refused(cli("deploy", "join", *arguments.split()), message)
    assert not Path("east").exists()
