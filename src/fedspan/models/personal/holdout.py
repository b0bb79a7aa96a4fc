"""Holding rows out at each site."""

from dataclasses import dataclass

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.holdout import hold_out
from fedspan.core.messages import Preparer
from fedspan.core.rows import Prepared, Training
from fedspan.core.types import Array


@dataclass(frozen=True)
class Holdout:
    """Prepares rows as `inner` does, and marks a random `share` of each site's as not "training".

    A site always keeps one training row.
    """

    inner: Preparer
    share: float

    def prepare(self, cohort: Cohort) -> dict[str, Prepared | Array]:
        # Rounded at random, so that small sites are tested in the same proportion.
        rounding = cohort.uniform("holdout size")[cohort.offsets[:-1]]
        counts = np.floor(self.share * cohort.sizes + rounding)
        held = hold_out(cohort, cohort.permutation("holdout"), counts)
        return {**self.inner.prepare(cohort), "training": Training(1.0 - held)}


def training_rows(cohort: Cohort) -> Array:
    """1 for each row to fit on, and 0 for one that is held out."""
    return cohort.rows["training"] if "training" in cohort.rows else np.ones(cohort.n_rows)
