"""Marks tests `slow` or `long`, by the seconds that tests/seconds.json records for them."""

import json
from pathlib import Path

import pytest

FILE = Path(__file__).parents[1] / "seconds.json"
SLOW, LONG = 0.06, 0.75


def pytest_addoption(parser):
    parser.addoption("--record-seconds", action="store_true", help=f"Update {FILE.name}.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    recorded = json.loads(FILE.read_text())
    for item in items:
        file, _, name = item.nodeid.partition("::")
        seconds = recorded.get(file, {}).get(name, 0)
        if seconds > SLOW:
            item.add_marker("slow")
        if seconds > LONG:
            item.add_marker("long")


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("record_seconds"):
        taken = {}
        for report in terminalreporter.getreports("") + terminalreporter.getreports("passed"):
            taken[report.nodeid] = taken.get(report.nodeid, 0) + report.duration
        record(taken)


def record(taken):
    recorded = json.loads(FILE.read_text())
    for test, seconds in taken.items():
        file, _, name = test.partition("::")
        recorded.setdefault(file, {}).pop(name, None)
        if seconds > SLOW:
            recorded[file][name] = round(seconds, 2)
    FILE.write_text(json.dumps(recorded, indent=1, sort_keys=True) + "\n")
