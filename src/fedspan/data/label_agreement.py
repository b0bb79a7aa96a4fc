"""How sites whose files store codes agree on what the codes mean, and on the levels' order.

The `tally_` and `count_` functions run at the sites. The others take the totals. Each site
adds the same terms whether it is read alone or among others, so a study equals the direct fit.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError, warn
from fedspan.core.types import Array, Json
from fedspan.data import cells
from fedspan.data.cells import Coded, ValueLabels
from fedspan.data.levels import find_levels, is_yes_no, merge_levels
from fedspan.data.schema import Column

_REMEDY = "give all files the same codes and labels, or declare the column in a codebook"


def labelled_rows(column: pd.Series) -> tuple[Array, Array]:
    """Two masks: the cells with a value label, and those whose file labels only some values."""
    schemes = [
        c.scheme if isinstance(c, cells.Coded) else None for c in (*cells.named_cells(column), None)
    ]
    masks = np.array([(bool(scheme), bool(scheme and scheme.unlabelled)) for scheme in schemes])
    labelled, in_part = masks[np.minimum(column.cat.codes.to_numpy(int), len(masks) - 1)].T
    return labelled, in_part


def tally_labels(cohort: Cohort, column: pd.Series) -> Json:
    """`{code: {label: sites}}`, of the value labels in the sites' files.

    Under floors it has only those that rows hold, since a file may keep the labels of other people.
    """
    tally: dict[str, Counter[str]] = {}
    for _, held in _coded_cells(cohort, column):
        pairs = {pair for scheme in _schemes(held) for pair in scheme.by_code.items()}
        if cohort.floors.level_count > 1:
            pairs &= {(cell.code, cell.label) for cell in held}
        for code, label in pairs:
            tally.setdefault(cells.label(code), Counter())[label] += 1
    return {code: dict(sorted(labels.items())) for code, labels in sorted(tally.items())}


def count_unlabelled(cohort: Cohort, column: pd.Series, codes: Collection[float]) -> int:
    """The sites whose rows hold a number that is not among the codes, or whose files do.

    Rows that are left out count too, so that a subgroup's column is read as the whole's is.
    """
    values, known = cells.numbers(column)[0], frozenset(codes)
    sites = set(cohort.site_numbers[~np.isnan(values) & ~np.isin(values, list(codes))].tolist())
    for site, held in _coded_cells(cohort, column):
        if any(not scheme.unlabelled <= known for scheme in _schemes(held)):
            sites.add(site)
    return len(sites)


def tally_order(cohort: Cohort, column: pd.Series) -> Json:
    """`{level: {code: {the level before it, or "": sites}}}`, of the levels that rows hold."""
    tally: Json = {}
    for _, held in _coded_cells(cohort, column):
        for cell, before in zip(held, ["", *map(str, held)], strict=False):
            counts = tally.setdefault(cell.label, {}).setdefault(cells.label(cell.code), {})
            counts[before] = counts.get(before, 0) + 1
    return tally


def tally_groups(cohort: Cohort, column: pd.Series) -> Json:
    """What `agreed_groups` needs besides the rows of each level. Nothing for a plain column."""
    if not cells.is_coded(column):
        return {}
    return {"levels": tally_order(cohort, column), "labelled": int(labelled_rows(column)[0].sum())}


def agreed_groups(name: str, rows: Mapping[str, int], tally: Json) -> Column:
    """A column outside the schema that only groups the rows, as of survival curves.

    `rows` counts its levels, and `tally` is the total of `tally_groups`.
    """
    order, numbered = tally.get("levels", {}), tally.get("labelled", 0) > 0
    labels: dict[str, str] = {}
    if numbered and any(cells.is_number(level) and level not in order for level in rows):
        held = [(code, label) for label in order for code in order[label]]
        labels = common_labels(name, {c: [x for own, x in held if own == c] for c, _ in held})
        check_bare_codes(name, labels, as_numbers=False)
    levels = merge_levels(name, by_label(rows, labels), as_written=False)
    column = Column(name, "category", levels=tuple(levels), counts=tuple(levels.values()))
    return in_order_of_codes(column, order, labels, numbered) if order else column


def by_label(rows: Mapping[str, int], labels: Mapping[str, str]) -> Counter[str]:
    """The rows of each level, with those of a bare code counted under the code's label."""
    joined: Counter[str] = Counter()
    for level, count in rows.items():
        joined[labels.get(level, level)] += count
    return joined


def common_labels(name: str, table: Mapping[str, Collection[str]]) -> dict[str, str]:
    """Each code's label, from the total of `tally_labels`. The sites' files must agree on them."""
    codes: dict[object, str] = {}
    labels = {code: min(table[code]) for code in sorted(table, key=float)}
    for code, label in labels.items():
        if others := sorted(other for other in table[code] if _sense(other) != _sense(label)):
            raise DataError(
                f"the codes of column {name!r} are needed, but {code} is labelled {label!r} in one "
                f"file and {others[0]!r} in another: {_REMEDY}"
            )
        if (other := codes.setdefault(label, code)) != code:
            raise DataError(
                f"the codes of column {name!r} are needed, but {label!r} is {other} in one file "
                f"and {code} in another: {_REMEDY}"
            )
    return labels


def check_bare_codes(name: str, labels: Mapping[str, str], as_numbers: bool) -> None:
    """Refuse a code without its label where it could be taken two ways, as 1 if 1 labels no."""
    # Among measurements, yes and no can only be mistaken for the codes 0 and 1.
    are_numbers = all(map(cells.is_number, labels.values()))
    doubtful = not as_numbers or are_numbers or labels.keys() <= {"0", "1"}
    if doubtful and (code := misleading_code(labels)) is not None:
        raise DataError(
            f"column {name!r} has the label {labels[code]!r} for {code}, and also numbers with no "
            f"label, which could be read in two ways: {_REMEDY}"
        )


def in_order_of_codes(
    column: Column, order: Json, labels: Mapping[str, str], numbered: bool
) -> Column:
    """The column with its levels in the order that the sites' files give them, if those agree.

    Args:
        order: The total of `tally_order`.
        labels: By code, the labels that sites with bare codes take from the others.
        numbered: Whether the codes are the numbers of value labels, and not a factor's places.
    """
    spellings = [*order, *labels.values()]
    found = zip(spellings, find_levels(column.levels, spellings), strict=True)
    level_of = {spelling: column.levels[place] for spelling, place in found if place >= 0}
    codes: dict[str, set[str]] = {level: set() for level in column.levels}
    earlier: dict[str, set[str]] = {level: set() for level in column.levels}
    for spelling in order.keys() & level_of.keys():
        level = level_of[spelling]
        for code, before in order[spelling].items():
            codes[level].add(code)
            earlier[level] |= {level_of.get(other, level) for other in before} - {level}
    for code, label in labels.items():
        if label in level_of:
            codes[level_of[label]].add(code)
    for level in column.levels:
        if numbered and not codes[level] and cells.is_number(level):
            codes[level].add(level)

    # Codes settle the order of levels that no site holds together. Those with none come last.
    left = sorted(column.levels, key=lambda level: max(map(float, codes[level]), default=np.inf))
    placed: dict[str, None] = {}
    while first := next((level for level in left if earlier[level] <= placed.keys()), None):
        placed[first] = None
        left.remove(first)
    if left:
        if not is_yes_no(column.levels):
            warn(
                f"the files put the levels of column {column.name!r} in different orders, so they "
                "are matched by their labels, and sorted"
            )
        return column
    by_code = {min(codes[level]): level for level in placed if len(codes[level]) == 1}
    usable = numbered and len(by_code) == len(placed) and misleading_code(by_code) is None
    return replace(
        column.in_order(list(placed)),
        ordered=all(codes.values()),
        codes=tuple(by_code) if usable else (),
    )


def _coded_cells(cohort: Cohort, column: pd.Series) -> Iterator[tuple[int, list[Coded]]]:
    """Each site's number, and the distinct `Coded` cells of its rows, sorted by code."""
    if not cells.is_coded(column):
        return
    values = cells.named_cells(column)
    for site, positions in enumerate(cohort.split(column.cat.codes.to_numpy())):
        named = positions[(positions >= 0) & (positions < len(values))]
        held = (values[position] for position in np.unique(named))
        coded = [cell for cell in held if isinstance(cell, Coded)]
        yield site, sorted(coded, key=lambda cell: (cell.code, cell.label))


def _schemes(held: list[Coded]) -> set[ValueLabels]:
    return {cell.scheme for cell in held if cell.scheme}


def _sense(label: str) -> object:
    """A key that is equal for labels of the same meaning, such as "Yes" and "y"."""
    answer = cells.truth(label)
    return cells.fold(label) if answer is None else answer


def misleading_code(labels: Mapping[str, str]) -> str | None:
    """A code whose label reads as another number, as yes reads as 1."""
    yes_no = is_yes_no(list(labels.values()))
    for code, label in labels.items():
        if (yes_no or cells.is_number(label)) and cells.meaning(label)[0] != float(code):
            return code
    return None
