"""Finds the sites at which a condition misses its word, because they seem to spell it otherwise."""

from collections import Counter, defaultdict
from collections.abc import Mapping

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
            # The labels of each site, whatever their case.
            folded = {site: frozenset(map(cells.fold, own)) for site, own in sorted(held.items())}
            usual = [own for site, own in folded.items() if held[site] & matched]
            known = frozenset().union(*usual)
            unlike = [
                site
                for site, own in folded.items()
                if not held[site] & matched and own - known and len(own) <= MAX_LABELS
            ]
            sites = [site for site in unlike if _is_translated(folded[site], usual)]
            for word in () if sites else words:
                if sites := _respelling(word, held, matched):
                    words = [word]
                    break
            if sites:
                raise DataError(
                    f"{_missed(column, words, sites)}, and {sites[0]!r} seems to spell it "
                    "otherwise. List both spellings, or map it in a codebook. If it is another "
                    f"level, name that too, as in: and {column} != 'other'",
                    ", ".join(sorted(held[sites[0]] - matched)),
                )
            sites = [site for site in unlike if len(held[site]) > 1]
            if sites and 0 < len(known) <= MAX_LABELS:
                warn(f"{_missed(column, words, sites)}: has {sites[0]!r} another word for it?")


def _missed(column: str, words: list[str], sites: list[str]) -> str:
    return (
        f"a condition looks for {listed(words)} in column {column!r}, which no row of "
        f"{listed(sites)} holds"
    )


def _is_translated(labels: frozenset[str], usual: list[frozenset[str]]) -> bool:
    """Whether a site's labels seem to be the `usual` ones of the other sites, in other words.

    It has as many as they have, or none of a list that several of them share. Where each site has
    a list of its own, the labels are its wards or its districts.
    """
    known = frozenset().union(*usual)
    is_shared = any(len(own) > 1 and sites > 1 for own, sites in Counter(usual).items())
    return len(labels) > 1 and (len(labels) == len(known) or (is_shared and not labels & known))


def _respelling(word: str, held: Mapping[str, set[str]], matched: set[str]) -> list[str]:
    """The sites that lack the word, but have a label that shortens or misspells it.

    A label that some site holds beside the word is another level. One that is `matched` shows that
    the condition already lists the site's spelling.
    """
    holders = [own for own in held.values() if cells.fold(word) in map(cells.fold, own)]
    beside = {cells.fold(label) for own in holders for label in own}
    few = {site: own for site, own in sorted(held.items()) if len(own) <= MAX_LABELS}
    others = {label for label in set().union(*few.values()) if cells.fold(label) not in beside}
    alike = {label for label in others if any(alike_levels((label, word)))}
    return [site for site, own in few.items() if own & alike and not own & alike & matched]
