"""The fixed grammar of a formula's factors: columns, numbers and listed functions.

A formula runs at the sites, so none of it is evaluated as Python. A factor is read into an
`Expression` whose leaves are ("column", name), ("is", name, level) and ("scale", name).
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from fedspan.core.errors import SettingError
from fedspan.data import cells, syntax
from fedspan.data.expressions import ARITHMETIC, COMPARE, CONDITIONS, FUNCTIONS, Expression, leaves
from fedspan.data.syntax import Node, Token, Unreadable

MAX_FACTOR_TOKENS = 200
MAX_SPLINE_COLUMNS = 15

_CATEGORIES = ("C", "factor", "as.factor", "relevel")
_KNOWN = ("I", "C", "factor", "relevel", "offset", "ns", "bs", "poly", "scale", *FUNCTIONS)
_OUTSIDE_THE_GRAMMAR = "is not made of columns, numbers and the listed functions"


@dataclass(frozen=True)
class Factor:
    """One variable of a term, such as `age`, `C(stage)` or `ns(bmi, df=3)`."""

    label: str = field(compare=False)
    #: "value", "category", "ns", "bs", "poly" or "offset".
    kind: str
    expression: Expression
    reference: str | None = None
    #: The number of columns of a spline or polynomial.
    width: int = 1
    knots: tuple[float, ...] | None = None
    boundary: tuple[float, ...] | None = None

    @classmethod
    def of_column(cls, name: str) -> Self:
        return cls(name, "value", ("column", name))

    @property
    def column(self) -> str | None:
        """The column, if the factor computes nothing from it first."""
        return self.expression[1] if self.expression[0] == "column" else None

    @property
    def columns(self) -> list[str]:
        """All the columns that it reads."""
        return list(dict.fromkeys(leaf[1] for leaf in leaves(self.expression)))

    @property
    def is_condition(self) -> bool:
        return self.kind == "value" and self.expression[0] in ("is", *CONDITIONS)


def invalid(problem: str) -> SettingError:
    return SettingError(f"the formula {problem}")


def read_sides(text: str) -> tuple["Side | None", "Side"]:
    """What stands left of the ~, if anything does, and what stands right of it."""
    try:
        tokens = syntax.tokenize(text)
        tildes = [place for place, token in enumerate(tokens) if token.text == "~"]
        left, right = (tokens[: tildes[0]], tokens[tildes[0] + 1 :]) if tildes else ([], tokens)
        if len(tildes) > 1 or not right:
            raise invalid("needs one ~ with terms after it, as in 'y ~ age + sex'")
        return Side(left) if left else None, Side(right)
    except Unreadable as error:
        rest = text[error.position :].strip()
        if text[: error.position + 1].endswith("||"):
            problem = "has ||: write one bar, as in (1 + dose | site) or I(a > 0 | b > 0)"
        elif text.count("(") > text.count(")") and not rest:
            problem = "has a bracket that is never closed"
        else:
            problem = (
                f"cannot be read at {rest[:30] or 'its end'!r}, where it needs {error.wanted}: "
                f"something is out of place, or {_OUTSIDE_THE_GRAMMAR}. Put a column's name "
                "between backticks if it has spaces or signs, or starts with a digit"
            )
        raise invalid(problem) from None


class Side:
    """One side of a formula as a tree, whose nodes can be read as factors."""

    def __init__(self, tokens: list[Token]) -> None:
        self._tokens, self.tree = tokens, syntax.parse(tokens)
        self._starts = [token.start for token in tokens]

    def tokens_of(self, node: Node) -> list[Token]:
        first, last = bisect_left(self._starts, node.start), bisect_left(self._starts, node.end)
        return self._tokens[first:last]

    def label(self, node: Node) -> str:
        return _spell(self.tokens_of(node))

    def is_dot(self, node: Node) -> bool:
        """Whether it is the "." for all other columns, and no column of that name in backticks."""
        return node.text == "." and self.tokens_of(node)[-1].text == "."

    def factor(self, node: Node) -> Factor:
        return _Reader(self.tokens_of(node)).factor(node.bare)


def _spell(tokens: Sequence[Token]) -> str:
    """The tokens as a label, spaced the same however they were typed."""
    text = ""
    for before, token in zip([Token("sign", "("), *tokens], tokens, strict=False):
        follows_value = before.kind != "sign" or before.text in ")]"
        spaced = token.kind == "sign" and token.text not in ("^", "**", "/", ":", *"()[],!")
        text += f" {token.text} " if spaced and follows_value else token.name
        if token.text == ",":
            text += " "
    return text


class _Reader:
    """Gives a meaning to the tree of one factor."""

    def __init__(self, tokens: Sequence[Token]) -> None:
        self.label = _spell(tokens)
        if len(tokens) > MAX_FACTOR_TOKENS:
            raise invalid(f"has a term of more than {MAX_FACTOR_TOKENS} parts, which is the limit")
        if any(token.text == "." for token in tokens):
            raise self._invalid("but '.', for all other columns, must stand as a term")

    def factor(self, node: Node) -> Factor:
        function = _function(node)
        if function in _CATEGORIES:
            name, reference = self._category(node)
            return Factor(name, "category", ("column", name), reference)
        if function in ("ns", "bs"):
            return self._spline(node, function)
        if function == "poly":
            given = self._arguments(node, ["x", "degree"], ["raw"])
            if not ("degree" in given and "raw" in given and given["raw"].text == "TRUE"):
                raise self._invalid("but only poly(x, degree, raw=TRUE) is offered; ns() bends too")
            width = self._count(given["degree"], 1)
            return Factor(self.label, "poly", self._variable(given["x"]), width=width)
        if function == "offset":
            return Factor(self.label, "offset", self._expression(self._only(node)))
        return Factor(self.label, "value", self._variable(node))

    def _category(self, node: Node) -> tuple[str, str | None]:
        given = self._arguments(node, ["x", "ref"], ["reference", "base"])
        inner = given.pop("x")
        nested = _function(inner) in _CATEGORIES
        name, reference = self._category(inner) if nested else (self._column(inner), None)
        for level in given.values():
            if _function(level) in ("Treatment", "contr.treatment"):
                level = self._only(level, ["reference", "base"])
            reference = cells.label(level.text if level.kind == "text" else self._number(level))
        return name, reference

    def _spline(self, node: Node, kind: str) -> Factor:
        given = self._arguments(node, ["x", "df"], ["knots", "Boundary.knots"])
        fewest = 1 if kind == "ns" else 3
        if ("df" in given) == ("knots" in given):
            raise self._invalid("which needs either df or knots, as in ns(age, df=3)")
        knots, boundary = (
            tuple(sorted(map(self._number, syntax.members_of(given[name]))))
            if name in given
            else None
            for name in ("knots", "Boundary.knots")
        )
        width = self._count(given["df"], fewest) if knots is None else len(knots) + fewest
        if width > MAX_SPLINE_COLUMNS or (boundary is not None and len(boundary) != 2):
            raise self._invalid(
                f"but a spline has 2 boundary knots and at most {MAX_SPLINE_COLUMNS} df"
            )
        return Factor(self.label, kind, self._variable(given["x"]), None, width, knots, boundary)

    def _variable(self, node: Node) -> Expression:
        if not any(leaves(expression := self._expression(node))):
            raise self._invalid("which uses no column")
        return expression

    def _expression(self, node: Node) -> Expression:
        node = node.bare
        kind, parts = node.kind, node.parts
        if kind == "truth":
            return ("number", float(node.text == "TRUE"))
        if kind == "name":
            return ("column", node.text)
        if kind == "number":
            return ("number", self._number(node))
        if kind == "call":
            return self._call(node)
        if kind == "%in%":
            return self._membership(*parts)
        if kind in COMPARE:
            return self._comparison(parts[0], kind, parts[1])
        if kind in ("+", "-") and len(parts) == 1:
            return ("*", ("number", -1.0 if kind == "-" else 1.0), self._expression(parts[0]))
        if kind in ARITHMETIC or kind in CONDITIONS:
            return (kind, *map(self._expression, parts))
        raise self._invalid(f"which {_OUTSIDE_THE_GRAMMAR}")

    def _call(self, node: Node) -> Expression:
        function = _function(node)
        if function == "I":
            return self._expression(self._only(node))
        if function == "scale":
            return ("scale", self._column(self._only(node)))
        if function not in FUNCTIONS:
            where = "inside another" if function in _KNOWN else "that it does not know"
            raise self._invalid(f"with a function {where}; it knows {', '.join(_KNOWN)}")
        count = FUNCTIONS[function].nin
        if len(node.parts) != count or any(part.kind == "argument" for part in node.parts):
            raise self._invalid(f"but {function} takes {count} argument(s)")
        return (function, *map(self._expression, node.parts))

    def _membership(self, value: Node, listed: Node) -> Expression:
        members = syntax.members_of(listed)
        numbers = [self._expression(member) for member in members if member.kind != "text"]
        # Given a column, R would look for each value among the rows of all the sites.
        if not members or any(any(leaves(number)) for number in numbers):
            raise self._invalid("but %in% takes a list of numbers or texts, as in c(1, 2)")
        return ("%in%", *(self._comparison(value, "==", member) for member in members))

    def _comparison(self, left: Node, sign: str, right: Node) -> Expression:
        for column, level in ((left, right.bare), (right, left.bare)):
            if level.kind == "text" and sign in ("==", "!="):
                test = ("is", self._column(column), cells.label(level.text))
                return test if sign == "==" else ("!", test)
        return (sign, self._expression(left), self._expression(right))

    def _arguments(
        self, node: Node, positional: Sequence[str], named: Sequence[str]
    ) -> dict[str, Node]:
        unnamed = [part.bare for part in node.parts if part.kind != "argument"]
        given = dict(zip(positional, unnamed, strict=False))
        given |= {part.text: part.parts[0].bare for part in node.parts if part.kind == "argument"}
        surplus = len(given) != len(node.parts)
        if surplus or not given.keys() <= {*positional, *named} or not (named or given):
            raise self._invalid(f"but {_function(node)} takes {', '.join([*positional, *named])}")
        if "x" in positional and "x" not in given:
            raise self._invalid("which uses no column")
        return given

    def _only(self, node: Node, named: Sequence[str] = ()) -> Node:
        given = self._arguments(node, ["one argument"], named)
        if len(given) != 1:
            raise self._invalid(f"but {_function(node)} takes one argument")
        return next(iter(given.values()))

    def _column(self, node: Node) -> str:
        if node.bare.kind != "name":
            raise self._invalid("where a column's name belongs")
        return node.bare.text

    def _number(self, node: Node) -> float:
        if (text := syntax.signed_number(node)) is None:
            raise self._invalid("where a number, or a level in quotes, belongs")
        return float(np.nan_to_num(float(text)))

    def _count(self, node: Node, fewest: int) -> int:
        count = self._number(node)
        if not (count.is_integer() and fewest <= count <= MAX_SPLINE_COLUMNS):
            raise self._invalid(f"which needs a whole number from {fewest} to {MAX_SPLINE_COLUMNS}")
        return int(count)

    def _invalid(self, problem: str) -> SettingError:
        return invalid(f"has {self.label[:80]!r}, {problem}")


def _function(node: Node) -> str | None:
    return node.text.removeprefix("np.") if node.kind == "call" else None
