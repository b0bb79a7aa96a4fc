"""Row filters such as `age >= 18 and sex == 'female'`, and derived variables, as expressions.

Both are worked out from a site's own table, by `Selection`. Beside the grammar's leaves they have
`("test", column, relation, operand)`, which compares a column in whatever way its file writes it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from fedspan.core.errors import SettingError
from fedspan.data import syntax
from fedspan.data.expressions import CONDITIONS, Expression, leaves
from fedspan.data.grammar import Reader, function_of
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
    tree, clauses = _tree(text, "where", "a condition such as 'age >= 18'"), {}
    for clause in tree.parts if tree.kind == "&" else (tree,):
        own = str(text)[clause.start : clause.end]
        reader = _TableReader(f"where has {own[:80]!r}")
        clauses[own] = reader.variable(reader.number(clause))
        if not _is_condition(clauses[own]):
            raise reader.invalid(
                "but needs a comparison there, such as == 1, >=, 'in', 'between' or 'is missing'"
            )
    return clauses


def parse_variable(name: object, text: object) -> Expression:
    """A derived variable. `("factor", x)` makes a category of whatever values x has."""
    if not isinstance(name, str) or not name.strip() or name != name.strip():
        raise SettingError(f"derive needs a name for each variable, not {name!r}")
    node = _tree(text, f"derive: {name!r}", "an expression such as 'days / 365.25'").bare
    reader = _TableReader(f"derive: {name!r} is {str(text)[:80]!r}")
    if function_of(node) == "factor" and len(node.parts) == 1:
        return ("factor", reader.variable(reader.value(reader.arguments(node, ["x"])["x"])))
    return reader.variable(reader.value(node))


def columns_of(condition: Expression) -> Iterator[str]:
    """The columns that it reads, some of them more than once."""
    if condition[0] == "factor":
        condition = condition[1]
    for kind, column, *rest in leaves(condition):
        yield column
        if kind == "test" and rest[1].kind == "column":
            yield rest[1].value


def _tree(text: object, subject: str, example: str) -> Node:
    if not isinstance(text, str) or not 0 < len(text.strip()) <= MAX_LENGTH:
        raise SettingError(f"{subject} takes {example}, of up to {MAX_LENGTH:,} characters")
    try:
        return syntax.parse(syntax.tokenize(text, is_filter=True))
    except Unreadable as error:
        rest = text[error.position :].strip()
        place = f"at {rest[:30]!r}" if rest else "at its end"
        problem = f"cannot be read {place}: it needs {error.wanted} there"
        raise SettingError(f"{subject} {problem}") from None


def _is_condition(expression: Expression) -> bool:
    if expression[0] in ("&", "|", "!"):
        return all(map(_is_condition, expression[1:]))
    return expression[0] in ("test", "missing", *CONDITIONS)


class _TableReader(Reader):
    """The grammar with the words of SQL, and with tests of columns."""

    def comparison(self, left: Node, sign: str, right: Node) -> Expression:
        first, second = _operand(left), _operand(right)
        if first is None or second is None:
            return super().comparison(left, sign, right)
        if first.kind != "column":
            if second.kind != "column":
                raise self.invalid(
                    f"which compares {first.value!r} with {second.value!r}, and neither is a "
                    "column: put a column's name in backticks, as in `blood pressure` > 140"
                )
            first, sign, second = second, _MIRRORED[sign], first
        if sign == "!=":
            return ("!", ("test", first.value, "==", second))
        return ("test", first.value, sign, second)

    def _number(self, node: Node) -> Expression:
        if node.kind in ("&", "|", "chain"):
            # Else `stage == 1 or 2` would hold in every row.
            joined = (self.variable(self.number(part)) for part in node.parts)
            return (node.kind.replace("chain", "&"), *joined)
        if node.kind == "missing":
            return self._call(Node("call", "is.na", node.parts))
        if node.kind == "in":
            # For a missing value, SQL's `in` is unknown, as `==` is, while R's %in% is false.
            return ("|", *self.membership(*node.parts))
        return super()._number(node)


def _operand(node: Node) -> Operand | None:
    """None for a value that is computed."""
    node = node.bare
    if (number := syntax.signed_number(node)) is not None:
        return Operand("number", number)
    if node.kind in ("text", "truth"):
        return Operand("text", node.text)
    return Operand("column", node.text) if node.kind == "name" else None
