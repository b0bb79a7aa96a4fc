"""Values by key, added over sites that do not know each other's keys.

An invertible Bloom table (Goodrich and Mitzenmacher 2011). An entry is added to one cell in each
row, as a weight, the key times that weight, and its value. In the sum of all sites' tables, a cell
with only one key shows that key and its total, and taking it out of its other cells frees more.

A weight is random, so a cell does not show how many sites hold its key. Each row is longer than
the last, so a few keys can be read from the first rows alone.
"""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from fedspan.core.types import Array
from fedspan.protocol.secure import ring

_FIRST_ROW, _GROWTH = 16, 1.6
#: Dividing by an even weight loses a product's highest bits, so those are left unused.
_CHECKSUM_BITS, _SPARE_BITS = 32, 32


@dataclass(frozen=True)
class Table:
    """The form of a table, which needs about 1.7 cells for each key.

    As an array it has these `digits`, and for each cell a column of the weight, one for each piece
    of the key and its checksum, and one of the value.
    """

    key_bits: int
    digits: int

    @property
    def fields(self) -> int:
        return 2 + -(-(self.key_bits + _CHECKSUM_BITS) // self._piece_bits)

    def ends(self, columns: int) -> list[int]:
        """The columns at which the rows of such an array end."""
        return [end * self.fields for end in _row_ends(columns // self.fields)]

    def encode(
        self, entries: Mapping[int, int], cells: int, noise: Callable[[tuple[int, int]], Array]
    ) -> Array:
        """A site's table. `noise` gives secret random digits in a shape."""
        table, ends = np.zeros((self.digits, cells, self.fields), np.int64), _row_ends(cells)
        weights = ring.to_integers(noise((self.digits, len(entries))))
        for (key, value), weight in zip(sorted(entries.items()), weights, strict=True):
            cell = [weight, *(weight * piece for piece in self._pieces(key)), value]
            table[:, _places(key, ends)] += ring.from_integers(cell, self.digits)[:, None]
        return ring.carry(table.reshape(self.digits, -1))

    def decode(self, total: Array) -> tuple[dict[int, int] | None, int]:
        """Each key's total, or None if the table is too full, and the columns that were read."""
        start = 0
        for end in self.ends(total.shape[1]):
            # Rows are too few to try while the last of them has no empty cell.
            is_full = total[:, start : end : self.fields].any(axis=0).all() and end < total.shape[1]
            if not is_full and (entries := self._peel(total[:, :end])) is not None:
                return entries, end
            start = end
        return None, total.shape[1]

    def _peel(self, total: Array) -> dict[int, int] | None:
        cells = np.array(ring.to_integers(total), object).reshape(-1, self.fields)
        ends, modulus, entries = _row_ends(len(cells)), 1 << 32 * self.digits, {}
        unread = set(range(len(cells)))
        while unread:
            for place in sorted(unread, reverse=True):
                unread.discard(place)
                cell = cells[place] % modulus
                if (key := self._only_key(*cell[:-1])) is not None and key not in entries:
                    entries[key] = cell[-1]
                    cells[places := _places(key, ends)] -= cell
                    unread.update(places)
        return None if (cells % modulus).any() else entries

    @property
    def _piece_bits(self) -> int:
        return 32 * self.digits - _SPARE_BITS

    def _pieces(self, key: int) -> list[int]:
        checked, bits = key | _checksum(key) << self.key_bits, self._piece_bits
        return [checked >> number * bits & (1 << bits) - 1 for number in range(self.fields - 2)]

    def _only_key(self, weight: int, *products: int) -> int | None:
        if not weight or (twos := (weight & -weight).bit_length() - 1) > _SPARE_BITS:
            return None
        bits = 32 * self.digits - twos
        inverse = _inverse(weight >> twos, bits)
        pieces = [(product >> twos) * inverse % (1 << bits) for product in products]
        if any(piece >> self._piece_bits for piece in pieces):
            return None
        checked = sum(piece << number * self._piece_bits for number, piece in enumerate(pieces))
        checksum, key = divmod(checked, 1 << self.key_bits)
        return key if checksum == _checksum(key) else None


def _row_ends(cells: int) -> list[int]:
    ends, length = [0], _FIRST_ROW
    while ends[-1] < cells:
        ends.append(min(ends[-1] + length, cells))
        length = int(length * _GROWTH)
    return ends[1:]


def _places(key: int, ends: list[int]) -> list[int]:
    draws = np.frombuffer(hashlib.shake_128(b"%d" % key).digest(8 * len(ends)), "<u8").tolist()
    rows = zip(draws, [0, *ends], ends, strict=False)
    return [start + draw % (end - start) for draw, start, end in rows]


def _checksum(key: int) -> int:
    return int.from_bytes(hashlib.blake2b(b"%d" % key, digest_size=_CHECKSUM_BITS // 8).digest())


def _inverse(odd: int, bits: int) -> int:
    """The inverse modulo 2ᵇⁱᵗˢ by Newton's method, which is several times faster than `pow`."""
    inverse, known = pow(odd & 0xFF, -1, 256), 8
    while known < bits:
        known *= 2
        inverse = inverse * (2 - odd * inverse) & (1 << known) - 1
    return inverse
