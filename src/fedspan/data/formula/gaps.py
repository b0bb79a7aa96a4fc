"""Which empty cells cost a formula a row. As in R, it is those that leave a term with no value.

`TRUE | NA` is true, `FALSE & NA` is false, and `NA %in% c(1, 2)` is false, so such rows are used.
A site settles this from its own cells, before the sites have agreed on their columns.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from fedspan.core.errors import DataError
from fedspan.core.types import Array
from fedspan.data import cells
from fedspan.data.coded import is_fully_labelled
from fedspan.data.columns import find_column, match_column, match_columns
from fedspan.data.expressions import Expression, evaluate, tolerates_gaps
from fedspan.data.formula.grammar import Factor
from fedspan.data.formula.terms import Formula
from fedspan.data.levels import find_levels, merge_levels
from fedspan.data.precision import as_typed


def with_costly_gaps(formula: Formula, features: pd.DataFrame) -> pd.DataFrame:
    """A stand-in for the features, for counting gaps: it has only those that cost their row."""
    if not formula.dotted and len(read := formula.columns) < features.shape[1]:
        features = features[[name for name in features.columns if match_column(read, name)]]
    tolerant = [factor for factor in formula.factors if tolerates_gaps(factor.expression)]
    if not tolerant:
        return features
    strict = [f for f in formula.over(features.columns).factors if f not in tolerant]
    needed = set(match_columns(features.columns, [n for f in strict for n in f.columns]))
    stand_in = features.copy(deep=False)
    for name, lost in _costly_gaps(tolerant, features).items():
        if name not in needed:
            stand_in[name] = np.where(lost, np.nan, 0.0)
    return stand_in


def lacks_outcome(formula: Formula, target: pd.Series) -> Array:
    """A mask of the rows whose outcome has no value, given the column that it is made from."""
    if formula.target is None or not tolerates_gaps(formula.outcome[-1].expression):
        return cells.is_missing(target)
    return _costly_gaps(formula.outcome[-1:], target.to_frame(formula.target))[formula.target]


def lacks_a_term(formula: Formula, features: pd.DataFrame) -> Array:
    """A mask of the rows in which a gap leaves some term with no value."""
    lacking = np.zeros(len(features), bool)
    for _, column in with_costly_gaps(formula, features).items():
        lacking |= cells.is_missing(column)
    return lacking


def _costly_gaps(factors: Sequence[Factor], frame: pd.DataFrame) -> dict[str, Array]:
    """By each column that the factors read, the rows that are lost for a gap in it."""
    lost: dict[str, Array] = {}
    for factor in factors:
        names = [find_column(frame.columns, name, "the data") for name in factor.columns]
        gaps = {name: cells.is_missing(frame[name]) for name in names}
        unknown = np.zeros(len(frame), bool)
        if any(gap.any() for gap in gaps.values()):
            unknown |= np.isnan(evaluate(factor.expression, partial(_read, frame, factor)))
        for name, gap in gaps.items():
            lost[name] = lost.get(name, False) | (gap & unknown)
    return lost


def _read(frame: pd.DataFrame, factor: Factor, leaf: Expression) -> Array:
    if leaf[0] == "scale":
        # The mean is of the rows that are used, and which those are would depend on the mean.
        raise DataError(
            f"{factor.label} has scale() in a condition on columns with missing values: compare "
            f"{leaf[1]!r} itself with a number"
        )
    return own_values(frame, leaf)


def own_values(frame: pd.DataFrame, leaf: Expression) -> Array:
    """A leaf of an expression as one site can read it alone, so without any scaling."""
    column = frame[find_column(frame.columns, leaf[1], "the data")]
    if leaf[0] != "is":
        return cells.read(as_typed(column), answers=is_fully_labelled(column))[0]
    # The spellings of a level are joined as they will be among all the sites.
    codes, labels = cells.labels(column)
    levels = list(merge_levels(leaf[1], dict.fromkeys(labels, 1), as_written=True))
    wanted = find_levels(levels, [leaf[2]])[0]
    holds_it = [level == wanted for level in find_levels(levels, labels)]
    return np.asarray(np.array([*holds_it, np.nan])[codes])
