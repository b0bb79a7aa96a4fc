"""The people in each cell of a study's regression, by outcome, on whom its coefficients rest."""

import math
from typing import TYPE_CHECKING, cast

import numpy as np
import pandas as pd

from fedspan.core.cohort import Cohort
from fedspan.core.release import Counts
from fedspan.core.types import Array, Arrays
from fedspan.data.formula import FormulaEncoder
from fedspan.data.formula.crossing import Crossing
from fedspan.regression.model import Model
from fedspan.regression.outcomes import Classes

if TYPE_CHECKING:
    from fedspan.regression.reader import RowReader

TALLY_SENDS = {"tally": Counts("the rows at each level of a term, by the class of their outcome")}


def tally(cohort: Cohort) -> Arrays:
    """(cells, kinds of outcome): the rows that carry weight, if the reader `tallies`."""
    if "tally" not in cohort.rows:
        return {}
    reader = cast("RowReader", cohort.preparer)
    shape = len(Crossing(reader.encoder).cells), outcome_kinds(reader.model, reader.encoder)
    places = cohort.rows["tally"][cohort.rows["weight"] > 0].ravel()
    return {"tally": np.bincount(places, minlength=math.prod(shape)).reshape(shape)}


def outcome_kinds(model: Model, encoder: FormulaEncoder) -> int:
    """Into how many kinds the outcome divides each cell: its classes, or with an event and not.

    Ordered classes share their coefficients, which so rest on no one class.
    """
    assert encoder.target is not None
    if issubclass(model.needs, Classes):
        is_ordered = any(predictor.threshold for predictor in model.predictors)
        return 1 if is_ordered else len(model.outcome.classes)
    return 2 if model.may_diverge or model.outcome.classes or encoder.target.two_codes else 1


def cell_numbers(model: Model, encoder: FormulaEncoder, frame: pd.DataFrame, y: Array) -> Array:
    """(rows, terms): each row's place in the flattened table of cells by kinds of outcome."""
    assert encoder.target is not None
    kinds, is_coded = outcome_kinds(model, encoder), bool(model.outcome.classes)
    lower = 0 if is_coded or not encoder.target.two_codes else math.floor(encoder.target.mean)
    kind = y if kinds > 2 else (y > lower + 1e-9) * (kinds - 1)
    return np.asarray(
        Crossing(encoder).cell_numbers(frame) * kinds + kind.astype(np.int32)[:, None]
    )
