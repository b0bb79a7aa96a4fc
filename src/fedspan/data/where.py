"""Row filters such as `age >= 18 and sex == 'female'`, as expressions over tests of columns.

A filter joins tests with `and`, `or` and `not`. A test is a leaf, `("test", column, relation,
operand)` or `("missing", column)`, which `Selection` answers from a table.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn

from fedspan.core.errors import SettingError
from fedspan.data import syntax
from fedspan.data.expressions import Expression, leaves
from fedspan.data.syntax import Node, Unreadable

MAX_LENGTH = 10_000

#: Each comparison, with the one that says the same from right to left.
_MIRRORED = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}


@dataclass(frozen=True)
class Operand:
    #: "column", "number" or "text".
    kind: str
    value: str


def parse_where(text: object) -> dict[str, Expression]:
    """The conditions that a row must all meet, by their own text."""
    if not isinstance(text, str) or not 0 < len(text.strip()) <= MAX_LENGTH:
        raise SettingError(
            f"where takes a condition such as 'age >= 18', of up to {MAX_LENGTH:,} characters"
        )
    try:
        tree = syntax.parse(syntax.tokenize(text, is_filter=True))
        clauses = tree.parts if tree.kind == "&" else (tree,)
        return {text[clause.start : clause.end]: _condition(clause) for clause in clauses}
    except Unreadable as error:
        rest = text[error.position :].strip()
        place = f"at {rest[:30]!r}" if rest else "at its end"
        raise SettingError(f"where cannot be read {place}: it needs {error.wanted} there") from None


def columns_of(condition: Expression) -> Iterator[str]:
    for kind, column, *rest in leaves(condition):
        yield column
        if kind == "test" and rest[1].kind == "column":
            yield rest[1].value


def _condition(node: Node) -> Expression:
    node = node.bare
    if node.kind in ("&", "|", "!"):
        return (node.kind, *map(_condition, node.parts))
    if node.kind == "chain":
        return ("&", *map(_condition, node.parts))
    if node.kind in _MIRRORED:
        return _test(node.parts[0], node.kind, node.parts[1])
    if node.kind == "missing":
        return ("missing", _column(node.parts[0]))
    if node.kind not in ("in", "%in%"):
        _fail(node, "a column with a comparison such as >=, 'in', 'between' or 'is missing'")
    column, listed = node.parts
    _column(column)
    members = syntax.members_of(listed) or _fail(listed, "at least one value")
    # For a gap, SQL's `in` is unknown, as `==` is, while R's %in% is false.
    joined = "|" if node.kind == "in" else "%in%"
    return (joined, *(_test(column, "==", member) for member in members))


def _test(left: Node, relation: str, right: Node) -> Expression:
    first, second = _operand(left), _operand(right)
    if first.kind != "column":
        if second.kind != "column":
            raise SettingError(
                f"where compares {first.value!r} with {second.value!r}, and neither is a column: "
                "put a column's name in backticks, as in `blood pressure` > 140"
            )
        first, relation, second = second, _MIRRORED[relation], first
    if relation == "!=":
        return ("!", ("test", first.value, "==", second))
    return ("test", first.value, relation, second)


def _operand(node: Node) -> Operand:
    node = node.bare
    if (number := syntax.signed_number(node)) is not None:
        return Operand("number", number)
    if node.kind in ("text", "truth"):
        return Operand("text", node.text)
    if node.kind != "name":
        _fail(node, "a column, a number or a text in quotes, with no arithmetic,")
    return Operand("column", node.text)


def _column(node: Node) -> str:
    if (operand := _operand(node)).kind != "column":
        _fail(node, "a column")
    return operand.value


def _fail(node: Node, wanted: str) -> NoReturn:
    raise Unreadable(node.start, wanted)
