"""Shrunk FedRep on what the shared curves leave, to find the directions in which sites differ."""

from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.types import Array, Arrays
from fedspan.models.personal.holdout import training_rows
from fedspan.models.personal.nonlinear.support import supported_features
from fedspan.models.personal.predictor import Predictor
from fedspan.models.personal.shrunk.fedrep import ShrunkFedRep
from fedspan.models.personal.shrunk.heads import Rows
from fedspan.models.personal.shrunk.model import Shared
from fedspan.models.personal.shrunk.steps import ShrunkSteps


def column_scales(predictor: Predictor) -> tuple[Array, float]:
    """Return scales for z that give every slope of the heads the same variance δ², and δ."""
    spread = float(np.sqrt((predictor.scales[1:] ** 2).sum() / len(predictor.scales))) + 1e-6
    return np.append(1, np.maximum(predictor.scales[1:] / spread, 0.02)), spread


@dataclass(frozen=True)
class ResidualSteps(ShrunkSteps):
    """The same steps, with the scaled z for X and the shared scores as an offset."""

    #: A `Predictor`.
    model: Arrays = field(default_factory=dict)

    cohort_bytes: ClassVar[int] = 2 << 20

    def _rows(self, cohort: Cohort) -> Rows:
        predictor = Predictor.from_arrays(self.model)

        def compute() -> tuple[Array, Array]:
            assert predictor.terms is not None
            scores, Z = predictor.split(supported_features(cohort, predictor.terms, weights))
            return scores, Z * column_scales(predictor)[0]

        weights, targets = training_rows(cohort), self.outcome.targets(cohort.rows["y"])
        if self.outcome.classes:
            scores, Z = cohort.cached("scores", compute)
            return Rows(cohort, Z, targets, weights, scores)
        # The cache is for the spectrum, which is all that a regression's rounds need.
        scores, Z = compute()
        return Rows(
            cohort, Z, targets - scores, weights / predictor.noise_scales(scores)[:, 0] ** 2
        )

    def _level_scores(self, rows: Rows) -> Array:
        return np.zeros_like(rows.targets) + rows.offset

    def _width(self, cohort: Cohort) -> int:
        return len(self.model["scales"])


@dataclass(frozen=True, kw_only=True)
class ResidualFedRep(ShrunkFedRep):
    """β stays 0, and the heads' variances so far stand in for the pilot fit."""

    predictor: Predictor

    pilot_rounds: ClassVar[int] = 1

    def tuned(self, shared: Shared) -> Predictor:
        """The predictor, with the heads' covariance that this fit found."""
        columns = column_scales(self.predictor)[0]
        scales = abs(shared.residual_spread) * columns
        scales[0] = np.hypot(scales[0], shared.intercept_spread)
        return replace(self.predictor, scales=scales, basis=columns[:, None] * shared.basis)

    @property
    def _fits_mean(self) -> bool:
        return False

    @property
    def _intercept_spread(self) -> float:
        return float(self.predictor.scales[0])

    def _first_pilot(self, sums: Arrays) -> Shared:
        width, spread = len(self.predictor.scales), column_scales(self.predictor)[1]
        mean, basis = np.zeros((width, self.outcome.outputs)), np.zeros((width, 0))
        return Shared(mean, basis, self._intercept_spread, spread, log_ridge=0.0)

    def _steps(self, pilots: int) -> ShrunkSteps:
        return ResidualSteps(self.outcome, "directions", pilots, self.predictor.to_arrays())
