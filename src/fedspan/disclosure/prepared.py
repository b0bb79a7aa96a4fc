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
from fedspan.disclosure.floors import Count, design_counts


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


def prepared_counts(rows: PreparedRows, weighted: Array, among: str) -> Iterator[Count]:
    """Count the rows behind each column and class, among the rows with weight.

    A formula can compute a rare column, outcome or offset from columns that are not rare.
    """
    for key, design in summed_columns(rows).items():
        array, within = rows[key], f"{among}/{key}"
        if isinstance(array, Levels):
            classes, sizes = np.unique(array.values[weighted], return_counts=True)
            for number, size in zip(classes.tolist(), sizes.tolist(), strict=True):
                yield Count(
                    "level", size, array.name, f"class {number}", within, as_read=array.as_read
                )
        else:
            counts = design_counts(_joined([design], weighted), design.names, within)
            as_read = set(design.as_read)
            yield from (replace(count, as_read=j in as_read) for j, count in enumerate(counts))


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
