"""Sites' names, which are also the names of files on every party's machine."""

import json
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedspan
from fedspan.core.errors import SettingError
from fedspan.study.names import check_name, check_not_device
from fedspan.study.studyfile import StudyFile

PLAN = {"model": "FederatedGLM", "data": {"target": "y"}, "folder": "exchange"}
SITES = ["Zürich", "दिल्ली", "서울"]
IN_OTHER_SCRIPTS = ["กรุงเทพฯ", "சென்னை", "تهران\u200cپارس", "בֵּית־לֶחֶם", "ལྷ་ས", "東京・港", "Col·legi"]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def as_on_a_mac(name):
    return unicodedata.normalize("NFD", name)


def write_plan(sites):
    lines = ['model = "FederatedGLM"', 'data.target = "y"', 'folder = "exchange"']
    Path("plan.toml").write_text("\n".join([*lines, f"sites = {json.dumps(sites)}"]))


def write_tables():
    """Write a file for each site, and return the pooled slope."""
    rows = np.random.default_rng(0).normal(size=(3, 30, 2))
    for site, own in zip(SITES, rows, strict=True):
        pd.DataFrame(own, columns=["x", "y"]).to_csv(f"{as_on_a_mac(site)}.csv", index=False)
    return np.polyfit(*rows.reshape(-1, 2).T, 1)[0]


@pytest.mark.parametrize("name", [*SITES, *IN_OTHER_SCRIPTS, "Auxerre", "com10", "St. Mary 2"])
def test_a_name_may_be_in_any_script(name):
    assert StudyFile.parse(PLAN | {"sites": [as_on_a_mac(name)]}, Path("a.toml")).sites == [name]
    check_not_device(name)


@pytest.mark.parametrize(
    "name",
    ["", "a.", "a ", ".a", "a/b", "a\\b", "a:b", "a\n", "a\u202eb", "a／b", "\u0301", "東" * 90],
)
def test_a_name_that_no_folder_could_have_is_refused(name):
    with pytest.raises(SettingError, match="a site's name is"):
        check_name(name, "a site's")


@pytest.mark.parametrize("name", ["AUX", "con", "Nul.2", "COM1", "lpt²", "prn .a"])
def test_a_name_that_windows_keeps_is_refused(cli, name):
    write_plan([name, "b"])
    for command in (["key", name], ["invite", "plan.toml"]):
        assert "Windows keeps the name" in cli("deploy", *command).err
    assert not Path(name).exists() and not Path("plan.invitation").exists()


def test_a_study_under_way_keeps_such_a_name(cli):
    write_plan(["north", "b"])
    cli("deploy", "invite", "plan.toml")
    for file in map(Path, ["plan.toml", "plan.invitation"]):
        file.write_text(file.read_text().replace('"north"', '"aux"'))
    assert StudyFile.read(Path("plan.toml")).invitation().sites == ["aux", "b"]


@pytest.mark.parametrize("twin", ["ZÜRICH", as_on_a_mac("Zürich"), "Zü\u200drich"])
def test_two_sites_cannot_share_a_subfolder(twin):
    with pytest.raises(SettingError, match="name each site once"):
        StudyFile.parse(PLAN | {"sites": ["Zürich", twin]}, Path("a.toml"))


def test_a_study_ends_however_each_party_spells_the_names(cli):
    slope = write_tables()
    write_plan(SITES)
    Path("keys").mkdir()
    for site in SITES:
        cli("deploy", "key", as_on_a_mac(site))
        Path("keys", f"{as_on_a_mac(site)}.pub").write_bytes(Path(site, f"{site}.pub").read_bytes())
    cli("deploy", "invite", "plan.toml")
    while cli("deploy", "run", "plan.toml", "--out", "run", "--once").code == 75:
        for site in map(as_on_a_mac, SITES):
            own = site, f"{site}.csv", "--invitation", "plan.invitation", "--once"
            assert cli("deploy", "join", *own).code in (0, 75)
    assert fedspan.load("run").coef_ == pytest.approx([slope])


def test_flower_carries_such_names():
    slope = write_tables()
    fits = fedspan.Study(PLAN).run(sorted(Path().glob("*.csv")), engine="flower")
    assert fits["main"].coef_ == pytest.approx([slope])
