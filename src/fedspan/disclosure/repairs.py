"""Harmless changes to the prepared rows, which save an analysis from being refused."""

from typing import NamedTuple

import numpy as np

from fedspan.core.errors import listed
from fedspan.core.rows import Design, HeldOut, PreparedRows, Training
from fedspan.core.types import Array
from fedspan.disclosure import singling
from fedspan.disclosure.prepared import summed_columns


class Repair(NamedTuple):
    """New values for a prepared array, and a note that tells the site's operator why."""

    values: Array
    note: str


def repair(rows: PreparedRows, key: str, weighted: Array, floor: int) -> Repair | None:
    """The repair that the array under this key needs, if any."""
    match array := rows[key]:
        case Design() if array.optional:
            return _hold_constant(array, weighted, floor)
        case Training(values):
            before = values == 0
            columns = [design.values for design in summed_columns(rows).values()]
            matrix = np.column_stack([np.empty((len(values), 0)), *columns])
            after = singling.safe_holdout(matrix, before, floor)
            return _smaller_holdout(before, after, (~after).astype(values.dtype), floor)
        case HeldOut(values):
            before = values != 0
            is_large = min(before.sum(), (~before).sum()) >= floor
            after = before if is_large else np.zeros_like(before)
            return _smaller_holdout(before, after, after.astype(values.dtype), floor)
    return None


def _hold_constant(design: Design, weighted: Array, floor: int) -> Repair | None:
    """Give each optional column that would single out a few rows its commonest value throughout."""
    used = design.values[weighted]
    columns = singling.columns_to_leave_out(used, design.optional, floor)
    if not columns:
        return None
    usual_rows = singling.odd_design_cells(used[:, columns]).argmin(axis=0)
    values = design.values.copy()
    values[:, columns] = used[usual_rows, columns]
    note = (
        f"{listed([design.names[column] for column in columns])} would single out fewer than "
        f"{floor} rows, and {'is' if len(columns) == 1 else 'are'} held constant at this site"
    )
    return Repair(values, note)


def _smaller_holdout(before: Array, after: Array, values: Array, floor: int) -> Repair | None:
    moved = int(before.sum() - after.sum())
    if not moved:
        return None
    note = (
        f"{moved:,} of {before.sum():,} held-out rows are used for training instead, since "
        f"holding them out would single out fewer than {floor} rows"
    )
    return Repair(values, note)
