"""The one parser of formulas, filters and derived variables, with R's order of operators.

It knows only the shape of an expression. What a name or a function means is settled by
`grammar`, and no part of the text is ever given to Python.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn

from fedspan.data import numerals

MAX_DEPTH = 30
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")

#: The operators between two values, from the loosest to the tightest, as in R's `?Syntax`.
_BINDING = {"|": 1, "&": 2, **dict.fromkeys(COMPARISONS, 4), "+": 5, "-": 5, "*": 6, "/": 6}
_BINDING |= {"%in%": 7, ":": 8, "^": 10}
#: The operators before one value.
_PREFIX_BINDING = {"!": 3, "-": 9, "+": 9}
#: A filter's `x in (...)`, `x between a and b` and `x is missing` bind as comparisons do.
_BINDING |= dict.fromkeys(("in", "between", "is", "!"), _BINDING["=="])
_CLOSING = {"(": ")", "[": "]"}

_TOKENS = rf"""(?P<quoted>`[^`]+`)|(?P<text>"[^"]*"|'[^']*'|[“„][^”“]*[”“]|‘[^’]*’)
    |(?:(?:base|splines|stats|survival)::)?(?P<name>(?:[^\W\d]|\.(?!\d))[\w.]*)
    |(?P<number>(?![+-])(?a:{numerals.PLAIN})(?![\w.]))
    |(?P<sign>%in%|\*\*|[<>=!]=|[-+*/:^~()\[\],=<>&|!])"""
_TOKEN = re.compile(rf"\s*(?:{_TOKENS})", re.VERBOSE)
#: A filter may also have dates without quotes, and the signs and words of SQL.
_FILTER_TOKEN = re.compile(
    rf"\s*(?:(?P<date>\d{{4}}-\d\d-\d\d\b)|(?P<other><>|&&|\|\||[≤≥≠])|{_TOKENS})", re.VERBOSE
)
_FILTER_SIGNS = {"=": "==", "<>": "!=", "≠": "!=", "≤": "<=", "≥": ">=", "&&": "&", "||": "|"}
_FILTER_SIGNS |= {"and": "&", "or": "|", "not": "!", "null": "missing"}
_FILTER_SIGNS |= {word: word for word in ("in", "between", "is", "missing")}


class Unreadable(Exception):
    """The text cannot be read from `position` on. The caller words the message."""

    def __init__(self, position: int, wanted: str) -> None:
        super().__init__(position, wanted)
        self.position, self.wanted = position, wanted


class Token(NamedTuple):
    #: "name", "quoted" (in backticks), "text" (in quotes), "number", "date" or "sign".
    kind: str
    text: str
    start: int = 0
    end: int = 0

    @property
    def name(self) -> str:
        return self.text.strip("`")


@dataclass(frozen=True)
class Node:
    """A value, or an operation on `parts`.

    Attributes:
        kind: "name", "number", "text", "truth", "call", "argument" for `name = value` in a call,
            "list", "brackets", "chain" for `a < b < c`, "missing", or an operator's sign.
        text: The value as written; of a call, its function; of an argument, its name.
        start, end: Where it stands in the text.
    """

    kind: str
    text: str = ""
    parts: tuple["Node", ...] = ()
    start: int = 0
    end: int = 0

    @property
    def bare(self) -> "Node":
        """The node without any brackets around it."""
        return self.parts[0].bare if self.kind == "brackets" else self


def tokenize(text: str, is_filter: bool = False) -> list[Token]:
    pattern, signs = (_FILTER_TOKEN, _FILTER_SIGNS) if is_filter else (_TOKEN, {})
    tokens, position, text = [], 0, text.rstrip()
    while position < len(text):
        if (match := pattern.match(text, position)) is None:
            raise Unreadable(position, "a column, a number, a text in quotes or a sign")
        kind = str(match.lastgroup)
        token = Token(kind, match[kind], *match.span(kind))
        if sign := signs.get(token.text.lower()):
            token = token._replace(kind="sign", text=sign)
        tokens.append(token)
        position = token.end
    return tokens


def parse(tokens: Sequence[Token]) -> Node:
    """The tree of one whole expression."""
    parser = _Parser(tokens)
    tree = parser.expression()
    if parser.next.kind != "end":
        parser.fail("an operator or the end")
    return tree


class _Parser:
    """Reads by precedence climbing: an operand takes in the operators that bind more tightly."""

    def __init__(self, tokens: Sequence[Token]) -> None:
        end = tokens[-1].end if tokens else 0
        self._tokens = [*tokens, Token("end", "", end, end)]
        self._position = self._depth = 0

    @property
    def next(self) -> Token:
        return self._tokens[self._position]

    def fail(self, wanted: str) -> NoReturn:
        raise Unreadable(self.next.start, wanted)

    def expression(self, outer_binding: int = 0) -> Node:
        left = self._operand()
        while _BINDING.get(sign := self._sign, 0) > outer_binding:
            if sign in ("|", "&"):
                left = self._joined(left, sign)
            elif sign in COMPARISONS:
                left = self._comparison(left)
            elif sign in ("in", "between", "is", "!"):
                left = self._worded_test(left)
            else:
                self._take(sign)
                # Only powers group from the right: a^b^c is a^(b^c).
                binding = _BINDING[sign]
                right = self._nested(binding - 1) if sign == "^" else self.expression(binding)
                left = self._node(sign, left.start, left, right)
        return left

    @property
    def _sign(self) -> str:
        return self.next.text.replace("**", "^") if self.next.kind == "sign" else ""

    def _take(self, sign: str) -> bool:
        found = self._sign == sign
        self._position += found
        return found

    def _expect(self, sign: str) -> None:
        if not self._take(sign):
            self.fail(repr(sign))

    def _node(self, kind: str, start: int, *parts: Node, text: str = "") -> Node:
        """A node that ends with the last token taken."""
        return Node(kind, text, parts, start, self._tokens[self._position - 1].end)

    def _operand(self) -> Node:
        token, sign = self.next, self._sign
        if token.kind == "end" or (sign and sign not in (*_PREFIX_BINDING, *_CLOSING)):
            self.fail("a column, a number or a text in quotes")
        self._position += 1
        if sign in _PREFIX_BINDING:
            return self._node(sign, token.start, self._nested(_PREFIX_BINDING[sign]))
        if sign:
            items = self._items(_CLOSING[sign])
            grouping = sign == "(" and len(items) == 1
            return self._node("brackets" if grouping else "list", token.start, *items)
        if token.kind == "name" and self._take("("):
            return self._node("call", token.start, *self._items(")", named=True), text=token.text)
        if token.kind in ("text", "date"):
            text = token.text[1:-1] if token.kind == "text" else token.text
            return self._node("text", token.start, text=text)
        if token.text in ("TRUE", "FALSE", "True", "False"):
            return self._node("truth", token.start, text=token.text.upper())
        kind = "number" if token.kind == "number" else "name"
        return self._node(kind, token.start, text=token.name)

    def _nested(self, outer_binding: int = 0) -> Node:
        if self._depth == MAX_DEPTH:
            self.fail(f"to keep within the limit of {MAX_DEPTH} levels of nesting")
        self._depth += 1
        inner = self.expression(outer_binding)
        self._depth -= 1
        return inner

    def _items(self, closing: str, named: bool = False) -> list[Node]:
        items: list[Node] = []
        while not self._take(closing):
            items.append(self._argument() if named else self._nested())
            if not (self._take(",") or self._sign == closing):
                self.fail(repr(closing))
        return items

    def _argument(self) -> Node:
        name, sign = self.next, self._tokens[min(self._position + 1, len(self._tokens) - 1)]
        # A filter reads = as ==, but not here.
        is_single = sign.kind == "sign" and sign.text in ("=", "==") and sign.end - sign.start == 1
        if not (name.kind in ("name", "quoted") and is_single):
            return self._nested()
        self._position += 2
        return self._node("argument", name.start, self._nested(), text=name.name)

    def _joined(self, first: Node, sign: str) -> Node:
        """`a & b & c` as one node, so that a long filter is no deep tree."""
        parts = [first]
        while self._take(sign):
            parts.append(self.expression(_BINDING[sign]))
        return self._node(sign, first.start, *parts)

    def _comparison(self, left: Node) -> Node:
        links = []
        while (sign := self._sign) in COMPARISONS:
            self._take(sign)
            right = self.expression(_BINDING[sign])
            links.append(self._node(sign, left.start, left, right))
            left = right
        return links[0] if len(links) == 1 else self._node("chain", links[0].start, *links)

    def _worded_test(self, left: Node) -> Node:
        """`x in (...)`, `x between a and b` or `x is missing`, each also with `not`."""
        asks_for_gap, negated = self._take("is"), self._take("!")
        if asks_for_gap:
            self._expect("missing")
            test = self._node("missing", left.start, left)
        elif self._take("between"):
            low = self.expression(_BINDING["between"])
            self._expect("&")
            high = self.expression(_BINDING["between"])
            links = (
                self._node(">=", left.start, left, low),
                self._node("<=", left.start, left, high),
            )
            test = self._node("chain", left.start, *links)
        else:
            self._expect("in")
            test = self._node("in", left.start, left, self._operand())
        return replace(test, kind="!", parts=(test,)) if negated else test


def signed_number(node: Node) -> str | None:
    """The text of a number, with its sign if it has one; None for any other node."""
    node = node.bare
    if node.kind in ("-", "+") and len(node.parts) == 1 and node.parts[0].kind == "number":
        return node.kind + node.parts[0].text
    return node.text if node.kind == "number" else None


def members_of(node: Node) -> tuple[Node, ...]:
    """The members of `c(a, b)`, `(a, b)` or `[a, b]`. Any other value is a list of one.

    A range of up to 1,000 whole numbers, such as `1:3`, is written out.
    """
    node = node.bare
    is_list = node.kind == "list" or (node.kind == "call" and node.text == "c")
    members: list[Node] = []
    for item in node.parts if is_list else (node,):
        ends = [signed_number(end) or "" for end in item.parts] if item.kind == ":" else [""]
        if all(re.fullmatch(r"[+-]?\d{1,15}", end) for end in ends):
            low, high = sorted(map(int, ends))
            if high - low < 1_000:
                members += [Node("number", str(number)) for number in range(low, high + 1)]
                continue
        members.append(item)
    return tuple(members)
