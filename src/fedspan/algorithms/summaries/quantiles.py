"""Quantiles of the pooled rows, from summed histograms."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fedspan.algorithms.summaries.blurred_search import BlurredSearch
from fedspan.algorithms.summaries.blurring import Blur, blur_request
from fedspan.algorithms.summaries.histograms import TOLERANCE, Search, histogram, padded
from fedspan.core.cohort import Cohort
from fedspan.core.federation import Federation
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import Counts
from fedspan.core.scope import Parts
from fedspan.core.types import Array


@dataclass(frozen=True)
class Quantiles:
    """Finds quantiles of the columns of the prepared "X", in which NaN is a missing value.

    One exchange finds quartiles to 2% of a standard deviation, and a second to 0.01%, which is
    exact for values of up to four digits.

    Under floors the histograms are blurred, which moves a quantile by about two ranks for each
    site, added in squares. Each site adds all of its noise, so secure sums do not change a model.
    """

    @property
    def parts(self) -> Parts:
        """What to add to the `Scope` of an estimator that uses it."""
        return {Quantiles: {}}

    def find(
        self,
        federation: Federation,
        columns: Sequence[int] | Array,
        probabilities: ArrayLike,
        means: ArrayLike,
        scales: ArrayLike,
        exchanges: int = 1,
        extra_exchanges: int = 0,
        shared: bool = False,
        tied: bool = False,
    ) -> Array:
        """(columns, probabilities), as `numpy.nanquantile` gives them on the pooled rows.

        `means` and `scales` are the columns' pooled moments as "X" has them, so 0 and 1
        if it is standardised. They only place the first bins, and need not be exact. Up to
        `extra_exchanges` follow only if huge values have left a quantile loose. With `shared`,
        sites under masks add only their share of the noise. With `tied`, and probabilities in
        order, blurred histograms take one more exchange to find the values that many rows share.
        """
        columns = np.asarray(columns, np.int64)
        if not len(columns):
            return np.empty((0, np.size(probabilities)))
        # An unfinished fit of an earlier release goes on with the counts that it has.
        blur = {} if federation.has_recorded(self.count) else blur_request(federation, shared)
        step, kind = (self.blur, BlurredSearch) if blur else (self.count, Search)
        moments = (np.broadcast_to(np.asarray(m, float), columns.shape) for m in (means, scales))
        search = kind.start(probabilities, next(moments), next(moments), federation.n_rows)

        def count(edges: Array) -> Array:
            return federation.sum(step, columns=columns, edges=edges, **blur)["histograms"]

        edges = search.edges
        for left in reversed(range(exchanges + (tied and bool(blur)))):
            search = search.narrowed(histograms := count(edges), edges)
            if left:
                edges = search.finer_edges(histograms) if blur else search.edges
        loose = search.loose()
        for _ in range(extra_exchanges):
            if not loose.any():
                break
            edges = padded([search.closer_edges(np.array([j])) for j in range(len(columns))])
            search = search.narrowed(count(edges), edges)
            loose &= search.loose(TOLERANCE**2)
        if tied and isinstance(search, BlurredSearch):
            return search.tied_quantiles
        return search.quantiles

    @site_step("Quantiles.count", sends={"histograms": Counts()})
    def count(self, cohort: Cohort, columns: Array, edges: Array) -> Reply:
        """Histograms of columns, which are exact only if no site has a floor."""
        return self.blur(cohort, columns, edges)

    @site_step("Quantiles.blur", sends={"histograms": Counts()})
    def blur(
        self, cohort: Cohort, columns: Array, edges: Array, blur: Array | None = None
    ) -> Reply:
        """Blurred histograms of columns."""
        values = np.array(cohort.rows["X"][:, columns], float)
        return Reply(send={"histograms": column_histograms(Blur.of(cohort, blur), values, edges)})


def column_histograms(blur: Blur | None, values: Array, edges: Array) -> Array:
    """A histogram of each column on its own edges, which is blurred if the site has a `blur`."""
    if not len(edges):
        return np.zeros((0, edges.shape[1] + 1 + bool(blur)))
    if blur is None:
        return np.array(list(map(histogram, values.T, edges)))
    ones, pairs = np.ones(len(values)), enumerate(zip(values.T, edges, strict=True))
    return np.array([blur.histogram(f"column {j}", own, x, ones) for j, (x, own) in pairs])
