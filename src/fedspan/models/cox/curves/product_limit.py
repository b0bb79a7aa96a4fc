"""Kaplan and Meier's survival, and Aalen and Johansen's cumulative incidence, from hazards.

With hⱼ the share of those at risk in bin j who have the event, and aⱼ who have any event:

    S(t) = Π (1 − hⱼ),    F(t) = Σ hⱼ Π_{k<j} (1 − aₖ),    over the bins j up to t
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedspan.core.types import Array


@dataclass(frozen=True, eq=False)
class ProductLimit:
    """One group's estimates, from the weight at risk in each bin and its two hazards."""

    at_risk: Array
    hazard: Array
    any_hazard: Array

    @cached_property
    def survival(self) -> Array:
        return np.cumprod(1 - self.hazard)

    @cached_property
    def event_free(self) -> Array:
        """The share with no event of any kind before each bin."""
        return np.concatenate([[1.0], np.cumprod(1 - self.any_hazard)[:-1]])

    @cached_property
    def incidence(self) -> Array:
        return np.cumsum(self.event_free * self.hazard)

    def variances(self) -> Array:
        """(2, bins): Greenwood's variance of log S, and the variance of F by the delta method."""
        h, a, free, F = self.hazard, self.any_hazard, self.event_free, self.incidence
        each = ratio(1, self.at_risk)
        # An event in bin j takes its share of F(t) − Fⱼ away. That is expanded in powers of F(t).
        odds, cross = each * ratio(a, 1 - a), each * free * h
        own = np.cumsum(cross * free * (1 - h) + odds * F**2 + 2 * cross * F)
        incidence = own - 2 * F * np.cumsum(odds * F + cross) + F**2 * np.cumsum(odds)
        return np.array([np.cumsum(each * ratio(h, 1 - h)), incidence.clip(0)])

    def influence(self, last: int, entry: Array, exit: Array, status: Array) -> Array:
        """(rows, 2): how log S and F at bin `last` change with each row's weight.

        A row is at risk after its bin `entry`, which may be −1, up to its bin `exit`. Its status
        is 0 for a censoring, 1 for the event and 2 for another event.
        """
        each = ratio(np.arange(len(self.hazard)) <= last, self.at_risk)

        def through(slope: Array, hazard: Array, happened: Array) -> Array:
            expected = np.concatenate([[0], np.cumsum(slope * each * hazard)])
            observed = happened * (slope * each)[exit]
            return np.asarray(observed - expected[exit + 1] + expected[entry + 1])

        later = ratio(self.incidence[last] - self.incidence, 1 - self.any_hazard)
        survival = through(-ratio(1, 1 - self.hazard), self.hazard, status == 1)
        incidence = through(self.event_free, self.hazard, status == 1)
        incidence -= through(later, self.any_hazard, status > 0)
        return np.column_stack([survival, incidence])


def ratio(top: Array | float, bottom: Array) -> Array:
    """top / bottom, and 0 where the bottom is not above 0."""
    return np.asarray(np.divide(top, bottom, out=np.zeros(bottom.shape), where=bottom > 0))
