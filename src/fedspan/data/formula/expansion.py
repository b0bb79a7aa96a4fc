"""The right side of a formula, expanded into a list of terms as R's `terms` does it."""

from collections.abc import Collection, Iterable, Sequence

from fedspan.data.formula.grammar import Factor, Side, invalid
from fedspan.data.syntax import Node

MAX_TERMS = 2_000
MAX_ORDER = 6

#: The factors whose product is one term.
Term = tuple[Factor, ...]
#: Terms while they are expanded: each is the set of its factors' numbers.
_Terms = list[frozenset[int]]

_FOR_OTHER_MODELS = {
    "Surv": "has Surv(), which is for a Cox model",
    "strata": "has strata(), which is for a Cox model",
    "cluster": "has cluster(), but this model takes clusters as a setting, if at all",
    "|": "has a random effect, (... | ...), which is for a mixed model",
}


def check_special(special: str, accepted: Collection[str]) -> None:
    if special not in accepted:
        raise invalid(_FOR_OTHER_MODELS[special])


class RightSide:
    """What stands right of the ~. `specials` and `others` are as for `Formula`."""

    def __init__(self, side: Side, specials: Collection[str], others: Sequence[str]) -> None:
        self._side, self._specials, self._others = side, specials, others
        #: Each factor's number, in the order in which they first appear.
        self.numbers: dict[Factor, int] = {}
        self.intercept, self.dotted = True, False
        #: The columns in strata() and in cluster(), and under "|" those after the bar.
        self.named: dict[str, list[str]] = {}
        #: The terms before the bar of `(1 + x | site)`.
        self.random: str | None = None
        try:
            expanded = self._sum(side.tree, outermost=True)
        except RecursionError:
            raise invalid("has more operators in one term than the limit") from None
        factors = list(self.numbers)
        #: With the offsets. Terms of fewer factors come first.
        self.terms = [tuple(factors[n] for n in sorted(term)) for term in sorted(expanded, key=len)]
        for term in self.terms:
            if len(term) > MAX_ORDER:
                raise invalid(
                    f"has an interaction of more than {MAX_ORDER} factors, which is the limit"
                )
            if len(term) > 1 and any(factor.kind == "offset" for factor in term):
                raise invalid("has an offset inside an interaction")

    def _sum(self, node: Node, removed: bool = False, outermost: bool = False) -> _Terms:
        """The terms of `a + b - c`. `removed` says that all of it stands after a minus."""
        steps = []
        # A loop, since a long sum is too deep a tree to walk.
        while node.kind in ("+", "-") and len(node.parts) == 2:
            steps.append((node.kind, node.parts[1]))
            node = node.parts[0]
        terms: dict[frozenset[int], None] = {}
        for sign, part in [("+", node), *reversed(steps)]:
            for term in self._summand(part, removed != (sign == "-"), outermost):
                if sign == "+":
                    terms[term] = None
                else:
                    terms.pop(term, None)
            _check_count(len(terms))
        return list(terms)

    def _summand(self, node: Node, removed: bool, outermost: bool) -> _Terms:
        if node.kind == "number" and node.text in ("0", "1"):
            self.intercept = (node.text == "1") != removed
            return []
        if node.kind in ("+", "-") and len(node.parts) == 1:
            terms = self._sum(node.parts[0], removed != (node.kind == "-"), outermost)
            return terms if node.kind == "+" else []
        if node.kind == "brackets" and not _is_special(node):
            return self._sum(node.parts[0], removed)
        if _is_special(node) and outermost and not removed:
            self._take_special(node.bare)
            return []
        return self._product(node)

    def _product(self, node: Node) -> _Terms:
        if _is_special(node):
            raise invalid(f"must add {self._side.label(node)!r} on its own, with +")
        if self._side.is_dot(node):
            self.dotted = True
            return [self._single(Factor.of_column(name)) for name in self._others]
        if node.kind in ("name", "call", "truth"):
            return [self._single(self._side.factor(node))]
        if node.kind == "brackets":
            return self._sum(node.parts[0])
        if node.kind == "^":
            return self._power(*node.parts)
        if node.kind not in (":", "*", "/", "%in%"):
            raise invalid(
                f"has {self._side.label(node)[:80]!r} among its terms: a computation goes inside "
                "I(), as in I(2 * dose)"
            )
        left, right = map(self._product, node.parts)
        if node.kind == ":":
            return _crossed(left, right)
        if node.kind == "*":
            return _distinct([*left, *right, *_crossed(left, right)])
        # Nesting is within all the factors of the outer side together.
        if node.kind == "/":
            return _distinct([*left, *_crossed([frozenset().union(*left)], right)])
        return _crossed(left, [frozenset().union(*right)])

    def _power(self, base: Node, exponent: Node) -> _Terms:
        if base.kind == "name" and not self._side.is_dot(base):
            raise invalid("has a power of one column, which is that column: write I(age^2)")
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

    def _single(self, factor: Factor) -> frozenset[int]:
        """The term that is just this factor."""
        return frozenset([self.numbers.setdefault(factor, len(self.numbers))])

    def _take_special(self, node: Node) -> None:
        special = node.text if node.kind == "call" else "|"
        check_special(special, self._specials)
        columns = node.parts
        if special == "|":
            if self.random is not None or len(columns) != 2:
                raise invalid(
                    "can have one random part, with one bar, as in (1 + dose | site) or "
                    "(1 | site/patient)"
                )
            self.random = " ".join(token.text for token in self._side.tokens_of(columns[0]))
            columns = columns[1].parts if columns[1].kind == "/" else columns[1:]
        if not columns or any(column.kind != "name" for column in columns):
            raise invalid(f"has {self._side.label(node)!r} where a column's name belongs")
        self.named.setdefault(special, []).extend(column.text for column in columns)


def _is_special(node: Node) -> bool:
    """Whether it is strata(), cluster() or a random part, none of which makes a column."""
    if node.kind == "brackets":
        return node.parts[0].kind == "|"
    return node.kind == "call" and node.text in ("strata", "cluster")


def _crossed(left: _Terms, right: _Terms) -> _Terms:
    _check_count(len(left) * len(right))
    return _distinct(first | second for first in left for second in right)


def _distinct(terms: Iterable[frozenset[int]]) -> _Terms:
    return list(dict.fromkeys(terms))


def _check_count(terms: int) -> None:
    if terms > MAX_TERMS:
        raise invalid(f"could expand to more than {MAX_TERMS:,} terms, which is the limit")
