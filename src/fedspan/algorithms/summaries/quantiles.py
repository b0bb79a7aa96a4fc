"""Quantiles of the pooled rows, from summed histograms."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
from numpy.typing import ArrayLike

from fedspan.algorithms.summaries.histograms import TOLERANCE, Search, bin_edges, histogram, padded
from fedspan.algorithms.summaries.microaggregation import microaggregate_by_group
from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import Counts
from fedspan.core.scope import Parts
from fedspan.core.types import Array


@dataclass(frozen=True)
class Quantiles:
    """Finds quantiles of the columns of the prepared "X", in which NaN is a gap.

    One exchange finds quartiles to 2% of a standard deviation, and a second to 0.01%, which is
    exact for values of up to four digits.

    A site with floors counts microaggregated values, so that whichever bins are asked for, each
    holds no row or at least the floor. Its share of a quantile is then off by fewer ranks than
    the floor. With secure sums the counts are exact, and their total shows the values near the
    quantiles one by one, but not whose they are or at which site.

    Args:
        always_blur: Microaggregate under secure sums too, so that they do not change the result.
    """

    always_blur: bool = False

    @property
    def parts(self) -> Parts:
        """What to add to the `Scope` of an estimator that uses it."""
        return {Quantiles: asdict(self)}

    def find(
        self,
        federation: Federation,
        columns: Sequence[int] | Array,
        probabilities: ArrayLike,
        means: ArrayLike,
        scales: ArrayLike,
        exchanges: int = 1,
        extra_exchanges: int = 0,
    ) -> Array:
        """(columns, probabilities), as `numpy.nanquantile` gives them on the pooled rows.

        `means` and `scales` are the columns' pooled moments as "X" has them, so 0 and 1
        if it is standardised. They only place the first bins, and need not be exact. Up to
        `extra_exchanges` follow only if huge values have left a quantile loose.
        """
        columns = np.asarray(columns, np.int64)
        if not len(columns):
            return np.empty((0, np.size(probabilities)))
        moments = (np.broadcast_to(np.asarray(m, float), columns.shape) for m in (means, scales))
        search = Search.start(probabilities, next(moments), next(moments), federation.n_rows)
        for _ in range(exchanges):
            total = federation.sum(self.count, columns=columns, intervals=search.intervals)
            search = search.narrowed(total["histograms"])
        loose = search.loose()
        for _ in range(extra_exchanges):
            if not loose.any():
                break
            edges = padded([search.closer_edges(np.array([j])) for j in range(len(columns))])
            total = federation.sum(self.count, columns=columns, edges=edges)
            search = search.narrowed(total["histograms"], edges)
            loose &= search.loose(TOLERANCE**2)
        return search.quantiles

    @site_step("Quantiles.count", sends={"histograms": Counts()})
    def count(
        self,
        cohort: Cohort,
        columns: Array,
        intervals: Array | None = None,
        edges: Array | None = None,
    ) -> Reply:
        """Histograms of columns. Unless masked, a bin holds no row or at least the site's floor."""
        values = np.array(cohort.rows["X"][:, columns], float)
        if edges is None:
            assert intervals is not None
            edges = bin_edges(intervals)
        histograms = [
            histogram(countable(cohort, column, always=self.always_blur), own)
            for column, own in zip(values.T, edges, strict=True)
        ]
        return Reply(send={"histograms": np.array(histograms)})


def countable(
    cohort: Cohort, values: Array, groups: Array | int = 0, always: bool = False
) -> Array:
    """A column as the sites' floors let it be counted in bins, for each of some groups apart."""
    if (cohort.secure and not always) or (floor := cohort.floors.level_count) <= 1:
        return values
    return microaggregate_by_group(values, cohort.site_numbers + len(cohort) * groups, floor)
