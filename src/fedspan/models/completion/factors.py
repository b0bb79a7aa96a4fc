"""The model behind matrix completion, which treats users and items alike.

    rating = user's bias + item's bias + user's factors · item's factors + noise

Each user and item has a vector z = (1, bias, factors). With one side known, the other is a ridge
regression whose equations are sums of the known side's moments E[zzᵀ]. Moments are stored as
upper triangles, so the first `width` numbers of each are E[z].
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedspan.core.checks import check_integer, check_number
from fedspan.core.types import Array, Arrays

#: The least ridge, so that a user with fewer ratings than factors still has one solution.
_MIN_RIDGE = 1e-10
#: A smaller variance, of ratings scaled to about one, is lost in rounding.
MIN_VARIANCE = 1e-14
#: The rounds for which the first priors stand. Learned from random factors, a prior would switch
#: them off before they had found anything.
WARM_UP = 5
FIRST_NOISE = 0.5


@dataclass(frozen=True)
class Prior:
    """What one side's unknowns are shrunk towards, and how hard.

    `noise` turns the inverse of a regression's matrix into its covariance; 0 leaves that out.
    """

    mean: Array
    ridge: Array
    noise: Array

    def to_arrays(self, side: str) -> Arrays:
        return {f"{side}_{name}": np.asarray(value) for name, value in vars(self).items()}

    @classmethod
    def from_arrays(cls, arrays: Arrays, side: str) -> "Prior":
        return cls(*(arrays[f"{side}_{name}"] for name in ("mean", "ridge", "noise")))


@dataclass(frozen=True)
class Equations:
    """The least-squares problems of many users or items: minimise θᵀ gram θ − 2 θᵀ target."""

    gram: Array
    target: Array

    def gradient(self, unknowns: Array) -> Array:
        """The gradient of half the squared error."""
        return np.asarray(np.einsum("nij,nj->ni", self.gram, unknowns) - self.target)


@dataclass(frozen=True)
class FactorModel:
    """Ratings of about unit size as biases plus `rank` factors.

    Args:
        ridge: A fixed penalty on every bias and factor. None learns a normal prior for each side
            from the training rows, by variational Bayes (Lim and Teh 2007).
    """

    rank: int
    biases: bool = True
    ridge: float | None = None

    def __post_init__(self) -> None:
        check_integer("rank", self.rank)
        if self.ridge is not None:
            check_number("ridge", self.ridge, minimum=0)

    @property
    def width(self) -> int:
        """The length of z."""
        return self.rank + 2

    @property
    def n_moments(self) -> int:
        return self.width * (self.width + 1) // 2

    @property
    def unknowns(self) -> slice:
        """The entries of z that are fitted."""
        return slice(1 if self.biases else 2, self.width)

    def moments(self, vectors: Array) -> Array:
        """zzᵀ for each z, known exactly."""
        rows, columns = self._triangle
        return np.asarray(vectors[..., rows] * vectors[..., columns])

    def square(self, moments: Array) -> Array:
        """Moments as whole matrices."""
        return moments[..., self._places]

    def equations(self, moments: Array, weighted: Array) -> Equations:
        """Each member's normal equations, from the other side's Σ E[zzᵀ] and Σ rating·E[z]."""
        inputs = self._inputs
        gram = moments.take(self._places[np.ix_(inputs, inputs)], axis=1)
        return Equations(gram, weighted[:, inputs] - moments[:, self._places[1, inputs]])

    def solve(self, equations: Equations, prior: Prior) -> Array:
        """The moments of each regression's solution."""
        inverse = np.linalg.inv(equations.gram + prior.ridge)
        vectors = np.zeros((len(inverse), self.width))
        vectors[:, 0] = 1
        pull = equations.target + prior.ridge @ prior.mean
        vectors[:, self.unknowns] = np.einsum("nij,nj->ni", inverse, pull)
        moments = self.moments(vectors)
        if prior.noise:
            moments += prior.noise * self.spread(inverse)
        return moments

    def spread(self, covariances: Array) -> Array:
        """What these covariances of the unknowns add to the moments."""
        rows, columns = np.triu_indices(covariances.shape[-1])
        moments = np.zeros((len(covariances), self.n_moments))
        # The unknowns come last in z, and so their triangle comes last in the moments.
        moments[:, -len(rows) :] = covariances[:, rows, columns]
        return moments

    def squared_error(self, own: Array, moments: Array, weighted: Array, squares: Array) -> Array:
        """The expected squared error, from one side's `own` moments and the other side's sums.

        `squares` is the sum of the squared ratings.
        """
        swap = np.r_[1, 0, 2 : self.width]
        # A prediction is z · (the other z with its first two entries swapped).
        partner = self._places[np.ix_(swap, swap)][self._triangle]
        twice = np.where(np.equal(*self._triangle), 1.0, 2.0)
        predicted = np.einsum("nt,nt->t", own, moments[:, partner]) @ twice
        return np.asarray(squares - 2 * np.vdot(own[:, swap], weighted) + predicted)

    def prior(self, mean_moments: Array, noise: Array | float) -> Prior:
        """The prior that best explains these mean moments of a side, unless the ridge is fixed."""
        square = self.square(mean_moments)
        mean = square[0, self.unknowns]
        identity = np.eye(len(mean))
        if self.ridge is not None:
            return Prior(np.zeros(len(mean)), max(self.ridge, _MIN_RIDGE) * identity, np.zeros(()))
        values, axes = np.linalg.eigh(square[self.unknowns, self.unknowns] - np.outer(mean, mean))
        ridge = (axes * (noise / np.maximum(values, MIN_VARIANCE))) @ axes.T
        return Prior(mean, ridge + _MIN_RIDGE * identity, np.asarray(noise))

    def spherical_moments(self, variance: float) -> Array:
        """The mean moments of a side with zero means and this variance throughout."""
        return np.diag([1.0] + [variance] * (self.width - 1))[self._triangle]

    @cached_property
    def _triangle(self) -> tuple[Array, ...]:
        return np.triu_indices(self.width)

    @cached_property
    def _places(self) -> Array:
        places = np.zeros((self.width, self.width), np.intp)
        places[self._triangle] = places.T[self._triangle] = np.arange(self.n_moments)
        return places

    @cached_property
    def _inputs(self) -> Array:
        """The entries of the other side's z that the unknowns multiply."""
        return np.r_[0, 2 : self.width] if self.biases else np.arange(2, self.width)


def residual(model: FactorModel, before: Arrays, after: Arrays, grams: Array, count: int) -> Array:
    """How far a round moved the `count` fitted ratings or their noise, as a share of the noise."""
    moved = (after["items"] - before["items"])[:, model.unknowns]
    change = np.sqrt(abs(np.einsum("ni,nij,nj->", moved, grams, moved)) / count)
    return np.asarray(max(change, abs(after["noise"] - before["noise"])) / after["noise"])
