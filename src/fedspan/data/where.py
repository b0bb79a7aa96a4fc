"""Row filters such as `age >= 18 and sex == 'female'`. They are parsed here, and never evaluated.

filter = term {"or" term}
term   = factor {"and" factor}
factor = "not" factor | "(" filter ")" | test
test   = operand comparison operand [comparison operand]
       | column ["not"] "in" "(" value {"," value} ")"
       | column ["not"] "between" value "and" value
       | column "is" ["not"] "missing"
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NoReturn

from fedspan.core.errors import SettingError
from fedspan.data import numerals

MAX_LENGTH = 10_000
MAX_DEPTH = 30

_TOKEN = re.compile(
    rf"""\s*(?:(?P<text>'[^']*'|"[^"]*"|[‘“„][^’”“]*[’”“]|\d{{4}}-\d\d-\d\d\b)
    |(?P<number>{numerals.PLAIN}(?![\w.]))
    |(?P<column>`[^`]+`|[^\W\d][\w.]*)
    |(?P<sign><=|>=|==|!=|<>|&&|\|\||[<>=≤≥≠&|!(),\[\]]))""",
    re.VERBOSE,
)
_SPELLINGS = {"=": "==", "<>": "!=", "≠": "!=", "≤": "<=", "≥": ">=", "[": "(", "]": ")"}
_SPELLINGS |= {"&": "and", "&&": "and", "|": "or", "||": "or", "!": "not", "null": "missing"}
_WORDS = {"and", "or", "not", "in", "between", "is", "missing", "null"}
#: Each comparison, with the one that says the same from right to left.
_MIRRORED = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}


@dataclass(frozen=True)
class Operand:
    #: "column", "number" or "text".
    kind: str
    value: str


@dataclass(frozen=True)
class Test:
    column: str
    #: A comparison, "in" or "missing".
    relation: str
    others: tuple[Operand, ...] = ()


@dataclass(frozen=True)
class Logic:
    #: "and", "or" or "not".
    word: str
    parts: tuple["Test | Logic", ...]


Condition = Test | Logic


def parse_where(text: object) -> dict[str, Condition]:
    """The conditions that a row must all meet, by their own text."""
    if not isinstance(text, str) or not 0 < len(text.strip()) <= MAX_LENGTH:
        raise SettingError(
            f"where takes a condition such as 'age >= 18', of up to {MAX_LENGTH:,} characters"
        )
    return _Parser(text.strip()).clauses()


def tests_of(condition: Condition) -> Iterator[Test]:
    if isinstance(condition, Test):
        yield condition
    else:
        for part in condition.parts:
            yield from tests_of(part)


def columns_of(condition: Condition) -> Iterator[str]:
    for test in tests_of(condition):
        yield test.column
        yield from (other.value for other in test.others if other.kind == "column")


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._position, self._depth = text, 0, 0

    def clauses(self) -> dict[str, Condition]:
        clauses: dict[str, Condition] = {}
        while not clauses or self._take("and"):
            start, factor = self._position, self._factor()
            clauses[self._text[start : self._position].strip()] = factor
        if self._take("or"):
            first = Logic("and", tuple(clauses.values()))
            clauses = {self._text: Logic("or", (first, self._filter()))}
        if self._position < len(self._text):
            self._fail("'and', 'or' or the end")
        return clauses

    def _filter(self) -> Condition:
        return self._joined("or", lambda: self._joined("and", self._factor))

    def _joined(self, word: str, part: Callable[[], Condition]) -> Condition:
        parts = [part()]
        while self._take(word):
            parts.append(part())
        return Logic(word, tuple(parts))

    def _factor(self) -> Condition:
        if not (opening := self._take("not", "(")):
            return self._test()
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise SettingError(f"where nests more than {MAX_DEPTH} deep, which is the limit")
        inner = Logic("not", (self._factor(),)) if opening == "not" else self._filter()
        if opening == "(":
            self._expect(")")
        self._depth -= 1
        return inner

    def _test(self) -> Condition:
        left = self._operand()
        if sign := self._take(*_MIRRORED):
            tests = [self._comparison(left, sign, right := self._operand())]
            if sign := self._take(*_MIRRORED):
                tests.append(self._comparison(right, sign, self._operand()))
            return Logic("and", tuple(tests))
        word = self._take("is")
        negated = self._take("not")
        word = self._expect("missing") if word else self._take("in", "between")
        if word is None or left.kind != "column":
            self._fail("a comparison such as >=, 'in', 'between' or 'is missing'")
        test: Condition = Test(left.value, word)
        if word == "in":
            self._expect("(")
            values = [self._operand()]
            while self._take(","):
                values.append(self._operand())
            self._expect(")")
            test = Test(left.value, word, tuple(values))
        elif word == "between":
            low, _, high = self._operand(), self._expect("and"), self._operand()
            test = Logic("and", (Test(left.value, ">=", (low,)), Test(left.value, "<=", (high,))))
        return Logic("not", (test,)) if negated else test

    def _comparison(self, left: Operand, sign: str, right: Operand) -> Test:
        if left.kind == "column":
            return Test(left.value, sign, (right,))
        if right.kind != "column":
            raise SettingError(
                f"where compares {left.value!r} with {right.value!r}, and neither is a column: "
                "put a column's name in backticks, as in `blood pressure` > 140"
            )
        return Test(right.value, _MIRRORED[sign], (left,))

    def _operand(self) -> Operand:
        token = _TOKEN.match(self._text, self._position)
        if token is None or token["sign"] or (token["column"] or "").lower() in _WORDS:
            self._fail("a column, a number or a text in quotes")
        kind, self._position = str(token.lastgroup), token.end()
        return Operand(kind, token[kind][1:-1] if token[kind][0] in "'\"`‘“„" else token[kind])

    def _take(self, *wanted: str) -> str | None:
        token = _TOKEN.match(self._text, self._position)
        word = token[0].strip().lower() if token else ""
        if token is None or (word := _SPELLINGS.get(word, word)) not in wanted:
            return None
        self._position = token.end()
        return word

    def _expect(self, word: str) -> str:
        return self._take(word) or self._fail(repr(word))

    def _fail(self, wanted: str) -> NoReturn:
        rest = self._text[self._position :].strip()
        place = f"at {rest[:30]!r}" if rest else "at its end"
        raise SettingError(f"where cannot be read {place}: it needs {wanted} there")
