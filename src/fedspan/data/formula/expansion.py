"""The algebra of a formula's right side, as R's `terms` does it: from signs to a list of terms.

Here the factors are only their names, and a term is a set of them.
"""

from collections.abc import Iterable
from functools import lru_cache

from fedspan.data import syntax
from fedspan.data.formula.grammar import invalid
from fedspan.data.syntax import Node, Unreadable

MAX_TERMS = 2_000
MAX_ORDER = 6

Names = frozenset[str]

_OUT_OF_PLACE = (
    "has a sign, bracket or term out of place: join terms with +, * or :, put arithmetic "
    "inside I(), and put a column's name between backticks if it has spaces"
)


@lru_cache
def expand(signs: str) -> tuple[bool, list[Names]]:
    """Whether there is an intercept, and the terms, with those of fewer factors first."""
    expansion = _Expansion()
    try:
        terms = expansion.sum(syntax.parse(syntax.tokenize(signs)))
    except (Unreadable, RecursionError):
        raise invalid(_OUT_OF_PLACE) from None
    return expansion.intercept, sorted(terms, key=len)


class _Expansion:
    def __init__(self) -> None:
        self.intercept = True

    def sum(self, node: Node, removed: bool = False) -> list[Names]:
        """The terms of `a + b - c`. `removed` says that all of it stands after a minus."""
        steps = []
        # A loop, since a long sum is too deep a tree to walk.
        while node.kind in ("+", "-") and len(node.parts) == 2:
            steps.append((node.kind, node.parts[1]))
            node = node.parts[0]
        terms: dict[Names, None] = {}
        for sign, part in [("+", node), *reversed(steps)]:
            for term in self._summand(part, removed != (sign == "-")):
                if sign == "+":
                    terms[term] = None
                else:
                    terms.pop(term, None)
            _check_count(len(terms))
        return list(terms)

    def _summand(self, node: Node, removed: bool) -> list[Names]:
        if node.kind == "number" and node.text in ("0", "1"):
            self.intercept = (node.text == "1") != removed
            return []
        if node.kind in ("+", "-") and len(node.parts) == 1:
            terms = self.sum(node.parts[0], removed != (node.kind == "-"))
            return terms if node.kind == "+" else []
        if node.kind == "brackets":
            return self.sum(node.parts[0], removed)
        return self._product(node)

    def _product(self, node: Node) -> list[Names]:
        if node.kind == "name":
            return [frozenset([node.text])]
        if node.kind == "number":
            raise invalid("has a number as a term: arithmetic goes inside I(), as in I(2 * dose)")
        if node.kind == "brackets":
            return self.sum(node.parts[0])
        if node.kind == "list" and not node.parts:
            return []
        if node.kind == "^":
            return self._power(*node.parts)
        if node.kind not in (":", "*", "/", "%in%"):
            raise invalid(_OUT_OF_PLACE)
        left, right = map(self._product, node.parts)
        if node.kind == ":":
            return _crossed(left, right)
        if node.kind == "*":
            return _distinct([*left, *right, *_crossed(left, right)])
        # Nesting is within all the factors of the outer side together.
        if node.kind == "/":
            return _distinct([*left, *_crossed([frozenset().union(*left)], right)])
        return _crossed(left, [frozenset().union(*right)])

    def _power(self, base: Node, exponent: Node) -> list[Names]:
        power = exponent.text if exponent.kind == "number" else ""
        if not (power.isdigit() and 0 < int(power) <= MAX_ORDER):
            raise invalid(
                f"needs a whole number from 1 to {MAX_ORDER} after ^, as in (a + b + c)^2"
            )
        terms = factors = self._product(base)
        _check_count(len(factors) ** int(power))
        for _ in range(int(power) - 1):
            terms = _crossed(factors, terms)
        return terms


def _crossed(left: list[Names], right: list[Names]) -> list[Names]:
    _check_count(len(left) * len(right))
    return _distinct(first | second for first in left for second in right)


def _distinct(terms: Iterable[Names]) -> list[Names]:
    return list(dict.fromkeys(terms))


def _check_count(terms: int) -> None:
    if terms > MAX_TERMS:
        raise invalid(f"could expand to more than {MAX_TERMS:,} terms, which is the limit")
