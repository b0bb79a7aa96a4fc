"""The risk sets of Fine and Gray's (1999) model of a cumulative incidence.

A row that ends in a competing event at T stays in the risk sets after T. At time t its weight is
G(t−)/G(T−), the chance that it would not have been censored by then. G is the Kaplan–Meier curve of
the censorings in the row's own stratum, so it never leaves the site.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fedspan.core.ragged import Ragged
from fedspan.core.types import Array
from fedspan.models.cox.risk_sets import RiskSets, time_ranks


@dataclass(frozen=True, eq=False)
class SubdistributionSets(RiskSets):
    """Risk sets that also hold the rows which have had a competing event."""

    #: G(t−) at each slot.
    uncensored: Array
    #: (slots, rows), sparse: 1/G(T−) at the first slot after a row's competing event.
    staying: Any

    @classmethod
    def around(cls, sets: RiskSets, stratum: Array, time: Array, status: Array) -> Self:
        """`status` is 0 for a censoring, 1 for the event, 2 for another, and NaN for no weight."""
        from scipy import sparse

        stratum = np.unique(stratum, return_inverse=True)[1]
        by_row, slots = _uncensored(stratum, time, status), sets.ties.shape[0]
        by_slot, of_slot = np.zeros(slots), np.full(slots + 1, -1)
        by_slot[sets.slot], of_slot[sets.slot] = by_row[sets.events], stratum[sets.events]
        first = np.full(stratum.max(initial=0) + 1, slots)
        np.minimum.at(first, of_slot[:-1], np.arange(slots))
        following = np.where(sets.last >= 0, sets.last + 1, first[stratum])
        rows = np.flatnonzero((status == 2) & (of_slot[following] == stratum))
        staying = sparse.csr_array((1 / by_row[rows], (following[rows], rows)), (slots, len(time)))
        return cls(**vars(sets), uncensored=by_slot, staying=staying)

    def totals(self, per_row: Array) -> Array:
        stayed = self._accumulate(self.staying @ per_row, backwards=False)
        return np.asarray(super().totals(per_row) + (self.uncensored[:, None] * stayed)[self.slot])

    def exposures(self, per_event: Array) -> Array:
        later = self._accumulate(self.uncensored[:, None] * (self.ties @ per_event), backwards=True)
        return np.asarray(super().exposures(per_event) + self.staying.T @ later)


def _uncensored(stratum: Array, time: Array, status: Array) -> Array:
    """G(T−) at each row that has an event of any kind. At one time, events precede censorings."""
    order = np.lexsort((status == 0, time_ranks(time), stratum))
    order = order[~np.isnan(status[order])]
    strata = Ragged(np.unique(stratum[order], return_counts=True)[1])
    remaining = strata.spread(strata.sizes) - strata.row_numbers
    # Tied censorings may be taken one by one. A stratum's last row bears on no other.
    logs = np.log1p(-((status[order] == 0) & (remaining > 1)).astype(float) / remaining)
    before, found = np.cumsum(logs) - logs, np.ones(len(time))
    found[order] = np.exp(before - strata.spread(before[strata.offsets[:-1]]))
    return found
