"""What a regression's input says beside its values: its roles, and the order of its levels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import pandas as pd

from fedspan.data import cells
from fedspan.data.formula import Formula
from fedspan.data.levels import find_levels
from fedspan.data.schema import Schema


@dataclass(frozen=True)
class Declared:
    """The roles and orders of levels that a regression's input declares."""

    #: The columns that hold the weight, offset, cluster and the like, by role.
    roles: Mapping[str, str] = field(default_factory=dict)
    #: The levels of those columns whose type declares them, in its order, and of such an outcome.
    orders: Mapping[str, Sequence[str]] = field(default_factory=dict)
    classes: Sequence[str] = ()
    #: Whether the order of the classes is surely meant, and not just one that software gave.
    ranked: bool = False
    #: The class to compare the others with, if a setting names one.
    reference: str | None = None

    @classmethod
    def of(
        cls,
        roles: Mapping[str, str],
        X: pd.DataFrame,
        y: Any,
        formula: Formula,
        from_pandas: bool,
    ) -> Self:
        orders = {n: order for n, kind in X.dtypes.items() if (order := _order(kind, from_pandas))}
        dtype = None if formula.computes_outcome else getattr(y, "dtype", None)
        ranked = isinstance(dtype, pd.CategoricalDtype) and bool(dtype.ordered)
        return cls(roles, orders, _order(dtype, True), ranked)

    def first_levels(self, schema: Schema) -> dict[str, str]:
        """Of each column's declared levels, the first that some row has."""
        first = {}
        for column in schema.columns:
            found = find_levels(column.levels, self.orders.get(column.name, ()))
            if present := [column.levels[level] for level in found if level >= 0]:
                first[column.name] = present[0]
        return first


def _order(dtype: Any, from_pandas: bool) -> list[str]:
    """The levels that a dtype declares, in order. Of Polars' types, only an Enum declares any."""
    declared = isinstance(dtype, pd.CategoricalDtype) and (from_pandas or dtype.ordered)
    kept = cells.own_codes(dtype) if declared else set()
    return [x if x in kept else cells.label(x) for x in dtype.categories] if declared else []
