"""The first exchange of a regression, which leaves a `Problem` for a solver."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.core.errors import DataError
from fedspan.core.federation import Federation
from fedspan.core.types import Array, Arrays
from fedspan.data.formula.survey import moments_from_sums
from fedspan.regression.model import Model
from fedspan.regression.reader import RowReader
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

    @property
    def sums(self) -> LikelihoodSums:
        return LikelihoodSums(self.model, self.errors)


def begin(federation: Federation, reader: RowReader, errors: str) -> Problem:
    """Ask for the first sums. If the columns' moments are not known yet, they come with them."""
    federation.prepare(reader)
    step = LikelihoodSums(reader.model, errors).start
    # Where an exchange costs more than computing, the sites' own fits save one or two.
    own_fit = federation.costly_exchanges and not reader.model.quadratic
    moments = not reader.encoder.measured
    total = ask_all(federation, step, theta=reader.start, own_fit=own_fit, moments=moments).total
    return from_first_sums(federation, reader, errors, total)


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
    return replace(problem, reader=reader, first=in_new_basis(first, change))
