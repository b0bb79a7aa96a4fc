"""A site's table as the rows of a regression: encoded, centred, and in a well-conditioned basis."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import pandas as pd

from fedspan.core.cohort import Cohort
from fedspan.core.host import Workload
from fedspan.core.rows import Design, Grouping, Prepared, Variable, Weight
from fedspan.core.types import Array
from fedspan.data import cells
from fedspan.data.formula import FormulaEncoder
from fedspan.data.reading import RowNamer, number_column, refuse_rows, weights
from fedspan.regression.accurate import centred_product
from fedspan.regression.layout import Layout
from fedspan.regression.model import Model, blocks
from fedspan.regression.small_cells import LEAST_BLUR, marks
from fedspan.regression.tally import cell_numbers


@dataclass(frozen=True, eq=False)
class RowReader(Workload):
    """Prepares a model's `Rows`. Their X is the encoder's matrix times `basis`."""

    model: Model
    encoder: FormulaEncoder
    #: Is taken from the outcome of a linear model, so that a large mean costs it no digits.
    shift: float = 0.0
    #: None stands for the identity.
    basis: Array | None = None
    #: Whether the basis cancels so much that the product needs extra precision.
    precise: bool = False
    #: Whether the rows are to be counted in the cells of the terms, for a study's reports.
    tallies: bool = False

    threaded = True
    #: The blur of the information at the maximum, if a cell is small.
    least_blur: ClassVar[float] = LEAST_BLUR

    @property
    def cohort_bytes(self) -> int:
        return self.encoder.cohort_bytes

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.model.predictors, self.encoder)

    @property
    def width(self) -> int:
        """The number of columns of the prepared X."""
        return len(self.encoder.features) if self.basis is None else self.basis.shape[1]

    @property
    def start(self) -> Array:
        """The parameters at which no term has an effect."""
        predictors = self.model.predictors
        parts = blocks(predictors, self.width)
        theta = np.zeros(parts[-1].stop)
        for predictor, block in zip(predictors, parts, strict=True):
            if predictor.constant:
                theta[block] = predictor.start
            elif self.encoder.intercept:
                first = 1 if self.basis is None else self.basis[0, 0]
                theta[block.start] = (predictor.start - self.shift) / first
        return theta

    @property
    def intercepts(self) -> Array:
        """A mask of the parameters that are intercepts."""
        first = (np.arange(self.width) == 0) & self.encoder.intercept
        return np.concatenate([[False] if p.constant else first for p in self.model.predictors])

    def rebased(self, change: Array) -> Self:
        """The reader whose X is this one's times a matrix."""
        return replace(self, basis=change if self.basis is None else self.basis @ change)

    def centred(self, theta: Array) -> Array:
        """θ, along the first axis, as the coefficients of centred columns in their own units."""
        predictors, parts = self.model.predictors, []
        for predictor, block in zip(predictors, blocks(predictors, self.width), strict=True):
            own = theta[block]
            if not predictor.constant:
                own = own if self.basis is None else self.basis @ own
                own = (own.T / self.encoder.scales).T
            parts.append(own)
        return np.concatenate(parts)

    def in_own_units(self, theta: Array) -> Array:
        """θ, along the first axis, as the coefficients of the table's columns, less the shift."""
        return self.layout.uncentred(self.centred(theta), self.encoder.centers)

    def prepare(self, cohort: Cohort) -> dict[str, Prepared]:
        rows, describe, where = cohort.rows, cohort.describe_row, cohort.describe_site()
        y = self.read_outcome(rows["y"], describe)
        y = y - self.shift if self.shift else y
        offset = self.encoder.offset(rows["X"], describe, where) + total_offset(rows, describe)
        formula = self.encoder.formula
        has_offset = bool(formula.offsets) or "offset" in rows or "exposure" in rows
        prepared = weights_and_clusters(cohort) | {
            "X": self._design(rows["X"], describe, where),
            "y": self.model.outcome.typed(y, as_read=True),
            "offset": Variable(offset, "the offset", as_read=not has_offset),
        }
        if self.tallies:
            places = cell_numbers(self.model, self.encoder, rows["X"], y + self.shift)
            prepared["tally"] = Grouping(places)
        return self.model.prepare(cohort, prepared | self._marks(cohort))

    @property
    def marked(self) -> FormulaEncoder:
        """The encoder of all the columns that are multiplied with each other in some fit."""
        return self.encoder

    def _marks(self, cohort: Cohort) -> dict[str, Prepared]:
        if not (cohort.secure or cohort.floors.level_count > 1):
            return {}
        frame = cohort.rows["X"]
        return {"marks": Grouping(marks(self.marked, frame, self._unknown(frame)))}

    def _unknown(self, frame: pd.DataFrame) -> Array | bool:
        """A mask of the cells of the marked design that are 0 for want of a value."""
        return False

    def read_outcome(self, column: pd.Series, describe_row: RowNamer) -> Array:
        """The outcomes, from the target's column, which the formula may transform first."""
        return self.model.outcome.read(self.encoder.outcome(column, describe_row), describe_row)

    def _design(self, frame: pd.DataFrame, describe_row: RowNamer, where: str) -> Design:
        encoder, basis = self.encoder, self.basis
        if basis is None:
            X = encoder.transform(frame, describe_row, where)
            return Design(X, encoder.feature_names, as_read=encoder.screened_features)
        if self.precise:
            raw = replace(encoder, moments=()).transform(frame, describe_row, where)
            X = centred_product(raw, encoder.centers, basis / encoder.scales[:, None])
        else:
            X = encoder.transform(frame, describe_row, where) @ basis
        # These span nothing that the gate has not passed in the first basis.
        names = [f"a combination of {len(basis)} columns"] * self.width
        return Design(X, names, as_read=range(self.width))


def weights_and_clusters(cohort: Cohort) -> dict[str, Prepared]:
    """Each row's "weight", and any "cluster". The same id at two sites is two clusters."""
    rows, weight = cohort.rows, np.ones(cohort.n_rows)
    if "weight" in rows:
        weight = weights(rows["weight"], cohort.describe_row)
    prepared: dict[str, Prepared] = {"weight": Weight(weight)}
    if "cluster" in rows:
        prepared["cluster"] = Grouping(cells.site_labels(rows["cluster"])[0])
    return prepared


def total_offset(rows: Mapping[str, pd.Series], describe_row: RowNamer) -> Array | float:
    """offset + log(exposure), of those that the rows have."""
    offset: Array | float = 0.0
    if "offset" in rows:
        offset = number_column(rows["offset"], describe_row)
    if "exposure" in rows:
        exposure = number_column(rows["exposure"], describe_row)
        refuse_rows(exposure <= 0, rows["exposure"], describe_row, "an exposure must be above 0")
        offset = offset + np.log(exposure)
    return offset
