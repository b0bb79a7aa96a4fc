"""Combinations Lβ of a fit's coefficients, whose covariance is L V Lᵀ."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from fedspan.core.errors import SettingError, listed
from fedspan.core.types import Array
from fedspan.data.columns import find_column, match_column
from fedspan.data.expressions import evaluate
from fedspan.data.formula import FormulaEncoder
from fedspan.data.schema import Column
from fedspan.regression.imputation.rubin import Pooled
from fedspan.regression.tables import coefficient_table

if TYPE_CHECKING:
    from fedspan.regression.fit import Fit

CURVE_POINTS = 101
_MULTIPLIER = r"(?:(?P<times>\d*\.?\d+(?:[eE][-+]?\d+)?)\s*\*\s*)?"


def combined(fit: "Fit", weights: Array, index: pd.Index, level: float = 0.95) -> pd.DataFrame:
    """A coefficient table, with a row for each row of `weights`."""
    used, own = weights != 0, fit.table()

    def unless_lacking(column: str, values: Array) -> Array:
        return np.where(used @ own[column].isna().to_numpy(), np.nan, values)

    def spread(covariance: Array | None) -> Array:
        if covariance is None:
            return np.full(len(weights), np.nan)
        return np.asarray(np.vecdot(weights @ np.nan_to_num(covariance), weights).clip(0))

    estimates, variances = weights @ np.nan_to_num(own["coef"]), spread(fit.covariance)
    freedom = None if fit.freedom is None else np.where(used, fit.freedom, np.inf).min(axis=1)
    if fit.between is not None and fit.covariance is not None:
        complete = min(fit.term_freedom.values(), default=None)
        spreads = np.diag(variances), np.diag(spread(fit.between))
        freedom = np.nan_to_num(
            Pooled(estimates, *spreads, fit.imputations, complete).freedom, nan=1
        )
    estimates, errors = unless_lacking("coef", estimates), unless_lacking("std_err", variances**0.5)
    return coefficient_table(index, estimates, errors, level, freedom, bool(fit.ratio))


def contrast_table(fit: "Fit", texts: Sequence[str], level: float = 0.95) -> pd.DataFrame:
    weights = np.array([read_contrast(text, fit.layout.names) for text in texts])
    return combined(fit, weights, pd.Index(texts, name="contrast"), level)


def read_contrast(text: str, names: Sequence[str]) -> Array:
    """Each coefficient's multiplier in a text such as "arm=b - arm=c" or "10 * age"."""
    # A name may hold any sign, so the longest that fits is taken.
    known = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    part = re.compile(rf"\s*(?P<sign>[-+]?)\s*{_MULTIPLIER}(?P<name>{known})\s*(?=[-+]|$)")
    weights, position = np.zeros(len(names)), 0
    while position < len(text) or not position:
        if (found := part.match(text, position)) is None:
            raise SettingError(
                f"cannot read the contrast {text!r} from {text[position:].strip()!r} on: write "
                f"it as 'a - b' or 'a + 10 * b', with the coefficients {listed(names, 20)}"
            )
        weights[names.index(found["name"])] += float(found["sign"] + (found["times"] or "1"))
        position = found.end()
    if not weights.any():
        raise SettingError(f"the contrast {text!r} is 0 whatever the coefficients are")
    return weights


def in_each_predictor(fit: "Fit", per_feature: Mapping[str, float] | Array) -> dict[str, Array]:
    """By predictor, weights on all the coefficients, given those on the encoder's features."""
    if isinstance(per_feature, Mapping):
        per_feature = np.array([per_feature.get(name, 0.0) for name in fit.encoder.feature_names])
    found = {}
    for predictor, block in fit.layout.with_terms:
        found[predictor.name] = np.zeros((*per_feature.shape[:-1], len(fit.coefficients)))
        found[predictor.name][..., block] = per_feature
    return found


def curved_columns(encoder: FormulaEncoder) -> list[Column]:
    """The numbers that a spline or a polynomial bends."""
    bent = [f.columns for f in encoder.formula.factors if f.kind in ("ns", "bs", "poly")]
    names = [columns[0] for columns in bent if len(columns) == 1]
    numbers = [c for c in encoder.schema.columns if c.kind == "number" and not c.dates]
    return [column for column in numbers if match_column(names, column.name)]


def dose_response(
    fit: "Fit",
    name: str,
    at: Sequence[float] | None = None,
    reference: float | None = None,
    level: float = 0.95,
) -> pd.DataFrame:
    """The effect of each value of a column against the reference, with the others typical."""
    encoder = fit.encoder
    column = encoder.schema.by_name[find_column(encoder.schema.names, name, "the model")]
    if column.kind != "number" or column.dates or not column.scale:
        raise SettingError(f"a dose-response curve needs numbers that vary, unlike {column.name!r}")
    doses = _usual_doses(encoder, column) if at is None else np.array(at, float, ndmin=1)
    rows = encoder.typical_row().loc[[0] * (len(doses) + 1)].reset_index(drop=True)
    rows[column.name] = [usual_reference(column) if reference is None else reference, *doses]
    X = encoder.transform(rows, lambda row: f"{column.name} = {rows[column.name][row]:g}")
    index = pd.Index(doses, name=column.name)
    curves = {
        predictor: combined(fit, weights, index, level)
        for predictor, weights in in_each_predictor(fit, (X[1:] - X[0]) * encoder.scales).items()
    }
    return pd.concat(curves, names=["predictor"]) if len(curves) > 1 else curves.popitem()[1]


def usual_reference(column: Column) -> float:
    """The mean, as a round number."""
    return round(column.mean, 1 - math.floor(math.log10(3 * column.scale)))


def _usual_doses(encoder: FormulaEncoder, column: Column) -> Array:
    """Values within two deviations of the mean, and within the splines' boundary knots."""
    doses = column.mean + column.scale * np.linspace(-2, 2, CURVE_POINTS)
    inside, standardised = np.ones(len(doses), bool), (doses - column.mean) / column.scale
    for factor in encoder.formula.factors:
        if len(factor.columns) == 1 and match_column(factor.columns, column.name):
            values = evaluate(
                factor.expression, lambda x: standardised if x[0] == "scale" else doses
            )
            knots = encoder.knots.get(factor.label, (-np.inf, np.inf))
            inside &= (values > knots[0]) & (values < knots[-1])
    return np.asarray(doses[inside])
