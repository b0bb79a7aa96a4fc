import io
import sys

import pytest

from fedspan.cli.main import main


def test_a_console_that_lacks_a_character_does_not_end_the_command(tables, tmp_path, monkeypatch):
    tables["s2"].rename(columns={"x0": "β-Łódź"}).to_csv(tmp_path / "rows.csv", index=False)
    consoles = {name: io.TextIOWrapper(io.BytesIO(), "cp1252") for name in ("stdout", "stderr")}
    for name, console in consoles.items():
        monkeypatch.setattr(sys, name, console)
    with pytest.raises(SystemExit) as ended:
        main(["glm", str(tmp_path / "rows.csv"), "--target", "y", "--out", str(tmp_path / "run")])
    consoles["stdout"].seek(0)
    assert not ended.value.code and "\\u03b2-\\u0141ód" in consoles["stdout"].read()
