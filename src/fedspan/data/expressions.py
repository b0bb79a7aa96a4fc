"""The one evaluator of formulas and row filters, with R's rules for missing values.

An expression is a nested tuple, `(operation, *arguments)`, whose operation is in the table below.
Its leaves are `("number", 2.0)`, or read a column: `(kind, column, ...)`, where the caller knows
the kinds. TRUE is 1, FALSE is 0, and NaN is R's NA.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np

from fedspan.core.types import Array

Expression = tuple[Any, ...]


def _comparison(compare: np.ufunc) -> Callable[[Array, Array | float], Array]:
    return lambda a, b: np.where(np.isnan(a) | np.isnan(b), np.nan, compare(a, b))


def _not(x: Array) -> Array:
    return np.where(np.isnan(x), np.nan, x == 0)


def _and(*parts: Array) -> Array:
    """FALSE if any part is, even beside an NA."""
    false = reduce(np.logical_or, (part == 0 for part in parts))
    unknown = reduce(np.logical_or, map(np.isnan, parts))
    return np.where(false, 0.0, np.where(unknown, np.nan, 1.0))


def _or(*parts: Array) -> Array:
    """TRUE if any part is, even beside an NA."""
    return _not(_and(*map(_not, parts)))


def _any_match(*tests: Array) -> Array:
    """R's %in%, given a test for each member. It is never NA: a gap matches nothing."""
    return np.asarray(reduce(np.logical_or, (test == 1 for test in tests)))


FUNCTIONS: dict[str, Any] = {
    name: getattr(np, name) for name in ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs")
} | {"pmin": np.minimum, "pmax": np.maximum}
ARITHMETIC = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "^": np.power}
COMPARE = {
    "==": _comparison(np.equal),
    "!=": _comparison(np.not_equal),
    "<": _comparison(np.less),
    "<=": _comparison(np.less_equal),
    ">": _comparison(np.greater),
    ">=": _comparison(np.greater_equal),
}
CONDITIONS: dict[str, Any] = COMPARE | {"!": _not, "&": _and, "|": _or, "%in%": _any_match}
_OPERATIONS = FUNCTIONS | ARITHMETIC | CONDITIONS


def evaluate(expression: Expression, read: Callable[[Expression], Array]) -> Array:
    """The expression's values, given those of the leaves that read a column."""
    operation, *arguments = expression
    if operation == "number":
        return np.asarray(arguments[0])
    if operation not in _OPERATIONS:
        return read(expression)
    values = [evaluate(argument, read) for argument in arguments]
    with np.errstate(all="ignore"):
        return np.asarray(_OPERATIONS[operation](*values), float)


def leaves(expression: Expression) -> Iterator[Expression]:
    """The parts of an expression that read a column."""
    return (part for part in _parts(expression) if part[0] not in (*_OPERATIONS, "number"))


def compares(expression: Expression) -> bool:
    """Whether it has a condition anywhere, so that the last digit of a cell can decide it."""
    return any(part[0] in CONDITIONS for part in _parts(expression))


def tolerates_gaps(expression: Expression) -> bool:
    """Whether it can have a value in a row where a column that it reads has none."""
    return any(part[0] in ("&", "|", "%in%") for part in _parts(expression))


def _parts(expression: Expression) -> Iterator[Expression]:
    yield expression
    if expression[0] in _OPERATIONS:
        for argument in expression[1:]:
            yield from _parts(argument)
