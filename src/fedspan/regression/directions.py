"""Newton's step for a likelihood that may have no maximum, as when a level has no events.

The parameters are turned into directions v that solve I v = λ I₀ v, where I is the information
here and I₀ that at the start. So λ is the share of its first information that a direction has kept.
Where the likelihood rises without end, λ falls to 0 while Newton's step keeps its length. Such a
direction is flat. The coefficients that it moves are infinite, and the others' covariance comes
from the remaining directions alone, so that no nearly singular matrix is inverted.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fedspan.algorithms.convex.quadratic import cholesky
from fedspan.core.types import Array, Arrays

#: A share λ under which a direction may be on its way to infinity.
FADED = 0.1
#: A share λ that cannot be told from rounding.
ROUNDING = 1e-13
#: A step is still moving if it can change some row's predictor by this much.
MOVING = 0.3
#: Past a far outlier Newton's step is long too, but never as few standard errors as this.
GAINS_NOTHING = 1e-5


def has_faded(information: Array, first: Array, share: float = FADED) -> bool:
    """Whether some direction has kept less than this share of its first information."""
    try:
        np.linalg.cholesky(information - share * first)
    except np.linalg.LinAlgError:
        return True
    return False


@dataclass(frozen=True, eq=False)
class Directions:
    """The score and the information at one point, by direction.

    A unit along a direction spreads the rows' predictors by one standard deviation.
    """

    #: (parameters, directions), and the matrix that takes parameters to their coordinates.
    vectors: Array
    coordinates: Array
    shares: Array
    #: The score along each direction, per unit of the first information.
    slopes: Array
    #: The first information along each, in units that give a standard error the length 1.
    precision: float
    rows: float

    @classmethod
    def of(cls, total: Arrays, first: Arrays, standard_error: float) -> Self:
        """`total` has the score and information here, and `first` the sums at the start."""
        mass = float(first["mass"])
        root = cholesky(first["information"] / mass)
        whitener = np.linalg.inv(root)
        shares, axes = np.linalg.eigh(whitener @ (total["information"] / mass) @ whitener.T)
        vectors = whitener.T @ axes
        slopes, precision = total["score"] @ vectors / mass, mass / standard_error**2
        return cls(vectors, axes.T @ root.T, abs(shares), slopes, precision, float(first["rows"]))

    @cached_property
    def newton(self) -> Array:
        """Newton's step along each direction, or 0 where it would be a ratio of rounding errors."""
        return np.where(self._spent, 0, self.slopes / np.maximum(self.shares, ROUNDING))

    @cached_property
    def flat(self) -> Array:
        """A mask of the directions in which the likelihood has no maximum."""
        endless = self._spent | ((self._reach > MOVING) & (self._lengths <= GAINS_NOTHING))
        # Rows that one direction predicts perfectly take their information on others with them.
        return np.asarray(endless | (endless.any() & (self.shares < 1e-7)))

    @property
    def length(self) -> float:
        """The length of Newton's step in standard errors, without the flat directions."""
        return float(np.linalg.norm(self._lengths[~self.flat]))

    def unsettled(self, previous: Array) -> bool:
        """Whether some direction cannot yet be called finite or flat, after this step.

        The way past a far outlier starts as the way to infinity does, with steps that are long and
        gain little. Only going on tells them apart.
        """
        gains = (self.shares < FADED) & (self._lengths > GAINS_NOTHING)
        undecided = gains & ~self.flat & (self._reach > MOVING / 30)
        return bool((undecided | self._arriving(previous)).any())

    def step(self, previous: Array) -> Array:
        """The step to try after the step `previous`. Flat directions have gone far enough."""
        # A step that repeats the last one is far from its end, so four are taken at once.
        repeats = np.abs(self.newton - self.coordinates @ previous) < 0.2 * np.abs(self.newton)
        lengths = np.where(repeats & (self.shares < FADED), 4 * self.newton, self.newton)
        stays = self.flat & ~self._arriving(previous)
        return np.asarray(self.vectors @ np.where(stays, 0, lengths))

    def undetermined(self, change: Array) -> Array:
        """For each entry of `change @ θ`, whether its variance grows without bound."""
        least = max(ROUNDING, self.shares[self.flat].max(initial=0))
        sizes = np.abs(change @ self.vectors) / np.sqrt(np.where(self.flat, least, self.shares))
        return np.asarray(sizes[:, self.flat].sum(axis=1) > sizes[:, ~self.flat].sum(axis=1))

    def _arriving(self, previous: Array) -> Array:
        """The directions that look flat, but whose step has just shrunk as it does at a maximum."""
        shrunk = np.abs(self.newton) < 0.01 * np.abs(self.coordinates @ previous)
        return np.asarray(self.flat & shrunk & (self._reach > MOVING))

    @cached_property
    def _spent(self) -> Array:
        return np.asarray((self.shares < ROUNDING) & (np.abs(self.slopes) < 1e-9))

    @cached_property
    def _lengths(self) -> Array:
        """Each direction's step, in standard errors."""
        return np.asarray(np.sqrt(self.precision * self.slopes * self.newton))

    @cached_property
    def _reach(self) -> Array:
        """About the most by which each direction's step changes a row's predictor."""
        return np.asarray(np.abs(self.newton) * np.sqrt(self.rows))
