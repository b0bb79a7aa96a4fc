"""Linear FedRep (Collins, Hassani, Mokhtari and Shakkottai 2021)."""

from dataclasses import dataclass

import numpy as np

from fedspan.algorithms.personal.batches import Batch
from fedspan.algorithms.personal.starts import Start, orthonormalise
from fedspan.core.checks import check_integer, check_number
from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import summed
from fedspan.core.types import Array, Arrays


@dataclass(frozen=True)
class FedRep:
    """Collins, Hassani, Mokhtari and Shakkottai 2021, Algorithm 2.

        site:         wᵢ = argmin ‖yᵢ − XᵢBw‖²
        coordinator:  B ← QR(B − η · meanᵢ Xᵢᵀ(XᵢBwᵢ − yᵢ)wᵢᵀ / mᵢ)

    The state holds B as "basis", and sites keep wᵢ as "head". It suits standardised features
    and sites with more rows than the rank; for real tables use `PersonalizedRegressor`.

    Args:
        batch_size: Draw this many fresh rows at each site every round; None uses them all.
        start_from: "moments", "projected" or "random".
    """

    rank: int
    step: float = 1.0
    batch_size: int | None = None
    start_from: str = "moments"

    def __post_init__(self) -> None:
        check_number("step", self.step, above=0)
        if self.batch_size is not None:
            check_integer("batch_size", self.batch_size)

    def start(self, federation: Federation) -> Arrays:
        return {"basis": Start(self.rank, self.start_from).basis(federation)}

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        total = federation.sum(self.update, basis=state["basis"])
        gradient = total["gradient"] / total["sites"]
        return {
            "basis": orthonormalise(state["basis"] - self.step * gradient),
            "loss": total["loss"] / total["sites"],
            "residual": np.asarray(np.linalg.norm(gradient)),
        }

    @site_step("FedRep.update", sends=summed("gradient", "loss", "sites"))
    def update(self, cohort: Cohort, basis: Array) -> Reply:
        """The loss, and its gradient by the representation."""
        batch = Batch.draw(cohort, self.batch_size)
        heads = self.heads(cohort, batch.through(basis))
        models = heads @ basis.T
        gradient = batch.gradients(models).T @ heads
        return Reply(
            keep={"head": heads},
            send={"gradient": gradient, "loss": batch.loss(models), "sites": len(cohort)},
        )

    def heads(self, cohort: Cohort, problem: Batch) -> Array:
        return problem.minimisers()
