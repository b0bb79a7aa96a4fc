"""Principal components of narrow data, in one exchange."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.types import Arrays


@dataclass(frozen=True)
class SummedCovariance:
    """The eigenvectors of Σ AᵢᵀAᵢ, where Aᵢ is site i's `rows["X"]`, already centred.

    After one round the state holds all `values`, descending, and their `vectors` as columns.
    """

    cohort_bytes: ClassVar[int] = 64 << 20

    def start(self, federation: Federation) -> Arrays:
        return {}

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        values, vectors = np.linalg.eigh(federation.sum(self.scatter)["scatter"])
        return {"values": values[::-1], "vectors": vectors[:, ::-1], "residual": np.zeros(())}

    @site_step
    def scatter(self, cohort: Cohort) -> Reply:
        """Sums of the products of each pair of centred columns."""
        rows = np.asarray(cohort.rows["X"], float)
        return Reply(send={"scatter": rows.T @ rows})
