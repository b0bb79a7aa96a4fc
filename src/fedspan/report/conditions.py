"""A row filter in words, for a paper: `age >= 18` becomes "age was at least 18"."""

from collections.abc import Callable

from fedspan.data import syntax
from fedspan.data.syntax import Node

#: Each comparison, and its opposite.
_WORDS = {
    "==": ("", "not "),
    "!=": ("not ", ""),
    ">=": ("at least ", "below "),
    "<": ("below ", "at least "),
    "<=": ("at most ", "above "),
    ">": ("above ", "at most "),
}


class _NotSimple(Exception):
    """The condition computes something."""


def in_words(condition: str, title: Callable[[str], str] = str, holds: bool = True) -> str | None:
    """The condition, or its opposite, as a clause. None unless it only tests columns."""
    try:
        return _clause(syntax.parse(syntax.tokenize(condition, is_filter=True)), title, holds)
    except (_NotSimple, syntax.Unreadable):
        return None


def _clause(node: Node, title: Callable[[str], str], holds: bool, within: str = "") -> str:
    node = node.bare
    if node.kind == "!":
        return _clause(node.parts[0], title, not holds, within)
    if node.kind == "chain" and (ends := _range(node)):
        column = _column(node.parts[0].parts[0], title)
        return f"{column} was {'from' if holds else 'outside'} {ends}"
    if node.kind in ("&", "|", "chain"):
        word = "and" if (node.kind != "|") == holds else "or"
        text = f" {word} ".join(_clause(part, title, holds, word) for part in node.parts)
        return text if within in ("", word) else f"({text})"
    if node.kind == "missing" or (node.kind, node.text, len(node.parts)) == ("call", "is.na", 1):
        return f"{_column(node.parts[0], title)} was {'missing' if holds else 'known'}"
    if node.kind in ("in", "%in%"):
        *first, last = (_value(member, title) for member in syntax.members_of(node.parts[1]))
        values = f"{', '.join(first)} or {last}" if first else last
        return f"{_column(node.parts[0], title)} was {'' if holds else 'not '}{values}"
    if node.kind not in _WORDS:
        raise _NotSimple
    left, right = (part.bare for part in node.parts)
    sign = node.kind
    if left.kind != "name":
        left, right, sign = right, left, sign.translate(str.maketrans("<>", "><"))
    return f"{_column(left, title)} was {_WORDS[sign][not holds]}{_value(right, title)}"


def _range(chain: Node) -> str | None:
    """The ends of a `between`."""
    if [link.kind for link in chain.parts] != [">=", "<="]:
        return None
    (column, low), (same, high) = (link.parts for link in chain.parts)
    return f"{_value(low, str)} to {_value(high, str)}" if column == same else None


def _column(node: Node, title: Callable[[str], str]) -> str:
    if node.bare.kind != "name":
        raise _NotSimple
    return title(node.bare.text)


def _value(node: Node, title: Callable[[str], str]) -> str:
    if (node := node.bare).kind == "truth":
        return node.text.lower()
    if node.kind == "text":
        return f"“{node.text}”"
    return syntax.signed_number(node) or _column(node, title)
