"""Nested numbers as the entries of a `Table`.

A number's path is cut into pieces. A key holds the path's digest, and a piece with its number. The
number stands with the first piece.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from fedspan.core.types import Json
from fedspan.protocol.secure import ring
from fedspan.protocol.secure.table import Table

_DIGEST_BYTES, _NUMBER_BYTES, _PIECE_BYTES = 8, 4, 48
_KEY_BYTES = _DIGEST_BYTES + _NUMBER_BYTES + _PIECE_BYTES


@dataclass(frozen=True)
class TallyForm:
    """Tallies whose numbers are sent in this window."""

    window: ring.Window

    @property
    def table(self) -> Table:
        return Table(8 * _KEY_BYTES, self.window[1] - self.window[0])

    def entries(self, tally: Mapping[str, Json], secret: bytes = b"") -> dict[int, int] | None:
        """A site's entries, or None if a number is too large. `secret` is as for `ring.encode`."""
        leaves, entries = list(_leaves(tally, [])), {}
        values = np.array([value or 0 for _, value in leaves], float)
        if not ring.fits(values, self.window):
            return None
        units = ring.to_integers(ring.carry(ring.encode(values, self.window, secret)))
        for (path, _), value in zip(leaves, units, strict=True):
            text = json.dumps(path).encode()
            digest = hashlib.blake2b(text, digest_size=_DIGEST_BYTES).digest()
            for number, start in enumerate(range(0, len(text), _PIECE_BYTES)):
                piece = text[start : start + _PIECE_BYTES].ljust(_PIECE_BYTES)
                key = int.from_bytes(digest + number.to_bytes(_NUMBER_BYTES) + piece)
                entries[key] = 0 if number else value
        return entries

    def tally(self, entries: Mapping[int, int]) -> dict[str, Json] | None:
        """The tally of summed entries, with sorted keys; None if a total is too small to read."""
        texts: dict[bytes, bytes] = {}
        units: dict[bytes, int] = {}
        for key, value in sorted(entries.items()):
            content = key.to_bytes(_KEY_BYTES)
            digest = content[:_DIGEST_BYTES]
            texts[digest] = texts.get(digest, b"") + content[-_PIECE_BYTES:]
            units.setdefault(digest, value)
        values = ring.decode(ring.from_integers([*units.values()], self.table.digits), self.window)
        if not ring.resolves(values, self.window):
            return None
        tally: dict[str, Json] = {}
        for text, number in sorted(zip(texts.values(), values.tolist(), strict=True)):
            *branches, leaf = json.loads(text)
            node = tally
            for branch in branches:
                node = node.setdefault(branch, {})
            if leaf is not None:
                node[leaf] = int(number) if number.is_integer() and abs(number) < 2**53 else number
        return tally


def _leaves(tally: Mapping[str, Json], path: list[str]) -> Iterator[tuple[list[Json], Json]]:
    """An empty branch is kept, as a path that ends in None."""
    if path and not tally:
        yield [*path, None], None
    for key, value in tally.items():
        is_branch = isinstance(value, Mapping)
        yield from _leaves(value, [*path, key]) if is_branch else [([*path, key], value)]
