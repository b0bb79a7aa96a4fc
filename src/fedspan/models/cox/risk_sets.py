"""Who is at risk at each event, within each stratum of a cohort."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fedspan.core.ragged import Ragged
from fedspan.core.types import Array

#: Times this close, as a share of their size, differ by rounding alone and count as tied.
TIED = 1e-10


@dataclass(frozen=True, eq=False)
class RiskSets:
    """The rows at risk at each event, by slot: one distinct event time of one stratum.

    A stratum's slots lie together, in order.

    Efron's rule gives each event a risk set of its own: the k-th of d tied events, counting from
    0, sees the tied rows at 1 − k/d of their weight.
    """

    #: The rows that have an event, by slot, with each one's slot and its k/d.
    events: Array
    slot: Array
    fraction: Array
    #: A row is at risk in the slots after `before`, up to `last`. −1 is before the stratum's first.
    before: Array
    last: Array
    #: The slots of each stratum that has any.
    strata: Ragged
    #: (slots, rows), sparse: 1 at a row's `last` slot, and −1 at its `before`.
    changes: Any
    #: (slots, events), sparse: 1 at an event's slot.
    ties: Any
    #: (slots, rows), sparse: 1 at the slot of a row's event.
    ending: Any

    @classmethod
    def of(cls, stratum: Array, start: Array | None, stop: Array, event: Array) -> Self:
        from scipy import sparse

        rows = len(stop)
        times = time_ranks(stop if start is None else np.concatenate([stop, start]))
        span = int(times.max(initial=0)) + 1
        stratum = np.unique(stratum, return_inverse=True)[1]
        slots = np.sort((stratum * span + times[:rows])[event])
        slots = slots[np.diff(slots, prepend=-1) > 0]
        # Strata with equally many slots are put side by side, so that they are summed at once.
        sizes = np.bincount(slots // span, minlength=stratum.max(initial=0) + 1)
        place = np.argsort(np.argsort(sizes, kind="stable"))
        slots, stratum = np.sort(place[slots // span] * span + slots % span), place[stratum]
        sizes = np.sort(sizes)
        first = (np.cumsum(sizes) - sizes)[stratum]

        def latest_slot(ranks: Array) -> Array:
            found = np.searchsorted(slots, stratum * span + ranks, side="right") - 1
            return np.where(found >= first, found, -1)

        def marks(slot: Array) -> Any:
            marked = np.flatnonzero(slot >= 0)
            ones = np.ones(len(marked))
            return sparse.csr_array((ones, (slot[marked], marked)), (len(slots), len(slot)))

        last = latest_slot(times[:rows])
        before = np.full(rows, -1) if start is None else latest_slot(times[rows:])
        events = np.flatnonzero(event)[np.argsort(last[event], kind="stable")]
        tied = Ragged(np.bincount(last[events]))
        fraction = tied.row_numbers / tied.spread(tied.sizes)
        changes = marks(last) if start is None else marks(last) - marks(before)
        slot, strata = last[events], Ragged(sizes[sizes > 0])
        ending = marks(np.where(event, last, -1))
        return cls(events, slot, fraction, before, last, strata, changes, marks(slot), ending)

    @property
    def nbytes(self) -> int:
        return 56 * (len(self.last) + len(self.events))

    def totals(self, per_row: Array) -> Array:
        """(rows, k) → (events, k): the sum over each event's risk set."""
        at_risk = self._accumulate(self.changes @ per_row, backwards=True)
        totals = at_risk.take(self.slot, axis=0)
        if self.fraction.any():
            tied = (self.ending @ per_row).take(self.slot, axis=0)
            tied *= self.fraction[:, None]
            totals -= tied
        return np.asarray(totals)

    def exposures(self, per_event: Array) -> Array:
        """(events, k) → (rows, k): the sum over the risk sets that hold each row."""
        exposures = self.changes.T @ self._accumulate(self.ties @ per_event, backwards=False)
        exposures[self.events] -= (self.ties @ (self.fraction[:, None] * per_event))[self.slot]
        return np.asarray(exposures)

    def tied_means(self, per_row: Array) -> Array:
        """(rows, ...) → (events, ...): the mean over the events at the same time."""
        return np.asarray(((self.ending @ per_row).T / np.bincount(self.slot)).T[self.slot])

    def _accumulate(self, per_slot: Array, backwards: bool) -> Array:
        """Running sums, in place. Each stratum starts afresh, so none rounds away another's."""
        for _, (stack,) in self.strata.stacks(per_slot):
            view = stack[:, ::-1] if backwards else stack
            np.cumsum(view, axis=1, out=view)
        return per_slot


def time_ranks(times: Array) -> Array:
    """Each time's place among the distinct times."""
    distinct, ranks = np.unique(times, return_inverse=True)
    apart = np.diff(distinct) > TIED * np.abs(distinct[1:])
    return np.asarray(np.concatenate([[0], np.cumsum(apart)])[ranks])
