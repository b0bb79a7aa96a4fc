"""Floats as whole numbers modulo a power of two, in which sums are exact.

Every float64 is a whole multiple of 2⁻¹⁰⁷⁴ below 2¹⁰²⁴, so it fits 66 digits of 32 bits with room
for its sign and for the carries of `MAX_SITES` terms. Elements are arrays of (digits, values), the
lowest digit first. A window (low, high) keeps only those digits.
"""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fedspan.core.types import Array

Window = tuple[int, int]

DIGITS = 66
WHOLE: Window = (0, DIGITS)
_HEADROOM = 14
MAX_SITES = 2 ** (_HEADROOM - 1)
_DIGIT = 2**32 - 1
#: Values worked on at once, so that their digits stay in the processor's cache.
_BLOCK = 1 << 13
#: A term that a window cuts off gets this many bits of noise, so that its total is not zero.
_CUT_BITS = 12
#: A float whose last this many bits are zero, as those of a half are, is taken to be exact.
_EXACT_BITS = 16


def blocks(count: int) -> Iterator[slice]:
    return (slice(start, start + _BLOCK) for start in range(0, count, _BLOCK))


def fits(values: Array, window: Window) -> bool:
    """Whether the window is high enough for these values, and for any sum of such values."""
    _, position = _split(np.abs(values).max(initial=0.0)[None])
    return bool(position[0] + 53 + _HEADROOM <= 32 * window[1])


def resolves(totals: Array, window: Window) -> bool:
    """Whether the window is low enough for all the digits that these totals' type holds."""
    if not window[0] or totals.dtype.kind != "f":
        return True
    least = np.ldexp(1.0, 32 * window[0] + _CUT_BITS + np.finfo(totals.dtype).nmant - 1074)
    return not ((totals != 0) & (np.abs(totals) < least)).any()


def encode(values: Array, window: Window, secret: bytes = b"") -> Array:
    """Values that fit the window, as signed digits that `carry` has yet to reduce.

    An exact total would end where its smallest term ends, and so show that term's size. Given a
    `secret`, each value that was rounded is therefore moved by noise of under half its last bit.
    """
    (low, high), count = window, len(values)
    mantissas, positions = _split(values)
    signs, zeros = np.where(values < 0, -1, 1), np.bitwise_count((mantissas & -mantissas) - 1)
    is_cut = (positions + zeros < 32 * low) & (mantissas != 0)
    is_rounded = (zeros < _EXACT_BITS) & (positions + zeros < 1074) & (positions > 0)
    moved = np.flatnonzero((is_cut | (is_rounded & bool(secret))) & (mantissas != 0))
    mantissas >>= np.clip(32 * low - positions, 0, 63)
    positions = np.maximum(positions - 32 * low, 0)
    shifts = positions & 31
    above = mantissas >> (32 - shifts)
    # A mantissa spans three digits. Those above the window are zero, and land in spare rows.
    digits = np.zeros((high - low + 2, count), np.int64)
    first = (positions >> 5) * count + np.arange(count)
    for step, part in enumerate(((mantissas << shifts) & _DIGIT, above & _DIGIT, above >> 32)):
        digits.reshape(-1)[first + step * count] = signs * part
    if len(moved):
        noise = _noise(values[moved], np.maximum(positions[moved], _CUT_BITS * (low > 0)), secret)
        digits[: len(noise), moved] += signs[moved] * noise
    return digits[:-2]


def _noise(values: Array, bits: Array, secret: bytes) -> Array:
    """Signed digits of noise with this many bits, centred on zero.

    It is the same for the same value, so equal totals stay equal and none can be averaged.
    """
    places = np.arange(-(-bits.max() // 32))[:, None]
    inputs = np.empty((len(values), -(-len(places) // 4), 2), "<f8")
    inputs[..., 0], inputs[..., 1] = np.abs(values)[:, None], np.arange(inputs.shape[1])
    # AES serves as a keyed random function of each block, and encrypts no message.
    function = Cipher(algorithms.AES(hashlib.sha256(secret).digest()), modes.ECB()).encryptor()
    draws = np.frombuffer(function.update(inputs.tobytes()), "<u4").reshape(len(values), -1)
    limits = 1 << np.clip(bits - 32 * places, 0, 32)
    halves = (limits >> 1) * (bits <= 32 * (places + 1))
    return np.asarray((draws.T[: len(places)] & (limits - 1)) - halves)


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
