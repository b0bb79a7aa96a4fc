"""Harrell's concordance within strata: of the pairs whose order is known, the share put right."""

import numpy as np

from fedspan.core.types import Array
from fedspan.models.cox.risk_sets import RiskSets


def count_pairs(sets: RiskSets, predictor: Array, weight: Array) -> Array:
    """The concordant, discordant and tied pairs of an event and a row that outlasts it."""
    return np.asarray(_by_event(sets, _ranks(predictor), weight) @ weight[sets.events])


def pairs_by_row(sets: RiskSets, predictor: Array, weight: Array) -> Array:
    """(rows, 2): the concordant pairs that a row is in, with a tie as half; and all of them."""
    ranks, outlasted = _ranks(predictor), _outlasted(sets)
    rows = np.flatnonzero(outlasted >= 0)
    first = np.maximum(_first_slots(sets)[outlasted[rows]], sets.before[rows] + 1)
    low, high = np.searchsorted(sets.slot, [first, outlasted[rows] + 1])
    counts = np.zeros((3, len(weight)))
    # An event that a row outlasts agrees with it if its own predictor is above.
    counts[:, rows] = _compare(ranks[sets.events], weight[sets.events], low, high, ranks[rows])
    counts = counts[[1, 0, 2]]
    counts[:, sets.events] += _by_event(sets, ranks, weight)
    return np.asarray(weight[:, None] * (counts.T @ [[1, 1], [0, 1], [0.5, 1]]))


def _ranks(predictor: Array) -> Array:
    return np.asarray(np.unique(predictor.round(11), return_inverse=True)[1])


def _first_slots(sets: RiskSets) -> Array:
    return sets.strata.spread(sets.strata.offsets[:-1])


def _outlasted(sets: RiskSets) -> Array:
    """A row outlasts the events up to its last slot, or the one before if it has the event."""
    outlasted = sets.last.copy()
    outlasted[sets.events] = np.where(sets.slot > _first_slots(sets)[sets.slot], sets.slot - 1, -1)
    return outlasted


def _by_event(sets: RiskSets, ranks: Array, weight: Array) -> Array:
    """(3, events): the weight of the rows that outlast each, with a lower, higher or equal rank."""
    outlasted = _outlasted(sets)
    entering, leaving = np.flatnonzero(outlasted >= 0), np.flatnonzero(sets.before >= 0)
    slots = np.concatenate([outlasted[entering], sets.before[leaving]])
    order = np.argsort(slots, kind="stable")
    rows, slots = np.concatenate([entering, leaving])[order], slots[order]
    signed = np.concatenate([weight[entering], -weight[leaving]])[order]

    end_slot = sets.strata.spread(sets.strata.offsets[1:])
    low, high = np.searchsorted(slots, sets.slot), np.searchsorted(slots, end_slot[sets.slot])
    return _compare(ranks[rows], signed, low, high, ranks[sets.events])


def _compare(values: Array, weights: Array, low: Array, high: Array, bounds: Array) -> Array:
    """(3, queries): the weight in values[low:high] below, above and at each bound.

    A wavelet matrix (Claude and Navarro 2012): the values are split by one bit at a time, from
    the highest, and each range follows those that agree with its bound so far.
    """
    counts = np.zeros((3, len(bounds)))
    for bit in reversed(range(int(max(bounds.max(initial=0), values.max(initial=0))).bit_length())):
        zero, follows_ones = (values >> bit) & 1 == 0, (bounds >> bit) & 1 == 1
        zeros = _running(zero)
        order = np.concatenate([np.flatnonzero(zero), np.flatnonzero(~zero)])
        values, weights = values[order], weights[order]
        of_zeros = zeros[low], zeros[high]
        of_ones = low - of_zeros[0] + zeros[-1], high - of_zeros[1] + zeros[-1]
        low, high = np.where(follows_ones, of_ones, of_zeros)
        parted = np.diff(_running(weights)[np.where(follows_ones, of_zeros, of_ones)], axis=0)[0]
        counts[:2] += parted * [follows_ones, ~follows_ones]
    total = _running(weights)
    counts[2] = total[high] - total[low]
    return counts


def _running(values: Array) -> Array:
    return np.concatenate([[0], np.cumsum(values)])
