"""The manual's snippets run, its links lead somewhere, and its reference is complete."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import fedspan

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=name_of)
def test_a_page_s_snippets_run_in_order(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(snippets(page)))
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_manual_s_algorithm_is_the_example_and_is_short():
    example = (ROOT / "examples/own_algorithm.py").read_text()
    assert snippets(ROOT / "docs/own-algorithm.md") == [example]
    assert example.count("\n") < 60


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
