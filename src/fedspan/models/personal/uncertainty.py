"""How far a prediction can be trusted: the range that the rows cover, and the size of errors."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedspan.algorithms.summaries.blurring import Blur, unblurred
from fedspan.core.cohort import Cohort
from fedspan.core.host import Workload
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import Counts
from fedspan.core.types import Array, Arrays
from fedspan.models.personal.marginal import Marginal
from fedspan.models.personal.predictor import Predictor

#: The edges of the bins for distances from a column's mean, in standard deviations.
DISTANCES = 2.0 ** (np.arange(18) / 2)
#: The edges of the bins for errors, in units of the noise.
ERRORS = np.geomspace(1e-3, 1e3, 481)


@dataclass(frozen=True)
class Uncertainty(Workload):
    """The last exchange of a fit, which measures what prediction intervals need.

    Each site keeps two "margins": the share of its head's prior variance that remains after
    fitting, and the size of its errors relative to those of all sites.
    """

    #: The noise's standard deviation, or None for classes.
    noise: float | None

    cohort_bytes: ClassVar[int] = 2 << 20

    @site_step("Uncertainty.measure", sends=dict.fromkeys(("below", "above", "errors"), Counts()))
    def measure(
        self, cohort: Cohort, columns: Array, blur: Array | None = None, **model: Array
    ) -> Reply:
        """Coarse counts of how far each number reaches, and of the sizes of the model's errors.

        Under a floor, a column reaches only as far as that many rows do, and errors are blurred.
        """
        below, above = _reach(cohort, cohort.rows["X"][:, columns])
        send = {"below": below, "above": above}
        if self.noise is None:
            return Reply(send=send)
        predictor = Predictor.from_arrays(model)
        scores, Z = predictor.split(predictor.features(cohort.rows["X"]))
        scales = predictor.noise_scales(scores)
        marginal = Marginal(cohort, predictor.loadings(Z) / scales)
        # Each row's error and variance, had its site's head been fitted without it.
        variances = 1 / np.maximum(marginal.diagonal(), 1e-15)
        errors = variances * marginal.solve((cohort.rows["y"][:, None] - scores) / scales)[:, 0]
        prior = np.einsum("rk,rk->r", marginal.A, marginal.A)
        share = np.clip(cohort.totals(variances - 1) / (cohort.totals(prior) + 1e-300), 1e-15, 1)
        sizes = np.abs(errors) / (self.noise * np.sqrt(1 + cohort.spread(share) * prior))
        totals = cohort.totals(sizes)
        sizes /= _site_scale(cohort.spread(totals) - sizes, cohort.spread(cohort.sizes) - 1)
        if noise := Blur.of(cohort, blur):
            send["errors"] = noise.histogram("errors", ERRORS[:-1], sizes, np.ones(len(sizes)))
        else:
            send["errors"] = np.bincount(np.searchsorted(ERRORS[:-1], sizes), None, len(ERRORS))
        # A new row has the benefit of all the site's rows, and not of all but one.
        information = (1 / share - 1) * cohort.sizes / np.maximum(cohort.sizes - 1, 1)
        margins = np.column_stack([1 / (1 + information), _site_scale(totals, cohort.sizes)])
        return Reply(send=send, keep={"margins": margins})


def _site_scale(totals: Array, rows: Array) -> Array:
    """A site's error size relative to the usual. It is 1 unless two standard errors from 1."""
    excess = totals / np.sqrt(2 / np.pi) - rows
    shrinkage = np.maximum(0, 1 - 4 * (np.pi / 2 - 1) * rows / (excess**2 + 1e-300))
    return np.asarray(1 + shrinkage * excess / (rows + 5))


def _reach(cohort: Cohort, values: Array) -> Array:
    """(2, columns, bins): the number of sites that reach each of `DISTANCES`, below and above."""
    starts, rank = cohort.offsets[:-1], cohort.floors.level_count - 1
    if rank:
        ordered = [np.sort(own, axis=0) for own in np.split(values, starts[1:])]
        ends = [(own[rank], own[-1 - rank]) for own in ordered if len(own) > rank]
        low, high = np.reshape(ends, (len(ends), 2, values.shape[1])).swapaxes(0, 1)
    else:
        low, high = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    # The margin keeps a value that lies on an edge in one bin, however it was rounded.
    return np.asarray((np.stack([-low, high])[..., None] > DISTANCES * (1 + 1e-9)).sum(axis=1))


def covered_range(sums: Arrays) -> Array:
    """(2, columns): bounds on each standardised column."""
    bounds = np.append(DISTANCES, 1e100)
    return np.array([-bounds[(sums["below"] > 0).sum(1)], bounds[(sums["above"] > 0).sum(1)]])


def error_counts(sums: Arrays) -> Array | None:
    """The errors in each bin of `ERRORS`, or an estimate of that; None for classes."""
    if "errors" not in sums or len(sums["errors"]) == len(ERRORS):
        return sums.get("errors")
    # Sizes are about those of a t distribution, in bins that widen in proportion.
    return unblurred(sums["errors"], ERRORS * (1 + ERRORS**2 / 8) ** -4.5)


def error_quantile(counts: Array, level: float) -> float:
    """From `error_counts`: the size that a new error stays within with this probability."""
    wanted = min(level * (counts.sum() + 1), counts.sum())
    return float(ERRORS[np.searchsorted(np.cumsum(counts), wanted)])
