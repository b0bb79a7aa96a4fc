"""Reads the regressions' steps and preparers by attribute and key, until they declare them."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from fedspan.core.rows import AsRead, Design, Prepared, Variable

_PACKAGES = (
    "fedspan.algorithms.glm",
    "fedspan.data.formula",
    "fedspan.estimators.cox",
    "fedspan.estimators.glm",
    "fedspan.estimators.mixed",
    "fedspan.estimators.regression",
)
_VARIABLES = {"y": "the outcome", "offset": "the offset"}


def workload(owner: object, default: Any) -> Any:
    names = ("threaded", "cohort_bytes")
    return SimpleNamespace(**{n: getattr(owner, n, getattr(default, n)) for n in names})


def cautions(parts: Iterable[type], secure: bool) -> list[str]:
    names = ["caution", "secure_caution"] if secure else ["caution"]
    return [getattr(part, name) for part in parts for name in names if hasattr(part, name)]


def rows(preparer: object, arrays: Any) -> Any:
    if not type(preparer).__module__.startswith(_PACKAGES):
        return arrays
    return {key: _typed(preparer, key, array) for key, array in arrays.items()}


def _typed(preparer: object, key: str, array: Any) -> Prepared:
    if isinstance(array, Prepared):
        return array
    if key == "X":
        names = list(getattr(preparer, "feature_names", ()))
        if len(names) != array.shape[1]:
            names = [f"feature {number}" for number in range(1, array.shape[1] + 1)]
        return Design(array, names)
    if key in _VARIABLES and array.ndim == 1 and array.dtype.kind == "f":
        return Variable(array, _VARIABLES[key])
    return AsRead(array)
