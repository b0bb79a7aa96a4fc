"""What users pass as (user, item) pairs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse

from fedspan.core.errors import DataError, SettingError
from fedspan.core.sitedata import Source
from fedspan.core.types import Json
from fedspan.data import cells
from fedspan.data.columns import match_column
from fedspan.data.reading import named_columns
from fedspan.data.sites import Sites
from fedspan.estimators import inputs

_UNNAMED = ["user", "item"]


def as_pairs(X: Any, fitted: Sequence[str] | None = None) -> pd.DataFrame:
    """The users and the items: by the `fitted` names if X has either, and else by position."""
    if issparse(X):
        raise DataError("X must be (user, item) pairs: pass a sparse matrix's row and col")
    if inputs.has_column_names(X):
        frame = inputs.in_pandas(X)
        if fitted and any(match_column(frame.columns, name) for name in fitted):
            return named_columns(frame, fitted, "X")
    elif np.ndim(np.array(X, object) if isinstance(X, Sequence) else X) == 2:
        frame = pd.DataFrame(X)
        frame = frame.set_axis(_UNNAMED, axis=1) if frame.shape[1] == 2 else frame
    else:
        raise DataError("X must have a row for each (user, item) pair")
    if frame.shape[1] != 2:
        raise DataError(f"X must have two columns, the user and the item, not {frame.shape[1]}")
    return frame


def ratings_source(X: Any, y: Any, sites: Any) -> tuple[Source, dict[str, Json]]:
    """The source for `fit`, and facts about its id columns."""
    if isinstance(X, Sites):
        if X.features is None or len(set(X.features)) != 2 or X.target is None:
            raise SettingError(
                "ratings need three columns: give the user and the item as features, in that "
                "order, and the rating as the target"
            )
        if dropped := [name for name in X.features if match_column(X.drop, name)]:
            raise SettingError(f"ratings need the column {dropped[0]!r}, which is also dropped")
        source = inputs.table_source(replace(X, categorical=X.features), sites, {"y": y})
        return source, {"label_columns": list(X.features), "whole_ids": [False, False]}
    if y is None:
        raise DataError("fit needs the ratings, as y")
    pairs = as_pairs(X)
    whole = [np.asarray(column.head()).dtype.kind in "iuf" for _, column in pairs.items()]
    source = inputs.table_source(pairs, sites, {"y": y}, ids=True)
    return source, {"label_columns": list(pairs.columns), "whole_ids": whole}


def as_catalogue(items: Any) -> list[str] | None:
    if items is None:
        return None
    if np.ndim(items) != 1 or not len(items):
        raise SettingError("items must be a list of every item's id")
    codes, names = cells.site_labels(pd.Series(list(items), dtype=object))
    if (codes < 0).any():
        raise SettingError(f"the catalogue's id at position {codes.argmin()} is empty")
    return [names[code] for code in pd.unique(codes)]
