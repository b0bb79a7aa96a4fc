"""Warnings about columns that can be used, but probably not as their user means."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedspan.core.errors import warn
from fedspan.data import cells
from fedspan.data.reading import plain_columns

#: With fewer rows, distinct whole numbers are no sign of an id.
ROWS_TO_SPOT_AN_ID = 50

_ID_NAME = re.compile(
    r"(?i:(.*[\W_]|pat|patient|subj|subject|person|case|record|study|p)?id|id[\W_].*|mrn"
    r"|(patient|subject|case|record|row)[\W_]?(no|nr|num|number))|.*[a-z]I[dD]"
)
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d(:\d\d(\.\d+)?)? ?([AP]M)?", re.IGNORECASE)
#: A spreadsheet shows six digits of a number of twelve or more, and saves just those as CSV.
_ROUNDED_ID = re.compile(r"\d[.,]\d{4,5}E\+(1[1-9]|[2-9]\d)")


def warn_of_features(features: pd.DataFrame) -> None:
    """Name the ids that would enter a model as numbers, and labels that may be misread."""
    for name in id_columns(features):
        warn(
            f"column {name!r} looks like an id, but is used as a number: leave it out with "
            "--drop, or list it with --categorical"
        )
    for name, column in features.iloc[:, ~plain_columns(features)].items():
        if column.dtype != "category" and column.dtype.kind == "O":
            _warn_of_labels(
                name, set(map(str.strip, map(str, column.array[:1000].dropna().tolist())))
            )


def id_columns(features: pd.DataFrame) -> list[str]:
    """The columns of numbers that seem to be ids, by their name or their values."""
    plain = plain_columns(features)
    head = features.iloc[:ROWS_TO_SPOT_AN_ID, plain].to_numpy(float)
    whole = ((head == np.round(head)) | np.isnan(head)).all(axis=0)
    unique = np.asarray((np.diff(np.sort(head, axis=0), axis=0) > 0).all(axis=0))
    return [
        name
        for name, differs in zip(features.columns[plain][whole], unique[whole], strict=True)
        if (_ID_NAME.fullmatch(name) and features[name].nunique() > 2)
        or (differs and _looks_like_row_ids(features[name]))
    ]


def _warn_of_labels(name: str, texts: set[str]) -> None:
    texts -= cells.MISSING_MARKS
    if texts and all(map(_TIME_OF_DAY.fullmatch, texts)):
        warn(
            f"column {name!r} holds times like 14:30, and each counts as a level: write them as "
            "hours or minutes, or list the column with --categorical"
        )
    elif twins := sorted(text for text in texts if text.endswith(".0") and text[:-2] in texts):
        warn(
            f"column {name!r} has both {twins[0][:-2]!r} and {twins[0]!r}, which count as one: if "
            "they are two codes, list it with --categorical, or give it the dtype category"
        )


def warn_of_rounded_ids(column: pd.Series) -> None:
    if isinstance(column.dtype, pd.StringDtype) and column.str.fullmatch(_ROUNDED_ID.pattern).any():
        warn(
            f"column {column.name!r} has ids like 1.23457E+11, whose last digits a spreadsheet "
            "has lost, so different ones may count as one: export the column as text"
        )


def warn_of_site_names(names: Sequence[str]) -> None:
    """Name the values of a site column that look like a gap, or like one site spelled twice."""
    if gaps := sorted(cells.MISSING_MARKS.intersection(names)):
        warn(f"{gaps[0]!r} counts as a site's name: empty those cells if their site is unknown")
    seen: dict[str, str] = {}
    for name in names:
        if (other := seen.setdefault(cells.fold(name), name)) != name:
            warn(f"{other!r} and {name!r} count as two sites: spell them alike if they are one")
            return


def _looks_like_row_ids(column: pd.Series) -> bool:
    """Whether the values count the rows, or are all different and have the same many digits."""
    low, high = float(column.min()), float(column.max())
    if len(column) < ROWS_TO_SPOT_AN_ID or not 0 <= low <= high < np.inf or not column.is_unique:
        return False
    return high - low < 2 * len(column) or len(f"{low:.0f}") == len(f"{high:.0f}") >= 7
