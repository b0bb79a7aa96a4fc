"""A setting's flag follows from its declaration."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import pytest
import typer

import fedspan
from fedspan.cli.flags import grouped, split_names
from fedspan.cli.main import build_app
from fedspan.cli.output import print_blocks
from fedspan.core.errors import SettingError
from fedspan.core.settings import setting
from fedspan.regression.settings import RegressionSettings
from fedspan.report.blocks import Table
from tests.fixtures.r_values import from_r, table


@dataclass
class Example:
    max_steps: int = setting(3, "A count.")
    quiet: bool = setting(False, "Off by default.")
    centre: bool = setting(True, "On by default.")
    penalty: float | str = setting("auto", "A number or a word.")
    times: Sequence[float] | None = setting(None, "Numbers.")
    terms: str | Sequence[str] | None = setting(None, "Whole texts.", commas=False)
    first: Mapping[str, str] | None = setting(None, "Pairs.", flag="--reference")
    hidden: int = setting(1, "Only in Python.", flag=False)


def parsed(*arguments):
    app, found = typer.Typer(), []

    @app.command()
    @grouped()
    def command(settings: Example):
        found.append(settings)

    app(list(arguments), standalone_mode=False)
    return found[0]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], {}),
        (["--max-steps", "7", "--quiet"], {"max_steps": 7, "quiet": True}),
        (["--no-centre", "--penalty", "1e-2"], {"centre": False, "penalty": 0.01}),
        (["--times", "1, 2.5", "--times", "4"], {"times": [1, 2.5, 4]}),
        (["--times", "4"], {"times": [4]}),
        (["--terms", "weight, kg"], {"terms": "weight, kg"}),
        (["--terms", "a", "--terms", "b"], {"terms": ["a", "b"]}),
        (["--reference", "a = x=1", "--reference", "b=2,3"], {"first": {"a": "x=1", "b": "2,3"}}),
    ],
)
def test_a_flag_follows_from_its_setting_s_type(arguments, expected):
    assert parsed(*arguments) == Example(**expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--times", "1,soon"], "--times takes numbers, not 'soon'"), (["--reference", "a"], "NAME=")],
)
def test_a_wrong_value_is_refused_by_its_flag(arguments, message):
    with pytest.raises(SettingError, match=message):
        parsed(*arguments)


@pytest.mark.parametrize(
    "items", [["ns(age, knots=c(40, 60))", "sex"], ["(0,10]", "(10,20]"], ["1) age", "2) sex"]]
)
def test_a_comma_inside_brackets_stays_in_its_item(items):
    assert split_names([",".join(items)]) == items


def test_a_comma_after_a_backslash_stays_in_its_item():
    assert split_names([r"no,yes\, often,", "always"]) == ["no", "yes, often", "always"]


@pytest.mark.parametrize("name", ["glm", "cox", "mixed"])
def test_every_regression_s_command_has_every_option_of_the_engine(name):
    offered = {p.name for p in typer.main.get_command(build_app()).commands[name].params}
    settings = {each.name for each in fields(RegressionSettings)} - {"checkpoint", "progress"}
    assert offered >= settings | {"weight", "offset", "exposure", "cluster"}


def test_an_unfinished_regression_of_the_last_release_finishes(cli, tmp_path):
    table().to_csv(tmp_path / "rows.csv", index=False)
    arguments = {
        "table": {"paths": [str(tmp_path / "rows.csv")], "site": "site", "target": None},
        "model": {"formula": "y ~ x + z + g", "random": ["x"], "reference": {}, "engine": "local"},
    }
    (unfinished := tmp_path / "run" / "checkpoint").mkdir(parents=True)
    note = {"format_version": 1, "command": "mixed", "with": arguments}
    (unfinished / "job.json").write_text(json.dumps(note))
    assert cli("resume", tmp_path / "run").code == 0
    found = fedspan.load(tmp_path / "run").coef_table()
    assert found["coef"].tolist() == pytest.approx(from_r()["mixed"]["slope"]["coef"], abs=1e-5)


def test_help_says_what_to_type_in_plain_words(cli):
    shown = " ".join(cli("complete", "--help").out.split())
    assert "fedspan complete [OPTIONS] DATA..." in shown
    assert "DATA... One table, or one for each site." in shown
    assert "--max-rounds N The most rounds. Default: 300." in shown
    assert "--out PATH The run folder to write. Required." in shown


def test_a_wide_table_fits_80_columns_and_keeps_its_words(monkeypatch, capsys):
    monkeypatch.delenv("COLUMNS")
    monkeypatch.setattr("os.get_terminal_size", lambda *_: os.terminal_size((0, 0)))
    print_blocks(Table(["Analysis", "Rows", "Result"], [["adjusted", 1200, "word " * 40]]))
    printed = capsys.readouterr().out
    assert max(map(len, printed.splitlines())) <= 80 and printed.count("word") == 40
