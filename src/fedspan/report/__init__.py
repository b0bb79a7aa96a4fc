"""What a run shows its user: a summary, the terminal's view, and one HTML file."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from fedspan.core.errors import RunFolderError
from fedspan.estimators.registry import MODELS
from fedspan.report.blocks import Page
from fedspan.report.methods import with_methods
from fedspan.report.rows import with_rows

if TYPE_CHECKING:  # `--help` comes through here, and must not wait for NumPy
    from fedspan.core.runfolder import RunRecord

#: The one kind of run that is no model's.
_EXPERIMENT = "NeuralExperiment"


def summary(record: "RunRecord") -> dict[str, Any]:
    """What `--json` prints."""
    training = record.training
    return {
        "model": record.kind,
        "sites": record.n_sites,
        "rows": record.n_rows,
        "dropped_rows": training["dropped"],
        "dropped_by_site": training.get("dropped_by_site", {}),
        "data_warnings": training.get("findings", []),
        "silent_sites": training["traffic"].get("silent", {}),
        "rounds": len(training["history"]),
        "converged": training["converged"],
        **{name: training["traffic"][name] for name in ("exchanges", "bytes_up", "bytes_down")},
        **_module(record).summary(record),
    }


def page(record: "RunRecord") -> Page:
    return with_methods(own_page(record), record)


def own_page(record: "RunRecord") -> Page:
    """The page as its model builds it, before the methods are completed."""
    return with_rows(_module(record).page(record), record)


def _module(record: "RunRecord") -> ModuleType:
    if record.kind == _EXPERIMENT:
        return import_module("fedspan.models.neural.report_experiment")
    if ":" in record.kind and record.kind not in MODELS:
        return import_module("fedspan.report.generic")
    if record.kind not in MODELS:
        raise RunFolderError(f"there is no report for a run of kind {record.kind!r}")
    return import_module(MODELS[record.kind].page)
