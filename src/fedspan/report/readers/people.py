"""Sets of people, in one form whether a row filter or a table's cell describes them.

A set is a `Box`: for some columns, the values that its people may have. So "women" is the same
set as the filter `sex == 'F'` of one analysis and as a group of another's table.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cache, partial

import numpy as np

from fedspan.core.types import Array
from fedspan.data import cells, dates
from fedspan.data.expressions import COMPARE, Expression, evaluate, leaves, parts
from fedspan.data.where import columns_of

#: Stands for the site where a column is expected. No column's name has such a character.
SITE = "\0site"
#: Marks the rows of the files, which are more than the people who take part in any analysis.
IN_FILES = "\0in the files"


class Cell(Enum):
    """What is said of a column, beside a label."""

    MISSING = "missing"
    KNOWN = "known"


@dataclass(frozen=True)
class Other:
    """Any value but these labels."""

    labels: tuple[str, ...]


@dataclass(frozen=True)
class Meets:
    """A filter's condition on one column is true, false, or (None) left open by a missing value."""

    condition: Expression
    truth: bool | None = True


@dataclass(frozen=True)
class Joint:
    """The same, for a condition that is not on one column alone."""

    condition: Expression
    truth: bool | None = True


Values = str | Cell | Other | Meets | Joint
#: Each column with its values. A column may come twice, and then both hold.
People = tuple[tuple[str, Values], ...]
#: Each column with a mask of bits, one for each value in its `Domains`.
Box = frozenset[tuple[str, int]]
#: The first two values of every column: none, and any that the plan does not name.
MISSING_BIT, _UNNAMED = 1, "\0unnamed"
_ANSWERS = {"no": "0", "false": "0", "yes": "1", "true": "1"}


def described(people: Mapping[str, Values]) -> People:
    return tuple((cells.fold(column), values) for column, values in people.items())


def is_plain(condition: Expression) -> bool:
    """Whether it only compares one column with given values."""
    return (
        len(set(map(cells.fold, columns_of(condition)))) == 1
        and all(
            leaf[0] == "missing" or (leaf[0] == "test" and leaf[3].kind != "column")
            for leaf in leaves(condition)
        )
        and not any(part[0] == "text" for part in parts(condition))
    )


def filtered(condition: Expression, truth: bool | None = True) -> People:
    """The people for whom a filter's condition has this truth."""
    if is_plain(condition):
        return ((cells.fold(next(columns_of(condition))), Meets(condition, truth)),)
    if condition[0] == "!":
        return filtered(condition[1], None if truth is None else not truth)
    # A condition on several columns, or one that computes, counts as a column of its own.
    return ((f"\0{condition!r}", Joint(condition, truth)),)


def _tests(condition: Expression) -> Iterator[Expression]:
    """The condition, and all that it joins by and, or and not."""
    yield condition
    if condition[0] in ("&", "|", "!") and not is_plain(condition):
        for part in condition[1:]:
            yield from _tests(part)


class Domains:
    """For each column, values enough to tell apart all the sets that a plan describes.

    Args:
        labels: By column, the label that a codebook gives each code.
        rewrite: Gives a set in the terms in which it is compared with others.
    """

    def __init__(
        self,
        sets: Iterable[People],
        labels: Mapping[str, Mapping[str, str]],
        rewrite: Callable[[People], People],
    ) -> None:
        self._labels, self._rewrite = labels, cache(rewrite)
        self._bits: dict[str, dict[str | None, int]] = {}
        pairs = list(dict.fromkeys(pair for people in sets for pair in self._rewrite(people)))
        self._joint = {c: own.condition for c, own in pairs if isinstance(own, Joint)}
        tests = (test for condition in self._joint.values() for test in _tests(condition))
        sides = (filtered(test, truth) for test in tests for truth in (True, False))
        pairs = list(dict.fromkeys([*pairs, *(p for side in sides for p in self._rewrite(side))]))
        for column, values in pairs:
            bits = self._bits.setdefault(column, {None: MISSING_BIT, _UNNAMED: 2})
            for label in self._named(column, values):
                bits.setdefault(_canonical(label), 1 << len(bits))
        self._everyone = {column: (1 << len(bits)) - 1 for column, bits in self._bits.items()}
        for column, values in pairs:
            is_cut = isinstance(values, Meets) and any(map(_is_ordering, leaves(values.condition)))
            if is_cut or isinstance(values, Joint):
                # The values on either side of each cut, or the truths, stand for all others.
                self.forget(column, self._bits[column][_UNNAMED])
        self._masks = {pair: self._mask(*pair) for pair in pairs}

    def everyone(self, column: str) -> int:
        return self._everyone[column]

    def forget(self, column: str, mask: int) -> None:
        """Drop values that no one has. Then those who are not men are the same set as women."""
        self._everyone[column] &= ~mask

    def box(self, people: People) -> Box:
        masks: dict[str, int] = {}
        for column, values in self._rewrite(people):
            masks[column] = masks.get(column, self.everyone(column)) & self._masks[column, values]
        return frozenset(pair for pair in masks.items() if pair[1] != self.everyone(pair[0]))

    def by_own_columns(self, box: Box) -> Iterator[Box]:
        """The same people without a joint condition, where its columns can describe them.

        Those who do not meet `a or b` are those who meet neither.
        """
        for column, mask in box:
            condition = self._joint.get(column)
            if condition is None or condition[0] not in ("&", "|"):
                continue
            bits = {truth: self._masks[column, Joint(condition, truth)] for truth in (True, False)}
            same = None if all(mask & bit for bit in bits.values()) else box - {(column, mask)}
            for truth, bit in bits.items():
                if same is not None and (mask == bit or not mask & bit):
                    same = self._where(same, condition, truth, holds=mask == bit)
            if same is not None and not is_impossible(same):
                yield same

    def _where(self, box: Box, condition: Expression, truth: bool, holds: bool) -> Box | None:
        """The part of a box in which the condition has this truth, or has not, if that is a box."""
        operation, *joined = condition
        if operation == "!":
            return self._where(box, joined[0], not truth, holds)
        if operation not in ("&", "|") or is_plain(condition):
            ((column, values),) = self._rewrite(filtered(condition, truth))
            mask = self._masks[column, values] if holds else ~self._masks[column, values]
            mask &= dict(box).get(column, self.everyone(column))
            kept = {(column, mask)} - {(column, self.everyone(column))}
            return frozenset(pair for pair in box if pair[0] != column) | kept
        if ((operation == "&") == truth) == holds:  # it takes all of the parts
            within: Box | None = box
            for part in joined:
                within = None if within is None else self._where(within, part, truth, holds)
            return within
        ways = [self._where(box, part, truth, holds) for part in joined]
        possible = {way for way in ways if way is None or not is_impossible(way)} or {ways[0]}
        return box if box in possible else possible.pop() if len(possible) == 1 else None

    def _named(self, column: str, values: Values) -> list[str]:
        if isinstance(values, Joint):
            return ["True", "False"]
        if not isinstance(values, Meets):
            return [values] if isinstance(values, str) else list(getattr(values, "labels", ()))
        named = []
        for leaf in leaves(values.condition):
            if leaf[0] == "test" and leaf[2] == "==":
                named.append(self._label(column, leaf[3].value))
            elif _is_ordering(leaf):
                cut = _number(leaf[3].value)
                near = math.nextafter(cut, -math.inf), cut, math.nextafter(cut, math.inf)
                named += map(repr, near)
        return named

    def _mask(self, column: str, values: Values) -> int:
        bits, known = self._bits[column], self.everyone(column) - MISSING_BIT
        if isinstance(values, str):
            return bits[_canonical(values)]
        if isinstance(values, Joint):
            return MISSING_BIT if values.truth is None else bits[_canonical(str(values.truth))]
        if isinstance(values, Cell):
            return known if values is Cell.KNOWN else MISSING_BIT
        if isinstance(values, Other):
            return known - sum({bits[_canonical(label)] for label in values.labels})
        truths = evaluate(values.condition, partial(self._test, column))
        met = np.isnan(truths) if values.truth is None else truths == values.truth
        return sum(bit for bit, meets in zip(bits.values(), met, strict=True) if meets)

    def _test(self, column: str, test: Expression) -> Array:
        """A filter's test, on each of the column's values."""
        _, *values = map(str, self._bits[column])
        if test[0] == "missing":
            return np.array([1.0] + [0.0] * len(values))
        relation, operand = test[2], test[3].value
        codes = {label: code for code, label in self._labels.get(column, {}).items()}
        numbers = np.array([_number(codes.get(value, value)) for value in values])
        met = COMPARE[relation](numbers, _number(operand)) == 1
        if relation == "==":
            wanted = cells.fold(_canonical(self._label(column, operand)))
            met |= np.array([cells.fold(value) == wanted for value in values])
        return np.append(np.nan, met)

    def _label(self, column: str, operand: str) -> str:
        return self._labels.get(column, {}).get(cells.label(operand), cells.label(operand))


def is_within(inner: Box, outer: Box) -> bool:
    masks = dict(inner)
    return all(not masks.get(column, -1) & ~mask for column, mask in outer)


def are_apart(first: Box, second: Box) -> bool:
    masks = dict(first)
    return any(not masks.get(column, -1) & mask for column, mask in second)


def is_of_files(box: Box) -> bool:
    return any(column == IN_FILES for column, _ in box)


def is_impossible(box: Box) -> bool:
    return any(not mask for _, mask in box)


def _is_ordering(leaf: Expression) -> bool:
    return bool(leaf[0] == "test" and leaf[2] != "==")


def _canonical(label: str) -> str:
    """One analysis may read a column as yes and no, and another as 1 and 0."""
    return _ANSWERS.get(label.casefold(), label)


def _number(text: str) -> float:
    if cells.is_number(text):
        return float(text)
    return math.nan if (day := dates.parse(text)) is None else day
