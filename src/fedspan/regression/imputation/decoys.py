"""Keeping the few rows with missing values out of the difference of two imputations' sums.

Two completed tables differ only where values were drawn. If that is in one row, the difference of
their cross products is a multiple of that row, however secret the draws. So where few values are
missing, each imputation also draws anew those of a few other people, chosen for it in secret.
Values that are hidden completely at random leave Rubin's rules valid.
"""

import numpy as np

from fedspan.core import seeding
from fedspan.core.cohort import Cohort
from fedspan.core.types import Array
from fedspan.regression.imputation.table import Table, weights

#: The largest share of a column's known values that one imputation draws anew.
MOST_HIDDEN = 0.25


def cells_to_draw(table: Table, cohort: Cohort, gaps: Array) -> Array:
    """(rows, chains, columns): the missing cells, and those that each chain takes as missing."""
    drawn = np.repeat(gaps[:, None], table.chains, axis=1)
    floor, counted = cohort.floors.level_count, weights(cohort) > 0
    if floor <= 1 or not counted.any():
        return drawn
    people = np.unique(cohort.people[counted], return_inverse=True)[1]
    count, noise = people.max() + 1, seeding.generator(cohort.secret, "decoys")
    # One order for all columns, so that columns which determine each other are hidden together.
    order = noise.random((count, table.chains)).argsort(axis=0) + noise.random(table.chains)
    for column, places, shares in table.incomplete:
        missing, rows = column.missing, table.schema.rows
        if not cohort.secure:
            missing, rows = int(gaps[counted, places.start].sum()), int(counted.sum())
        # A level is often drawn as it was, so more must be hidden for a floor's worth to change.
        wanted = floor / (1 - np.square(shares).sum()) * counted.sum() / count
        # Two imputations then differ in twice as many people as are wanted.
        share = min((wanted - missing / 2) / max(1, rows - missing), MOST_HIDDEN) if missing else 0
        drawn[counted, :, places] |= (order < count * share)[people, :, None]
    return drawn
