"""Values that cohorts can recompute, kept while there is room."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from fedspan.core.types import Array

Value = TypeVar("Value")


class CohortCache:
    """Values by cohort and key, up to a budget of bytes.

    It evicts nothing: cohorts recur in a cycle, which defeats LRU.
    """

    def __init__(self, budget: int) -> None:
        self._room = budget
        self._values: dict[Hashable, Any] = {}

    def get(self, sites: Array, key: Hashable, compute: Callable[[], Value]) -> Value:
        entry = (sites.tobytes(), key)
        if entry in self._values:
            return cast(Value, self._values[entry])
        value = compute()
        if (size := _bytes_of(value)) <= self._room:
            self._room -= size
            self._values[entry] = value
        return value


def _bytes_of(value: Any) -> int:
    if hasattr(value, "nbytes"):
        return int(value.nbytes)
    if isinstance(value, tuple | list):
        return sum(map(_bytes_of, value))
    if isinstance(value, dict):
        return sum(map(_bytes_of, value.values()))
    return sum(int(getattr(part, "nbytes", 0)) for part in getattr(value, "__dict__", {}).values())
