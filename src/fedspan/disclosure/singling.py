"""Finding the few rows that sums over a matrix's columns would single out.

A site sends sums Σᵢ xᵢⱼ zᵢ for each column j. If a column, or a combination of columns, is the same
in all but a few rows, then a difference of those sums is the sum of z over these rows alone.
"""

from collections.abc import Callable, Sequence

import numpy as np

from fedspan.core.types import Array

#: Counts stop here, far above any floor in use, so that a long column need not be sorted.
MANY = 1_000
#: The search for combinations needs this many rows for each column. With fewer, nearly any row can
#: be singled out, and the gate refuses the whole model instead.
ROWS_A_COLUMN = 3
#: With fewer rows a column than these, some combination singles out one of them, or a few, by
#: chance. That says little about the rows of all sites together.
ROWS_FOR_ONE, ROWS_FOR_A_FEW = 6, 10
#: The most multiplications, rows × columns², that the search may take.
MAX_SEARCH = 2e10
_ROUNDING = 1e-9


def odd_cells(matrix: Array, tolerance: float = 0.0) -> Array:
    """Which cells differ from their column's commonest value. NaN is a value like any other.

    Exact for a column with fewer than `MANY` such cells.
    """
    values = np.where(np.isnan(matrix), np.finfo(float).max, matrix)
    head = np.sort(values[: 2 * MANY + 1], axis=0)
    positions = np.arange(len(head))[:, None]
    with np.errstate(all="ignore"):
        is_new = np.diff(head, axis=0, prepend=-np.inf) > tolerance
        run_lengths = positions - np.maximum.accumulate(is_new * positions, axis=0)
        commonest = head[run_lengths.argmax(axis=0), np.arange(head.shape[1])]
        return np.asarray(np.abs(values - commonest) > tolerance)


def odd_design_cells(design: Array) -> Array:
    """Which cells differ from their column's commonest value by more than rounding."""
    return odd_cells(design, _ROUNDING / 10 * float(np.abs(design).max(initial=0)))


def is_searchable(rows: int, width: int) -> bool:
    """Whether `singled_out` is sure to search a matrix of this shape, whatever its rank."""
    return rows >= ROWS_A_COLUMN * (width + 1) and rows * width**2 <= MAX_SEARCH


def singled_out(design: Array, floor: int) -> Array | None:
    """Find fewer than `floor` rows outside which a combination of columns is constant, or None.

    A combination is a vector v with Hv = v, for the hat matrix H. If v is zero outside k rows,
    one of them has a leverage of at least 1/k, and the others stand out in its row of H.
    """
    rows, width = design.shape
    if floor < 2 or rows < 2 * floor or rows * width**2 > MAX_SEARCH:
        return None
    basis = _basis(design)
    if rows < ROWS_A_COLUMN * basis.shape[1]:
        return None
    leverages = np.vecdot(basis, basis)
    for row in np.flatnonzero(leverages * (floor - 1) >= 1 - _ROUNDING):
        likeness = np.abs(basis @ basis[row]) / np.sqrt(leverages)
        nearest = np.argpartition(-likeness, floor - 2)[: floor - 1]
        values, vectors = np.linalg.eigh(basis[nearest] @ basis[nearest].T)
        if values[-1] > 1 - _ROUNDING:
            return np.asarray(np.sort(nearest[np.abs(vectors[:, -1]) > 1e-4]))
    return None


def hides_every_row(design: Array, floor: int) -> bool:
    """Whether every combination of the columns, but the constant, varies in `floor` rows."""
    # What holds for some of the rows holds for all, and costs less to find out.
    head = design[: max(2 * MANY, 20 * design.shape[1])]
    return any(
        _basis(rows).shape[1] > design.shape[1] and singled_out(rows, floor) is None
        for rows in ([head, design] if len(head) < len(design) else [design])
        if len(rows) >= 2 * floor
    )


def singled_out_besides(
    design: Array, is_known: Callable[[Array], bool], floor: int
) -> tuple[Array, Array] | None:
    """As `singled_out`, but not rows that are known already; and the columns that do it."""
    kept = np.flatnonzero(odd_design_cells(design).sum(axis=0) >= floor)
    while (rows := singled_out(design[:, kept], floor)) is not None:
        involved = kept[combination(design[:, kept], rows) > 0]
        if not is_known(rows):
            return rows, involved
        if not len(involved):
            break
        kept = kept[kept != involved[-1]]
    return None


def relations(design: Array, floor: int) -> Array:
    """A basis of the relations that hold in all rows but any few that are singled out.

    Each is a line of the result: a constant, and then a coefficient for each column.
    """
    from scipy.linalg import null_space, qr

    while len(design) >= ROWS_FOR_A_FEW * design.shape[1]:
        if (few := singled_out(design, floor)) is None:
            break
        design = np.delete(design, few, axis=0)
    rows, width = design.shape
    if rows * width**2 > MAX_SEARCH:
        return np.empty((0, width + 1))
    null = null_space(np.linalg.qr(_standardised(design), mode="r"), 1e-8).T
    if not len(null) or rows < width - len(null) + 2 * floor:
        return np.empty((0, width + 1))
    null = np.linalg.solve(null[:, qr(null, pivoting=True)[2][: len(null)]], null)
    null = np.where(np.abs(null) > 1e-7, null, 0) / design.std(axis=0).clip(1e-100)
    null /= null[np.arange(len(null)), (null != 0).argmax(axis=1), None]
    constants, sizes = -null @ design.mean(axis=0), np.abs(null) @ np.abs(design).mean(axis=0)
    return np.asarray(np.c_[np.where(np.abs(constants) > 1e-7 * sizes, constants, 0), null])


def alone(design: Array) -> Array:
    """The rows that some combination of the columns singles out, each by itself."""
    basis = _basis(design)
    return np.flatnonzero(np.vecdot(basis, basis) > 1 - _ROUNDING)


def combination(design: Array, rows: Array) -> Array:
    """Each column's weight in a combination that varies only on these rows."""
    scaled, basis = _standardised(design), _basis(design)
    vector = np.zeros(len(design))
    vector[rows] = np.linalg.eigh(basis[rows] @ basis[rows].T)[1][:, -1]
    weights = np.abs(np.linalg.lstsq(scaled, vector - vector.mean(), rcond=1e-9)[0])
    return np.asarray(np.where(weights > 1e-5 * weights.max(), weights, 0))


def columns_to_leave_out(design: Array, optional: Sequence[int], floor: int) -> list[int]:
    """Choose optional columns to drop, until those that remain help to single out no rows."""
    odd = odd_design_cells(design).sum(axis=0)
    left_out = [column for column in optional if 0 < odd[column] < floor]
    # A column that is itself under the floor is the gate's to refuse, and must not hide others.
    kept = np.flatnonzero(odd >= floor)
    while (rows := singled_out(design[:, kept], floor)) is not None:
        involved = kept[combination(design[:, kept], rows) > 0]
        if not len(involved):
            break
        last = max(involved, key=lambda column: (column in optional, column))
        if last in optional:
            left_out.append(int(last))
        kept = kept[kept != last]
    return sorted(left_out)


def safe_holdout(design: Array, held_out: Array, floor: int) -> Array:
    """Move held-out rows back to training, until sums over neither part single out a few rows.

    Sums over the training rows, taken from sums over all rows, give the held-out rows' sums. So
    both parts must pass. Returns which rows stay held out, which may be none.
    """
    held_out = held_out.copy()
    while held_out.sum() >= floor and (~held_out).sum() >= floor:
        held, training = np.flatnonzero(held_out), np.flatnonzero(~held_out)
        odd = odd_design_cells(design[held])
        # A held-out row with a value that is rare among the held-out rows goes back.
        moved = np.asarray(odd[:, _is_few(odd.sum(axis=0), floor)].any(axis=1))
        # A value that is rare among the training rows gets its held-out rows back.
        rare = _is_few(odd_design_cells(design[training]).sum(axis=0), floor)
        moved |= odd_design_cells(design[:, rare])[held].any(axis=1)
        if not moved.any() and (rows := singled_out(design[held], floor)) is not None:
            moved[rows] = True
        if not moved.any() and (rows := singled_out(design[training], floor)) is not None:
            involved = combination(design[training], rows) > 0
            moved = _departures(design[:, involved], np.delete(training, rows))[held]
        if not moved.any():
            return held_out
        held_out[held[moved]] = False
    return np.zeros_like(held_out)


def _departures(design: Array, usual: Array) -> Array:
    """Which rows break a linear relation that holds among the usual rows."""
    full = np.c_[np.ones(len(design)), _standardised(design)]
    _, spreads, directions = np.linalg.svd(full[usual], full_matrices=False)
    return np.asarray((np.abs(full @ directions[spreads < 1e-7 * spreads[0]].T) > 1e-6).any(axis=1))


def _is_few(counts: Array, floor: int) -> Array:
    return np.asarray((counts > 0) & (counts < floor))


def _standardised(design: Array) -> Array:
    """The columns centred and of length 1, or zero where they are constant but for rounding."""
    centred = design - design.mean(axis=0)
    lengths = np.linalg.norm(centred, axis=0)
    return np.asarray(centred / np.where(odd_design_cells(design).any(axis=0), lengths, np.inf))


def _basis(design: Array) -> Array:
    """An orthonormal basis of the columns and the intercept."""
    vectors, spreads, _ = np.linalg.svd(_standardised(design), full_matrices=False)
    return np.asarray(np.c_[np.full(len(design), len(design) ** -0.5), vectors[:, spreads > 1e-8]])
