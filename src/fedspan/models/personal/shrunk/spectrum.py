"""Each site's rows, rotated so that a ridge solve costs no more than a product."""

from dataclasses import dataclass

import numpy as np

from fedspan.core.ragged import Ragged
from fedspan.core.types import Array


@dataclass(frozen=True)
class Spectrum:
    """For each site, min(rows, features) orthogonal rows Z with ZᵀZ = XᵀX and ZZᵀ = diag(Λ).

    ‖y − Xθ‖² = ‖t − Zθ‖² + rest, so a regression needs nothing else.
    """

    layout: Ragged
    rows: Array
    eigenvalues: Array
    targets: Array
    #: Summed over the sites.
    rest: float

    @classmethod
    def of(cls, sites: Ragged, X: Array, y: Array, weights: Array) -> "Spectrum":
        width = X.shape[1]
        layout = Ragged(np.minimum(sites.sizes, width))
        rows, eigenvalues = np.empty((layout.n_rows, width)), np.empty(layout.n_rows)
        targets, rest = np.empty(layout.n_rows), 0.0
        root = np.sqrt(weights)[:, None]
        weighted = X if (weights == 1).all() else X * root
        for run, (A, b) in sites.stacks(weighted, y[:, None] * root):
            if A.shape[1] <= width:
                values, vectors = np.linalg.eigh(A @ A.mT)
                Z, t = vectors.mT @ A, vectors.mT @ b
            else:
                values, vectors = np.linalg.eigh(A.mT @ A)
                real = (values > 1e-13 * values[:, -1:])[:, :, None]
                lengths = np.sqrt(np.where(real, values[:, :, None], 1))
                Z, t = real * lengths * vectors.mT, real * (vectors.mT @ (A.mT @ b)) / lengths
                rest += float(((b - A @ (vectors @ (t / lengths))) ** 2).sum())
            place = slice(layout.offsets[run.start], layout.offsets[run.stop])
            rows[place], targets[place] = Z.reshape(-1, width), t.ravel()
            eigenvalues[place] = np.einsum("srd,srd->sr", Z, Z).ravel()
        return cls(layout, rows, eigenvalues, targets, rest)
