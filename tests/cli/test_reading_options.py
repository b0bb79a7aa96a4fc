"""The options that say how a file is written."""

import json

import pytest

from fedspan import Sites
from fedspan.core.errors import SettingError

ROWS = (
    "wiek~dzień~y\n1,250~01/02/1970~3\n2,500~03/01/1970~5\n3,125~02/02/1970~7\n4,750~05/01/1970~8\n"
)
OPTIONS = {"encoding": "cp1250", "separator": "~", "decimal": "comma", "date_format": "dmy"}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "t.csv").write_bytes(ROWS.encode("cp1250"))
    return tmp_path / "t.csv"


def test_fitting_and_predicting_take_the_same_options(cli, path, tmp_path):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    fitted = cli("glm", path, "--target", "y", "--out", tmp_path / "run", *flags)
    assert (fitted.code, "dzień" in fitted.out) == (0, True)
    done = cli("predict", tmp_path / "run", path, "--out", tmp_path / "p.csv", "--json", *flags)
    assert json.loads(done.out)["rows"] == 4
    X = Sites(path, target="y", **OPTIONS).load().columns["X"]
    assert X.wiek.tolist() == [1.25, 2.5, 3.125, 4.75]
    assert X["dzień"][0].startswith("1970-02-01")


@pytest.mark.parametrize(
    "wrong",
    [
        {"encoding": "klingon"},
        {"encoding": "zip"},
        {"separator": ";;"},
        {"decimal": 1},
        {"decimal": ";"},
        {"date_format": "soon"},
        {"date_format": "%d%d"},
    ],
)
def test_a_wrong_option_is_refused_before_any_file_is_read(wrong):
    with pytest.raises(SettingError, match="must"):
        Sites("absent.csv", **wrong)


def test_a_real_site_stops_until_its_operator_gives_the_decimal_mark(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan = 'model = "FederatedGLM"\naddress = "127.0.0.1:9092"\nsites = ["north", "south"]\n'
    (tmp_path / "study.toml").write_text(plan + '[data]\ntarget = "y"\n')
    rows = "".join(f'"1,{101 + 37 * n}",{n % 7}.5\n' for n in range(20))
    (tmp_path / "t.csv").write_text("creat,y\n" + rows)
    assert cli("deploy", "invite", "study.toml").code == 0
    review = ("deploy", "review", "south", "t.csv", "--invitation", "study.invitation")
    stopped = cli(*review)
    assert (stopped.code, "'creat'" in stopped.err, "--decimal" in stopped.err) == (1, True, True)
    assert cli(*review, "--decimal", "comma").code == 0


def test_codes_are_read_for_predicting_as_they_were_for_fitting(cli, tmp_path):
    (tmp_path / "t.csv").write_text("c,y\nEU,1\nEU,3\nNA,7\nNA,9\n")
    (tmp_path / "new.csv").write_text("c\nNA\n")
    cli("glm", tmp_path / "t.csv", "--target=y", "--categorical=c", "--out", tmp_path / "run")
    cli("predict", tmp_path / "run", tmp_path / "new.csv", "--out", tmp_path / "p.csv")
    assert float((tmp_path / "p.csv").read_text().split(",")[-1]) == pytest.approx(8)


@pytest.mark.parametrize("command", ["fit --target=y", "glm --target=y", "pca", "complete"])
def test_every_command_notices_a_missing_header(command, cli, tmp_path):
    (tmp_path / "t.csv").write_text("196,242,3\n186,302,4\n22,377,1\n244,51,2\n")
    done = cli(*command.split(), tmp_path / "t.csv", "--out", tmp_path / "run")
    assert "seems to have no header" in done.err
