"""A maximum from sums, found a few bits at a time.

Floats are ranked by 64-bit keys. Given the maximum's leading bits, each site whose key starts with
them marks every value of the next bits up to its own, with a random number. The last mark in the
sum gives the maximum's next bits, and the marks before it show nothing of the other sites.
"""

from collections.abc import Sequence

import numpy as np

from fedspan.core.types import Array

KEY_BITS = 64
#: All values together get about this many marks an exchange.
_MARKS = 1 << 17
_SIGN = np.uint64(1 << 63)


def bits_an_exchange(count: int, known: int) -> int:
    return min(16, KEY_BITS - known, max(1, (_MARKS // count).bit_length() - 1))


def marks(values: Array, prefixes: Sequence[int], known: int) -> Array:
    """(values, 2^bits) booleans, given the first `known` bits of each maximum's key."""
    bits = bits_an_exchange(len(values), known)
    leading = _keys(values) >> np.uint64(KEY_BITS - known - bits)
    in_the_lead = leading >> np.uint64(bits) == np.array(prefixes or 0, np.uint64)
    own = leading & np.uint64((1 << bits) - 1)
    return np.asarray((np.arange(1 << bits) <= own[:, None]) & in_the_lead[:, None])


def extend(marked: Array, prefixes: Sequence[int], bits: int) -> list[int]:
    """The prefixes with their next bits, from which of the summed marks are not zero."""
    last = (1 << bits) - 1 - marked.reshape(-1, 1 << bits)[:, ::-1].argmax(axis=1)
    before = prefixes or [0] * len(last)
    return [(prefix << bits) | digit for prefix, digit in zip(before, last.tolist(), strict=True)]


def from_keys(keys: Sequence[int]) -> Array:
    bits = np.array(keys, np.uint64)
    return np.asarray(np.where(bits & _SIGN, bits ^ _SIGN, ~bits).view(np.float64))


def _keys(values: Array) -> Array:
    bits = values.view(np.uint64)
    return np.asarray(np.where(bits & _SIGN, ~bits, bits | _SIGN))
