"""A table's rows as a GLM's design."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedspan.algorithms.glm.design import Design
from fedspan.core.cohort import Cohort
from fedspan.core.types import Array, Arrays
from fedspan.data.encoding import Encoder
from fedspan.estimators.glm.response import Response, total_offset, weights


@dataclass(frozen=True, eq=False, kw_only=True)
class TableDesign(Design):
    encoder: Encoder
    response: Response

    def read(self, cohort: Cohort) -> Arrays:
        rows, describe = cohort.rows, cohort.describe_row
        y = self.response.outcomes(rows["y"], describe)
        return {
            "y": y,
            "weight": weights(rows["weight"], describe) if "weight" in rows else np.ones(len(y)),
            "offset": total_offset(rows, describe) + np.zeros(len(y)),
            "X": self._reader.transform(rows["X"], describe, f"site {cohort.names[0]!r}"),
        }

    @property
    def magnitudes(self) -> Array:
        columns = self.encoder.schema.columns
        sizes = {c.name: np.hypot(c.mean, c.scale) for c in columns if c.kind == "number"}
        return np.array([sizes.get(f.column or "", 1.0) for f in self.encoder.features])

    @cached_property
    def _reader(self) -> Encoder:
        return replace(self.encoder, center=False, scale=False) if self.precise else self.encoder
