"""The manual's snippets run, its links lead somewhere, and its reference is complete."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pandas as pd
import pytest
from statsmodels.duration.hazard_regression import PHReg

import fedspan
from fedspan.cli.main import main
from fedspan.experiments import demo, demo_study
from fedspan.report import plots
from tests.support import forked

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
MEASUREMENTS = sorted((ROOT / "benchmarks").glob("*.md"))
#: Pages whose commands need several parties, a download or an install. Others' commands are run.
BY_HAND = {
    *("README", "CONTRIBUTING", "tutorial", "deployment", "amending", "privacy"),
    *("install", "r", "neural", "pretrained", "train", "datasets", "papers"),
    *("own-method", "differential-privacy"),
}
#: The start of a page's program, which runs the commands in the program's own process.
PROLOGUE = """\
from fedspan.cli.main import main as _main
from fedspan.report import plots as _plots

_plots.render = lambda *_: b""  # drawing would take half of the time

def _command(program, *arguments):
    assert program == "fedspan", 'give the block title="not run"'
    try:
        _main(list(arguments))
    except SystemExit as ended:
        assert not ended.code, arguments
"""


def snippets(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def name_of(page):
    return str(page.relative_to(ROOT))


def examples(page):
    """A page's Python, commands and saved files, in their order, as pieces of one program."""
    blocks = re.findall(r"^```(.+)\n((?s:.*?))^```", page.read_text(), re.MULTILINE)
    for kind, text in blocks:
        if kind == "python":
            yield text
        elif named := re.fullmatch(r'\w+ title="(\w+\.\w+)"', kind):
            yield f"__import__('pathlib').Path({named[1]!r}).write_text({text!r}, 'utf-8')"
        elif kind == "sh" and page.stem not in BY_HAND:
            for line in text.replace("\\\n", "").splitlines():
                yield f"_command(*{shlex.split(line, comments=True)!r})"


@pytest.fixture(scope="module")
def demo_files(tmp_path_factory):
    demo.write_files(folder := tmp_path_factory.mktemp("demo"), seed=0)
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=name_of)
def test_a_page_s_examples_run_in_order_among_the_demo_s_files(page, demo_files, tmp_path):
    shutil.copytree(demo_files, tmp_path, dirs_exist_ok=True)
    (tmp_path / "page.py").write_text("\n".join([PROLOGUE, *examples(page)]))
    (process := forked.start(["page.py"], tmp_path, tmp_path / "output.txt")).join()
    assert process.exitcode == 0, (tmp_path / "output.txt").read_text()


@pytest.mark.parametrize("page", PAGES + MEASUREMENTS, ids=name_of)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_manual_s_algorithm_is_the_example_and_is_short():
    example = (ROOT / "examples/own_algorithm.py").read_text()
    assert snippets(ROOT / "docs/own-algorithm.md") == [example]
    assert example.count("\n") < 60


def test_the_manual_s_regression_model_is_the_example():
    example = (ROOT / "examples/own_regression.py").read_text()
    assert snippets(ROOT / "docs/own-analysis.md")[0] == example


def test_the_reference_names_every_export():
    reference = (ROOT / "docs/api.md").read_text()
    assert [name for name in dir(fedspan) if f"`{name}" not in reference] == []
    assert all(getattr(fedspan, name) for name in dir(fedspan))


def test_the_command_reference_is_current():
    reference = runpy.run_path(ROOT / "docs/write_commands.py")["reference"]
    assert (ROOT / "docs/commands.md").read_text() == reference()


def test_the_algorithm_example_finds_its_centres():
    done = subprocess.run(
        [sys.executable, ROOT / "examples/own_algorithm.py"], capture_output=True, text=True
    )
    assert "within the tolerance" in done.stdout
    assert "[[20.  0.]\n [ 0. 21.]]" in done.stdout


def test_the_tutorial_gives_the_output_that_it_shows(tmp_path, monkeypatch, capsys):
    """In one process, with a thread for each party. .ci/check-install uses a shell."""
    monkeypatch.chdir(tmp_path)
    tutorial, render, parties, codes = ROOT / "docs/tutorial.md", plots.render, [], []

    def command(arguments):
        with pytest.raises(SystemExit) as ended:
            main(arguments)
        codes.append(ended.value.code)

    for line in "".join(snippets(tutorial, "sh")).splitlines():
        program, *arguments = shlex.split(line.removesuffix("&"))
        # Drawing every party's reports would take half of the time.
        monkeypatch.setattr(plots, "render", render if "report run" in line else lambda *_: b"")
        if arguments[:2] in (["deploy", "join"], ["deploy", "run"]):
            parties.append(threading.Thread(target=command, args=[arguments], daemon=True))
            parties[-1].start()
        elif program == "wait":
            for party in parties:
                party.join(timeout=120)
        elif program == "cd":
            monkeypatch.chdir(*arguments)
        elif program == "fedspan":
            command(arguments)
        else:
            print(subprocess.check_output([program, *arguments], text=True))
    output = " ".join(" ".join(capsys.readouterr()).split())
    assert not any(codes) and not any(party.is_alive() for party in parties), output
    shown = "".join(snippets(tutorial, "text")).replace("...", "").splitlines()
    assert [line for line in shown if " ".join(line.split()) not in output] == []
    assert snippets(tutorial, "toml") == [demo_study.PLAN]
    assert "1.11 (0.92 to 1.33) & 0.267 & 0.70 (0.58 to 0.85)" in Path("models.tex").read_text()
    assert Path("paper.docx").exists() and Path("sites.svg").exists()


def test_the_readme_s_plan_runs_on_the_demo_s_files(tmp_path):
    (tmp_path / "plan.toml").write_text(*snippets(ROOT / "README.md", "toml"))
    tables = demo_study.hospital_tables(0)
    for site, table in tables.items():
        table.to_csv(tmp_path / f"{site}.csv", index=False)
    results = fedspan.Study(tmp_path / "plan.toml").run(sorted(tmp_path.glob("*.csv")))
    rows = pd.concat(tables, names=["site"]).reset_index()
    pooled = PHReg.from_formula(
        "days ~ I(1.0 * (treated == 'yes')) + age + I(1.0 * (sex == 'male'))"
        " + I(1.0 * (smoker == 'yes'))",
        rows,
        status=(rows["died"] == "yes").to_numpy(),
        strata=rows["site"].to_numpy(),
        ties="efron",
    ).fit()
    assert not results.failures
    assert results["survival"].coef_table()["coef"].tolist() == pytest.approx(pooled.params)
