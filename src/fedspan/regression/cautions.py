"""What a user must know about any regression that was still fitted."""

import math
from typing import TYPE_CHECKING

from fedspan.core.errors import listed
from fedspan.estimators.base import empty_sites_warning

if TYPE_CHECKING:
    from fedspan.regression.fit import Fit

#: Below this many clusters, clustered standard errors are too small.
FEW_CLUSTERS = 30
#: With fewer rows a site, estimated weights inflate Cochran's Q by about 5% or more.
SMALL_SITE = 50
#: Beyond this condition number, rounding in the data costs half the digits.
ILL_CONDITIONED = 1e8
_MOST_NAMED = 12


def of_any_regression(fit: "Fit") -> list[str]:
    found = [empty_sites_warning(fit.empty_sites)] if fit.empty_sites else []
    if fit.event_guessed:
        found.append(fit.guessed_event_warning())
    if terms := fit.encoder.site_terms:
        found.append(
            f"each site has a baseline of its own in place of {listed(terms)}, whose coefficients "
            'would be values by site: to get those, let the plan say per_site = ["effects"]'
        )
    if fit.collinear:
        found.append(_collinear(fit))
    if fit.unbounded or fit.completely_separated:
        found.append(fit.infinite_warning())
    if fit.cov_type == "cluster" and fit.clusters is not None and fit.clusters < FEW_CLUSTERS:
        units = "clusters" if "cluster" in fit.roles else "sites"
        found.append(
            f"standard errors clustered over only {fit.clusters} {units} are unreliable, and "
            f"usually too small: they need about {FEW_CLUSTERS} {units}"
        )
    if fit.approximate_errors:
        found.append(
            "the standard errors are approximate, since exact ones would give away the outcomes of "
            "a few people who alone share two levels: to get exact ones, merge rare levels"
        )
    compared = max((effect["sites"] for effect in fit.heterogeneity.values()), default=0)
    from_residuals = fit.freedom is not None or fit.clusters is not None
    if from_residuals and compared > 1 and fit.n_obs < SMALL_SITE * compared:
        found.append(
            "the sites are small and each estimates its own variance, so Q and I² overstate how "
            "much they differ: a mixed model with a random slope does not"
        )
    if (number := fit.condition_number or 1.0) > ILL_CONDITIONED:
        digits = max(0, math.floor(16 - math.log10(number)))
        found.append(
            f"the columns are ill-conditioned (condition number {number:.1e} after scaling): all "
            f"are kept, but rounding in the data itself leaves the coefficients about "
            f"{digits} digits"
        )
    return found


def _collinear(fit: "Fit") -> str:
    causes = [
        f"{name!r} {f'is a combination of {listed(others)}' if others else fit.why_constant()}"
        for name, others in list(fit.collinear.items())[:_MOST_NAMED]
    ]
    if len(fit.collinear) > _MOST_NAMED:
        causes.append(f"and {len(fit.collinear) - _MOST_NAMED:,} more")
    return f"collinear columns were left out, and have no coefficient: {'; '.join(causes)}"
