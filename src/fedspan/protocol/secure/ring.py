"""Floats as whole numbers modulo a power of two, in which sums are exact.

Every float64 is a whole multiple of 2⁻¹⁰⁷⁴ below 2¹⁰²⁴, so it fits 66 digits of 32 bits with room
for its sign and for the carries of `MAX_SITES` terms. Elements are arrays of (digits, values), the
lowest digit first. A window (low, high) keeps only those digits.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from fedspan.core.types import Array

Window = tuple[int, int]

DIGITS = 66
WHOLE: Window = (0, DIGITS)
_HEADROOM = 14
MAX_SITES = 2 ** (_HEADROOM - 1)
_DIGIT = 2**32 - 1
#: Values worked on at once, so that their digits stay in the processor's cache.
_BLOCK = 1 << 13


def blocks(count: int) -> Iterator[slice]:
    return (slice(start, start + _BLOCK) for start in range(0, count, _BLOCK))


def needed(values: Array) -> Window:
    """The narrowest window that holds these values, and any sum of such values."""
    lowest, highest = 32 * DIGITS, 0
    for block in blocks(len(values)):
        mantissas, positions = _split(values[block][values[block] != 0])
        trailing_zeros = np.bitwise_count((mantissas & -mantissas) - 1)
        lowest = min(lowest, (positions + trailing_zeros).min(initial=lowest))
        highest = max(highest, positions.max(initial=-53) + 53)
    return int(lowest) // 32, -(-(int(highest) + _HEADROOM) // 32)


def encode(values: Array, window: Window) -> Array:
    """Values that fit the window, as signed digits that `carry` has yet to reduce."""
    (low, high), count = window, len(values)
    mantissas, positions = _split(values)
    shifts, signs = positions & 31, np.where(values < 0, -1, 1)
    above = mantissas >> (32 - shifts)
    # A mantissa spans three digits. Those outside the window are zero, and land in spare rows.
    digits = np.zeros((high - low + 5, count), np.int64)
    first = np.clip((positions >> 5) - low + 2, 0, high - low + 2) * count + np.arange(count)
    for step, part in enumerate(((mantissas << shifts) & _DIGIT, above & _DIGIT, above >> 32)):
        digits.reshape(-1)[first + step * count] = signs * part
    return digits[2:-3]


def carry(digits: Array) -> Array:
    """Reduce signed digits, in place, to the element that they stand for."""
    for place in range(len(digits) - 1):
        digits[place + 1] += digits[place] >> 32
    return digits.astype(np.uint32)


def add(elements: Sequence[Array]) -> Array:
    total = np.zeros(elements[0].shape, np.int64)
    for element in elements:
        total += element
    return carry(total)


def decode(elements: Array, window: Window) -> Array:
    """The nearest floats, ties to even: a total is rounded only here."""
    values = np.empty(elements.shape[1])
    for block in blocks(len(values)):
        signs = np.where(elements[-1, block] >> 31, -1, 1)
        digits = np.pad(carry(signs * elements[:, block]), ((2, 0), (0, 0))).astype(np.int64)
        used, columns = digits != 0, np.arange(len(signs))
        top = len(digits) - 1 - used[::-1].argmax(axis=0)
        first, second, third = (digits[top - step, columns] for step in range(3))
        bits = np.frexp(first)[1].astype(np.int64)
        # The leading 62 bits, the last of them set if any lower bit is, round as the whole does.
        lower = (second << 30) | (third >> 2)
        leading = (first << (62 - bits)) | (lower >> bits)
        lost = (lower & ((1 << bits) - 1) != 0) | (third & 3 != 0) | (used.argmax(axis=0) < top - 2)
        exponents = 32 * (top - 2 + window[0]) + bits - 62 - 1074
        with np.errstate(over="ignore"):
            magnitudes = np.ldexp((leading | (lost & (first > 0))).astype(float), exponents)
        values[block] = signs * magnitudes
    return values


def to_integer(value: float) -> int:
    """A number in units of 2⁻¹⁰⁷⁴."""
    numerator, denominator = value.as_integer_ratio()
    return (numerator << 1074) // denominator


def from_integer(units: int) -> float:
    """The inverse of `to_integer`. A whole number comes back as an `int`."""
    whole, fraction = divmod(units, 1 << 1074)
    return whole if not fraction and abs(whole) < 2**53 else units / (1 << 1074)


def from_integers(numbers: Sequence[int], digits: int) -> Array:
    content = b"".join((n % (1 << 32 * digits)).to_bytes(4 * digits, "little") for n in numbers)
    return np.frombuffer(content, "<u4").reshape(len(numbers), digits).T


def to_integers(elements: Array) -> list[int]:
    rows = np.ascontiguousarray(elements.T, "<u4")
    return [int.from_bytes(row.tobytes(), "little", signed=True) for row in rows]


def _split(values: Array) -> tuple[Array, Array]:
    """Mantissas m and positions p, with |value| = m · 2ᵖ⁻¹⁰⁷⁴."""
    bits = np.abs(values, dtype=np.float64).view(np.int64)
    positions = np.maximum(bits >> 52, 1) - 1
    return bits - (positions << 52), positions
