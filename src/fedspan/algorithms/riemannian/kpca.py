"""The cost whose minimum over the Stiefel manifold spans the leading principal components."""

from dataclasses import dataclass

import numpy as np

from fedspan.algorithms.riemannian.objective import Minibatch, Objective, by_site
from fedspan.core.cohort import Cohort
from fedspan.core.errors import SettingError
from fedspan.core.types import Array


@dataclass(frozen=True)
class KPCA(Objective):
    """The cost of principal components, −tr(XᵀAᵀAX)/2, where A is a site's "X" as it stands.

    Examples:
        >>> method = ProjectedGradient(KPCA(), Stiefel(10, 3))  # 3 components of 10 columns
    """

    def evaluate(
        self, cohort: Cohort, points: Array, batch: Minibatch | None = None
    ) -> tuple[Array, Array]:
        rows = np.asarray(cohort.rows["X"], float)
        if points.shape[1] != rows.shape[1]:
            raise SettingError(
                f"the manifold has d = {points.shape[1]}, but X has {rows.shape[1]} columns"
            )
        matrices = np.atleast_3d(points)
        if batch is not None:
            used, chosen = batch.choose(cohort)
            rows = rows[chosen]
            pull = used.cross(rows, used.matmul(rows, matrices))
            pull *= by_site(cohort.sizes / used.sizes, pull)
        elif (cohort.sizes >= rows.shape[1]).all():
            # AᵢᵀAᵢ is then smaller than Aᵢ, and quicker to multiply by.
            pull = cohort.cached("scatter", lambda: cohort.cross(rows, rows)) @ matrices
        else:
            pull = cohort.cross(rows, cohort.matmul(rows, matrices))
        return -np.einsum("sij,sij->s", matrices, pull) / 2, -pull.reshape(points.shape)
