"""Placing the knots of a formula's splines at pooled quantiles, and reporting them."""

import numpy as np

from fedspan.algorithms.summaries.histograms import EXTRA_EXCHANGES
from fedspan.algorithms.summaries.quantiles import Quantiles
from fedspan.core.errors import DataError
from fedspan.core.federation import Federation
from fedspan.data.columns import match_column
from fedspan.data.formula import FormulaEncoder
from fedspan.data.formula.grammar import Factor
from fedspan.data.formula.splines import knot_shares
from fedspan.data.formula.survey import FormulaSurvey


def place_knots(federation: Federation, encoder: FormulaEncoder) -> dict[str, tuple[float, ...]]:
    """By each spline's label, its knots from the lower boundary to the upper."""
    survey = FormulaSurvey(encoder, splines=True)
    quantiles = _pooled_quantiles(federation, survey) if survey.unplaced else {}
    placed = {}
    for spline in (f for f in encoder.formula.factors if f.kind in ("ns", "bs")):
        found = quantiles.get(spline, [])
        inner = found[1:-1] if spline.knots is None else spline.knots
        low, high = spline.boundary or (found[0], found[-1])
        placed[spline.label] = knots = (low, *inner, high)
        if not (np.diff(knots) > 0).all():
            raise DataError(
                f"{spline.label} has knots at {', '.join(f'{knot:g}' for knot in knots)}, which "
                "must rise from the first to the last: use fewer df, or give knots=c(...) and "
                "Boundary.knots=c(...)"
            )
    return placed


def knot_sentences(encoder: FormulaEncoder | None) -> list[str]:
    """A sentence on each spline's knots, with digits enough to repeat the fit in R."""
    found = []
    for spline, knots in encoder.knots.items() if encoder else ():
        low, *inner, high = (f"{knot:.10g}" for knot in knots)
        between = f" and inner knots at {', '.join(inner)}" if inner else ""
        found.append(f"The spline {spline} has boundary knots at {low} and {high}{between}.")
    return found


def _pooled_quantiles(federation: Federation, survey: FormulaSurvey) -> dict[Factor, list[float]]:
    splines, schema = survey.unplaced, survey.encoder.schema
    numbers = {column.name: column for column in schema.columns if column.kind == "number"}
    plain = [numbers.get(match_column(numbers, f.column or "") or "") for f in splines]
    if all(plain):
        means, scales = np.array([(column.mean, column.scale) for column in plain if column]).T
    else:
        means, scales = survey.moments(federation, np.zeros(len(splines)))
    shares = np.unique(np.concatenate([knot_shares(spline) for spline in splines]))
    federation.prepare(survey)
    columns = np.arange(len(splines))
    found = Quantiles().find(federation, columns, shares, means, scales, 2, EXTRA_EXCHANGES)
    return {
        spline: row[np.searchsorted(shares, knot_shares(spline))].tolist()
        for spline, row in zip(splines, found, strict=True)
    }
