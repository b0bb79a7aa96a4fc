import json
from datetime import date

import numpy as np
import pandas as pd
import pytest

import fedspan
from fedspan.cli.commands import glm
from fedspan.core.provenance import command_line
from fedspan.core.runfolder import read_run

COMMAND = "glm", "my data.csv", "--site", "site", "--target", "y", "--out", "run"
TYPED = "fedspan glm 'my data.csv' --site site --target y --out run"


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)), columns=["x", "y"])
    frame.assign(site=["a", "b"] * 20).to_csv("my data.csv", index=False)
    return frame


def test_a_run_records_the_version_the_date_and_the_command(cli, data, tmp_path):
    assert cli(*COMMAND).code == 0
    made = {"version": fedspan.__version__, "date": date.today().isoformat(), "command": TYPED}
    assert read_run(tmp_path / "run").provenance == made
    page = (tmp_path / "run" / "report.html").read_text()
    assert "40 rows from 2 sites" in page and "--target y --out run</footer>" in page

    fedspan.load("run").save("copy")
    assert read_run(tmp_path / "copy").provenance == made
    fedspan.FederatedGLM().fit(data[["x"]], data["y"]).save("python")
    assert read_run(tmp_path / "python").provenance == made | {"command": None}


def test_a_resumed_run_records_the_command_that_began_it(cli, data, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(glm, "execute", interrupt)
        assert cli(*COMMAND).code == 130
    assert cli("resume", "run").code == 0
    assert read_run(tmp_path / "run").provenance["command"] == TYPED


def test_an_older_run_is_not_given_todays_date(cli, data, tmp_path):
    cli(*COMMAND)
    path = tmp_path / "run" / "manifest.json"
    manifest = json.loads(path.read_text())
    del manifest["provenance"], manifest["checksum"]
    path.write_text(json.dumps(manifest | {"format_version": 1}))
    assert cli("report", "run").code == 0
    page = (tmp_path / "run" / "report.html").read_text()
    assert "does not record its version" in page and fedspan.__version__ not in page


def test_a_password_in_an_address_is_not_recorded():
    assert command_line(["sftp://ann:p@ss@host:22/x"]) == "fedspan sftp://ann@host:22/x"
