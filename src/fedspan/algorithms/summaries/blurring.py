"""Histograms that place nobody: a site with floors adds secret noise to its counts.

Wide bins are no protection. A bin that is full in the total may hold one person at a site, or in
the total less a site's own, or in the difference of two analyses. Noise survives all of those.

What is wanted of a histogram is its running total. So the noise leaves the whole count alone, and
is least in the slowest waves along the bins. With m bins, the k-th cosine has a variance

    vₖ = c sin(πk / 2m),    c = (1/m) Σₖ 1 / sin(πk / 2m)

That gives the running totals the least error among noises in which one person's presence in a bin
stands out, to the best of tests, by one standard deviation. It is their size at a floor of 5, and
it grows with the floor. Under secure sums each site adds a share, so that all but one add it whole.
"""

import hashlib
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.types import Array, Arrays

#: A floor's worth of people in one bin stands out from the noise by this many deviations.
DEVIATIONS = 5
#: Fewer bins get the noise of this many, since it is easier to guess among few.
_FEWEST_BINS = 32
#: The variance of a count about a guess at it, as a multiple of the guess.
_SLACK = 4


def blur_request(federation: Federation, shared: bool = True) -> Arrays:
    """What to add to a request for histograms. It is empty if no site has a floor.

    Unless the noise is `shared`, each site adds it whole, so that secure sums change nothing.
    """
    sharing = max(federation.size - 1, 1) if shared and federation.secure else 1
    floor = federation.floors.level_count
    return {"blur": np.array([floor, sharing])} if floor > 1 else {}


@dataclass(frozen=True)
class Blur:
    """A site's noise. It follows from the site's rows, so a repeated request gets the same."""

    cohort: Cohort
    floor: int
    #: How many sites' shares make the whole noise.
    sharing: int

    @classmethod
    def of(cls, cohort: Cohort, blur: Array | None) -> Self | None:
        """From a step's part of `blur_request`. None if the counts may leave as they are."""
        floor, sharing = (1, 1) if blur is None else blur.tolist()
        floor = max(floor, cohort.floors.level_count)
        return cls(cohort, floor, sharing if cohort.secure else 1) if floor > 1 else None

    def histogram(self, label: str, edges: Array, values: Array, weights: Array) -> Array:
        """The blurred weight below the first edge and from each edge on, and then its variance.

        A row whose value is NaN is left out. Each histogram of a reply needs its own `label`.
        """
        from scipy.fft import idct

        members, size = ~np.isnan(values) & (weights > 0), len(edges) + 1
        bins = np.searchsorted(edges, values[members], "right")
        counts = np.bincount(bins, weights[members], size)
        # Other edges get other noise, or a site's share would cancel between two analyses.
        label += edges.astype(np.float32).tobytes().hex()
        scale = self.scale(members, weights)
        waves = np.sqrt(_spectrum(size)) * self.draws(label, size)
        return np.append(counts + scale * idct(waves, norm="ortho"), scale**2)

    def scale(self, members: Array, weights: Array) -> float:
        """The size of the site's noise in a sum of these rows' weights."""
        if members.any():
            people = np.unique(self.cohort.people[members], return_inverse=True)[1]
            weights = np.bincount(people, weights[members])
        elif not (self.cohort.secure and weights.any()):
            return 0.0  # It is known to have nobody, and its noise would hide no other site's.
        person = weights @ weights / weights.sum()
        return float(person * self.floor / DEVIATIONS / np.sqrt(self.sharing))

    def at_most(self, label: str, counts: Array) -> Array:
        """Counts of people, less noise that is never negative. So they are certain lower bounds."""
        variance = (self.floor / DEVIATIONS) ** 2 / self.sharing
        return np.asarray(counts - self.generator(label).poisson(variance, len(counts)))

    def draws(self, label: str, size: int) -> Array:
        """Standard normal numbers that no other party can work out."""
        return self.generator(label).standard_normal(size)

    def generator(self, label: str) -> np.random.Generator:
        seed = hashlib.sha256(f"{self.cohort.secret} {label}".encode()).digest()
        return np.random.default_rng(int.from_bytes(seed))


def unblurred(total: Array, guess: Array | None = None) -> Array:
    """The counts that best explain a total of blurred histograms. None is negative.

    They are drawn towards any `guess` at their shape, unless they are far from it.
    """
    from scipy.optimize import isotonic_regression

    counts, whole = total[:-1], max(total[:-1].sum(), 0)
    if guess is not None and total[-1] and whole:
        guess, noise = guess * whole / guess.sum(), noise_covariance(total)
        surprise = (counts - guess - 4 * np.sqrt(noise.diagonal())).clip(0)
        prior = (_SLACK * np.sqrt(total[-1]) * guess + surprise**2) + 1e-12 * total[-1]
        counts = guess + prior * np.linalg.solve(noise + np.diag(prior), counts - guess)
    running = isotonic_regression(np.cumsum(counts)).x.clip(0, whole)
    return np.asarray(np.diff(running[:-1], prepend=0, append=whole))


def doubt(total: Array) -> float:
    """The standard deviation that the noise gives a running total, away from its ends."""
    size = len(total) - 1
    return float(np.sqrt(total[-1] * (_spectrum(size)[1:] / _sines(size) ** 2).sum() / (4 * size)))


def noise_covariance(total: Array) -> Array:
    """(bins, bins), for a total of blurred histograms."""
    from scipy.fft import idctn

    return np.asarray(total[-1] * idctn(np.diag(_spectrum(len(total) - 1)), norm="ortho"))


def _spectrum(size: int) -> Array:
    """The variance of each cosine of the noise, from the constant on."""
    least = max(size, _FEWEST_BINS)
    return np.append(0, _sines(size) * (1 / _sines(least)).sum() / least)


def _sines(size: int) -> Array:
    return np.sin(np.pi * np.arange(1, size) / (2 * size))
