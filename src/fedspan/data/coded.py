"""Columns whose file stores a code for each level: value labels, and R's factors.

Whether such a column means its labels or its codes can depend on the other sites' files. So its
cells are `cells.Coded`, which keep both, until the sites have agreed: see `label_agreement`.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from fedspan.core.types import Array, Json
from fedspan.data import cells
from fedspan.data.cells import Coded, ValueLabels

Code = TypeVar("Code")


def distinct_labels(labels: Mapping[Code, str]) -> dict[Code, str]:
    """The labels, where each that several codes share is followed by its code, as "other (8)"."""
    uses = Counter(map(cells.label, labels.values()))
    return {
        code: f"{text.strip()} ({cells.label(code)})" if uses[cells.label(text)] > 1 else text
        for code, text in labels.items()
    }


def with_labels(column: pd.Series, labels: Mapping[Any, str]) -> pd.Series:
    """A column of numbers or of text, with the value labels that its file gives it."""
    is_text = not cells.is_number_type(column.dtype)
    # Among numbers, a code that is a letter labels one of Stata's missing values.
    own = {code: text for code, text in labels.items() if isinstance(code, str) == is_text}
    names = distinct_labels({code: cells.label(text) for code, text in own.items() if text.strip()})
    if not (names and column.isin(list(names)).any()):
        return column
    positions, found = pd.factorize(column)
    values = found.tolist()
    # Two codes stay two levels, even if only letter case tells their labels apart.
    declared = len(set(map(cells.fold, names.values()))) < len(names)
    if is_text:
        values = sorted({*values, *names})
        levels = [names.get(value, value) for value in values]
        return factor(pd.Index(values).get_indexer(column), levels, declared)
    unlabelled = [value for value in values if value not in names]
    if not unlabelled and all(map(cells.is_number, names.values())):
        # Stata's `encode` makes such labels of numbers that were held as text.
        return column.map({code: float(text) for code, text in names.items()})
    # Labels such as N/A stay plain text, so that they are gaps, except as names of sites.
    gaps = cells.gap_marks(list(names.values()))
    named = {float(code): text for code, text in names.items() if text not in gaps}
    if not named:
        return column.mask(column.isin(list(names)))
    scheme = ValueLabels(named, frozenset(unlabelled))
    meant = names | {code: Coded(text, code, scheme) for code, text in named.items()}
    return _column(positions, [*(meant.get(v, v) for v in values), *meant.values()], declared)


def factor(positions: Array, levels: Sequence[str], declared: bool = True) -> pd.Series:
    """A category whose levels have an order but no numbers. A position of -1 is a gap."""
    kept = cells.number_codes(levels)
    names = [level if level in kept else cells.label(level) for level in levels]
    gaps = cells.gap_marks(names)
    values = [name if name in gaps else Coded(name, place) for place, name in enumerate(names)]
    return _column(positions, values, declared)


def joined(columns: Sequence[pd.Series]) -> pd.Series:
    """Several files' columns, one below the other. Some may be coded, and others not."""
    if len(columns) == 1 or not any(map(cells.is_coded, columns)):
        return pd.concat(columns, ignore_index=True)
    positions, values = [], list[object]()
    for column in columns:
        own = column.astype("category").cat
        positions.append(np.where(own.codes < 0, -1, own.codes.to_numpy(np.intp) + len(values)))
        values += own.categories.tolist()
    declared = any(map(cells.is_declared, columns))
    return _column(np.concatenate(positions), values, declared).rename(columns[0].name)


def value_labels(column: pd.Series) -> dict[str, str]:
    """By code, the value labels of one file's column of numbers."""
    scheme = column.cat.categories[0].scheme if cells.is_coded(column) else None
    return {cells.label(code): text for code, text in scheme.by_code.items()} if scheme else {}


def is_fully_labelled(column: pd.Series) -> bool:
    """Whether each value of the column, and of its file, has a label."""
    return cells.is_coded(column) and all(
        not (cell.scheme and cell.scheme.unlabelled)
        if isinstance(cell, Coded)
        else isinstance(cell, str)
        for cell in column.cat.categories
    )


def as_written(column: pd.Series) -> pd.Series:
    """The column as fedspan writes it to a file: labels if every value has one, or else codes."""
    if not cells.is_coded(column):
        return column
    if is_fully_labelled(column):
        return column.astype(object).map(str, na_action="ignore")
    return pd.Series(cells.read(column)[0], column.index)


def to_json(column: pd.Series) -> Json:
    """A coded column in a form that `from_json` reads."""
    values = column.cat.categories.tolist()
    schemes = list(dict.fromkeys(c.scheme for c in values if isinstance(c, Coded) and c.scheme))

    def described(cell: Any) -> Json:
        if isinstance(cell, Coded):
            return [cell.label, cell.code, schemes.index(cell.scheme) if cell.scheme else None]
        return cell if isinstance(cell, float) else str(cell)

    return {
        "schemes": [[list(each.by_code.items()), list(each.unlabelled)] for each in schemes],
        "values": list(map(described, values)),
        "positions": column.cat.codes.tolist(),
        "declared": cells.is_declared(column),
    }


def from_json(stored: Json) -> pd.Series:
    schemes = {
        number: ValueLabels(dict(labels), frozenset(unlabelled))
        for number, (labels, unlabelled) in enumerate(stored["schemes"])
    }
    values = [
        Coded(cell[0], cell[1], schemes.get(cell[2])) if isinstance(cell, list) else cell
        for cell in stored["values"]
    ]
    return _column(np.array(stored["positions"], int), values, stored["declared"])


def _column(positions: Array, values: Sequence[object], declared: bool) -> pd.Series:
    """The values at these positions, where a position of -1 is a gap."""
    # `cells.is_coded` and `cells.named_cells` rely on this order: `Coded`, text, and floats.
    distinct = [float(v) if isinstance(v, int) else v for v in dict.fromkeys(values)]
    categories = sorted(distinct, key=lambda v: isinstance(v, float) - isinstance(v, Coded))
    places = {value: place for place, value in enumerate(categories)}
    codes = np.array([*map(places.__getitem__, values), -1])[positions]
    dtype = pd.CategoricalDtype(pd.Index(categories, dtype=object), ordered=declared)
    return pd.Series(pd.Categorical.from_codes(codes, dtype=dtype))
