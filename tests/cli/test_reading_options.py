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
