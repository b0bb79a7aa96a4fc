"""The regression engine. A model gives its likelihood's derivatives, and the engine does the rest.

    model.py      what a model is; rowwise.py is the usual, short way to write one
    reader.py     a site's table as a model's rows
    start.py      the first exchange; newton.py has the rounds, and inference.py the errors
    estimator.py  the scikit-learn estimator that runs them; fit.py is what it stores

The names here are imported on first use, so that the command can read `settings` quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedspan.regression.model import Predictor as Predictor
    from fedspan.regression.model import Wording as Wording
    from fedspan.regression.outcomes import Classes as Classes
    from fedspan.regression.outcomes import Count as Count
    from fedspan.regression.outcomes import Event as Event
    from fedspan.regression.outcomes import Number as Number
    from fedspan.regression.outcomes import OrderedClasses as OrderedClasses
    from fedspan.regression.outcomes import Positive as Positive
    from fedspan.regression.rowwise import RowModel as RowModel

_HOMES = {
    "RowModel": "rowwise",
    **dict.fromkeys(["Predictor", "Wording"], "model"),
    **dict.fromkeys(["Number", "Count", "Positive"], "outcomes"),
    **dict.fromkeys(["Event", "Classes", "OrderedClasses"], "outcomes"),
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
