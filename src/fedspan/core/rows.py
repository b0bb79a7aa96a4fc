"""What each array is that a preparer makes of a site's rows, so that the gate can check it.

The gate goes by these types, and never by the name under which an array is given.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fedspan.core.types import Array


@dataclass(frozen=True)
class Prepared:
    """An array with one entry for each row. Steps find its `values` in `cohort.rows`."""

    values: Array


@dataclass(frozen=True)
class Design(Prepared):
    """A matrix whose columns enter sums, alone and multiplied by each other."""

    names: Sequence[str]
    #: The positions of the columns that a site may make constant, if they would single rows out.
    optional: Sequence[int] = ()


@dataclass(frozen=True)
class Variable(Prepared):
    """One number for each row that enters sums beside a design: an outcome, or an offset."""

    #: What messages call it, such as "the outcome".
    name: str


@dataclass(frozen=True)
class Levels(Prepared):
    """The number, from 0, of each row's class. Each class's indicator enters sums."""

    name: str


@dataclass(frozen=True)
class Weight(Prepared):
    """What each row's terms are multiplied by. A row of negligible weight hides no other."""


@dataclass(frozen=True)
class Grouping(Prepared):
    """Says which rows belong together, or in which order they come. It enters no sum itself."""


#: What a preparer returns, by the names under which steps find the arrays.
PreparedRows = Mapping[str, Prepared]
