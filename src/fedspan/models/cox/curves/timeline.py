"""Fine bins of time that all sites share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedspan.algorithms.summaries.histograms import geometric, heavy_tailed
from fedspan.core.types import Array
from fedspan.models.cox.risk_sets import TIED


@dataclass(frozen=True, eq=False)
class Timeline:
    """Bins of time. Each runs from the end of the one before, up to and including its own end."""

    ends: Array
    #: A first guess at each bin's share of the rows.
    widths: Array
    #: Whether each bin is just one time, which many rows share.
    is_tied: Array
    #: The earliest time that each bin can hold, which is when a curve takes that bin's step.
    steps: Array

    @classmethod
    def around(
        cls, moments: Sequence[tuple[float, float]], tied: Array, parts: int | None, fineness: int
    ) -> Self:
        """About 2,000 × `fineness` bins, and one more for each of the `tied` times.

        `moments` are the mean and deviation of the exits, and of any entries. `parts` says that
        times are whole numbers (1), or halves (2) and so on, so that nothing lies between those.
        """
        count = 2000 * fineness // len(moments)
        usual = np.sort(np.concatenate([_likely_times(*own, count) for own in moments]))
        ends = usual
        if parts:
            ends, tied = (usual * parts).round() / parts, (tied * parts).round() / parts

        def next_to(times: Array, side: int) -> Array:
            """The nearest different times that rows can have."""
            if parts:
                return np.asarray(((times * parts).round() + side) / parts)
            return np.asarray(times + side * (10 * TIED * np.abs(times) + 1e-300))

        ends = np.unique(np.concatenate([ends, tied, next_to(tied, -1)]))
        steps = np.concatenate([ends[:1], next_to(ends[:-1], 1)])
        places = np.interp(ends, usual, np.linspace(0, 1, len(usual)))
        is_tied = np.isin(ends, tied)
        steps = np.where(is_tied, ends, np.minimum(steps, ends))
        # Few rows can lie many deviations out.
        far = np.min([np.abs(ends - mean) / (scale or 1) for mean, scale in moments], axis=0)
        return cls(ends, np.diff(places, prepend=0) / (1 + (far / 4) ** 4), is_tied, steps)

    @property
    def is_wide(self) -> Array:
        """Whether each bin can hold several times."""
        return np.asarray(self.steps < self.ends)


def _likely_times(mean: float, deviation: float, count: int) -> Array:
    """About `count` times, which lie densest where times with these moments are likely to."""
    # Rounded, so that the order in which the sites were added does not move the bins.
    deviation = float(f"{max(deviation, 1e-6 * abs(mean)) or 1:.2g}")
    mean = round(mean / deviation, 2) * deviation
    bulk = mean + deviation * heavy_tailed(count * 4 // 5 - 2)
    # Hazards often change fastest just after time 0, and a few rows may last far longer.
    early = geometric(1e-5, 1, count // 5), geometric(1e-10, 1e-5, count // 25)
    far = deviation * geometric(8, 1e4, count // 50)
    size = abs(mean) + deviation
    return np.concatenate([bulk, size * np.concatenate(early), mean + far, mean - far, [0]])


def bins_of(times: Array, ends: Array) -> Array:
    """The bin of each time. A time that is past an end only by rounding is not past it."""
    return np.asarray(np.searchsorted(ends[:-1] + TIED * np.abs(ends[:-1]), times))
