"""Whether a table's target asks for a classifier or a regressor."""

import warnings
from dataclasses import replace

import numpy as np

from fedspan.core.errors import DataError, FedspanWarning
from fedspan.core.types import Array
from fedspan.data import cells, coded
from fedspan.data.cells import Cell
from fedspan.data.sites import Sites

MAX_CODES = 10


def has_classes(sites: Sites) -> bool:
    """True for a target that is a category, is mostly words, or has two whole-number values.

    The target is read as the fit will read it, through any codebook and filter.
    """
    # The fit reads the files again, and gives its warnings before any error that they explain.
    with warnings.catch_warnings(action="ignore", category=FedspanWarning):
        try:
            data = replace(sites, features=()).load()
        except DataError:
            return False
    target = data.columns["y"].iloc[data.order]
    if cells.is_declared(target) or coded.is_fully_labelled(target):
        return True
    values, kinds = cells.read(target)
    is_word = np.isin(kinds, (Cell.WORD, Cell.YES_NO))
    distinct = np.unique(values[~is_word])
    if is_word.sum() > (~is_word).sum() or (len(distinct) == 2 and not (distinct % 1).any()):
        return True
    warn_if_codes(distinct, "give --task classification, or --task regression if they are amounts")
    return False


def warn_if_codes(values: Array, remedy: str) -> None:
    """Warn of a target whose few values are consecutive whole numbers, as classes' codes are."""
    distinct = np.unique(values[~np.isnan(values)])
    is_counted = 2 < len(distinct) <= MAX_CODES and distinct[0] in (0, 1)
    if is_counted and (np.diff(distinct) == 1).all():
        message = (
            f"the target holds only the whole numbers {distinct[0]:g} to {distinct[-1]:g}, and is "
            f"regressed as an amount: if they are codes of classes, {remedy}"
        )
        warnings.warn(message, FedspanWarning, stacklevel=4)
