"""Candidate ranks fitted side by side: the coordinator's state between rounds."""

from dataclasses import dataclass

import numpy as np

from fedspan.core.types import Arrays
from fedspan.models.personal.shrunk.evidence import Evidence
from fedspan.models.personal.shrunk.lbfgs import LBFGS
from fedspan.models.personal.shrunk.model import Shared

#: What a direction must gain in log-probability for each of its numbers. Pure noise gains 1.
COST_OF_A_PARAMETER = 1.0
#: Real rows, whose noise is neither normal nor equal at all sites, gain more than that without
#: predicting better. So a direction's first numbers cost this much extra.
SURCHARGE, SURCHARGED_PARAMETERS = 1.5, 20
#: A candidate is dropped while it needs more rounds than this, at its pace, to draw level.
PATIENCE = 10


@dataclass(frozen=True)
class RankSelection:
    evidence: Evidence
    searches: dict[int, LBFGS]
    #: How many pilot fits have ended, and in which round the last one did.
    pilots: int = 0
    started: int = 0
    #: Whether the pilot fits are over, and the ranks are being compared.
    final: bool = False
    #: What the first direction's surcharge is multiplied by. It is not part of the state.
    first_surcharge: float = 1.0

    def scores(self) -> dict[int, float]:
        """By rank: the objective plus the charge for B. Lower is better."""
        return {
            rank: search.value[0] + self._penalty(rank)
            for rank, search in self.searches.items()
            if search.value.size
        }

    def best_rank(self) -> int:
        scores = self.scores()
        return min(scores, key=scores.__getitem__, default=min(self.searches))

    @property
    def best(self) -> Shared:
        return self.evidence.unflatten(self.searches[self.best_rank()].point)

    def recent_gains(self) -> dict[int, float]:
        """For each rank that can still win, its gain in a round per 10,000 rows."""
        scores, scale = self.scores(), max(1.0, self.evidence.rows / 1e4)
        best = min(scores.values(), default=0.0)
        return {
            rank: search.recent_gain / scale
            for rank, search in self.searches.items()
            if scores.get(rank, best) - best <= PATIENCE * search.recent_gain
        }

    def _penalty(self, rank: int) -> float:
        numbers = max(1, self.evidence.dimensions - (rank - 1) / 2)
        surcharged = rank - (rank > 0) * (1 - self.first_surcharge)
        surcharge = surcharged * SURCHARGE * min(numbers, SURCHARGED_PARAMETERS)
        return rank * COST_OF_A_PARAMETER * numbers + surcharge

    def to_state(self) -> Arrays:
        state = self.evidence.to_arrays()
        for rank, search in self.searches.items():
            state |= search.to_arrays(f"rank {rank}")
        state["ranks"] = np.array(list(self.searches))
        state["phase"] = np.array([self.pilots, self.started, self.final])
        if scores := self.scores():
            state["objective"] = np.array(min(scores.values()))
        if scores and self.final:
            state["rank"] = np.array(self.best_rank())
            if (residual := max(self.recent_gains().values())) < LBFGS.UNKNOWN / 1e9:
                state["residual"] = np.array(residual)
        return state

    @classmethod
    def from_state(cls, state: Arrays) -> "RankSelection":
        ranks, (pilots, started, final) = state["ranks"].tolist(), state["phase"].tolist()
        searches = {rank: LBFGS.from_arrays(state, f"rank {rank}") for rank in ranks}
        return cls(Evidence.from_arrays(state), searches, pilots, started, bool(final))
