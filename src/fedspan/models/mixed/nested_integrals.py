"""A site's likelihood with its own and its patients' intercepts integrated out, as by Laplace.

The letters are those of `nested` and `integrals`. The curvature H joins each patient only with
their site, so it is inverted in one pass over the patients.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.types import Array
from fedspan.models.mixed.integrals import DIFFERENCE
from fedspan.regression.families import Binomial, Family
from fedspan.regression.rows import Rows

#: A u for each site, and one for each patient.
Effects = tuple[Array, Array]


class Nesting(NamedTuple):
    """Each row's patient, and each patient's site."""

    patient: Array
    site: Array

    @classmethod
    def of(cls, cohort: Cohort) -> "Nesting":
        def number() -> Nesting:
            patient = Rows(cohort).clusters()
            return cls(patient, cohort.site_numbers[np.unique(patient, return_index=True)[1]])

        return cohort.cached("nesting", number)

    def by_patient(self, per_row: Array) -> Array:
        return np.bincount(self.patient, per_row)

    def by_site(self, per_patient: Array) -> Array:
        return np.bincount(self.site, per_patient)


@dataclass(frozen=True)
class NestedIntegral:
    """The sites' marginal likelihoods at a point, which is x and then (s₀, s₁)."""

    cohort: Cohort
    family: Family
    point: Array
    #: Where the search for the mode begins.
    guess: Effects | None = None

    @cached_property
    def nesting(self) -> Nesting:
        return Nesting.of(self.cohort)

    @cached_property
    def fixed(self) -> Array:
        return np.asarray(self.cohort.rows["X"] @ self.point[:-2] + self.cohort.rows["offset"])

    def shift(self, u: Effects) -> Array:
        """What these effects add to each patient's predictor."""
        return np.asarray(self.point[-2] * u[0][self.nesting.site] + self.point[-1] * u[1])

    @cached_property
    def mode(self) -> "_Integrand":
        """The integrand at each site's mode, by Newton's method with steps halved site by site."""
        site, (s0, s1), share = self.nesting.site, self.point[-2:], np.ones(len(self.cohort))
        at = _Integrand(self, self.guess or (0 * share, np.zeros(len(site))))
        for _ in range(200):
            slope = self.nesting.by_patient(at.slope)
            step = at.solve((s0 * self.nesting.by_site(slope) + at.u[0], s1 * slope + at.u[1]))
            longest = np.zeros(len(share))
            np.maximum.at(longest, site, np.abs(self.shift(step)))
            length = share / np.maximum(1, longest / 5)
            trial = at.moved(step, length)
            worse = trial.value > at.value + 1e-9 * (1 + np.abs(at.value))
            share = np.where(worse, share / 2, 1)
            at = at.moved(step, length * ~worse) if worse.any() else trial
            if (longest < 1e-6).all() and not worse.any():
                break
        return at

    def laplace(self) -> tuple[float, Array, Array]:
        """Laplace's −log-likelihood, with its gradient and Hessian."""
        at = self.mode

        def gradient(change: Array) -> Array:
            return NestedIntegral(self.cohort, self.family, self.point + change, at.u).gradient()

        changes = DIFFERENCE * np.eye(len(self.point))
        hessian = np.array([gradient(c) - gradient(-c) for c in changes]) / (2 * DIFFERENCE)
        value = at.value.sum() + (np.log(at.B).sum() + np.log(at.S).sum()) / 2
        return float(value), self.gradient(), (hessian + hessian.T) / 2

    def gradient(self) -> Array:
        """The mode moves with the point, and H with both."""
        at, nesting, (s0, s1) = self.mode, self.nesting, self.point[-2:]
        patient, S = nesting.patient, at.S[nesting.site]
        leverage = s1**2 / at.B + s0**2 / (at.B**2 * S)
        skew = 1 - 2 * self.family.mean(at.predictor) if isinstance(self.family, Binomial) else 1
        push = at.curvature * skew * leverage[patient] / 2
        pushed = nesting.by_patient(push)
        v = at.solve((s0 * nesting.by_site(pushed), s1 * pushed))
        whole = at.slope + push - at.curvature * self.shift(v)[patient]
        own, total, kept = nesting.by_patient(at.slope), nesting.by_patient(whole), at.W / at.B
        in_s0 = total @ at.u[0][nesting.site] - own @ v[0][nesting.site] + s0 * (kept / S).sum()
        in_s1 = total @ at.u[1] - own @ v[1] + s1 * kept @ (1 - s0**2 * kept / S)
        return np.append(whole @ self.cohort.rows["X"], [in_s0, in_s1])

    def site_effects(self) -> tuple[Array, Array]:
        """Each site's conditional mode and variance."""
        return self.point[-2] * self.mode.u[0], self.point[-2] ** 2 / self.mode.S


class _Integrand:
    """h at some effects, by site, with the rows' weighted derivatives in their predictors."""

    def __init__(self, integral: NestedIntegral, u: Effects) -> None:
        self._integral, self.u = integral, u
        nesting, rows, (s0, s1) = integral.nesting, integral.cohort.rows, integral.point[-2:]
        self.predictor = integral.fixed + integral.shift(u)[nesting.patient]
        terms = integral.family.terms(self.predictor, rows["y"])
        loss, self.slope, self.curvature = (rows["weight"] * term for term in terms)
        self.value = nesting.by_site(nesting.by_patient(loss) + u[1] ** 2 / 2) + u[0] ** 2 / 2
        self.W = nesting.by_patient(self.curvature)
        self.B = 1 + s1**2 * self.W
        self.S = 1 + s0**2 * nesting.by_site(self.W / self.B)

    def solve(self, right: Effects) -> Effects:
        """H⁻¹ times these values for the sites and the patients."""
        nesting, cross = self._integral.nesting, self._integral.point[-2:].prod() * self.W
        of_sites = (right[0] - nesting.by_site(cross * right[1] / self.B)) / self.S
        return of_sites, (right[1] - cross * of_sites[nesting.site]) / self.B

    def moved(self, step: Effects, length: Array) -> "_Integrand":
        """The integrand after each site has gone this share of minus the step."""
        own = length[self._integral.nesting.site]
        return _Integrand(self._integral, (self.u[0] - length * step[0], self.u[1] - own * step[1]))
