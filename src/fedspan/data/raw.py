"""A site's own columns in the form in which the gate holds them to the floors."""

import numpy as np
import pandas as pd

from fedspan.core.scope import Scope
from fedspan.core.sitedata import SiteData, take
from fedspan.core.types import Array
from fedspan.data import cells, coded
from fedspan.data.cells import Cell
from fedspan.disclosure.floors import RawColumn

#: Roles that only say which rows belong together. Their values never enter a sum.
_GROUPINGS = ("cluster",)


def raw_columns(data: SiteData, scope: Scope) -> tuple[list[RawColumn], Array | None]:
    """Every column that the sums cover, and the weights."""
    columns, weights = [], None
    named = set(map(cells.fold, scope.categorical))
    for role, held in data.columns.items():
        if (role == "X" and scope.identifiers) or role in _GROUPINGS:
            continue
        if isinstance(held, pd.DataFrame | pd.Series):
            is_classes = role == "y" and scope.target_kind == "category"
            for name, column in pd.DataFrame(take(held, data.order)).items():
                columns.append(_raw(column, is_classes or cells.fold(str(name)) in named))
            weights = cells.numbers(take(held, data.order))[0] if role == "weight" else weights
    return columns, weights


def _raw(column: pd.Series, is_named: bool) -> RawColumn:
    values, kinds = cells.read(column)
    words = np.count_nonzero(kinds >= Cell.YES_NO)
    # A stray word among numbers is an error, which the agreement on columns reports by its row.
    is_category = is_named or cells.is_declared(column) or coded.is_fully_labelled(column)
    if not is_category and 2 * words <= np.count_nonzero(kinds != Cell.MISSING):
        return RawColumn(str(column.name), np.asarray(values, float))
    codes, levels = cells.labels(column)
    return RawColumn(str(column.name), np.where(codes < 0, np.nan, codes), levels)
