"""Derived variables that regroup one column, described by that column's own values.

Readers know that "early" is the stages I and II, and that "(65,Inf]" is the filter `age > 65`. So
the counts of such a variable are sums of its column's, and must be hidden along with them.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from itertools import pairwise

import numpy as np

from fedspan.core.types import Array
from fedspan.data import cells
from fedspan.data.derive import Derived
from fedspan.data.expressions import COMPARE, Expression, leaves, parts
from fedspan.data.where import Operand, columns_of
from fedspan.report.readers.people import Cell, Meets, Other, People, Values, is_plain

_NO_LABEL = "\0"


class Regrouped:
    """Rewrites the sets of people in which a plan names one column in several ways.

    Args:
        measured: The columns of which means are shown. They stay as they are.
    """

    def __init__(
        self, derive: Mapping[str, str], sets: Iterable[People], measured: Collection[str | None]
    ) -> None:
        self._expressions: dict[str, Expression] = {}
        origins: dict[str, str] = {}
        for name, text in derive.items():
            (expression,) = Derived({name: text}).expressions.values()
            test = _has(expression, _NO_LABEL)
            if is_plain(test) and cells.fold(name) not in measured:
                column = cells.fold(next(columns_of(test)))
                self._expressions[cells.fold(name)] = expression
                origins[cells.fold(name)] = origins.get(column, column)
        named = {column for people in sets for column, _ in people}
        ways = Counter(origins.get(column, column) for column in named)
        self._expressions = {n: e for n, e in self._expressions.items() if ways[origins[n]] > 1}

    def __call__(self, people: People) -> People:
        return tuple(self._of_origin(*pair) for pair in people)

    def _of_origin(self, column: str, values: Values) -> tuple[str, Values]:
        if (expression := self._expressions.get(column)) is None:
            return column, values
        none = _has(expression, _NO_LABEL)
        if isinstance(values, str):
            values = Meets(_has(expression, values))
        elif isinstance(values, Other):
            values = Meets(("|", none, *(_has(expression, x) for x in values.labels)), False)
        elif isinstance(values, Cell):
            values = Meets(("is.na", none), values is Cell.MISSING)
        else:
            values = Meets(_inlined(values.condition, expression), values.truth)
        return self._of_origin(cells.fold(next(columns_of(none))), values)


def _has(expression: Expression, label: str) -> Expression:
    """The condition that the variable has this label. It is NA where the variable is missing."""
    operation, *arguments = expression
    if operation == "text":
        return ("number", float(cells.fold(arguments[0]) == cells.fold(label)))
    if operation == "label":
        return ("test", arguments[0], "==", Operand("text", label))
    if operation == "factor":
        return _has(arguments[0], label)
    if operation == "ifelse":
        return (operation, arguments[0], *(_has(branch, label) for branch in arguments[1:]))
    if operation == "levels":
        place, *texts = arguments
        own = [number for number, text in enumerate(texts) if _has(text, label)[1]]
        return ("|", *(("==", _as_tests(place), ("number", number)) for number in [-1, *own]))
    return ("==", expression, ("number", float(np.nan_to_num(_number(label), nan=-np.inf))))


def _as_tests(place: Expression) -> Expression:
    """The intervals of a plain column, as tests of that column."""
    if place[0] != "interval" or place[1][0] != "column":
        return place
    right, closed, *breaks = (number for _, number in place[2:])

    def test(relation: str, end: float) -> Expression:
        return ("test", place[1][1], relation, Operand("number", repr(end)))

    def within(low: float, high: float) -> Expression:
        has_low = not right or (closed and low == breaks[0])
        has_high = right or (closed and high == breaks[-1])
        ends = [test(">=" if has_low else ">", low)] * (low > -np.inf)
        ends += [test("<=" if has_high else "<", high)] * (high < np.inf)
        return ("&", ("!", ("missing", place[1][1])), *ends)

    return ("which", *(within(*ends) for ends in pairwise(breaks)))


def _labels(expression: Expression) -> list[str]:
    """The labels that a variable may have, beside any that it takes from its column."""
    written = (part for part in parts(expression) if part[0] in ("text", "number"))
    return ["0", "1", *(cells.label(part[1]) for part in written)]


def _number(label: str) -> Array:
    return np.asarray(cells.meaning(label)[0])


def _inlined(condition: Expression, variable: Expression) -> Expression:
    """A filter's condition on a variable, as one on the variable's column."""
    if condition[0] == "missing":
        return ("is.na", _has(variable, _NO_LABEL))
    if condition[0] == "test":
        relation, value = condition[2], condition[3].value
        if relation == "==":
            return _has(variable, value)
        # Levels are in order only if their labels are numbers.
        met = (x for x in _labels(variable) if COMPARE[relation](_number(x), _number(value)) == 1)
        return ("|", *(_has(variable, label) for label in (_NO_LABEL, *met)))
    if not any(leaves(condition)):
        return condition
    return (condition[0], *(_inlined(part, variable) for part in condition[1:]))
