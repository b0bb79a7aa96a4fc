import gc
from dataclasses import dataclass
from pathlib import Path

import pytest

from fedspan.cli.main import main
from tests.support import glm_cases

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_collection_modifyitems():
    gc.freeze()  # every full collection would walk through all that torch and Ray have imported


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the real data sets are not in ../shared/data")
    return SHARED_DATA


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    """Syncing matters only at a power cut, which no test has."""
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@pytest.fixture(autouse=True)
def _wide_terminal(monkeypatch):
    """So that a table's row is one line, in which a test can look for a phrase."""
    monkeypatch.setenv("COLUMNS", "200")


@dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Run the command in this process."""

    def invoke(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            main([str(argument) for argument in arguments])
        return Outcome(exit_.value.code or 0, *capsys.readouterr())

    return invoke


@pytest.fixture
def hospitals():
    return glm_cases.generated("binomial", sizes=(30, 45, 60), width=2)


@pytest.fixture
def tables(hospitals):
    return dict(iter(hospitals.X.assign(y=hospitals.y).groupby(hospitals.sites)))


@pytest.fixture
def files(tables, tmp_path):
    """A CSV file for each of the sites s0, s1 and s2."""
    for site, table in tables.items():
        table.to_csv(tmp_path / f"{site}.csv", index=False)
    return {site: tmp_path / f"{site}.csv" for site in tables}
