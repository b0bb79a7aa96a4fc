"""The fixed grammar of a formula's factors: columns, numbers and listed functions.

A formula runs at the sites, so none of it is evaluated as Python. A factor is parsed into nested
tuples, `(operation, *arguments)`, which `evaluate` computes from the table below.
"""

import ast
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from fedspan.core.errors import SettingError
from fedspan.core.types import Array
from fedspan.data import cells, numerals

#: ("number", 2.0), ("column", name), ("is", name, level), ("scale", name), or an operation.
Expression = tuple[Any, ...]

MAX_FACTOR_TOKENS = 200
MAX_SPLINE_COLUMNS = 15

_TOKEN = re.compile(
    rf"""\s*(?:(?P<quoted>`[^`]+`)|(?P<text>"[^"]*"|'[^']*'|“[^”]*”|‘[^’]*’)
    |(?P<name>(?:[^\W\d]|\.(?!\d))[\w.]*)
    |(?P<number>(?![+-])(?a:{numerals.PLAIN})(?![\w.]))
    |(?P<sign>%in%|\*\*|[<>=!]=|[-+*/:^~()\[\],=<>&|!]))""",
    re.VERBOSE,
)
_AS_PYTHON = {"^": "**", "&": "and", "|": "or", "!": "not", "%in%": "in"}
_TRUTHS = {"TRUE": True, "FALSE": False, "True": True, "False": False}

_FUNCTIONS: dict[str, Any] = {
    name: getattr(np, name) for name in ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs")
} | {"pmin": np.minimum, "pmax": np.maximum}
_ARITHMETIC = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mult": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "USub": np.negative,
    "UAdd": np.positive,
}
_CONDITIONS = {
    "Lt": np.less,
    "LtE": np.less_equal,
    "Gt": np.greater,
    "GtE": np.greater_equal,
    "Eq": np.equal,
    "NotEq": np.not_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Not": np.logical_not,
}
_OPERATIONS = _FUNCTIONS | _ARITHMETIC | _CONDITIONS
_CATEGORIES = ("C", "factor", "as.factor", "relevel")
_KNOWN = ("I", "C", "factor", "relevel", "offset", "ns", "bs", "poly", "scale", *_FUNCTIONS)


class Token(NamedTuple):
    kind: str
    text: str

    @property
    def name(self) -> str:
        return self.text.strip("`")


@dataclass(frozen=True)
class Factor:
    """What a term multiplies: a "value", "category", "ns", "bs" or "poly"; or an "offset"."""

    label: str = field(compare=False)
    kind: str
    expression: Expression
    reference: str | None = None
    #: The number of columns of a spline or polynomial.
    width: int = 1
    knots: tuple[float, ...] | None = None
    boundary: tuple[float, ...] | None = None

    @property
    def column(self) -> str | None:
        """The column, if the factor computes nothing from it first."""
        return self.expression[1] if self.expression[0] == "column" else None

    @property
    def is_condition(self) -> bool:
        return self.kind == "value" and self.expression[0] in ("is", *_CONDITIONS)


def invalid(problem: str) -> SettingError:
    return SettingError(f"the formula {problem}")


def tokenize(text: str) -> list[Token]:
    tokens, position, text = [], 0, text.strip()
    while position < len(text):
        if (match := _TOKEN.match(text, position)) is None:
            raise invalid(
                f"cannot be read from {text[position:].strip()[:30]!r} on: put a column's name "
                "between backticks if it has spaces or signs, or starts with a digit"
            )
        assert match.lastgroup is not None
        tokens.append(Token(match.lastgroup, match[match.lastgroup]))
        position = match.end()
    return tokens


def spell(tokens: Sequence[Token]) -> str:
    """The tokens as a label, spaced the same however they were typed."""
    text = ""
    for before, token in zip([Token("sign", "("), *tokens], tokens, strict=False):
        follows_value = before.kind != "sign" or before.text in ")]"
        spaced = token.kind == "sign" and token.text not in ("^", "**", "/", ":", *"()[],!")
        text += f" {token.text} " if spaced and follows_value else token.name
        text += " " * (token.text == ",")
    return text


def parse_factor(tokens: Sequence[Token]) -> Factor:
    return _Reader(tokens).factor()


def leaves(expression: Expression) -> Iterator[Expression]:
    """The parts of an expression that read a column."""
    if expression[0] in _OPERATIONS:
        for argument in expression[1:]:
            yield from leaves(argument)
    elif expression[0] != "number":
        yield expression


def evaluate(expression: Expression, read: Callable[[Expression], Array]) -> Any:
    """The expression's values, given those of its leaves."""
    operation, *arguments = expression
    if operation == "number":
        return arguments[0]
    if operation not in _OPERATIONS:
        return read(expression)
    values = [evaluate(argument, read) for argument in arguments]
    result = _OPERATIONS[operation](*values).astype(float)
    if operation in _CONDITIONS:
        # A comparison must not hide that log(x) had no value.
        return np.where(reduce(np.logical_or, map(np.isnan, values)), np.nan, result)
    return result


class _Reader:
    """Reads one factor. Python's parser sees stand-ins for its names, and gives only the shape."""

    def __init__(self, tokens: Sequence[Token]) -> None:
        self.label = spell(tokens)
        if len(tokens) > MAX_FACTOR_TOKENS:
            raise invalid(f"has a term of more than {MAX_FACTOR_TOKENS} parts, which is the limit")
        self.names: dict[str, str] = {}
        try:
            self.tree = ast.parse(" ".join(map(self._as_python, tokens)), mode="eval").body
        except SyntaxError:
            raise self._invalid(
                "which cannot be read: put a name with spaces between backticks"
            ) from None

    def _as_python(self, token: Token) -> str:
        if token.kind == "text":
            return repr(token.text[1:-1])
        if token.kind == "number":
            return repr(min(float(token.text), np.finfo(float).max.item()))
        if token.kind == "sign":
            return _AS_PYTHON.get(token.text, token.text)
        if token.text in _TRUTHS:
            return str(_TRUTHS[token.text])
        if token.text == ".":
            raise self._invalid("but '.', for all other columns, must stand as a term")
        self.names[stand_in := f"n{len(self.names)}"] = token.name
        return stand_in

    def factor(self) -> Factor:
        node, function = self.tree, self._function(self.tree)
        if function in _CATEGORIES:
            name, reference = self._category(node)
            return Factor(name, "category", ("column", name), reference)
        if function in ("ns", "bs"):
            return self._spline(node, function)
        if function == "poly":
            given = self._arguments(node, ["x", "degree"], ["raw"])
            if getattr(given.get("raw"), "value", None) is not True or "degree" not in given:
                raise self._invalid("but only poly(x, degree, raw=TRUE) is offered; ns() bends too")
            width = self._count(given["degree"], 1)
            return Factor(self.label, "poly", self._variable(given["x"]), width=width)
        if function == "offset":
            return Factor(self.label, "offset", self._expression(self._only(node)))
        return Factor(self.label, "value", self._variable(node))

    def _category(self, node: ast.expr) -> tuple[str, str | None]:
        given = self._arguments(node, ["x", "ref"], ["reference", "base"])
        inner = given.pop("x")
        nested = self._function(inner) in _CATEGORIES
        name, reference = self._category(inner) if nested else (self._column(inner), None)
        for level in given.values():
            if self._function(level) in ("Treatment", "contr.treatment"):
                level = self._only(level, ["reference", "base"])
            text = getattr(level, "value", None)
            reference = cells.label(text if isinstance(text, str) else self._number(level))
        return name, reference

    def _spline(self, node: ast.expr, kind: str) -> Factor:
        given = self._arguments(node, ["x", "df"], ["knots", "Boundary.knots"])
        fewest = 1 if kind == "ns" else 3
        if ("df" in given) == ("knots" in given):
            raise self._invalid("which needs either df or knots, as in ns(age, df=3)")
        knots, boundary = (
            tuple(sorted(map(self._number, self._items(given[name])))) if name in given else None
            for name in ("knots", "Boundary.knots")
        )
        width = self._count(given["df"], fewest) if knots is None else len(knots) + fewest
        if width > MAX_SPLINE_COLUMNS or (boundary is not None and len(boundary) != 2):
            raise self._invalid(
                f"but a spline has 2 boundary knots and at most {MAX_SPLINE_COLUMNS} df"
            )
        return Factor(self.label, kind, self._variable(given["x"]), None, width, knots, boundary)

    def _variable(self, node: ast.expr) -> Expression:
        if not any(leaves(expression := self._expression(node))):
            raise self._invalid("which uses no column")
        return expression

    def _expression(self, node: ast.expr) -> Expression:
        match node:
            case ast.Name():
                return ("column", self._column(node))
            case ast.Constant(value=float() | bool() as number):
                return ("number", float(number))
            case ast.UnaryOp(op, operand):
                return self._apply(op, operand)
            case ast.BinOp(left, op, right):
                return self._apply(op, left, right)
            case ast.BoolOp(op, values):
                return reduce(lambda a, b: (type(op).__name__, a, b), map(self._expression, values))
            case ast.Compare(left, [ast.In()], [levels]) if self._items(levels):
                tests = (self._compare(left, ast.Eq(), level) for level in self._items(levels))
                return reduce(lambda a, b: ("Or", a, b), tests)
            case ast.Compare(left, [op], [right]):
                return self._compare(left, op, right)
            case ast.Call(args=arguments, keywords=keywords) if function := self._function(node):
                if function == "I":
                    return self._expression(self._only(node))
                if function == "scale":
                    return ("scale", self._column(self._only(node)))
                if function not in _FUNCTIONS:
                    where = "inside another" if function in _KNOWN else "that it does not know"
                    raise self._invalid(f"with a function {where}; it knows {', '.join(_KNOWN)}")
                if keywords or len(arguments) != _FUNCTIONS[function].nin:
                    raise self._invalid(
                        f"but {function} takes {_FUNCTIONS[function].nin} argument(s)"
                    )
                return (function, *map(self._expression, arguments))
        raise self._invalid("which is not made of columns, numbers and the listed functions")

    def _apply(self, operator: ast.AST, *operands: ast.expr) -> Expression:
        if (name := type(operator).__name__) not in _OPERATIONS:
            raise self._invalid("with an operator that it does not know")
        return (name, *map(self._expression, operands))

    def _compare(self, left: ast.expr, operator: ast.AST, right: ast.expr) -> Expression:
        match operator, right:
            case ast.Eq() | ast.NotEq(), ast.Constant(value=str() as level):
                test = ("is", self._column(left), cells.label(level))
                return test if isinstance(operator, ast.Eq) else ("Not", test)
        return self._apply(operator, left, right)

    def _function(self, node: ast.expr) -> str | None:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            return self.names[node.func.id].removeprefix("np.")
        return None

    def _arguments(
        self, node: ast.expr, positional: Sequence[str], named: Sequence[str] = ()
    ) -> dict[str, ast.expr]:
        assert isinstance(node, ast.Call)
        given = dict(zip(positional, node.args, strict=False))
        given |= {self.names.get(k.arg or "", ""): k.value for k in node.keywords}
        surplus = len(given) != len(node.args) + len(node.keywords)
        if surplus or not given.keys() <= {*positional, *named} or not (named or given):
            raise self._invalid(
                f"but {self._function(node)} takes {', '.join([*positional, *named])}"
            )
        if "x" in positional and "x" not in given:
            raise self._invalid("which uses no column")
        return given

    def _only(self, node: ast.expr, named: Sequence[str] = ()) -> ast.expr:
        given: Mapping[str, ast.expr] = self._arguments(node, ["one argument"], named)
        if len(given) != 1:
            raise self._invalid(f"but {self._function(node)} takes one argument")
        return next(iter(given.values()))

    def _column(self, node: ast.expr) -> str:
        if not isinstance(node, ast.Name):
            raise self._invalid("where a column's name belongs")
        return self.names[node.id]

    def _items(self, node: ast.expr) -> list[ast.expr]:
        if isinstance(node, ast.Call) and self._function(node) == "c" and not node.keywords:
            return node.args
        return node.elts if isinstance(node, ast.List | ast.Tuple) else [node]

    def _number(self, node: ast.expr) -> float:
        match node:
            case ast.Constant(value=float() as number):
                return number
            case ast.UnaryOp(ast.USub(), ast.Constant(value=float() as number)):
                return -number
        raise self._invalid("where a number, or a level in quotes, belongs")

    def _count(self, node: ast.expr, fewest: int) -> int:
        count = self._number(node)
        if not (count.is_integer() and fewest <= count <= MAX_SPLINE_COLUMNS):
            raise self._invalid(f"which needs a whole number from {fewest} to {MAX_SPLINE_COLUMNS}")
        return int(count)

    def _invalid(self, problem: str) -> SettingError:
        return invalid(f"has {self.label[:80]!r}, {problem}")
