"""A grid of times in whose every interval each party sees at least the floor's people of others.

A blurred histogram places cells, which should be large enough. To make sure without counting them
exactly, each site sends its people in a cell up to a cap, less a secret number that is never
negative. With T their total,

    T − cap           people are certain to lie outside any one site, and
    T − cap (S − 1)   in each one of S sites, which is what plain sums need.

Cells are joined until those bounds reach the floor. Only then are the intervals counted exactly.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedspan.core.federation import Federation
from fedspan.core.types import Array
from fedspan.models.cox.curves.series import even_cuts, interval_of

MAX_CELLS, MAX_COSINES = 25, 12
#: The noise in the sums of an effect and of a cosine, as a share of what a typical person adds.
EFFECT_NOISE, COSINE_NOISE = 0.05, 0.25


@dataclass(frozen=True, eq=False)
class Candidates:
    """The cells of one series, from which its grid is made."""

    #: By bin: the cap of the cell that it ends, or 0.
    caps: Array
    #: By cell: whether it is one bin that many share.
    is_shared: Array
    floor: int
    #: How many sites' terms a party can take away from a total.
    known: int

    @classmethod
    def of(cls, guess: Array, federation: Federation) -> Self:
        floor, sites = federation.floors.level_count, federation.size
        known, aim, share = 1, 3.0 * floor, 0.15 + 0.75 / sites
        if not federation.secure:
            known, aim, share = sites - 1, 2.5 * floor * sites, 0.85 / sites
        is_shared = guess >= floor
        cuts = even_cuts(guess, int(np.clip(guess.sum() // aim, 1, MAX_CELLS)), is_shared)
        caps = np.zeros(len(guess), int)
        caps[cuts] = (share * np.bincount(interval_of(cuts), guess)).round().clip(1)
        return cls(caps, is_shared[cuts], floor, known)

    def grid(self, capped: Array) -> Array:
        """From the cells' totals: by bin, 0, or the number of sums in the interval that it ends.

        It is all 0 if even the whole series may rest on too few.
        """
        ends = np.flatnonzero(self.caps)
        certain = (capped.round() - self.known * self.caps[ends]).clip(0)
        # They are placed from the end, where an event moves a curve most.
        lasts = len(ends) - 1 - np.append(0, closings(certain[::-1], self.floor) + 1)[::-1]
        # Those who share a time do not hide the time of another.
        spread = np.diff(np.cumsum(certain * ~self.is_shared)[lasts], prepend=0)
        grid = np.zeros(len(self.caps), int)
        if certain.sum() >= self.floor:
            # Beside its count, an interval has fewer sums than people, or they would fix the times.
            grid[ends[lasts]] = np.where(spread >= self.floor, spread.clip(max=2 + MAX_COSINES), 1)
        return grid


def closings(counts: Array, least: float) -> Array:
    """The last position of each run that holds `least`. What is left joins the last run."""
    running, found, reached = np.cumsum(counts), [], 0.0
    while (position := int(np.searchsorted(running, reached + least))) < len(counts):
        found.append(position)
        reached = running[position]
    return np.array(found[:-1], np.intp)


def shapes_of(grid: Array, guess: Array, effect: Array) -> Array:
    """(2, bins): each bin's place in its interval from 0 to 1, and the standardised `effect`."""
    interval = interval_of(grid > 0)
    share = guess / np.bincount(interval, guess)[interval]
    effect = effect - np.bincount(interval, share * effect)[interval]
    deviation = np.sqrt(np.bincount(interval, share * effect**2))[interval]
    return np.array([np.cumsum(share) - share / 2 - interval, effect / (deviation + 1e-9)])


def terms_of(grid: Array, shapes: Array) -> tuple[Array, Array]:
    """(bins, sums): what a row adds to each of the grid's sums. And each sum's share of noise.

    An interval's sums are of 1, which is exact, of the effect, and of cosines of the place.
    """
    sizes, (place, effect) = grid[grid > 0], shapes
    cosines = np.sqrt(2) * np.cos(np.pi * place[:, None] * np.arange(1, MAX_COSINES + 1))
    values = np.column_stack([np.ones(len(place)), effect, cosines])
    interval, order = np.nonzero(np.arange(values.shape[1]) < sizes[:, None])
    inside = interval_of(grid > 0)[:, None] == interval
    return values[:, order] * inside, np.array([0, EFFECT_NOISE, COSINE_NOISE])[order.clip(max=2)]


def ruled_out(grid: Array, shapes: Array, totals: Array) -> Array:
    """The bins in which one row would make its interval's total effect larger than it is."""
    sizes, interval, effect = grid[grid > 0], interval_of(grid > 0), shapes[1]
    firsts = np.cumsum(sizes) - sizes
    least = np.minimum.reduceat(effect, np.flatnonzero(np.diff(interval, prepend=-1)))
    effects = np.where(sizes > 1, totals[firsts + (sizes > 1)], np.inf)
    # A typical row adds 1, which is far more than the noise.
    return np.asarray(effect > (effects - (totals[firsts] - 1) * least + 1)[interval])
