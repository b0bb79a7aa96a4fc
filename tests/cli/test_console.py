import io
import sys

import pytest

from fedspan.cli.main import main


@pytest.mark.parametrize(("is_terminal", "shown"), [(True, "\\u03b2-\\u0141ód"), (False, "β-Łódź")])
def test_a_file_gets_utf_8_and_a_terminal_what_it_can_show(
    tables, tmp_path, monkeypatch, is_terminal, shown
):
    tables["s2"].rename(columns={"x0": "β-Łódź"}).to_csv(tmp_path / "rows.csv", index=False)
    consoles = {name: io.TextIOWrapper(io.BytesIO(), "cp1252") for name in ("stdout", "stderr")}
    for name, console in consoles.items():
        console.isatty = lambda: is_terminal
        monkeypatch.setattr(sys, name, console)
    with pytest.raises(SystemExit) as ended:
        main(["glm", str(tmp_path / "rows.csv"), "--target", "y", "--out", str(tmp_path / "run")])
    consoles["stdout"].flush()
    written = consoles["stdout"].buffer.getvalue().decode("cp1252" if is_terminal else "utf-8")
    assert not ended.value.code and shown in written
