"""A table of labelled texts."""

from pathlib import Path

import numpy as np

from fedspan.core.errors import DataError
from fedspan.data import cells
from fedspan.data.columns import find_column, match_column
from fedspan.data.datasets.examples import Dataset, Examples
from fedspan.data.levels import find_levels, is_yes_no, merge_levels
from fedspan.data.tables import read_table

_USUAL_GROUPS = ("site", "source", "user", "client", "group")


def read_sentences(
    path: Path, text: str = "text", label: str = "label", group: str | None = None
) -> Dataset:
    """Read the named columns of a table. Classes are numbered in the order of their labels."""
    table = read_table(path)
    columns = table.cells.columns
    text, label = (find_column(columns, name, str(path)) for name in (text, label))
    if group is None:
        group = next(filter(None, (match_column(columns, name) for name in _USUAL_GROUPS)), None)
    else:
        group = find_column(columns, group, str(path))
    if table.cells.empty:
        raise DataError(f"{path} has no rows")
    frame = table.typed(keep_text=columns)
    coded = {label: cells.labels(frame[label])}
    if group is not None:
        coded[group] = cells.site_labels(frame[group])
    for name, (codes, _) in coded.items():
        if (codes < 0).any():
            row = table.lines[(codes < 0).argmax()]
            raise DataError(f"row {row} of {path} has no {name!r}: fill it in or remove the row")
    codes, names = coded[label]
    words = cells.numbers(frame[label])[1]
    if 0 < words.sum() <= cells.STRAY_SHARE * len(words) and not is_yes_no(names):
        raise DataError(
            f"row {table.lines[words.argmax()]} of {path}: the labels are numbers, but this is not",
            frame[label].iloc[words.argmax()],
        )
    tally = dict(zip(names, np.bincount(codes).tolist(), strict=True))
    classes = list(merge_levels(label, tally, as_written=False))
    y = np.array(find_levels(classes, names), np.int64)[codes]
    groups = None if group is None else np.array(coded[group][1])[coded[group][0]]
    texts = table.cells[text].fillna("").astype(str).str.strip().to_numpy(object)
    if not any(texts):
        raise DataError(f"column {text!r} of {path} is empty")
    return Dataset(Examples(texts, y, groups), None, tuple(classes))
