"""The first exchange of a regression, which leaves a `Problem` for a solver."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.core.errors import DataError
from fedspan.core.federation import Federation
from fedspan.core.types import Array, Arrays
from fedspan.data.formula.survey import moments_from_sums
from fedspan.regression import leverage
from fedspan.regression.model import Model
from fedspan.regression.reader import RowReader
from fedspan.regression.small_cells import are_small, count_marks
from fedspan.regression.sums import LikelihoodSums, unlabelled

#: Sums about a point this many deviations from a column's mean keep about eight digits.
FAR_OFF_CENTRE = 1e4


@dataclass(frozen=True, eq=False)
class Problem:
    """A regression whose rows the sites have prepared, with all that its first exchange showed."""

    federation: Federation
    reader: RowReader
    #: The reader's model, with what has been learned since, such as a dispersion.
    model: Model
    errors: str
    #: What `LikelihoodSums.start` gives for this reader.
    first: Arrays
    #: The positions of the collinear columns that were left out, each with those that it is a
    #: combination of.
    collinear: Mapping[int, Sequence[int]] = field(default_factory=dict)
    #: Of the standardised columns that were kept, if it was measured.
    condition_number: float | None = None
    #: How much the next information is blurred, if it is; see `small_cells`.
    blur: float = 0.0

    @cached_property
    def small_cells(self) -> Array:
        """For each two marks, whether the sums over the rows with both rest on too few people."""
        size, people = count_marks(self.reader.marked), self.first.get("cells", np.zeros(0))
        if not people.any():
            return np.zeros((0, 0), bool)
        small = np.zeros((size, size), bool)
        small[np.triu_indices(size)] = are_small(self.federation, people)
        return small

    @property
    def is_blurred(self) -> bool:
        """Whether the sites blur the information. Thresholds cut each column into cells too."""
        by_class = "cells" in self.first and any(p.threshold for p in self.model.predictors)
        return (by_class or bool(self.small_cells.any())) and not self.model.quadratic

    def evaluate(self, theta: Array, final: bool) -> Arrays:
        """One exchange: the pooled `LikelihoodSums.terms`."""
        message: dict[str, Any] = {"theta": theta, "final": final}
        if self.is_blurred:
            message["blur"] = max(self.blur, self.reader.least_blur)
        if self.small_cells.any():
            message["cells"] = self.small_cells
        if "products" in self.first:
            message |= leverage.pooled_design(self.reader, self.first["products"])
        step = LikelihoodSums(self.model, self.errors).terms
        total = unlabelled(ask_all(self.federation, step, **message).total)
        leverage.refuse_singling(self.reader, total.get("singling", np.zeros(0)))
        return total


def begin(federation: Federation, reader: RowReader, errors: str) -> Problem:
    """Ask for the first sums. If the columns' moments are not known yet, they come with them."""
    federation.prepare(reader := tallying(federation, reader))
    step = LikelihoodSums(reader.model, errors).start
    # Where an exchange costs more than computing, the sites' own fits save one or two.
    own_fit = federation.costly_exchanges and not reader.model.quadratic
    # A linear model's information is the same at every point, and holds no outcome.
    may_show = errors != "classical" or not reader.model.quadratic
    marks = count_marks(reader.marked) * (may_show and federation.floors.level_count > 1)
    wanted = {"own_fit": own_fit, "moments": not reader.encoder.measured, "marks": marks}
    total = ask_all(federation, step, theta=reader.start, **wanted).total
    return from_first_sums(federation, reader, errors, total)


def tallying(federation: Federation, reader: RowReader) -> RowReader:
    """A study's reports withhold the coefficients of small cells, and so need the cells' counts."""
    return replace(reader, tallies=True) if federation.floors.level_count > 1 else reader


def from_first_sums(
    federation: Federation, reader: RowReader, errors: str, total: Arrays
) -> Problem:
    first = unlabelled(total)
    if first["rows"] == 0:
        raise DataError("every weight is zero, so there is nothing to fit")
    problem = Problem(federation, reader, reader.model.informed(first), errors, first)
    return problem if reader.encoder.measured else _standardised(problem)


def in_new_basis(first: Arrays, change: Array) -> Arrays:
    """The first sums for the parameters θ', where the present ones are change @ θ'."""
    changed = dict(first)
    for own in ("", "own "):
        if f"{own}score" in first:
            changed[f"{own}score"] = change.T @ first[f"{own}score"]
            changed[f"{own}information"] = change.T @ first[f"{own}information"] @ change
    return changed


def _standardised(problem: Problem) -> Problem:
    """The problem with its columns centred and scaled, now that their moments are known."""
    federation, rough, first = problem.federation, problem.reader, problem.first
    own = slice(int(rough.encoder.intercept), None)
    sums = first["deviations"][own], first["squares"][own]
    shifts, deviations = moments_from_sums(*sums, federation.n_rows)
    encoder = rough.encoder.with_moments(rough.encoder.centers[own] + shifts, deviations)
    reader = replace(rough, encoder=encoder)
    if (np.abs(shifts) > FAR_OFF_CENTRE * deviations).any():
        return begin(federation, reader, problem.errors)
    federation.prepare(reader)
    centred = reader.centred(np.eye(len(first["score"])))
    change = reader.layout.uncentred(centred, encoder.centers - rough.encoder.centers)
    first, old = in_new_basis(first, change), rough.encoder
    if "products" in first:
        affine = (
            np.diag(old.scales / encoder.scales),
            (old.centers - encoder.centers) / encoder.scales,
        )
        first["products"] = leverage.in_new_columns(first["products"], *affine)
    return replace(problem, reader=reader, first=first)
