"""FedRep with shrunk heads, and its rank chosen on the way."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from fedspan.algorithms.personal.shrunk.evidence import Evidence
from fedspan.algorithms.personal.shrunk.model import Shared
from fedspan.algorithms.personal.shrunk.outcomes import Outcome
from fedspan.algorithms.personal.shrunk.search import Search
from fedspan.algorithms.personal.shrunk.steps import MAX_DENSE_FEATURES, ShrunkSteps
from fedspan.core import seeding
from fedspan.core.federation import Federation
from fedspan.core.types import Array, Arrays

#: What each number in B must gain in log-probability. Akaike's 1 is what pure noise gains.
COST_OF_A_PARAMETER = 1.25
MAX_PILOT_ROUNDS = 15
POWER_ITERATIONS = 4


@dataclass(frozen=True)
class ShrunkFedRep:
    """FedRep's alternation (Collins et al. 2021) on the model θᵢ = β + Bwᵢ + τaᵢe₀ + δvᵢ.

    In each round the sites fit their heads exactly, by a ridge solve that also gives the head's
    covariance Sᵢ. They send the gradient of the expected loss, which uses wᵢwᵢᵀ + Sᵢ and is the
    gradient of `Evidence`. The coordinator takes a quasi-Newton step on β, B and the shrinkage.

    A pilot fit at rank 0 comes first, and shows the directions in which sites differ. All
    `ranks` start from those and share each exchange. The best evidence wins, after a charge
    for the size of B.

    The baselines are the same model with parts held fixed: "pooled" has β alone, and "alone"
    has no β and a nearly free intercept, which is ridge at each site.
    """

    outcome: Outcome
    ranks: tuple[int, ...] = (0,)
    variant: Literal["personal", "pooled", "alone"] = "personal"
    #: A candidate is done when a round gains less log-probability than this per 10,000 rows.
    tolerance: float = 0.01

    def start(self, federation: Federation) -> Arrays:
        free = 2.5 if self.outcome.classes else 100.0
        spread = {"personal": 0.5, "pooled": 0.0, "alone": free}[self.variant]
        sums = federation.sum(self._steps(piloted=False).survey, intercept_spread=spread)
        features, rows = len(sums["gram"]), sums["rows"]
        mean = np.zeros((features, self.outcome.outputs))
        mean[0] = self.outcome.constant_scores(sums["targets"], rows)
        residual = 0.0 if self.variant == "pooled" else 0.5 / np.sqrt(features)
        pilot = Shared(mean, np.zeros((features, 0)), spread, residual, log_ridge=0.0)
        evidence = self._evidence(federation, sums, rows, pilot)
        return _state(evidence, {0: Search.starting_at(pilot.flatten())}, [0], piloted=False)

    def round(self, federation: Federation, state: Arrays) -> Arrays:
        evidence, piloted = Evidence.from_arrays(state), bool(state["piloted"][0])
        searches, racing = _searches(state), state["racing"].tolist()
        trials = {f"rank {rank}": searches[rank].trial for rank in racing}
        sums = federation.sum(self._steps(piloted).fit_heads, **trials)
        for rank in racing:
            prefix = f"rank {rank}/"
            own = {key.removeprefix(prefix): value for key, value in sums.items()}
            searches[rank] = self._shared_step(evidence, searches[rank], own)

        scores = self.scores(evidence, searches)
        best = min(scores, key=scores.__getitem__)
        scale = max(1.0, evidence.constants[1] / 1e4)
        outlooks = {
            rank: search.outlook / scale
            for rank, search in searches.items()
            # Dropped while it would need many rounds at this pace to draw level.
            if scores[rank] - scores[best] <= 10 * search.outlook
        }
        racing = [rank for rank, outlook in outlooks.items() if outlook > self.tolerance]
        if piloted:
            summary = {"objective": scores[best], "rank": best, "residual": max(outlooks.values())}
            return _state(evidence, searches, racing, piloted, **summary)
        if outlooks[0] > 30 * self.tolerance and federation.round < MAX_PILOT_ROUNDS:
            return _state(evidence, searches, [0], piloted)
        return self._candidates(federation, evidence, searches[0].point)

    def finish(self, federation: Federation, state: Arrays) -> tuple[Shared, float]:
        """Have the sites keep θᵢ − β as `variant`. Returns the shared part and the noise."""
        evidence, searches = Evidence.from_arrays(state), _searches(state)
        chosen = searches[int(state.get("rank", min(searches)))].point
        steps = self._steps(bool(state["piloted"][0]))
        misfit = float(federation.sum(steps.settle, chosen=chosen)["misfit"])
        shared = self._shared(evidence, chosen)
        return shared, evidence.noise(shared, misfit)

    def scores(self, evidence: Evidence, searches: dict[int, Search]) -> dict[int, float]:
        """By rank: the objective plus the charge for B. Lower is better."""
        return {
            rank: search.value[0]
            + COST_OF_A_PARAMETER * rank * max(1, evidence.dimensions - (rank - 1) / 2)
            for rank, search in searches.items()
            if search.value.size
        }

    def final_scores(self, state: Arrays) -> dict[int, float]:
        return self.scores(Evidence.from_arrays(state), _searches(state))

    def _shared_step(self, evidence: Evidence, search: Search, sums: Arrays) -> Search:
        shared = self._shared(evidence, search.trial)
        value, gradient, noise = evidence.evaluate(shared, sums)
        has_mean, has_heads = self.variant != "alone", self.variant != "pooled"
        free = Shared(
            np.full_like(shared.mean, has_mean),
            np.ones_like(shared.basis),
            intercept_spread=has_mean and has_heads,
            residual_spread=has_heads,
            log_ridge=has_mean,
        ).flatten()

        def precondition(vector: Array) -> Array:
            slope = self._shared(evidence, vector)
            return np.asarray(free * evidence.precondition(shared, noise, sums, slope).flatten())

        return search.told(value, free * gradient.flatten(), precondition)

    def _candidates(self, federation: Federation, evidence: Evidence, point: Array) -> Arrays:
        """Start each rank on the top eigenvectors of the sites' whitened pulls Σᵢ sᵢsᵢᵀ."""
        pilot = self._shared(evidence, point)
        features, top = len(pilot.mean), max(self.ranks)
        dense = features <= MAX_DENSE_FEATURES
        if dense or not top:
            block = np.eye(features, features if top else 0)
        else:
            draws = seeding.generator(federation.seed, "probes").normal(size=(features, top + 8))
            block = np.linalg.qr(draws).Q
        for remaining in reversed(range(1 if dense or not top else POWER_ITERATIONS)):
            probes = evidence.whiten(pilot, block)
            sums = federation.sum(self._steps(False).close_pilot, pilot=point, probes=probes)
            if remaining:
                block = np.linalg.qr(evidence.whiten(pilot, sums["scatter"])).Q
        noise = evidence.noise(pilot, float(sums["misfit"]))
        values, vectors = np.linalg.eigh(probes.T @ sums["scatter"] / noise)
        # An eigenvalue of 1 is what the pilot's own model expects.
        excess = np.maximum(values - 1, np.maximum(values / 4, 0.01))
        directions = (probes @ vectors * np.sqrt(federation.size * excess))[:, ::-1]

        evidence = self._evidence(federation, sums, evidence.constants[1], pilot)
        if self.variant == "personal":
            # A spread of zero is a stationary point, and could never grow.
            least = 0.3 * np.sqrt(federation.size * len(evidence.shares) / sums["shares"].sum())
            pilot = replace(
                pilot,
                intercept_spread=max(abs(pilot.intercept_spread), min(least, 0.5)),
                residual_spread=max(abs(pilot.residual_spread), min(least, 0.5) / features**0.5),
            )
        searches = {
            rank: Search.starting_at(replace(pilot, basis=directions[:, :rank]).flatten())
            for rank in self.ranks
        }
        return _state(evidence, searches, list(self.ranks), piloted=True)

    def _evidence(
        self, federation: Federation, sums: Arrays, rows: Array, pilot: Shared
    ) -> Evidence:
        # No entry of B should exceed the whole spread between sites that the pilot found.
        variance = pilot.intercept_spread**2 + len(pilot.mean) * pilot.residual_spread**2
        constants = (federation.size, float(rows), not self.outcome.classes, 1 / (variance + 0.05))
        return Evidence.of(sums["gram"], sums["shares"], *constants)

    def _shared(self, evidence: Evidence, vector: Array) -> Shared:
        return Shared.unflatten(vector, len(evidence.eigenvalues), self.outcome.outputs)

    def _steps(self, piloted: bool) -> ShrunkSteps:
        return ShrunkSteps(self.outcome, self.variant, piloted)


def adapt_heads(federation: Federation, outcome: Outcome, shared: Shared) -> None:
    """The head step alone, for new sites. They keep θᵢ − β as "personal"."""
    federation.sum(ShrunkSteps(outcome, "personal", piloted=False).settle, chosen=shared.flatten())


def _state(
    evidence: Evidence,
    searches: dict[int, Search],
    racing: list[int],
    piloted: bool,
    **summary: float,
) -> Arrays:
    state = evidence.to_arrays() | {name: np.array(value) for name, value in summary.items()}
    for rank, search in searches.items():
        state |= search.to_arrays(f"rank {rank}")
    listed = {"ranks": list(searches), "racing": racing, "piloted": [piloted]}
    return state | {name: np.array(values, int) for name, values in listed.items()}


def _searches(state: Arrays) -> dict[int, Search]:
    return {rank: Search.from_arrays(state, f"rank {rank}") for rank in state["ranks"].tolist()}
