"""Any torch module, trained over many sites. Reading a run's result needs no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedspan.estimators.neural.tasks import NeuralClassifier, NeuralRegressor

__all__ = ["NeuralClassifier", "NeuralRegressor"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_module("fedspan.neural")  # first, for its advice if torch is missing
    return getattr(import_module(f"{__name__}.tasks"), name)
