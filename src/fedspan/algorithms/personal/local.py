"""Each site on its own."""

from dataclasses import dataclass

import numpy as np

from fedspan.algorithms.personal.batches import Batch
from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import summed
from fedspan.core.types import Arrays


@dataclass(frozen=True)
class Local:
    """θᵢ = argmin ‖yᵢ − Xᵢθ‖², the shortest where there are many. Sites keep it as "model".

    Nothing is shared, so one round is all it takes.
    """

    def start(self, federation: Federation) -> Arrays:
        return {}

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        total = federation.sum(self.solve)
        return {"loss": total["loss"] / total["sites"], "residual": np.zeros(())}

    @site_step("Local.solve", sends=summed("loss", "sites"))
    def solve(self, cohort: Cohort) -> Reply:
        """The loss of the site's own model."""
        batch = Batch.draw(cohort)
        models = batch.minimisers()
        return Reply(
            keep={"model": models}, send={"loss": batch.loss(models), "sites": len(cohort)}
        )
