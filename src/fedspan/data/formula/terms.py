"""From a formula's text to its outcome and terms.

formulaic chooses each factor's coding. It would evaluate any Python, so it is given only stand-ins
for the factors, which are named f0, f1 and so on.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import pandas as pd

from fedspan.data.expressions import Expression, compares, leaves
from fedspan.data.formula.expansion import MAX_ORDER, expand
from fedspan.data.formula.grammar import Factor, invalid, parse_factor, spell, tokenize
from fedspan.data.schema import Kind
from fedspan.data.syntax import Token

MAX_LENGTH = 4_000

Term = tuple[Factor, ...]
#: Columns of the matrix: the products of these factors' columns. A category marked True leaves
#: out its reference level.
Block = tuple[tuple[Factor, bool], ...]

_ELSEWHERE = {
    "Surv": "has Surv(), which is for a Cox model",
    "strata": "has strata(), which is for a Cox model",
    "cluster": "has cluster(), but this model takes clusters as a setting, if at all",
    "|": "has a random effect, (... | ...), which is for a mixed model",
}


@dataclass
class _Parsed:
    outcome: list[Factor] = field(default_factory=list)
    factors: dict[Factor, int] = field(default_factory=dict)
    terms: list[Term] = field(default_factory=list)
    intercept: bool = False
    named: dict[str, list[str]] = field(default_factory=dict)
    random: str | None = None
    dotted: bool = False

    def stand_in(self, factor: Factor) -> str:
        return f"f{self.factors.setdefault(factor, len(self.factors))}"


@dataclass(frozen=True)
class Formula:
    """A checked formula, such as `Formula("log(cost) ~ age * sex + ns(bmi, df=3)")`.

    Args:
        specials: What the model accepts beyond plain terms: "Surv", "strata", "cluster", "|".
        others: The columns that "." stands for, once they are known: see `over`.
    """

    text: str
    specials: tuple[str, ...] = ()
    others: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise invalid(f"must be text such as 'y ~ age + sex', not {self.text!r}")
        if len(self.text) > MAX_LENGTH:
            raise invalid(f"is longer than {MAX_LENGTH:,} characters, which is the limit")
        if self.target is not None and self.target in self.columns:
            raise invalid(f"has {self.target!r} on both sides")

    @property
    def dotted(self) -> bool:
        """Whether it has "." for all columns that play no other part."""
        return self._parsed.dotted

    def over(self, columns: Sequence[str]) -> "Formula":
        """The formula with any "." standing for these columns."""
        return replace(self, others=tuple(columns)) if self.dotted else self

    @property
    def outcome(self) -> list[Factor]:
        """What stands left of the ~: nothing, one factor, or the arguments of Surv()."""
        return self._parsed.outcome

    @property
    def target(self) -> str | None:
        """The column that the outcome is made from; for Surv(), the status."""
        return self.outcome[-1].columns[0] if self.outcome else None

    @property
    def computes_outcome(self) -> bool:
        return bool(self.outcome) and self.outcome[-1].column is None

    def target_kind(self, usual: Kind) -> Kind:
        """How the target's column is read, given how the model reads one that stands alone."""
        if not self.computes_outcome:
            return usual
        labelled = any(leaf[0] == "is" for leaf in leaves(self.outcome[-1].expression))
        return "category" if labelled else "number"

    @property
    def intercept(self) -> bool:
        return self._parsed.intercept

    @property
    def terms(self) -> list[Term]:
        """The terms in R's order, without the intercept and offsets."""
        return [term for term in self._parsed.terms if term[0].kind != "offset"]

    @property
    def offsets(self) -> list[Factor]:
        return [term[0] for term in self._parsed.terms if term[0].kind == "offset"]

    @cached_property
    def factors(self) -> list[Factor]:
        used = {factor for term in self._parsed.terms for factor in term}
        return [factor for factor in self._parsed.factors if factor in used]

    @property
    def columns(self) -> list[str]:
        """The columns that the terms and offsets read."""
        return list(dict.fromkeys(leaf[1] for leaf in self._leaves))

    @property
    def categorical(self) -> list[str]:
        """The columns that are categories even if they hold numbers."""
        declared = [factor.label for factor in self.factors if factor.kind == "category"]
        return list(dict.fromkeys(declared + [leaf[1] for leaf in self._leaves if leaf[0] == "is"]))

    @property
    def compared(self) -> list[str]:
        """The columns of the terms that have a condition, such as a cut-off."""
        return [name for f in self.factors if compares(f.expression) for name in f.columns]

    def named(self, special: str) -> list[str]:
        """The columns in strata() or cluster(), or for "|" the one after the bar."""
        return self._parsed.named.get(special, [])

    @property
    def random(self) -> str | None:
        """The terms before the bar of `(1 + x | site)`."""
        return self._parsed.random

    def blocks(self, categories: Sequence[Factor], intercept: bool) -> list[list[Block]]:
        """For each term, the blocks that add its span to that of the terms before it."""
        names = {factor: f"f{number}" for number, factor in enumerate(self.factors)}
        factors = dict(zip(names.values(), names, strict=True))
        terms = ["1"] * intercept + [":".join(names[f] for f in term) for term in self.terms]
        if not self.terms:
            return []
        coded = _coding(tuple(terms), tuple(f in categories for f in names))[intercept:]
        return [
            [tuple((f, block[n]) for n, f in factors.items() if n in block) for block in blocks]
            for blocks in coded
        ]

    @property
    def _leaves(self) -> Iterator[Expression]:
        return (leaf for factor in self.factors for leaf in leaves(factor.expression))

    @cached_property
    def _parsed(self) -> _Parsed:
        sides = _split(tokenize(self.text), "~")
        if len(sides) > 2 or not sides[-1]:
            raise invalid("needs one ~ with terms after it, as in 'y ~ age + sex'")
        parsed = _Parsed(outcome=self._outcome(sides[0]) if len(sides) == 2 and sides[0] else [])
        signs = " ".join(self._signs(sides[-1], parsed))
        factors = list(parsed.factors)
        parsed.intercept, terms = expand(signs)
        for names in terms:
            term = [factors[n] for n in sorted(int(name[1:]) for name in names)]
            if len(term) > MAX_ORDER:
                raise invalid(
                    f"has an interaction of more than {MAX_ORDER} factors, which is the limit"
                )
            if len(term) > 1 and any(factor.kind == "offset" for factor in term):
                raise invalid("has an offset inside an interaction")
            parsed.terms.append(tuple(term))
        return parsed

    def _outcome(self, tokens: list[Token]) -> list[Factor]:
        parts = [tokens]
        if tokens[0].text == "Surv" and len(tokens) > 1 and _closing(tokens, 1) == len(tokens) - 1:
            self._allow("Surv")
            parts = _split(tokens[2:-1], ",")
            if len(parts) not in (2, 3) or any(len(part) != 1 for part in parts[:-1]):
                raise invalid("needs Surv(time, status) or Surv(start, stop, status), with columns")
        elif tokens[0].text == "cbind":
            raise invalid("has cbind(): give the share of successes, with the trials as weights")
        outcome = [parse_factor(part) for part in parts]
        last = outcome[-1]
        if last.kind != "value" or len(last.columns) > 1:
            raise invalid(
                f"has the outcome {last.label!r}, which must be one column or computed from one"
            )
        return outcome

    def _signs(self, tokens: list[Token], parsed: _Parsed) -> Iterator[str]:
        """The right side with a stand-in for each factor. Specials move into `parsed`."""
        position = depth = 0
        while position < len(tokens):
            token, start = tokens[position], position
            called = token.kind == "name" and spell(tokens[start + 1 : start + 2]) == "("
            end = _closing(tokens, start + called) if called or token.text == "(" else start
            inner = tokens[start + called + 1 : end]
            barred = token.text == "(" and len(_split(inner, "|")) > 1
            if barred or (called and token.text in ("strata", "cluster")):
                beside = spell(tokens[max(start - 1, 0) : start]), spell(tokens[end + 1 : end + 2])
                if depth or not (beside[0] in ("", "+") and beside[1] in ("", "+", "-")):
                    raise invalid(f"must add {spell(tokens[start : end + 1])!r} on its own, with +")
                self._special("|" if barred else token.text, inner, parsed)
                yield "( )"
            elif token.text == "." and not called:
                parsed.dotted = True
                others = [Factor(name, "value", ("column", name)) for name in self.others]
                yield f"( {' + '.join(map(parsed.stand_in, others))} )"
            elif token.kind in ("name", "quoted"):
                yield parsed.stand_in(parse_factor(tokens[start : end + 1]))
            elif token.text in ("**", "%in%", *"+-*/:^()") or token.text.isdigit():
                if token.text in ("^", "**") and tokens[start - 1].text not in (")", "."):
                    raise invalid("has a power of one column, which is that column: write I(age^2)")
                depth += (token.text == "(") - (token.text == ")")
                end = start
                yield token.text
            else:
                raise invalid(f"has {token.text!r} among its terms: a computation goes inside I()")
            position = end + 1

    def _special(self, name: str, inner: list[Token], parsed: _Parsed) -> None:
        self._allow(name)
        columns = _split(inner, "|" if name == "|" else ",")
        if name == "|":
            if parsed.random is not None or len(columns) != 2 or not columns[0]:
                raise invalid("can have one random part, with one bar, as in (1 + dose | site)")
            parsed.random = " ".join(token.text for token in columns.pop(0))
        if any(len(column) != 1 or column[0].kind not in ("name", "quoted") for column in columns):
            raise invalid(f"has {spell(inner)!r} where a column's name belongs")
        parsed.named.setdefault(name, []).extend(column[0].name for column in columns)

    def _allow(self, special: str) -> None:
        if special not in self.specials:
            raise invalid(_ELSEWHERE[special])


def _split(tokens: list[Token], sign: str) -> list[list[Token]]:
    """The runs between those signs that stand outside all brackets."""
    parts: list[list[Token]] = [[]]
    depth = 0
    for token in tokens:
        depth += (token.text in ("(", "[")) - (token.text in (")", "]"))
        if token.text == sign and not depth:
            parts.append([])
        else:
            parts[-1].append(token)
    return parts


def _closing(tokens: list[Token], opening: int) -> int:
    depth = 0
    for position in range(opening, len(tokens)):
        depth += (tokens[position].text == "(") - (tokens[position].text == ")")
        if not depth:
            return position
    raise invalid("has a bracket that is never closed")


@lru_cache
def _coding(terms: tuple[str, ...], is_category: tuple[bool, ...]) -> list[list[dict[str, bool]]]:
    """For each term's blocks, whether each factor leaves out its reference level."""
    from formulaic import Formula as Expanded

    example = {f"f{n}": pd.Categorical([0, 1]) if c else [0, 1] for n, c in enumerate(is_category)}
    matrix: Any = Expanded(list(terms)).get_model_matrix(pd.DataFrame(example), context={})
    return [
        [{f.factor.expr: f.reduced for f in block.factors} for block in term.scoped_terms]
        for term in matrix.model_spec.structure
    ]
