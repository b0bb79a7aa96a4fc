import pytest


@pytest.fixture(autouse=True)
def _blank_plots(monkeypatch):
    """Every party would draw the same plots, which the tests of reports cover."""
    monkeypatch.setattr("fedspan.report.plots.render", lambda *_: b"")
