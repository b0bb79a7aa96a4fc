"""Newton's step and the covariance, for a likelihood that may have no maximum.

The coefficients are turned into directions v that solve I v = λ I₀ v, where I is the information
here and I₀ that at no effect. So λ is the share of its first information that a direction has kept.
Where the likelihood rises without end, λ falls to 0 while Newton's step keeps its length. Such a
direction is flat. The coefficients that it moves are infinite, and the others' covariance comes
from the remaining directions alone.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fedspan.core.types import Array, Arrays

#: A share λ under which a direction may be on its way to infinity.
FADED = 0.1
#: A share λ under which a direction that still moves is followed no further.
FLAT = 1e-9
#: A share λ that cannot be told from rounding.
ROUNDING = 1e-13
#: A step is still moving if it can change some row's log hazard by this much.
MOVING = 0.3


@dataclass(frozen=True, eq=False)
class Directions:
    """The score and the information at one point, by direction.

    The columns must be standardised. A unit along a direction spreads the rows' log hazards by
    one standard deviation.
    """

    #: (coefficients, directions), with 0 for a column that was left out.
    vectors: Array
    #: (directions, coefficients): takes coefficients to their coordinates.
    coordinates: Array
    shares: Array
    #: The score along each direction, per unit of the events' weight.
    slopes: Array
    event_weight: float
    rows: int

    @classmethod
    def of(cls, total: Arrays, state: Arrays, rows: int) -> Self:
        """`total` has the score and information here, and `state` the sums at no effect."""
        from scipy.linalg import eigh

        kept, weight = state["kept"], float(state["null_event_weight"])
        block, null = np.ix_(kept, kept), state["null_information"] / weight
        shares, vectors = np.zeros(kept.sum()), np.zeros((len(kept), kept.sum()))
        if kept.any():
            shares, vectors[kept] = eigh(total["information"][block] / weight, null[block])
        slopes = total["score"] @ vectors / weight
        return cls(vectors, vectors.T @ null, shares, slopes, weight, rows)

    @cached_property
    def newton(self) -> Array:
        """Newton's step along each direction, or 0 where it would be a ratio of rounding errors."""
        spent = (self.shares < ROUNDING) & (np.abs(self.slopes) < FLAT)
        return np.where(spent, 0, self.slopes / np.maximum(self.shares, ROUNDING))

    @cached_property
    def reach(self) -> Array:
        """About the most by which each direction's step changes a row's log hazard."""
        largest = np.abs(self.vectors).max(axis=0, initial=0)
        return np.asarray(np.abs(self.newton) * largest * np.sqrt(self.rows))

    @property
    def unsettled(self) -> float:
        """The reach of the directions that cannot yet be called finite or flat; 0 if none.

        The way past a far outlier starts as the way to infinity does, with steps that are long and
        gain little. Only going on tells them apart.
        """
        # Where most information is gone, a short step can still change much of what is left.
        moving = self.reach > np.where(self.shares < FADED, MOVING / 30, MOVING)
        return float(self.reach[moving & (self.shares > FLAT)].max(initial=0))

    @cached_property
    def flat(self) -> Array:
        """A mask of the directions in which the likelihood has no maximum."""
        nearly = self.shares < 100 * FLAT
        endless = (nearly & (self.reach > MOVING)) | (self.shares < ROUNDING)
        # Rows that one direction predicts perfectly take their information on others with them.
        return np.asarray(nearly & endless.any())

    @property
    def unbounded(self) -> Array:
        """A mask of the coefficients that have no finite estimate."""
        sizes = np.abs(self.vectors[:, self.flat])
        return np.asarray((sizes > 1e-4 * sizes.max(axis=0, initial=0)).any(axis=1))

    @property
    def inverse(self) -> Array:
        """The inverse of the information, within the directions that are not flat."""
        vectors = self.vectors[:, ~self.flat]
        return np.asarray((vectors / self.shares[~self.flat]) @ vectors.T / self.event_weight)

    def step(self, x: Array, previous: Array) -> Array:
        """The step to try from x, which the step `previous` led to."""
        # A step that repeats the last one is far from its end, so four are taken at once.
        repeats = np.abs(self.newton - self.coordinates @ previous) < 0.2 * np.abs(self.newton)
        lengths = np.where(repeats & (self.shares < FADED), 4 * self.newton, self.newton)
        # Where the likelihood is nearly straight, Newton's step is far too long.
        limit = max(5.0, 3 * float(np.linalg.norm(self.coordinates @ x)))
        return np.asarray(self.vectors @ lengths.clip(-limit, limit))
