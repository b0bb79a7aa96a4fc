"""Counts by key, added over sites that do not know each other's keys.

An invertible Bloom table (Goodrich and Mitzenmacher 2011). Each entry is added to four cells, as
1, its key, the key's checksum and its value. In the sum of all sites' tables, a cell with only one
key shows that key and its total, and taking it out of its other cells frees further ones.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from fedspan.core.types import Array, Json
from fedspan.protocol.secure import ring

_HASHES = 4
#: In bits, each with 32 to spare for the sum.
_COUNT, _CHECKSUM = 32, 96
#: A tally's path is cut into pieces. A key holds the path's digest, and a piece with its number.
_DIGEST_BYTES, _NUMBER_BYTES, _PIECE_BYTES = 8, 4, 48


@dataclass(frozen=True)
class Table:
    """The form of a table of counts by key, which needs about 1.4 cells for each key."""

    cells: int
    key_bytes: int = _DIGEST_BYTES + _NUMBER_BYTES + _PIECE_BYTES
    value_digits: int = ring.DIGITS

    @property
    def digits(self) -> int:
        return self._value_start // 32 + self.value_digits

    def encode(self, entries: Mapping[int, int]) -> Array:
        cells = [0] * self.cells
        for key, value in entries.items():
            checksum, places = self._hashes(key)
            entry = 1 | (checksum << _COUNT) | (key << (_COUNT + _CHECKSUM))
            for place in places:
                cells[place] += entry + (value << self._value_start)
        return ring.from_integers(cells, self.digits)

    def decode(self, total: Array) -> dict[int, int] | None:
        """Each key's total, or None if the table is too full to read."""
        cells, entries = ring.to_integers(total), {}
        unread = list(range(self.cells))
        while unread:
            cell = cells[unread.pop()]
            if (key := self._only_key(cell)) is not None and key not in entries:
                entries[key] = cell >> self._value_start
                for place in self._hashes(key)[1]:
                    cells[place] -= cell
                    unread.append(place)
        return None if any(cells) else entries

    @property
    def _value_start(self) -> int:
        return _COUNT + _CHECKSUM + 8 * self.key_bytes + 32

    def _only_key(self, cell: int) -> int | None:
        keys, rest = divmod(cell % (1 << self._value_start), 1 << (_COUNT + _CHECKSUM))
        checksums, count = divmod(rest, 1 << _COUNT)
        if not count or keys % count or (key := keys // count) >> (8 * self.key_bytes):
            return None
        return key if self._hashes(key)[0] * count == checksums else None

    def _hashes(self, key: int) -> tuple[int, list[int]]:
        digest = hashlib.blake2b(b"%d:%d" % (self.cells, key), digest_size=40).digest()
        checksum, *draws = (int.from_bytes(digest[at : at + 8], "little") for at in range(0, 40, 8))
        part = self.cells // _HASHES
        return checksum, [number * part + draw % part for number, draw in enumerate(draws)]


def tally_entries(tally: Mapping[str, Json]) -> dict[int, int]:
    """Nested numbers as a table's entries. The number stands with the first piece of its path."""
    entries = {}
    for path, value in _leaves(tally, []):
        text = json.dumps(path).encode()
        digest = hashlib.blake2b(text, digest_size=_DIGEST_BYTES).digest()
        for number, start in enumerate(range(0, len(text), _PIECE_BYTES)):
            piece = text[start : start + _PIECE_BYTES].ljust(_PIECE_BYTES)
            key = int.from_bytes(digest + number.to_bytes(_NUMBER_BYTES) + piece)
            entries[key] = 0 if number else ring.to_integer(value or 0)
    return entries


def tally_from(entries: Mapping[int, int]) -> dict[str, Json]:
    """The inverse of `tally_entries`, with the keys in sorted order."""
    texts: dict[bytes, bytes] = {}
    values: dict[bytes, int] = {}
    for key, value in sorted(entries.items()):
        content = key.to_bytes(_DIGEST_BYTES + _NUMBER_BYTES + _PIECE_BYTES)
        digest = content[:_DIGEST_BYTES]
        texts[digest] = texts.get(digest, b"") + content[-_PIECE_BYTES:]
        values.setdefault(digest, value)
    tally: dict[str, Json] = {}
    for digest in sorted(texts, key=texts.__getitem__):
        *branches, leaf = json.loads(texts[digest])
        node = tally
        for branch in branches:
            node = node.setdefault(branch, {})
        if leaf is not None:
            node[leaf] = ring.from_integer(values[digest])
    return tally


def _leaves(tally: Mapping[str, Json], path: list[str]) -> Iterator[tuple[list[Json], Json]]:
    """An empty branch is kept, as a path that ends in None."""
    if path and not tally:
        yield [*path, None], None
    for key, value in tally.items():
        is_branch = isinstance(value, Mapping)
        yield from _leaves(value, [*path, key]) if is_branch else [([*path, key], value)]
