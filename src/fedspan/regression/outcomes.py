"""The kinds of outcome: how the sites agree on each one's coding, and read it as numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from fedspan.core.errors import DataError, SettingError, listed
from fedspan.core.rows import Levels, Prepared, Variable
from fedspan.core.types import Array
from fedspan.data import cells
from fedspan.data.levels import find_levels, is_yes_no
from fedspan.data.reading import RowNamer, number_column, refuse_rows
from fedspan.data.schema import Column, Kind
from fedspan.regression.declared import Declared
from fedspan.regression.ranks import evident_order

#: Each class adds a predictor, and a site forms their curvatures in pairs for every row.
MAX_CLASSES = 50


@dataclass(frozen=True)
class Outcome:
    """How a regression's outcome is coded, the same at every site."""

    name: str
    #: The pooled mean of the coded outcome. Until it is known, it is one that every link takes.
    average: float = 0.5
    #: How a number may be written; see `Column.form`.
    form: str = "plain"
    #: The labels that are coded 0, 1 and so on, with their pooled rows. A number has none.
    classes: tuple[str, ...] = ()
    counts: tuple[int, ...] = ()
    #: The numbers that stand for the classes in files with value labels.
    codes: tuple[str, ...] = ()
    #: The class that is the event, and whether nothing said that it is.
    event: str | None = None
    guessed: bool = False

    #: How the target's column is read.
    kind: ClassVar[Kind] = "number"
    #: Whether the setting `positive` can choose an event.
    has_event: ClassVar[bool] = False
    #: Whether a third code is read as if nothing were wrong, so that sites which seem to code the
    #: outcome differently must stop the fit.
    refuses_two_codings: ClassVar[bool] = False

    @classmethod
    def agree(cls, target: Column, declared: Declared, positive: Any) -> Self:
        """The coding for this target, given its pooled facts."""
        return cls(target.name, target.mean, target.form)

    @classmethod
    def of_classes(cls, target: Column, classes: Sequence[str], **facts: Any) -> Self:
        """The coding of these classes of the target, in this order."""
        own = target.in_order(classes)
        return cls(target.name, classes=own.levels, counts=own.counts, codes=own.codes, **facts)

    @classmethod
    def as_fitted(cls, target: Column, classes: Sequence[str]) -> Self:
        """The coding of a stored model, for reading new rows."""
        if classes:
            return cls.of_classes(target, classes)
        return cls(target.name, form=target.form if target.kind == "number" else "plain")

    def read(self, column: pd.Series, describe_row: RowNamer) -> Array:
        """The outcomes as numbers. One that the model cannot have is refused by its row."""
        return number_column(column, describe_row, self.form)

    def typed(self, y: Array, as_read: bool) -> Prepared:
        return Variable(y, "the outcome", as_read)

    def targets(self, y: Array) -> Array:
        """(rows, outputs): what the model's predictions are compared with."""
        return y[:, None]

    def _indices(self, column: pd.Series) -> Array:
        return Column(self.name, "category", levels=self.classes, codes=self.codes).indices(column)


@dataclass(frozen=True)
class Number(Outcome):
    """An outcome that is any number.

    Examples:
        >>> needs = Number  # in a `RowModel`
    """


@dataclass(frozen=True)
class Count(Outcome):
    """An outcome that is 0 or more.

    Examples:
        >>> needs = Count  # in a `RowModel`
    """

    @classmethod
    def agree(cls, target: Column, declared: Declared, positive: Any) -> Self:
        if target.mean == 0 and target.scale == 0:
            raise DataError(f"the count {target.name!r} is 0 in every row: nothing to fit")
        return super().agree(target, declared, positive)

    def read(self, column: pd.Series, describe_row: RowNamer) -> Array:
        y = super().read(column, describe_row)
        problem = f"the target {self.name!r} is a count, and cannot be negative"
        refuse_rows(~(y >= 0), column, describe_row, problem)
        return y


@dataclass(frozen=True)
class Positive(Outcome):
    """An outcome that is above 0.

    Examples:
        >>> needs = Positive  # in a `RowModel`
    """

    def read(self, column: pd.Series, describe_row: RowNamer) -> Array:
        y = super().read(column, describe_row)
        problem = f"the target {self.name!r} must be above 0 for this model"
        refuse_rows(~(y > 0), column, describe_row, problem)
        return y


@dataclass(frozen=True)
class Event(Outcome):
    """An outcome of two classes, coded 0 and 1. With weights it may be a share of successes.

    Examples:
        >>> needs = Event  # in a `RowModel`
    """

    kind = "category"
    has_event = True

    @classmethod
    def agree(cls, target: Column, declared: Declared, positive: Any) -> Self:
        if (average := _mean_share(target, "weight" in declared.roles)) is not None:
            if positive is not None:
                raise SettingError(
                    f"positive chooses one of two classes, but {target.name!r} holds shares"
                )
            return cls(target.name, average, target.form if target.kind == "number" else "plain")
        pair = _two_classes(target, declared.classes)
        # A third class is refused by the site that holds it, which can name the row.
        if positive is not None and len(target.levels) == 2:
            if (found := target.find([cells.label(positive)])[0]) < 0:
                raise SettingError(
                    f"positive is {cells.label(positive)!r}, but {target.name!r} has the classes "
                    f"{listed(pair)}"
                )
            pair = [target.levels[1 - found], target.levels[found]]
        counts = target.in_order(pair).counts
        is_said = positive is not None or declared.classes or target.ordered or is_yes_no(pair)
        facts = {"average": counts[1] / sum(counts), "event": pair[1], "guessed": not is_said}
        return cls.of_classes(target, pair, **facts)

    def read(self, column: pd.Series, describe_row: RowNamer) -> Array:
        if not self.classes:
            y = super().read(column, describe_row)
            problem = f"the target {self.name!r} is a share, and must lie between 0 and 1"
            refuse_rows(~((y >= 0) & (y <= 1)), column, describe_row, problem)
            return y
        y = self._indices(column).astype(float)
        problem = (
            f"the target {self.name!r} holds a third class beside {self.classes[0]!r} and "
            f"{self.classes[1]!r}; a binomial model takes two, or shares of successes with the "
            "trials as weights"
        )
        refuse_rows(y < 0, column, describe_row, problem)
        return y


@dataclass(frozen=True)
class Classes(Outcome):
    """An outcome of several classes, coded 0, 1 and so on. The first is the reference.

    Examples:
        >>> needs = Classes  # in a `RowModel`
    """

    kind = "category"

    @classmethod
    def agree(cls, target: Column, declared: Declared, positive: Any) -> Self:
        if target.kind != "category":
            raise SettingError(
                f"this model needs an outcome of classes, but the formula computes {target.name!r} "
                "as a number: name a column that holds the classes"
            )
        if not 2 <= len(target.levels) <= MAX_CLASSES:
            raise DataError(
                f"this model needs an outcome of 2 to {MAX_CLASSES} classes, and {target.name!r} "
                f"has {len(target.levels):,}"
            )
        places = [place for place in target.find(declared.classes or target.levels) if place >= 0]
        # Two spellings of one class may stand side by side.
        places = [place for place, _ in groupby(places)]
        if twice := [level for n, level in enumerate(target.levels) if places.count(n) > 1]:
            raise SettingError(f"the classes of {target.name!r} list {listed(twice)} in two places")
        if others := [level for n, level in enumerate(target.levels) if n not in places]:
            raise SettingError(f"levels lacks {listed(others)}, which {target.name!r} holds")
        if declared.reference is not None:
            places.sort(key=target.reference_index(declared.reference).__ne__)
        return cls.of_classes(target, [target.levels[place] for place in places])

    def read(self, column: pd.Series, describe_row: RowNamer) -> Array:
        y = self._indices(column)
        problem = f"the target {self.name!r} holds a class that the model was not fitted on"
        refuse_rows(y < 0, column, describe_row, problem)
        return y

    def typed(self, y: Array, as_read: bool) -> Prepared:
        return Levels(y, "the outcome", as_read)

    def targets(self, y: Array) -> Array:
        return np.eye(len(self.classes))[y]


@dataclass(frozen=True)
class OrderedClasses(Classes):
    """An outcome of several classes, coded from 0 for the lowest.

    Examples:
        >>> needs = OrderedClasses  # in a `RowModel`
    """

    @classmethod
    def agree(cls, target: Column, declared: Declared, positive: Any) -> Self:
        if declared.reference is not None:
            raise SettingError(
                f"the classes of {target.name!r} are ordered, and have no reference: give their "
                "order with --levels (levels= in Python)"
            )
        outcome = super().agree(target, declared, positive)
        # A drafted codebook, R's factor() and pandas all list labels alphabetically by themselves.
        spelled = list(outcome.classes) in (
            sorted(target.levels),
            sorted(target.levels, key=str.lower),
        )
        is_listed = bool(declared.classes or target.ordered)
        if declared.ranked or target.codes or (is_listed and not spelled):
            return outcome
        if (order := evident_order(outcome.classes)) is None:
            raise SettingError(
                f"nothing says in which order the classes of {target.name!r} stand "
                f"({listed(outcome.classes)}): list them from lowest to highest with --levels "
                "(levels= in Python). A codebook or a factor can list them too, but not "
                "alphabetically, since that is often by accident"
            )
        return cls.of_classes(target, order)


def _mean_share(target: Column, weighted: bool) -> float | None:
    """The pooled mean of an outcome that is a share of successes, or None if it has classes."""
    if target.kind == "number":
        return target.mean
    values = cells.numbers(pd.Series(target.levels, dtype=object))[0]
    if weighted and ((values > 0) & (values < 1)).any() and np.isfinite(values).all():
        return float(np.average(values, weights=target.counts))
    return None


def _two_classes(target: Column, order: Sequence[str]) -> list[str]:
    """The target's two classes, with the event last. Of more, they are 0 and 1 or the commonest."""
    counts = dict(zip(target.levels, target.counts, strict=True))
    if len(counts) < 2:
        raise DataError(
            f"the target {target.name!r} has one class only, and a binomial model needs two"
        )
    usual = ["0", "1"] if {"0", "1"} <= set(counts) else sorted(counts, key=counts.__getitem__)[-2:]
    pair = [level for level in target.levels if level in usual]
    declared = [place for place in find_levels(pair, order) if place >= 0]
    return pair[::-1] if declared[-1:] == [0] else pair
