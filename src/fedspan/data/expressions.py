"""The one evaluator of formulas, filters and derived variables, with R's rules for missing values.

An expression is a nested tuple, `(operation, *arguments)`, whose operation is in the table below.
Its leaves are `("number", 2.0)` or `("text", "a")`, or read a column: `(kind, column, ...)`, where
the caller knows the kinds. TRUE is 1, FALSE is 0, and NaN is R's NA. The caller numbers the texts.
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


def _ifelse(test: Array, yes: Array, no: Array) -> Array:
    return np.where(np.isnan(test), np.nan, np.where(test == 0, no, yes))


def _logarithm(x: Array, base: Array) -> Array:
    """Exact for the powers of 2 and of 10, as in R."""
    return np.select([base == 2, base == 10], [np.log2(x), np.log10(x)], np.log(x) / np.log(base))


def _round(x: Array, digits: Array) -> Array:
    """The nearer of the two neighbours as they are stored, and the even one if both are as near."""
    scale = 10.0**digits
    whole = np.floor(x * scale)
    below, above = whole / scale, np.ceil(x * scale) / scale
    is_down = (x - below < above - x) | ((x - below == above - x) & (whole % 2 == 0))
    return np.where(np.abs(whole) < 1e15, np.where(is_down, below, above), x)


def _interval(x: Array, right: Array, closed: Array, *ends: Array) -> Array:
    """The interval that holds each value, counted from 0. `closed` adds the outermost break."""
    breaks = np.array(ends)
    place = np.searchsorted(breaks, x, "left" if right else "right") - 1
    if closed:
        place = np.where(x == breaks[0], 0, np.where(x == breaks[-1], len(breaks) - 2, place))
    return np.where((place >= 0) & (place < len(breaks) - 1), place, np.nan)


def _which(*tests: Array) -> Array:
    return np.select([test == 1 for test in tests], range(len(tests)), np.nan)


def _levels(place: Array, *texts: Array) -> Array:
    return np.take([*texts, np.nan], np.nan_to_num(place, nan=-1).astype(int))


OF_ONE_NUMBER: dict[str, Any] = {
    name: getattr(np, name)
    for name in ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "floor")
} | {"ceiling": np.ceil, "as.numeric": np.positive}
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
CONDITIONS |= {"is.na": np.isnan}
_OPERATIONS = OF_ONE_NUMBER | ARITHMETIC | CONDITIONS
_OPERATIONS |= {
    "pmin": np.minimum,
    "pmax": np.maximum,
    "pmin.known": np.fmin,
    "pmax.known": np.fmax,
}
_OPERATIONS |= {"ifelse": _ifelse, "logb": _logarithm, "round": _round, "as.Date": np.positive}
_OPERATIONS |= {"interval": _interval, "which": _which, "levels": _levels}
_ROUNDINGS = {"round", "floor", "ceiling"}
#: The operations whose values jump, and those that can have a value where an argument has none.
_JUMPING = {*CONDITIONS, *_ROUNDINGS, "interval"}
_TOLERANT = {"&", "|", "%in%", "ifelse", "pmin.known", "pmax.known"}
#: The operations on one column that can leave most of its values as they are.
_SPARING = {"pmin", "pmax", "pmin.known", "pmax.known", "ifelse", "abs"} | _ROUNDINGS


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
    return (part for part in parts(expression) if part[0] not in (*_OPERATIONS, "number", "text"))


def compares(expression: Expression) -> bool:
    """Whether it has a condition or a rounding, so that the last digit of a cell can decide it."""
    return any(part[0] in _JUMPING for part in parts(expression))


def tolerates_gaps(expression: Expression) -> bool:
    """Whether it can have a value in a row where a column that it reads has none."""
    return any(part[0] in _TOLERANT for part in parts(expression))


def alternatives(expression: Expression) -> Iterator[Expression]:
    """The parts among whose values it chooses, as ifelse and pmin do; or else itself."""
    if expression[0] == "ifelse" or expression[0].startswith(("pmin", "pmax")):
        for branch in expression[-2:]:
            yield from alternatives(branch)
    else:
        yield expression


def alterations(expression: Expression) -> Iterator[Expression]:
    """For each step that may leave most values as they are, the condition that it alters one.

    Such are a cap, a choice, a rounding, and arithmetic on two columns.
    """
    operation, *arguments = expression
    if operation not in _OPERATIONS or operation in (*CONDITIONS, "interval", "which", "levels"):
        return
    read = [own for own in arguments[operation == "ifelse" :] if any(leaves(own))]
    if len(read) > 1 or operation in _SPARING:
        yield from (("!=", expression, own) for own in read)
    for own in read:
        yield from alterations(own)


def parts(expression: Expression) -> Iterator[Expression]:
    yield expression
    if expression[0] in _OPERATIONS:
        for argument in expression[1:]:
            yield from parts(argument)
