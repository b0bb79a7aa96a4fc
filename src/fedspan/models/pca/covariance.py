"""Principal components of narrow data, in one exchange."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedspan.algorithms.subspace import oriented
from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.host import Workload
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import summed
from fedspan.core.types import Array, Arrays

#: Up to this ratio between the columns' variances, `eigh` leaves the least one ten digits.
_EVEN_VARIANCES = 1e6


@dataclass(frozen=True)
class SummedCovariance(Workload):
    """The eigenvectors of Σ AᵢᵀAᵢ, where Aᵢ is site i's `rows["X"]`, already centred.

    After one round the state holds all `values`, descending, and their `vectors` as columns.
    """

    cohort_bytes: ClassVar[int] = 64 << 20

    def start(self, federation: Federation) -> Arrays:
        return {}

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        values, vectors = _eigenpairs(federation.sum(self.scatter)["scatter"])
        return {"values": values, "vectors": oriented(vectors), "residual": np.zeros(())}

    @site_step("SummedCovariance.scatter", sends=summed("scatter"))
    def scatter(self, cohort: Cohort) -> Reply:
        """Sums of the products of each pair of centred columns."""
        rows = np.asarray(cohort.rows["X"], float)
        return Reply(send={"scatter": rows.T @ rows})


def _eigenpairs(scatter: Array) -> tuple[Array, Array]:
    """Eigenvalues, descending, and vectors, as accurate at unequal scales as an SVD of the rows."""
    squares = scatter.diagonal()
    if squares.max() <= _EVEN_VARIANCES * squares[squares > 0].min(initial=np.inf):
        values, vectors = np.linalg.eigh(scatter)
        return values[::-1], vectors[:, ::-1]
    # A square root built from the correlations has the rows' singular values and vectors.
    lengths = np.sqrt(squares)
    units = np.where(lengths > 0, lengths, 1)
    values, vectors = np.linalg.eigh(scatter / np.outer(units, units))
    root = np.sqrt(np.maximum(values, 0))[:, None] * vectors.T * lengths
    # Householder reflections keep the short columns' digits if the long ones come first.
    order = np.argsort(-lengths, kind="stable")
    _, singular, axes = np.linalg.svd(np.linalg.qr(root[:, order], mode="r"))
    return singular**2, axes.T[np.argsort(order)]
