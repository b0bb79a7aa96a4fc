"""FedRep with shrunk heads, and its rank chosen on the way."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import numpy as np

from fedspan.algorithms.subspace import eigenpairs
from fedspan.core import seeding
from fedspan.core.federation import Federation
from fedspan.core.types import Array, Arrays
from fedspan.models.personal.shrunk.evidence import NOISE_FLOOR, Evidence
from fedspan.models.personal.shrunk.lbfgs import LBFGS
from fedspan.models.personal.shrunk.model import Shared
from fedspan.models.personal.shrunk.outcomes import Outcome
from fedspan.models.personal.shrunk.ranks import RankSelection
from fedspan.models.personal.shrunk.steps import ShrunkSteps

Variant = Literal["personal", "pooled", "alone"]

MAX_PILOTS = 5
#: Above this many features, the directions in which sites differ are found by power iterations.
MAX_UNSKETCHED, POWER_ITERATIONS = 512, 4


@dataclass(frozen=True)
class ShrunkFedRep:
    """FedRep's alternation (Collins et al. 2021) on the model θᵢ = β + Bwᵢ + τaᵢe₀ + δvᵢ.

    In each round the sites fit their heads exactly, by a ridge solve that also gives the head's
    covariance Sᵢ. They send the gradient of the expected loss, which uses wᵢwᵢᵀ + Sᵢ and is the
    gradient of `Evidence`. The coordinator takes a quasi-Newton step on β, B and the shrinkage.

    A pilot fit at rank 0 comes first; for classes it is repeated until the loss's curvature
    settles. It shows the directions in which sites differ. All `ranks` start from those and
    share each exchange, and the best evidence wins, after a charge for the size of B.

    The baselines are the same model with parts held fixed: "pooled" has β alone, and "alone"
    has no β and a nearly free intercept, which is ridge at each site.
    """

    outcome: Outcome
    ranks: tuple[int, ...] = (0,)
    variant: Variant = "personal"
    #: A candidate is done when a round gains less log-probability than this per 10,000 rows.
    tolerance: float = 0.01

    #: The most rounds for one pilot fit.
    pilot_rounds: ClassVar[int] = 10

    def start(self, federation: Federation) -> Arrays:
        sums = federation.sum(self._steps(0).survey, intercept_spread=self._intercept_spread)
        rows, pilot = float(sums["rows"]), self._first_pilot(sums)
        if self.variant == "alone":
            # Each free intercept uses up a row; ignoring that would shrink too little.
            rows = max(1.0, rows - federation.size)
        evidence = Evidence.of(sums, pilot, federation.size, rows, not self.outcome.classes)
        return RankSelection(evidence, {0: LBFGS.starting_at(pilot.flatten())}).to_state()

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        selection = RankSelection.from_state(state)
        active = [rank for rank, gain in selection.recent_gains().items() if gain > self.tolerance]
        trials = {f"rank {rank}": selection.searches[rank].trial for rank in active}
        sums = federation.sum(self._steps(selection.pilots).fit_heads, **trials)
        for rank in active:
            own = {key.removeprefix(f"rank {rank}/"): value for key, value in sums.items()}
            selection.searches[rank] = self._shared_step(
                selection.evidence, selection.searches[rank], own
            )
        if not selection.final:
            overdue = federation.round - selection.started >= self.pilot_rounds
            if overdue or selection.recent_gains()[0] <= 30 * self.tolerance:
                selection = self._after_pilot(federation, selection)
        return selection.to_state()

    def finish(self, federation: Federation, selection: RankSelection) -> tuple[Shared, float]:
        """Have the sites keep θᵢ − β as `variant`. Returns the shared part and the noise."""
        keep_heads = self._steps(selection.pilots).keep_heads
        shared = selection.best
        sums = federation.sum(keep_heads, chosen=shared.flatten())
        noise = selection.evidence.noise(shared, float(sums["misfit"]))
        if self.variant == "personal":
            # A strong ridge on β leaves a common effect to the heads. New sites should have it too.
            shared = replace(shared, mean=shared.mean + sums["offsets"] / (federation.size + 1))
            federation.sum(keep_heads, chosen=shared.flatten())
        return shared, noise

    @property
    def _fits_mean(self) -> bool:
        return self.variant != "alone"

    @property
    def _intercept_spread(self) -> float:
        """τ at the start."""
        free = self.outcome.free_spread
        return {"personal": 0.5, "pooled": 0.0, "alone": free}[self.variant]

    def _first_pilot(self, sums: Arrays) -> Shared:
        features = len(sums["gram"])
        mean = np.zeros((features, self.outcome.outputs))
        mean[0] = self.outcome.constant_scores(sums["targets"], sums["rows"])
        residual = 0.0 if self.variant == "pooled" else 0.5 / np.sqrt(features)
        return Shared(mean, np.zeros((features, 0)), self._intercept_spread, residual, 0.0)

    def _shared_step(self, evidence: Evidence, search: LBFGS, sums: Arrays) -> LBFGS:
        shared = evidence.unflatten(search.trial)
        value, gradient, noise = evidence.evaluate(shared, sums)
        has_mean, has_heads = self._fits_mean, self.variant != "pooled"
        free = Shared(
            np.full_like(shared.mean, has_mean),
            np.ones_like(shared.basis),
            intercept_spread=self.variant == "personal",
            residual_spread=has_heads,
            log_ridge=has_mean,
        ).flatten()

        by_curvature = evidence.preconditioner(shared, gradient, noise, sums)

        def precondition(vector: Array) -> Array:
            return np.asarray(free * by_curvature(evidence.unflatten(vector)).flatten())

        # Once the noise has fallen by a fifth, the curvature seen before no longer holds.
        reset_above = 0.1 * evidence.rows if evidence.has_noise else np.inf
        search = search.update(value, free * gradient.flatten(), precondition, reset_above)
        # With no noise left the rows are fitted exactly, and the evidence has no more to say.
        return search.stopped() if noise < 2 * NOISE_FLOOR else search

    def _after_pilot(self, federation: Federation, selection: RankSelection) -> RankSelection:
        """Start each rank on the top eigenvectors of the sites' whitened pulls, Σᵢ sᵢsᵢᵀ."""
        old, point = selection.evidence, selection.searches[0].point
        pilot = old.unflatten(point)
        features, top = len(pilot.mean), max(self.ranks)
        sketched = top and features > MAX_UNSKETCHED
        block = np.eye(features, features if top and not sketched else 0)
        if sketched:
            draws = seeding.generator(federation.seed, "probes").normal(size=(features, top + 8))
            block = np.linalg.qr(draws).Q
        close = self._steps(selection.pilots).close_pilot
        sums = federation.sum(close, pilot=point, probes=(probes := old.whiten(pilot, block)))

        evidence = Evidence.of(sums, pilot, old.sites, old.rows, old.has_noise)
        start = self._restarted(pilot, evidence)
        following = RankSelection(evidence, {}, selection.pilots + 1, federation.round, final=True)
        if evidence.mass < 0.8 * old.mass and following.pilots < MAX_PILOTS:
            return replace(following, searches={0: LBFGS.starting_at(start.flatten())}, final=False)

        for _ in range(POWER_ITERATIONS - 1 if sketched else 0):
            probes = old.whiten(pilot, np.linalg.qr(old.whiten(pilot, sums["scatter"])).Q)
            sums = federation.sum(close, pilot=point, probes=probes)
        noise = old.noise(pilot, float(sums["misfit"]))
        values, vectors = eigenpairs(probes.T @ sums["scatter"] / noise)
        # An eigenvalue of 1 is what the pilot's own model expects.
        excess = np.maximum(values - 1, np.maximum(values / 4, 0.01))
        directions = (probes @ vectors * np.sqrt(federation.size * excess))[:, ::-1]
        for rank in self.ranks:
            candidate = replace(start, basis=directions[:, :rank])
            following.searches[rank] = LBFGS.starting_at(candidate.flatten())
        return following

    def _restarted(self, pilot: Shared, evidence: Evidence) -> Shared:
        """The pilot with its spreads moved off zero, from where they could never grow."""
        if self.variant == "pooled":
            return pilot
        least = min(0.5, 0.3 * np.sqrt(evidence.sites * self.outcome.outputs / evidence.mass))
        return replace(
            pilot,
            intercept_spread=max(abs(pilot.intercept_spread), least),
            residual_spread=max(abs(pilot.residual_spread), least / np.sqrt(len(pilot.mean))),
        )

    def _steps(self, pilots: int) -> ShrunkSteps:
        return ShrunkSteps(self.outcome, self.variant, pilots)


def adapt_heads(federation: Federation, outcome: Outcome, shared: Shared) -> None:
    """The head step alone, for new sites. They keep θᵢ − β as "personal"."""
    federation.sum(ShrunkSteps(outcome, "personal", pilots=0).keep_heads, chosen=shared.flatten())
