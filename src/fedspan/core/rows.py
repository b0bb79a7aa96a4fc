"""What each array is that a preparer makes of a site's rows, so that the gate can check it.

The gate goes by these types, and never by the name under which an array is given.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fedspan.core.types import Array


@dataclass(frozen=True)
class Prepared:
    """An array with one entry for each row. Steps find its `values` in `cohort.rows`.

    Use one of the subclasses: a site with floors refuses an array that has none of their types.
    """

    values: Array


@dataclass(frozen=True)
class Design(Prepared):
    """A matrix whose columns enter sums, alone and multiplied by each other."""

    names: Sequence[str]
    #: The positions of the columns that a site may make constant, if they would single rows out.
    optional: Sequence[int] = ()
    #: The positions of those that are a complete column of the file, a level, or a term of the
    #: scope's formulas. The screening has pooled their counts, so a small site need not wait.
    as_read: Sequence[int] = ()


@dataclass(frozen=True)
class Variable(Prepared):
    """One number for each row that enters sums beside a design: an outcome, or an offset."""

    #: What messages call it, such as "the outcome".
    name: str
    #: As in `Design`.
    as_read: bool = False


@dataclass(frozen=True)
class Levels(Prepared):
    """The number, from 0, of each row's class. Each class's indicator enters sums."""

    name: str
    #: Whether the classes are the levels of a column of the file; see `Design`.
    as_read: bool = False


@dataclass(frozen=True)
class Imputed(Prepared):
    """Another of the prepared arrays again, with other draws in place of its missing values.

    The gate checks that other array. Side by side, the two would seem to single out the rows with
    missing values, which the imputation's decoys hide.
    """


@dataclass(frozen=True)
class AsRead(Prepared):
    """Columns of the site's file, such as times, each of which is counted or summed on its own.

    The floors on the file's columns cover them. Whatever is computed from several columns, or is
    multiplied with another in a sum, must be a `Design`, a `Variable` or `Levels` instead.
    """


@dataclass(frozen=True)
class Weight(Prepared):
    """What each row's terms are multiplied by. A row of negligible weight hides no other."""


@dataclass(frozen=True)
class Grouping(Prepared):
    """Says which rows belong together, or in which order they come. It enters no sum itself."""


@dataclass(frozen=True)
class Items(Prepared):
    """The item that each row rates, or -1. Each has sums, so its preparer must drop rare ones."""


@dataclass(frozen=True)
class Training(Prepared):
    """1 for each row that a model is fitted to, and 0 for one that is held out to test it.

    The design is summed over both parts, so a site may move rows that either would single out.
    """


@dataclass(frozen=True)
class HeldOut(Prepared):
    """True for each row that a network is tested on, of which it sends only losses and scores.

    A site holds out no row if either part would be smaller than its floor.
    """


#: What a preparer returns, by the names under which steps find the arrays.
PreparedRows = Mapping[str, Prepared]
