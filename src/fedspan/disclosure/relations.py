"""Linear relations between columns, such as total = systolic + diastolic.

If one holds for all but a few people, the totals give those people's values. A small site cannot
find that out, since among few rows nearly any can be singled out. So the sites that do see a
relation state it in the table of pooled counts, and every site counts its people who break it.
"""

import hashlib
from collections.abc import Iterator, Mapping
from itertools import count

import numpy as np

from fedspan.core.types import Array
from fedspan.disclosure import singling
from fedspan.disclosure.floors import Count, Pooled, figure

#: Columns by their names, which are the same at every site.
Columns = Mapping[tuple[str, ...], Array]
_CONSTANT = ("",)
#: A coefficient travels as the two halves of a number in single precision.
_HALVES, _PRECISION = np.dtype("<u2"), np.dtype("<f4")


def stated(name: tuple[str, ...], columns: Columns, floor: int) -> Iterator[Count]:
    """The entries that state the relations among these columns, which are those of a part.

    Only those are stated that hold for enough people to say nothing of any one of them.
    """
    common = [
        k for k, x in columns.items() if len(x) and singling.odd_cells(x[:, None]).sum() >= floor
    ]
    if len(common) < 3:
        return
    design = np.column_stack([columns[key] for key in common])
    # Two columns that agree are compared at every site anyway.
    found = (own for own in singling.relations(design, floor) if np.count_nonzero(own[1:]) > 2)
    for slot, coefficients in enumerate(found):
        rounded = np.array([f"{x:.6g}" for x in coefficients], _PRECISION)
        terms = {key: x for key, x in zip([_CONSTANT, *common], rounded, strict=True) if x}
        number = int.from_bytes(hashlib.sha256(repr(terms).encode()).digest()[:2]) or 1
        yield figure(number, "relation", *name, str(slot))
        for key, coefficient in terms.items():
            for place, half in enumerate(np.array([coefficient]).view(_HALVES).tolist()):
                yield figure(half, "coefficient", *name, str(number), *key, str(place))


def numbers(name: tuple[str, ...], pooled: Pooled) -> list[int]:
    """The numbers of the relations that any site has stated for a part."""
    found: set[int] = set()
    for slot in count():
        if not (own := pooled.sizes(figure(0, "relation", *name, str(slot)))):
            break
        found.update(own)
    return sorted(found)


def broken(
    name: tuple[str, ...], number: int, columns: Columns, pooled: Pooled
) -> tuple[Array, list[str]]:
    """A mask of the rows that break a stated relation, and the terms that it has among theirs."""
    parts = {}
    for key, values in {**columns, _CONSTANT: np.ones(1)}.items():
        halves = (figure(0, "coefficient", *name, str(number), *key, place) for place in "01")
        bits = np.array([max(pooled.sizes(half), default=0) for half in halves], _HALVES)
        if coefficient := float(bits.view(_PRECISION)[0]):
            parts[key] = coefficient * values
    is_broken = np.abs(sum(parts.values())) > 1e-5 * sum(map(np.abs, parts.values()))
    return is_broken, list(dict.fromkeys(key[0] for key in parts if key != _CONSTANT))
