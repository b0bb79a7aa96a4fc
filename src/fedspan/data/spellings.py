"""Finds the sites at which a condition misses its word, because they seem to spell it otherwise."""

from collections import defaultdict
from itertools import product

import numpy as np
import pandas as pd

from fedspan.core.errors import DataError, listed, warn
from fedspan.data import cells
from fedspan.data.checks.findings import alike_levels
from fedspan.data.columns import match_column
from fedspan.data.selection import Selection

#: A column with more labels than this holds codes, of which each site has only some.
MAX_LABELS = 20


class Spellings:
    """The labels that each site holds in the columns in which words are looked for."""

    def __init__(self) -> None:
        self._held: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        self._words: dict[str, set[str]] = defaultdict(set)
        self._matched: dict[str, set[str]] = defaultdict(set)

    def note(self, selection: Selection, site: str, site_column: str | None) -> None:
        """Add a file, whose rows are this site's unless a column names theirs."""
        table = selection.table.cells
        own = match_column(table.columns, site_column) if site_column else None
        for name in selection.words.keys() - {own}:
            key, (codes, labels) = cells.fold(name), cells.labels(table[name])
            self._words[key] |= selection.words[name][0]
            self._matched[key] |= selection.words[name][1]
            sites, names = cells.site_labels(table[own]) if own else (np.zeros_like(codes), [site])
            known = (codes >= 0) & (sites >= 0)
            for pair in pd.unique(sites[known] * len(labels) + codes[known]).tolist():
                self._held[key][names[pair // len(labels)]].add(labels[pair % len(labels)])

    def check(self) -> None:
        """A site may simply have no such row. Then its labels are among those of the others."""
        for column, held in self._held.items():
            words, matched = sorted(self._words[column]), self._matched[column]
            usual = {cells.fold(x) for labels in held.values() if labels & matched for x in labels}
            unlike = {
                site: labels
                for site, labels in sorted(held.items())
                if not labels & matched and len(labels) <= MAX_LABELS
                if any(cells.fold(label) not in usual for label in labels)
            }
            if sites := [s for s, own in unlike.items() if _seem_respelled(own, words, usual)]:
                raise DataError(
                    f"{_missed(column, words, sites)}, and {sites[0]!r} seems to spell it "
                    "otherwise. List both spellings, or map it in a codebook. If it is another "
                    f"level, name that too, as in: and {column} != 'other'",
                    ", ".join(sorted(held[sites[0]])),
                )
            sites = [site for site, labels in unlike.items() if len(labels) > 1]
            if sites and 0 < len(usual) <= MAX_LABELS:
                own = listed(sorted(held[sites[0]]))
                warn(f"{_missed(column, words, sites)}: does {sites[0]!r} mean it by one of {own}?")


def _missed(column: str, words: list[str], sites: list[str]) -> str:
    return (
        f"a condition looks for {listed(words)} in column {column!r}, which no row of "
        f"{listed(sites)} holds"
    )


def _seem_respelled(labels: set[str], words: list[str], usual: set[str]) -> bool:
    """Whether it has as many labels as the others, or one that shortens or misspells a word."""
    unusual = [label for label in labels if cells.fold(label) not in usual]
    is_alike = (any(alike_levels(pair)) for pair in product(unusual, words))
    return len(labels) == len(usual) > 1 or any(is_alike)
