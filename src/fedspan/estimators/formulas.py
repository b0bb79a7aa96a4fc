"""How an estimator takes a formula: the columns it reads, and the agreement on its encoding.

X, y = select(formula, X, y)                    in `fit`
formula_parts(formula), FORMULA_EXCHANGES       in `_scope`
schema = agree_schema(federation, formula.target_kind(...), formula.categorical)
encoder = agree_formula(federation, formula, schema)
"""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fedspan.algorithms.summaries.histograms import EXTRA_EXCHANGES
from fedspan.algorithms.summaries.quantiles import Quantiles
from fedspan.core.errors import DataError, FedspanWarning, SettingError, listed
from fedspan.core.federation import Federation
from fedspan.core.scope import Parts
from fedspan.core.types import Array
from fedspan.data import cells
from fedspan.data.columns import find_column, find_columns, match_column
from fedspan.data.expressions import leaves
from fedspan.data.formula import Formula, FormulaEncoder
from fedspan.data.formula.survey import FormulaSurvey
from fedspan.data.levels import find_levels
from fedspan.data.precision import with_typed_columns
from fedspan.data.reading import MIN_MAGNITUDE, refuse_small
from fedspan.data.schema import Column, Schema
from fedspan.data.sites import Sites
from fedspan.estimators import inputs
from fedspan.estimators.knots import place_knots

#: The most that `agree_formula` needs: three for knots, more if a column has huge values, and one
#: for the columns' moments.
FORMULA_EXCHANGES = 4 + EXTRA_EXCHANGES


def formula_parts(formula: Formula) -> Parts:
    """A formula's parts of a `Scope`, beside `TABLE_PARTS`. A site reads it from its own plan."""
    parts = {FormulaEncoder: {"formula": formula}, FormulaSurvey: {}}
    splines = any(factor.kind in ("ns", "bs") for factor in formula.factors)
    return {**parts, **Quantiles().parts} if splines else parts


def select(formula: Formula, X: Any, y: Any = None) -> tuple[Any, Any]:
    """X with only the formula's columns, and y, which is taken from X if the formula names it.

    A `Sites` is told to read only those columns, so that no other's gaps cost rows.
    """
    target = formula.target
    if isinstance(X, Sites):
        if not formula.dotted and X.features and set(X.features) != set(formula.columns):
            raise SettingError("give a formula or a list of features, not both")
        if target and X.target and not match_column([X.target], target):
            raise SettingError(f"the formula's outcome is {target!r}, but the target {X.target!r}")
        if dropped := [name for name in formula.columns if match_column(X.drop, name)]:
            raise SettingError(f"the formula uses {dropped[0]!r}, which is also dropped")
        features = X.features if formula.dotted else formula.columns
        return replace(X, features=features, target=X.target or target, formula=formula), y
    frame = inputs.as_frame(X)
    compared = find_columns(frame.columns, formula.compared, "X")
    frame = with_typed_columns(frame, compared)
    if target is not None and y is None:
        y = frame[find_column(frame.columns, target, "X")]
    elif target is not None and (own := match_column(frame.columns, target)) is not None:
        _check_same_outcome(frame[own], inputs.as_series(y, "y"))
    if formula.dotted:
        others = [target, *(factor.column for factor in formula.outcome)]
        others += [name for special in formula.specials for name in formula.named(special)]
        found = [match_column(frame.columns, name) for name in others if name is not None]
        return frame.drop(columns=[name for name in found if name is not None]), y
    return frame[find_columns(frame.columns, formula.columns, "X")], y


def _check_same_outcome(named: pd.Series, y: pd.Series) -> None:
    """Refuse a `y` that is not the column which the formula names, since one would be ignored."""
    if len(named) != len(y):
        return  # The rows are counted, and this reported, with those of the other arguments.
    # Cells are alike by value, as 1 and True are, or else by label.
    alike = cells.read(named)[0] == cells.read(y)[0]
    if not alike.all():
        first, second = (np.array([*names, ""])[at] for at, names in map(cells.labels, (named, y)))
        alike |= first == second
    if not alike.all():
        raise SettingError(
            f"the formula's outcome is the column {named.name!r}, but y holds other values: leave "
            "out y, or write the formula as '~ terms'"
        )


def agree_formula(
    federation: Federation,
    formula: Formula,
    schema: Schema,
    *,
    intercept: bool | None = None,
    center: bool | None = None,
    reference: Mapping[str, str] | None = None,
) -> FormulaEncoder:
    """Place the splines' knots, and pool the moments of the columns that the formula computes.

    Plain columns cost no exchange. `intercept` and `center` follow the formula unless given.
    """
    _check_columns_vary(formula, schema)
    _check_texts(formula, schema)
    named = {find_column(schema.names, n, "the formula"): v for n, v in (reference or {}).items()}
    encoder = FormulaEncoder(formula, schema, False, True, reference=named)
    encoder = replace(encoder, knots=place_knots(federation, encoder))
    encoder = replace(
        encoder,
        intercept=formula.intercept if intercept is None else intercept,
        center=formula.intercept if center is None else center,
    )
    moments = encoder.schema_moments()
    if moments is not None and not formula.computes_outcome:
        return replace(encoder, moments=moments)

    raw = replace(encoder, intercept=False, center=encoder.intercept or encoder.center)
    near = np.zeros(len(raw.features) + formula.computes_outcome)
    near[: len(raw.features)] = _typical_values(raw)
    means, scales = (part.tolist() for part in FormulaSurvey(raw).moments(federation, near))
    labels = [*raw.feature_names, *(factor.label for factor in formula.outcome[-1:])]
    for label, size in zip(labels, np.hypot(means, scales), strict=False):
        if 0 < size < MIN_MAGNITUDE:
            refuse_small(label)
    if formula.computes_outcome:
        target = _computed_target(labels[-1], means.pop(), scales.pop(), schema.rows)
        encoder = replace(encoder, computed_target=target)
    return replace(encoder, moments=tuple(zip(means, scales, strict=True)))


def _check_columns_vary(formula: Formula, schema: Schema) -> None:
    """Refuse to scale or bend a column that is constant among all the rows."""
    constant = [column.name for column in schema.columns if _is_constant(column)]
    if formula.target and schema.target and _is_constant(schema.target):
        constant.append(formula.target)
    for factor in (*formula.outcome[-1:], *formula.factors):
        needed = [leaf[1] for leaf in leaves(factor.expression) if leaf[0] == "scale"]
        is_curve = factor.kind in ("ns", "bs", "poly")
        if is_curve and all(match_column(constant, name) for name in factor.columns):
            needed += factor.columns
        if found := [name for name in needed if match_column(constant, name)]:
            raise DataError(
                f"column {found[0]!r} has the same value in every row that is used, so "
                f"{factor.label} cannot be computed: leave the term out"
            )


def _check_texts(formula: Formula, schema: Schema) -> None:
    """Warn of a text in a condition that no row holds, and refuse a term that has only such."""
    columns = {column.name: column for column in schema.columns}
    if formula.target and schema.target:
        columns[formula.target] = schema.target
    for factor in (*formula.outcome[-1:], *formula.factors):
        read = list(leaves(factor.expression))
        problems = []
        for _, name, text in (leaf for leaf in read if leaf[0] == "is"):
            column = columns[find_column(columns, name, "the data")]
            if find_levels(column.levels, [text])[0] < 0:
                levels = listed(column.levels, 12)
                problems.append(f"column {name!r} has no level {text!r}; it has {levels}")
        if problems and len(problems) == len(read):
            raise SettingError(problems[0])
        for problem in problems:
            warnings.warn(f"in {factor.label}, {problem}", FedspanWarning, stacklevel=2)


def _is_constant(column: Column) -> bool:
    return column.kind == "number" and column.scale == 0


def _typical_values(encoder: FormulaEncoder) -> Array | float:
    try:
        return np.asarray(encoder.transform(encoder.typical_row())[0])
    except DataError:  # as for 1/x where the mean of x is 0
        return 0.0


def _computed_target(label: str, mean: float, scale: float, rows: int) -> Column:
    """The outcome's facts. One of zeros and ones, or of two codes such as 1 and 2, has levels."""
    column = Column(label, "number", mean=mean, scale=scale)
    if not (column.form == "binary" or column.two_codes):
        return column
    low = 0 if column.form == "binary" else math.floor(mean)
    upper_rows = round((mean - low) * rows)
    counts = {str(low): rows - upper_rows, str(low + 1): upper_rows}
    counts = {level: count for level, count in counts.items() if count}
    return replace(column, kind="category", levels=tuple(counts), counts=tuple(counts.values()))
