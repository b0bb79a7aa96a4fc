"""A formula's factors: the grammar's expressions, and categories, splines and offsets of them.

A factor is read into an `Expression` whose leaves are ("column", name), ("date", name),
("is", name, level) and ("scale", name). A part that makes levels or asks for missing values is a
derived variable, named as it is written, so that the sites agree on it as on any other column.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from fedspan.core.errors import SettingError
from fedspan.data import cells, syntax
from fedspan.data.expressions import CONDITIONS, Expression, leaves
from fedspan.data.grammar import OUTSIDE_THE_GRAMMAR, Reader, function_of
from fedspan.data.syntax import Node, Token, Unreadable
from fedspan.data.where import parse_variable

MAX_FACTOR_TOKENS = 200
MAX_SPLINE_COLUMNS = 15

_CATEGORIES = ("C", "factor", "as.factor", "relevel")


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
    #: The derived variables among its columns, with their expressions.
    derived: Mapping[str, str] = field(default_factory=dict, compare=False)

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
                f"something is out of place, or {OUTSIDE_THE_GRAMMAR}. Put a column's name "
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

    def column(self, node: Node) -> Factor:
        """The node as one column, which is a derived variable unless it is just a name."""
        return _Reader(self.tokens_of(node)).column(node.bare)


def _spell(tokens: Sequence[Token], backticks: bool = False) -> str:
    """The tokens as a label, spaced the same however they were typed."""
    text = ""
    for before, token in zip([Token("sign", "("), *tokens], tokens, strict=False):
        follows_value = before.kind != "sign" or before.text in ")]"
        spaced = token.kind == "sign" and token.text not in ("^", "**", "/", ":", *"()[],!")
        word = token.text if backticks else token.name
        text += f" {word} " if spaced and follows_value else word
        if token.text == ",":
            text += " "
    return text


class _Reader(Reader):
    """Gives a meaning to the tree of one factor."""

    functions = (*Reader.functions, "C", "relevel", "offset", "ns", "bs", "poly", "scale")

    def __init__(self, tokens: Sequence[Token]) -> None:
        self.label, self._tokens = _spell(tokens), tokens
        self._derived: dict[str, str] = {}
        super().__init__(f"the formula has {self.label[:80]!r}")
        if len(tokens) > MAX_FACTOR_TOKENS:
            raise invalid(f"has a term of more than {MAX_FACTOR_TOKENS} parts, which is the limit")
        if any(token.text == "." for token in tokens):
            raise self.invalid("but '.', for all other columns, must stand as a term")

    def factor(self, node: Node) -> Factor:
        return replace(self._term(node), derived=self._derived)

    def column(self, node: Node) -> Factor:
        return replace(Factor.of_column(self._column(node)), derived=self._derived)

    def _term(self, node: Node) -> Factor:
        function = function_of(node)
        if function in _CATEGORIES or self.gives_text(node):
            name, reference = self._category(node)
            return Factor(name, "category", ("column", name), reference)
        if function in ("ns", "bs"):
            return self._spline(node, function)
        if function == "poly":
            given = self.arguments(node, ["x"], ["degree", "raw"])
            if not ("degree" in given and "raw" in given and given["raw"].text == "TRUE"):
                raise self.invalid("but only poly(x, degree, raw=TRUE) is offered; ns() bends too")
            width = self._whole(given["degree"], 1, MAX_SPLINE_COLUMNS)
            return Factor(self.label, "poly", self.variable(self.number(given["x"])), width=width)
        if function == "offset":
            return Factor(self.label, "offset", self.number(self.arguments(node, ["x"])["x"]))
        return Factor(self.label, "value", self.variable(self.number(node)))

    def _category(self, node: Node) -> tuple[str, str | None]:
        """The category's column, and any reference level."""
        if function_of(node) not in _CATEGORIES or _lists_levels(node):
            return self._column(node), None
        given = self.arguments(node, ["x"], ["ref", "reference", "base"])
        name, reference = self._category(given.pop("x"))
        for level in given.values():
            if function_of(level) in ("Treatment", "contr.treatment"):
                level, *_ = self.arguments(level, [], ["reference", "base"]).values()
            reference = self.level(level)
        return name, reference

    def _spline(self, node: Node, kind: str) -> Factor:
        given = self.arguments(node, ["x"], ["df", "knots", "Boundary.knots"])
        fewest = 1 if kind == "ns" else 3
        if ("df" in given) == ("knots" in given):
            raise self.invalid("which needs either df or knots, as in ns(age, df=3)")
        knots, boundary = (
            tuple(sorted(map(self.constant, syntax.members_of(given[name]))))
            if name in given
            else None
            for name in ("knots", "Boundary.knots")
        )
        most = MAX_SPLINE_COLUMNS
        width = self._whole(given["df"], fewest, most) if knots is None else len(knots) + fewest
        if width > most or (boundary is not None and len(boundary) != 2):
            raise self.invalid(f"but a spline has 2 boundary knots and at most {most} df")
        argument = self.variable(self.number(given["x"]))
        return Factor(self.label, kind, argument, None, width, knots, boundary)

    def _call(self, node: Node) -> Expression:
        if function_of(node) == "scale":
            return ("scale", self._column(self.arguments(node, ["x"])["x"]))
        if function_of(node) in ("is.na", "cut") or self.may_be_na(node):
            return ("column", self._column(node))
        return super()._call(node)

    def membership(self, value: Node, listed: Node) -> list[Expression]:
        numbers = [self.number(each) for each in syntax.members_of(listed) if each.kind != "text"]
        # Given a column, R would look for each value among the rows of all the sites.
        if any(any(leaves(number)) for number in numbers):
            raise self.invalid("but %in% takes a list of numbers or texts, as in c(1, 2)")
        return super().membership(value, listed)

    def comparison(self, left: Node, sign: str, right: Node) -> Expression:
        for column, level in ((left, right.bare), (right, left.bare)):
            if level.kind == "text" and sign in ("==", "!="):
                test = ("is", self._column(column), cells.label(level.text))
                return test if sign == "==" else ("!", test)
        return (sign, self.number(left), self.number(right))

    def _column(self, node: Node) -> str:
        """The name of the column, or of the derived variable that stands for a computed value."""
        if (node := node.bare).kind == "name":
            return node.text
        tokens = [token for token in self._tokens if node.start <= token.start < node.end]
        name, text = _spell(tokens), _spell(tokens, backticks=True)
        parse_variable(name, text)
        self._derived[name] = text
        return name


def _lists_levels(node: Node) -> bool:
    """Whether it is R's factor(x, levels, labels), and not factor(x) with a reference level."""
    others = node.parts[1:] if function_of(node) == "factor" else ()
    return any(part.text in ("levels", "labels", "c") or part.kind == ":" for part in others)
