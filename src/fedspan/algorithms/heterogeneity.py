"""Whether the sites' own estimates of an effect differ, from sums.

With each site's estimate bⱼ and its weight wⱼ = 1/variance, over k sites:

    mean = Σwb / Σw,    Cochran's Q = Σw(b − mean)²,    I² = 1 − (k − 1)/Q

A model's step fits each site alone, declares `SENDS`, and returns `site_estimates(...)`.
"""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from fedspan.core.cohort import Cohort
from fedspan.core.messages import Reply
from fedspan.core.release import PerSite, summed
from fedspan.core.types import Array, Arrays

SENDS = summed("sites", "weights", "deviations", "squares") | {
    "by_site": PerSite("its own estimate and standard error", group="effects")
}


class Heterogeneity(TypedDict):
    #: How many sites could estimate the effect alone.
    sites: int
    #: The inverse-variance mean of their estimates, and its standard error.
    mean: float | None
    std_err: float | None
    q: float


def site_estimates(
    cohort: Cohort, names: Sequence[str], estimates: Array, variances: Array, pooled: Array
) -> Reply:
    """The reply that compares sites, from (sites, effects) arrays with NaN for no estimate.

    Deviations are taken from the `pooled` estimates, so that Q loses no digits.
    """
    usable = np.isfinite(estimates) & np.isfinite(variances) & (variances > 0)
    weights = np.where(usable, 1 / variances, 0)
    deviations = np.where(usable, estimates - pooled, 0)
    own = np.stack([estimates, np.sqrt(variances)], axis=2).tolist()
    return Reply(
        send={
            "sites": usable.sum(axis=0),
            "weights": weights.sum(axis=0),
            "deviations": (weights * deviations).sum(axis=0),
            "squares": (weights * deviations**2).sum(axis=0),
        },
        facts={
            site: {names[effect]: own[j][effect] for effect in np.flatnonzero(usable[j]).tolist()}
            for j, site in enumerate(cohort.names)
        },
    )


def heterogeneity(total: Arrays, names: Sequence[str], pooled: Array) -> dict[str, Heterogeneity]:
    found = {}
    for effect, name in enumerate(names):
        sites, weight, deviation, squares = (
            float(total[sum_][effect]) for sum_ in ("sites", "weights", "deviations", "squares")
        )
        found[name] = Heterogeneity(
            sites=int(sites),
            mean=float(pooled[effect]) + deviation / weight if sites else None,
            std_err=weight**-0.5 if sites else None,
            q=max(0.0, squares - deviation**2 / weight) if sites > 1 else 0.0,
        )
    return found
