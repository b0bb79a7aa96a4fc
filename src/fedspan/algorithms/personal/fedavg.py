"""Linear FedAvg."""

from dataclasses import dataclass

import numpy as np

from fedspan.algorithms.personal.batches import Batch
from fedspan.algorithms.personal.starts import count_features
from fedspan.core.checks import check_integer, check_number
from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import summed
from fedspan.core.types import Array, Arrays


@dataclass(frozen=True)
class FedAvg:
    """One linear model for all sites (McMahan et al. 2017), held in the state as "model".

    site:         θᵢ = θ;  `local_steps` times:  θᵢ ← θᵢ − η · Xᵢᵀ(Xᵢθᵢ − yᵢ) / mᵢ
    coordinator:  θ ← Σᵢ mᵢθᵢ / Σᵢ mᵢ
    """

    step: float = 0.1
    local_steps: int = 1
    batch_size: int | None = None

    def __post_init__(self) -> None:
        check_number("step", self.step, above=0)
        check_integer("local_steps", self.local_steps)
        if self.batch_size is not None:
            check_integer("batch_size", self.batch_size)

    def start(self, federation: Federation) -> Arrays:
        return {"model": np.zeros(count_features(federation))}

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        total = federation.sum(self.descend, model=state["model"])
        model = total["models"] / total["rows"]
        return {"model": model, "residual": np.asarray(np.linalg.norm(model - state["model"]))}

    @site_step("FedAvg.descend", sends=summed("models", "rows"))
    def descend(self, cohort: Cohort, model: Array) -> Reply:
        """The site's model after its local steps, weighted by its rows."""
        batch = Batch.draw(cohort, self.batch_size)
        models = np.tile(model, (len(cohort), 1))
        for _ in range(self.local_steps):
            models = models - self.step * batch.gradients(models)
        return Reply(send={"models": cohort.sizes @ models, "rows": cohort.n_rows})
