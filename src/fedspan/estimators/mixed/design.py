"""A table's rows as a mixed model's design."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError, SettingError
from fedspan.core.types import Arrays
from fedspan.data.formula import FormulaEncoder
from fedspan.estimators.by_site import find_coefficients
from fedspan.estimators.glm.response import Response, total_offset, weights


@dataclass(frozen=True)
class MixedDesign:
    """Prepares a mixed model's rows. "Z" is ones, and the columns of the `random` terms."""

    encoder: FormulaEncoder
    response: Response
    random: tuple[str, ...] = ()

    threaded: ClassVar[bool] = True

    @property
    def feature_names(self) -> list[str]:
        return self.encoder.feature_names

    @property
    def cohort_bytes(self) -> int:
        return self.encoder.cohort_bytes

    @cached_property
    def slopes(self) -> list[int]:
        try:
            places = find_coefficients(self.random, self.feature_names, self.encoder.terms)
        except DataError as error:
            raise SettingError(f"a random slope must be a term of the model too: {error}") from None
        return [place for place in places if place >= self.encoder.intercept]

    @property
    def shift(self) -> float:
        """The mean to take from a Gaussian outcome, so that it costs the residuals no digits."""
        return self.response.average * (
            self.response.family == "gaussian" and self.encoder.intercept
        )

    def prepare(self, cohort: Cohort) -> Arrays:
        rows, describe, encoder = cohort.rows, cohort.describe_row, self.encoder
        X, ones = encoder.prepare(cohort)["X"], np.ones(cohort.n_rows)
        offset = encoder.offset(rows["X"], describe, cohort.describe_site())
        return {
            "X": X,
            "Z": np.column_stack([ones, X[:, self.slopes]]),
            "y": self.response.read(rows["y"], describe, encoder) - self.shift,
            "weight": weights(rows["weight"], describe) if "weight" in rows else ones,
            "offset": offset + total_offset(rows, describe),
        }
