"""Principal components of wide data, in a few exchanges of thin matrices."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedspan.algorithms.subspace import oriented
from fedspan.core import seeding
from fedspan.core.checks import check_integer
from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.host import Workload
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import summed
from fedspan.core.types import Array, Arrays

#: The basis restarts from its best half when it holds this many blocks.
_MAX_BLOCKS = 12
#: Rounding blurs eigenvalues below this share of the largest, so their errors are judged by it.
NEGLIGIBLE = 1e-6


@dataclass(frozen=True)
class BlockKrylov(Workload):
    """Block Lanczos with thick restarts on C = Σ AᵢᵀAᵢ, which is never formed.

        site:         send Aᵢᵀ(AᵢV) for the block V
        coordinator:  add V to the basis Q;  (θ, u) = the leading eigenpairs of QᵀCQ;
                      V ← the residuals CQu − θQu, made orthonormal to Q

    The state holds `values`, descending, and their `vectors` as columns. `residual` is the
    largest ‖Cv − θv‖/θ among them.

    Args:
        spare: Columns of the block beyond `rank`. More of them save rounds and cost bytes.
    """

    features: int
    rank: int
    spare: int = 10

    cohort_bytes: ClassVar[int] = 64 << 20

    def __post_init__(self) -> None:
        check_integer("rank", self.rank)
        check_integer("features", self.features, minimum=self.rank)
        check_integer("spare", self.spare, minimum=0)

    def start(self, federation: Federation) -> Arrays:
        shape = (self.features, self.rank + self.spare)
        draws = seeding.generator(federation.seed, "start").standard_normal(shape)
        return self.start_from(draws)

    def start_from(self, block: Array) -> Arrays:
        """The state whose first round looks within the span of these columns."""
        nothing = np.empty((self.features, 0))
        return {"basis": nothing, "images": nothing, "next": block}

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        basis, images = state["basis"], state["images"]
        # Householder's QR gives new directions even where the residuals have vanished.
        block = np.linalg.qr(np.hstack([basis, state["next"]]))[0][:, basis.shape[1] :]
        block = federation.settled({"block": block})["block"]  # rounding chooses those
        image = federation.sum(self.multiply, block=block)["product"]
        basis, images = np.hstack([basis, block]), np.hstack([images, image])

        values, mixes = np.linalg.eigh(basis.T @ images)
        values, mixes = values[::-1], oriented(mixes[:, ::-1])
        width, rank = self.rank + self.spare, self.rank
        vectors = basis @ mixes[:, :width]
        residuals = images @ mixes[:, :width] - vectors * values[:width]
        if basis.shape[1] >= _MAX_BLOCKS * width:
            best = mixes[:, : _MAX_BLOCKS // 2 * width]
            basis, images = basis @ best, images @ best
        sizes = np.maximum(values[:rank], NEGLIGIBLE * values[0] or 1.0)
        return {
            "basis": basis,
            "images": images,
            "next": residuals,
            "values": values[:rank],
            "vectors": vectors[:, :rank],
            "residual": np.linalg.norm(residuals[:, :rank] / sizes, axis=0).max(),
        }

    @site_step("BlockKrylov.multiply", sends=summed("product"))
    def multiply(self, cohort: Cohort, block: Array) -> Reply:
        """The site's scatter matrix times a few shared directions."""
        rows = np.asarray(cohort.rows["X"], float)
        return Reply(send={"product": ((rows @ block).T @ rows).T})
