"""Whether a table's target asks for a classifier or a regressor."""

import warnings
from dataclasses import replace

import numpy as np

from fedspan.core.errors import DataError, FedspanWarning
from fedspan.data import cells, coded
from fedspan.data.cells import Cell
from fedspan.data.sites import Sites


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
    return bool(
        is_word.sum() > (~is_word).sum() or (len(distinct) == 2 and not (distinct % 1).any())
    )
