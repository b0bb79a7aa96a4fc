"""Where linear FedRep and GD-GD begin."""

from dataclasses import dataclass

import numpy as np

from fedspan.algorithms.personal.batches import Batch
from fedspan.algorithms.subspace import eigenpairs
from fedspan.core import seeding
from fedspan.core.checks import check_choice, check_integer
from fedspan.core.cohort import Cohort
from fedspan.core.errors import SettingError
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import Extreme, summed
from fedspan.core.types import Array

STARTS = ("moments", "projected", "random")
PROJECTED_STEPS = 10


def orthonormalise(basis: Array) -> Array:
    """The Q of QR with a positive diagonal in R, so that no column flips between rounds."""
    Q, R = np.linalg.qr(basis)
    return np.asarray(Q * np.where(np.diag(R) < 0, -1, 1))


@dataclass(frozen=True)
class Width:
    @site_step("Width.measure", sends={"features": Extreme()})
    def measure(self, cohort: Cohort) -> Reply:
        """The number of features."""
        return Reply(high={"features": cohort.rows["X"].shape[1]})


def count_features(federation: Federation) -> int:
    return int(federation.ask(Width().measure).high["features"])


@dataclass(frozen=True)
class Start:
    """The first representation.

    "moments" takes the top eigenvectors of the mean of y²xxᵀ. "projected" takes 10 steps of
    gradient descent on the matrix of all sites' models, each projected to rank k, as the paper's
    experiments do; it also leaves each site a first head.
    """

    rank: int
    method: str

    def basis(self, federation: Federation) -> Array:
        check_integer("rank", self.rank)
        check_choice("start_from", self.method, STARTS)
        features = count_features(federation)
        if self.rank > features:
            raise SettingError(f"rank {self.rank} exceeds the {features} features")
        if self.method == "random":
            generator = seeding.generator(federation.seed, "basis")
            return orthonormalise(generator.normal(size=(features, self.rank)))
        basis = self._top(federation.sum(self.moments)["moments"])
        if self.method == "projected":
            for _ in range(PROJECTED_STEPS):
                basis = self._top(federation.sum(self.descend, basis=basis)["scatter"])
            federation.sum(self.project, basis=basis)
        return basis

    @site_step("Start.moments", sends=summed("moments"))
    def moments(self, cohort: Cohort) -> Reply:
        """The mean of y²xxᵀ."""
        scaled = cohort.rows["X"] * (cohort.rows["y"] / cohort.spread(cohort.sizes**0.5))[:, None]
        return Reply(send={"moments": scaled.T @ scaled})

    @site_step("Start.descend", sends=summed("scatter"))
    def descend(self, cohort: Cohort, basis: Array) -> Reply:
        """The outer product of each site's model after a gradient step."""
        batch = Batch.draw(cohort)
        models = cohort.private("model", default=np.zeros(len(basis))) @ basis @ basis.T
        # The curvature of m standard rows in k directions is about (1 + √(k/m))².
        steps = 1 / (1 + np.sqrt(self.rank / cohort.sizes)) ** 2
        models -= steps[:, None] * batch.gradients(models)
        return Reply(keep={"model": models}, send={"scatter": models.T @ models})

    @site_step("Start.project", sends={})
    def project(self, cohort: Cohort, basis: Array) -> Reply:
        """Nothing: each site keeps its first head."""
        return Reply(keep={"head": cohort.private("model", default=np.zeros(len(basis))) @ basis})

    def _top(self, scatter: Array) -> Array:
        return eigenpairs(scatter)[1][:, ::-1][:, : self.rank]
