"""From a formula's text to its outcome and terms.

formulaic chooses each factor's coding. It would evaluate any Python, so it is given only stand-ins
for the factors, which are named f0, f1 and so on.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import pandas as pd

from fedspan.data.expressions import Expression, compares, leaves
from fedspan.data.formula.expansion import RightSide, Term, check_special
from fedspan.data.formula.grammar import Factor, Side, invalid, read_sides
from fedspan.data.schema import Kind
from fedspan.data.syntax import Node

MAX_LENGTH = 4_000

#: Columns of the matrix: the products of these factors' columns. A category marked True leaves
#: out its reference level.
Block = tuple[tuple[Factor, bool], ...]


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
        # This reads both sides, so any fault in the text is reported here.
        if self.target in self.columns:
            raise invalid(f"has {self.target!r} on both sides")

    @property
    def dotted(self) -> bool:
        """Whether it has "." for all columns that play no other part."""
        return self._right.dotted

    def over(self, columns: Sequence[str]) -> "Formula":
        """The formula with any "." standing for these columns."""
        return replace(self, others=tuple(columns)) if self.dotted else self

    @cached_property
    def outcome(self) -> list[Factor]:
        """What stands left of the ~: nothing, one factor, or the arguments of Surv()."""
        if (left := self._sides[0]) is None:
            return []
        parts: Sequence[Node] = [left.tree]
        function = left.tree.text if left.tree.kind == "call" else None
        if function == "cbind":
            raise invalid("has cbind(): give the share of successes, with the trials as weights")
        if function == "Surv":
            check_special("Surv", self.specials)
            parts = left.tree.parts
            if len(parts) not in (2, 3) or any(part.kind == "argument" for part in parts):
                raise invalid("needs Surv(time, status) or Surv(start, stop, status)")
        last = left.factor(parts[-1])
        if last.kind != "value" and not (last.kind == "category" and last.derived):
            raise invalid(f"has the outcome {last.label!r}, which must be a column or computed")
        if len(last.columns) > 1 or last.kind == "category":
            last = left.column(parts[-1])
        return [*map(left.column, parts[:-1]), last]

    @property
    def derived(self) -> dict[str, str]:
        """The parts that are derived variables, by their names, with their expressions."""
        return {
            name: text for f in (*self.outcome, *self.factors) for name, text in f.derived.items()
        }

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
        return self._right.intercept

    @property
    def terms(self) -> list[Term]:
        """The terms in R's order, without the intercept and offsets."""
        return [term for term in self._right.terms if term[0].kind != "offset"]

    @property
    def offsets(self) -> list[Factor]:
        return [term[0] for term in self._right.terms if term[0].kind == "offset"]

    @cached_property
    def factors(self) -> list[Factor]:
        used = {factor for term in self._right.terms for factor in term}
        return [factor for factor in self._right.numbers if factor in used]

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
        return self._right.named.get(special, [])

    @property
    def random(self) -> str | None:
        """The terms before the bar of `(1 + x | site)`."""
        return self._right.random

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
    def _sides(self) -> tuple[Side | None, Side]:
        return read_sides(self.text)

    @cached_property
    def _right(self) -> RightSide:
        return RightSide(self._sides[1], self.specials, self.others)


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
