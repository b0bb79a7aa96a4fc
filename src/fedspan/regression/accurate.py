"""A matrix product that survives the cancellation in an ill-conditioned change of basis."""

import numpy as np

from fedspan.core.types import Array


def centred_product(rows: Array, centers: Array, basis: Array) -> Array:
    """(rows − centers) @ basis, about a million times more accurately than as written.

    Both factors are split into leading bits, whose product has no rounding error, and a small
    rest (Ozaki, Ogita, Oishi and Rump 2012).
    """
    centred = rows - centers
    undone = centred - rows
    lost = (rows - (centred - undone)) - (centers + undone)
    # Powers of two bring the columns to one size without rounding.
    sizes = np.frexp(np.abs(centred).max(axis=0, initial=0))[1]
    left, right = np.ldexp(centred, -sizes), np.ldexp(basis, sizes[:, None])
    bits = (52 - len(basis).bit_length()) // 2
    left_lead, right_lead = _leading_bits(left, bits, axis=1), _leading_bits(right, bits, axis=0)
    left_rest = left - left_lead + np.ldexp(lost, -sizes)
    return np.asarray(
        left_lead @ right_lead + (left_lead @ (right - right_lead) + left_rest @ right)
    )


def _leading_bits(matrix: Array, bits: int, axis: int) -> Array:
    shift = bits - np.frexp(np.abs(matrix).max(axis=axis, keepdims=True))[1]
    return np.asarray(np.ldexp(np.rint(np.ldexp(matrix, shift)), -shift))
