"""How a regression takes a formula: the columns it reads, and the agreement on its encoding."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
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
from fedspan.data.checks.findings import alike_levels
from fedspan.data.columns import find_column, find_columns, match_column
from fedspan.data.derive import Derived
from fedspan.data.expressions import leaves
from fedspan.data.formula import Formula, FormulaEncoder
from fedspan.data.formula.encoding import names_sites
from fedspan.data.formula.survey import FormulaSurvey
from fedspan.data.levels import find_levels, is_mere_letter
from fedspan.data.precision import with_typed_columns
from fedspan.data.reading import MIN_MAGNITUDE, refuse_small
from fedspan.data.schema import Column, Schema
from fedspan.data.sites import Sites
from fedspan.estimators import inputs
from fedspan.regression.knots import place_knots

#: The most that an encoder needs: three for knots, more if a column has huge values, and one
#: for the columns' moments.
FORMULA_EXCHANGES = 4 + EXTRA_EXCHANGES

#: A `Formula` that is read only once.
parsed = lru_cache(Formula)


def with_terms(formula: Formula, terms: Sequence[str]) -> Formula:
    """The formula with further terms, which must not change how its own columns are read."""
    whole = parsed(" + ".join([formula.text, *terms]), formula.specials)
    added = [f.label for f in whole.factors if f.kind == "category" and f not in formula.factors]
    for factor in formula.factors:
        if factor.kind != "category" and match_column(added, factor.column or ""):
            raise SettingError(
                f"{factor.column!r} is a category in propensity or subgroups, but not in the "
                "formula: write it the same way in both"
            )
    return whole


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
        derived = Derived(formula.derived)
        others = [name for factor in formula.outcome for name in factor.columns]
        others += [source for name in others for source in derived.sources(name)]
        others += [name for special in formula.specials for name in formula.named(special)]
        found = [match_column(frame.columns, name) for name in others]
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
    intercept: bool,
    center: bool,
    reference: Mapping[str, str],
    kind: type[FormulaEncoder] = FormulaEncoder,
    by_site: bool = False,
) -> FormulaEncoder:
    """The formula's encoder, with its splines' knots placed.

    The schema has the moments of plain columns. With any other, the encoder is not `measured` yet,
    and centres its columns at a typical row. `by_site` says that each site has its own baseline.
    """
    _check_columns_vary(formula, schema)
    _check_texts(formula, schema)
    named = {find_column(schema.names, name, "the data"): v for name, v in reference.items()}
    encoder = kind(formula, schema, False, True, reference=named)
    if (terms := encoder.site_terms) and not by_site:
        raise names_sites(terms[0], "this model cannot give each an intercept of its own instead")
    if terms and not encoder.terms:
        raise names_sites(terms[0], "the model has nothing but their own means")
    encoder = replace(encoder, knots=place_knots(federation, encoder))
    encoder = replace(encoder, intercept=intercept, center=center)
    moments = encoder.schema_moments()
    if moments is not None and not formula.computes_outcome:
        return replace(encoder, moments=moments)
    typical = _typical_values(encoder)[int(intercept) :].tolist()
    return replace(encoder, moments=tuple((value, 1.0) for value in typical), measured=False)


def measured(federation: Federation, encoder: FormulaEncoder) -> FormulaEncoder:
    """The encoder with the pooled moments of its columns, and of any outcome that it computes."""
    if encoder.measured:
        return encoder
    formula, near = encoder.formula, [mean for mean, _ in encoder.moments]
    raw = replace(encoder, intercept=False, center=encoder.intercept or encoder.center, moments=())
    near += [0.0] if formula.computes_outcome else []
    means, scales = FormulaSurvey(raw).moments(federation, np.array(near))
    if not formula.computes_outcome:
        return encoder.with_moments(means, scales)
    target = _computed_target(formula.outcome[-1].label, means[-1], scales[-1], federation.n_rows)
    return replace(encoder.with_moments(means[:-1], scales[:-1]), computed_target=target)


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
    """Warn of a text in a condition that no row holds, and refuse one that is surely wrong."""
    columns = {column.name: column for column in schema.columns}
    if formula.target and schema.target:
        columns[formula.target] = schema.target
    for factor in (*formula.outcome[-1:], *formula.factors):
        read = list(leaves(factor.expression))
        problems = []
        for _, name, text in (leaf for leaf in read if leaf[0] == "is"):
            column = columns[find_column(columns, name, "the data")]
            problem = f"column {name!r} has no level {text!r}; it has {listed(column.levels, 12)}"
            if find_levels(column.levels, [text])[0] < 0 and not column.sites:
                problems.append(problem)
                if _is_misspelt(text, column, [leaf[2] for leaf in read if leaf[0] == "is"]):
                    raise SettingError(problem)
            elif is_mere_letter(text, column.levels):  # which would be taken for no or yes
                raise SettingError(problem)
        if problems and len(problems) == len(read):
            raise SettingError(problems[0])
        for problem in problems:
            warnings.warn(f"in {factor.label}, {problem}", FedspanWarning, stacklevel=2)


def _is_misspelt(text: str, column: Column, named: Sequence[str]) -> bool:
    """Whether a text that no row holds is like a level, and like none that the condition names."""
    alike = {k for k, level in enumerate(column.levels) if any(alike_levels((level, text)))}
    return bool(alike) and alike.isdisjoint(find_levels(column.levels, named))


def _is_constant(column: Column) -> bool:
    return column.kind == "number" and column.scale == 0


def _typical_values(encoder: FormulaEncoder) -> Array:
    try:
        return np.asarray(encoder.transform(encoder.typical_row())[0])
    except DataError:  # as for 1/x where the mean of x is 0
        return np.zeros(len(encoder.features))


def _computed_target(label: str, mean: float, scale: float, rows: int) -> Column:
    """The outcome's facts. One of zeros and ones, or of two codes such as 1 and 2, has levels."""
    if 0 < math.hypot(mean, scale) < MIN_MAGNITUDE:
        refuse_small(label)
    column = Column(label, "number", mean=float(mean), scale=float(scale))
    if not (column.form == "binary" or column.two_codes):
        return column
    low = 0 if column.form == "binary" else math.floor(mean)
    upper_rows = round((mean - low) * rows)
    counts = {str(low): rows - upper_rows, str(low + 1): upper_rows}
    counts = {level: count for level, count in counts.items() if count}
    return replace(column, kind="category", levels=tuple(counts), counts=tuple(counts.values()))
