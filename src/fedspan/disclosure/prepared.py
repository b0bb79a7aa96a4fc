"""What the sums over a model's prepared arrays would rest on. Each array is judged by its type."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fedspan.core.errors import Refusal, listed
from fedspan.core.rows import (
    AsRead,
    Design,
    Grouping,
    HeldOut,
    Imputed,
    Items,
    Levels,
    Prepared,
    PreparedRows,
    Training,
    Variable,
    Weight,
)
from fedspan.core.types import Array
from fedspan.disclosure import singling
from fedspan.disclosure.cells import Cell, Cells


def is_classified(array: Prepared) -> bool:
    """Whether the gate knows how this array enters sums, and it has the shape of its type."""
    match array:
        case Design():
            return array.values.shape[1:] == (len(array.names),)
        case Levels() | Items() | Weight() | Training() | HeldOut():
            return array.values.ndim == 1
        case Variable() | Imputed() | AsRead() | Grouping():
            return True
    return False


def summed_columns(rows: PreparedRows) -> dict[str, Design]:
    """The arrays whose columns are multiplied with each other in sums, each as a matrix."""
    found = {key: array for key, array in rows.items() if isinstance(array, Design)}
    for key, array in rows.items():
        match array:
            case Variable(values, name) if values.ndim == 1:
                found[key] = Design(values[:, None], [name], as_read=[0] if array.as_read else [])
            case Variable(values, name):
                matrix = values.reshape(len(values), -1)
                found[key] = Design(matrix, [f"{name} {j + 1}" for j in range(matrix.shape[1])])
            case Levels(values, name):
                indicators = values[:, None] == np.unique(values)
                found[key] = Design(indicators, [name] * indicators.shape[1])
    return found


def prepared_cells(
    rows: PreparedRows, used: Array, cells: Cells, as_read_too: bool
) -> Iterator[Cell]:
    """Count the people behind each column and class, among the rows that are `used`.

    A formula can compute a rare column, outcome or offset from columns that are not rare.
    """
    for key, design in summed_columns(rows).items():
        array, own = rows[key], cells.within(key)
        if isinstance(array, Levels):
            classes = array.values[used]
            for number in np.unique(classes).tolist() if as_read_too or not array.as_read else ():
                yield own.cell("level", used[classes == number], array.name, f"class {number:g}")
            continue
        matrix, skipped = _joined([design], used), () if as_read_too else set(design.as_read)
        is_odd = singling.odd_design_cells(matrix)
        for j, name in enumerate(design.names):
            if j not in skipped:
                yield from own.within(str(j)).of_numbers(matrix[:, j], used, name, is_odd[:, j])


def saturation(rows: PreparedRows, used: Array, cells: Cells) -> Cell:
    """The people beside those that a model of an outcome needs for its coefficients.

    Those are the columns of its first design. Any other serves an imputation or a random effect.
    """
    width = next((len(array.names) for array in rows.values() if isinstance(array, Design)), 0)
    has_outcome = any(isinstance(array, Variable | Levels) for array in rows.values())
    needed = singling.ROWS_A_COLUMN * width if has_outcome else 0
    return replace(cells, floor=needed).cell("coefficients", used)


def combination_refusal(rows: PreparedRows, weighted: Array, floor: int) -> Refusal | None:
    """The refusal to give if columns, of one array or several, together single out a few rows."""
    designs = list(summed_columns(rows).values())
    searches = [designs] if designs else []
    if not singling.is_searchable(int(weighted.sum()), sum(len(d.names) for d in designs)):
        # An array that is narrow enough is still searched on its own.
        searches += [[design] for design in designs]
    for together in searches:
        matrix = _joined(together, weighted)
        if (few := singling.singled_out(matrix, floor)) is not None:
            names = [name for design in together for name in design.names]
            involved = (names[j] for j in np.flatnonzero(singling.combination(matrix, few)))
            return Refusal(
                f"it refuses to answer because {listed(list(dict.fromkeys(involved)))} together "
                f"single out fewer than {floor:,} rows: leave out one of these columns, or those "
                "rows",
                f"they single out {len(few)}",
            )
    return None


def _joined(designs: Sequence[Design], weighted: Array) -> Array:
    return np.hstack([design.values[weighted] for design in designs], dtype=float)
