"""A table's rows as a GLM's design."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np

from fedspan.algorithms.glm.design import Design
from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError
from fedspan.core.types import Array, Arrays
from fedspan.data import cells
from fedspan.data.encoding import Encoder
from fedspan.data.formula import FormulaEncoder
from fedspan.estimators.glm.imputing import Imputer, out_of_range
from fedspan.estimators.glm.response import Response, total_offset, weights


@dataclass(frozen=True, eq=False, kw_only=True)
class TableDesign(Design):
    """Prepares a GLM's rows from a table, by its encoder and the coding of its outcome."""

    encoder: Encoder | FormulaEncoder
    response: Response
    imputer: Imputer | None = None

    def read(self, cohort: Cohort) -> Iterator[Arrays]:
        rows, describe, where = cohort.rows, cohort.describe_row, cohort.describe_site()
        formula = self.encoder if isinstance(self.encoder, FormulaEncoder) else None
        y = self.response.read(rows["y"], describe, formula)
        shared = {
            "y": y,
            "weight": weights(rows["weight"], describe) if "weight" in rows else np.ones(len(y)),
        }
        if "cluster" in rows:
            shared["cluster"] = _first_rows(cohort)
        offset = total_offset(rows, describe) + np.zeros(len(y))
        frames = self.imputer.frames(cohort) if self.imputer else [rows["X"]]
        for frame in islice(frames, self.imputations):
            try:
                X = self._reader.transform(frame, describe, where)
                added = formula.offset(frame, describe, where) if formula else 0
            except DataError as error:
                if not (self.imputer and formula):
                    raise
                raise out_of_range(error) from None
            yield shared | {"X": X, "offset": offset + added}

    @property
    def magnitudes(self) -> Array:
        if isinstance(self.encoder, FormulaEncoder):
            sizes = [np.hypot(*moments) for moments in self.encoder.moments]
            return np.array([1.0] * self.encoder.intercept + sizes)
        columns = self.encoder.schema.columns
        numbers = {c.name: np.hypot(c.mean, c.scale) for c in columns if c.kind == "number"}
        return np.array([numbers.get(f.column or "", 1.0) for f in self.encoder.features])

    @cached_property
    def _reader(self) -> Encoder | FormulaEncoder:
        if not self.precise:
            return self.encoder
        if isinstance(self.encoder, FormulaEncoder):
            return replace(self.encoder, moments=())
        return replace(self.encoder, center=False, scale=False)


def _first_rows(cohort: Cohort) -> Array:
    """For each row, the first of its cluster. The same id at two sites is two clusters."""
    codes, names = cells.site_labels(cohort.rows["cluster"])
    keys = cohort.site_numbers * len(names) + codes
    _, first, cluster = np.unique(keys, return_index=True, return_inverse=True)
    return np.asarray(cohort.row_numbers[first[cluster]])
