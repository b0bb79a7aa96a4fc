"""Whether a table's target asks for a classifier or a regressor."""

import warnings

import numpy as np

from fedspan.core.errors import FedspanWarning
from fedspan.data import cells
from fedspan.data.cells import Cell
from fedspan.data.columns import match_column
from fedspan.data.sites import Sites
from fedspan.data.tables import read_table


def has_classes(sites: Sites) -> bool:
    """True for a target that is listed as categorical, is mostly words, or has two values.

    It reads the files one at a time, so they must be at hand.
    """
    assert sites.target is not None
    if match_column(sites.categorical, sites.target) is not None:
        return True
    words = numbers = 0
    distinct = np.empty(0)
    for file in sites.files:
        # The fit reads the file again, and gives its warnings.
        with warnings.catch_warnings(action="ignore", category=FedspanWarning):
            table = read_table(file, sites.dialect)
            if (name := match_column(table.cells.columns, sites.target)) is None:
                # The fit says so, after any warning that explains it.
                return False
            values, kinds = cells.read(table.typed(only=[name], outcomes=[name])[name])
        is_word = np.isin(kinds, (Cell.WORD, Cell.YES_NO))
        present = values[~is_word & (kinds != Cell.MISSING)]
        words, numbers = words + int(is_word.sum()), numbers + len(present)
        distinct = np.union1d(distinct, present)[:3]
    return words > numbers or (len(distinct) == 2 and not (distinct % 1).any())
