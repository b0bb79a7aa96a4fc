"""Which spellings of a category's labels mean the same level."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import product

from fedspan.core.errors import warn
from fedspan.data import cells, numerals


def merge_levels(name: str, tally: Mapping[str, int], as_written: bool) -> dict[str, int]:
    """Counts by level, in order, each under its commonest spelling. No comes before yes.

    Unless `as_written`, labels that differ only in letter case or a full stop are one level.
    """
    spellings = sorted(tally, key=lambda label: (-tally[label], label))
    answers = _answers(spellings)
    alike = _alike([label for label in spellings if label not in answers])
    clashes = [group for group in alike if len(group) > 1]
    # Case is what tells apart genotypes such as Aa and AA, and the letters of an alphabet.
    meant = len(alike) == 1 or (len(alike) > 3 and any(len(group[0]) < 3 for group in clashes))
    if clashes and not as_written:
        first, second = clashes[0][:2]
        outcome = "they count as two levels" if meant else "they count as one level"
        fix = "spell them alike to join them" if meant else "--categorical keeps them apart"
        warn(f"column {name!r} has both {first!r} and {second!r}: {outcome}; {fix}")
    if twins := [label for label in tally if label != cells.label(label) in tally]:
        first, second = cells.label(min(twins)), min(twins)
        warn(f"column {name!r} has both {first!r} and {second!r}: they count as two levels")
    if as_written or meant:
        alike = [[label] for group in alike for label in group]
    said = [[label for label in answers if answers[label] is answer] for answer in (False, True)]
    # Name them as a pair, such as N and Y, and not N and True.
    for no, yes in product(*said):
        if cells.OPPOSITES.get(_key(no)) == _key(yes):
            said = [sorted(said[0], key=no.__ne__), sorted(said[1], key=yes.__ne__)]
            break
    counts = {group[0]: sum(map(tally.__getitem__, group)) for group in [*said, *alike] if group}
    if not alike:
        return counts
    odd = [group[0] for group in alike if cells.is_number(group[0]) or counts[group[0]] == 1]
    suspect = len(alike) <= 2 or {"0", "1"} <= counts.keys()
    if all(said) and odd and suspect and not as_written:
        warn(f"column {name!r} says yes or no, but also {odd[0]!r}, which counts as another level")
    return {level: counts[level] for level in cells.sort_labels(list(counts))}


def find_levels(
    levels: Sequence[str], labels: Sequence[str], codes: Sequence[str] = ()
) -> list[int]:
    """Each label's index among the levels, in any spelling that `merge_levels` joins, or -1.

    Where the levels have `codes`, each also stands for its level.
    """
    exact = {level: number for number, level in enumerate(levels)}
    if all(label in exact for label in labels):
        return [exact[label] for label in labels]
    folded = {_key(level): number for level, number in exact.items()}
    if len(folded) < len(levels):
        folded = {}
    answers: dict[bool | None, int] = {a: exact[level] for level, a in _answers(levels).items()}
    exact = {code: number for number, code in enumerate(codes)} | exact
    return [
        exact.get(label, folded.get(_key(label), answers.get(cells.truth(label), -1)))
        for label in labels
    ]


def is_mere_letter(text: str, labels: Collection[str]) -> bool:
    """Whether the text is F or T, as for female or treated, and no label is false or true."""
    return _key(text) in ("f", "t") and not {"f", "t", "false", "true"} & set(map(_key, labels))


def is_yes_no(levels: Sequence[str]) -> bool:
    return 0 < len(levels) == len(_answers(levels))


def _answers(labels: Collection[str]) -> dict[str, bool]:
    """The labels that say yes or no in this company: F does beside T, but not beside M."""
    answers = {label: answer for label in labels if (answer := cells.truth(label)) is not None}
    letters = {key for key in map(_key, answers) if len(key) == 1 and key.isalpha()}
    paired = letters <= {"y", "n"} or letters <= {"t", "f"} or len(letters) == 4
    spelled_out = any(len(_key(label)) > 1 for label in answers)
    if len(answers) == len(labels) and (paired or spelled_out):
        return answers
    words = {label: answer for label, answer in answers.items() if _key(label) not in set("01tf")}
    said = {answer for label, answer in words.items() if len(_key(label)) > 1}
    return words if len(said) == 2 else {}


def _alike(labels: Sequence[str]) -> list[list[str]]:
    groups: dict[str, list[str]] = {}
    for label in labels:
        groups.setdefault(_key(label), []).append(label)
    return list(groups.values())


def _key(label: str) -> str:
    if numerals.decimal_mark(label) == "," and not re.fullmatch(numerals.AMBIGUOUS, label):
        return cells.label(label.replace(",", "."))
    return cells.fold(label).removesuffix(".")
