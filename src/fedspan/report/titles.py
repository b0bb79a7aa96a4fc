"""What a paper calls the columns: their titles and units in the codebook, or else their names."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from fedspan.report.methods import joined

if TYPE_CHECKING:
    from fedspan.core.runfolder import RunRecord


@dataclass(frozen=True)
class Titles:
    #: By column, its title and its unit.
    known: Mapping[str, tuple[str, str]] = field(default_factory=dict)

    @classmethod
    def of(cls, record: "RunRecord") -> Self:
        stored = (record.training.get("columns") or {}).get("codebook")
        fields = stored["fields"] if isinstance(stored, dict) else []
        return cls({f["name"]: (f.get("title") or f["name"], f.get("unit") or "") for f in fields})

    def name(self, term: str) -> str:
        """A column, a term or a coefficient: "Sex: female × Age" for sex=female:age."""
        if term in self.known:
            return self.known[term][0]
        if not self.known:
            return term
        # A level may hold a colon, so only one before a column's name divides the factors.
        columns = "|".join(map(re.escape, self.known))
        factors = (part.partition("=") for part in re.split(f":(?=(?:{columns})(?:[=:]|$))", term))
        return " × ".join(
            self.known[column][0] + (f": {level}" if sign else "")
            if column in self.known
            else column + sign + level
            for column, sign, level in factors
        )

    def label(self, term: str) -> str:
        """Its `name`, with any unit."""
        unit = self.known.get(term, ("", ""))[1]
        return self.name(term) + (f" ({unit})" if unit else "")

    def group(self, column: str, level: str) -> str:
        """A level, with its column's name if it would say nothing alone."""
        is_bare = level.isdigit() or level.casefold() in ("yes", "no", "true", "false")
        return f"{self.name(column)} = {level}" if is_bare else level

    def listed(self, terms: Iterable[str]) -> str:
        return joined(list(map(self.name, terms)))
