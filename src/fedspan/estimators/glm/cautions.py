"""The wording of what a user must know about a fit that was still produced."""

import math
from collections.abc import Mapping, Sequence

from fedspan.core.errors import listed
from fedspan.data.levels import is_yes_no
from fedspan.estimators.base import empty_sites_warning
from fedspan.estimators.coefficients import FEW_CLUSTERS
from fedspan.estimators.glm.result import FittedGLM
from fedspan.estimators.glm.settings import GLMSettings
from fedspan.estimators.imputed import imputation_cautions

#: With fewer rows a site, estimated weights inflate Cochran's Q by about 5% or more.
SMALL_SITE = 50
#: Beyond this condition number, rounding in the data costs half the digits.
ILL_CONDITIONED = 1e8

_UNCHECKED = (
    "with this many features, collinear columns and partial separation are not looked for, and "
    "would make some coefficients meaningless: set alpha above 0, or use the solver newton"
)
_SMALL_SITES = (
    "the sites are small and each estimates its own variance, so Q and I² overstate how much they "
    "differ: a mixed model with a random slope does not"
)


def cautions(fit: FittedGLM, settings: GLMSettings) -> list[str]:
    found = []
    if fit.empty_sites:
        found.append(empty_sites_warning(fit.empty_sites))
    chosen = settings.positive is not None or fit.ordered_classes
    if fit.classes and not (chosen or is_yes_no(fit.classes)):
        found.append(
            f"the model gives the odds of {fit.target.name!r} = {fit.classes[1]!r}, against "
            f"{fit.classes[0]!r}: choose the event with --positive (positive= in Python)"
        )
    if fit.imputations:
        found += imputation_cautions(fit.formula_encoder)
    from_residuals = fit.dispersion != 1 or fit.cov_type != "classical"
    most = max((effect["sites"] for effect in fit.heterogeneity.values()), default=0)
    if from_residuals and most > 1 and fit.n_obs < SMALL_SITE * most:
        found.append(_SMALL_SITES)
    if fit.collinear:
        found.append(_collinear(fit.collinear, settings.site_effects))
    if separation := fit.separation:
        found.append(_separation(fit.target.name, separation["by"], separation["complete"]))
    if settings.alpha == 0 and fit.condition_number is None:
        found.append(_UNCHECKED)
    if fit.one_outcome or fit.one_outcome_sites:
        found.append(_one_outcome(list(fit.one_outcome), fit.one_outcome_sites))
    if fit.cov_type == "cluster" and fit.clusters < FEW_CLUSTERS:
        found.append(_few_clusters(fit.clusters, "clusters" if "cluster" in fit.roles else "sites"))
    if fit.condition_number and fit.condition_number > ILL_CONDITIONED:
        found.append(_ill_conditioned(fit.condition_number))
    return found


def _collinear(columns: Mapping[str, Sequence[str]], site_effects: bool) -> str:
    def cause(partners: Sequence[str]) -> str:
        if not partners:
            return "does not vary within any site" if site_effects else "is constant"
        return f"is a combination of {listed(partners)}{' and the sites' * site_effects}"

    causes = [f"{name!r} {cause(partners)}" for name, partners in list(columns.items())[:12]]
    more = f"; and {len(columns) - 12:,} more" if len(columns) > 12 else ""
    return f"collinear columns were left out, and have no coefficient: {'; '.join(causes)}{more}"


def _separation(target: str, culprits: Sequence[str], complete: bool) -> str:
    columns = listed(culprits) or "the intercept"
    if complete:
        cause = f"complete separation: {target!r} is predicted perfectly, mainly by {columns}"
    else:
        cause = (
            f"separation: in some of the pooled rows {target!r} is predicted perfectly by {columns}"
        )
    return (
        f"{cause}. {'The' if complete else 'Those'} coefficients have no finite estimate and get "
        "no standard errors: leave the columns out, merge rare levels, or set alpha above 0"
    )


def _one_outcome(sites: Sequence[str], count: int) -> str:
    which = listed(sites, 20) if len(sites) >= count else f"that holds for {count:,} of the sites"
    return (
        f"a site with only one outcome has an infinite effect, and says nothing about the other "
        f"coefficients: {which}"
    )


def _few_clusters(count: int, unit: str) -> str:
    return (
        f"standard errors clustered over only {count} {unit} are unreliable, and usually too "
        f"small: they need about {FEW_CLUSTERS} {unit}"
    )


def _ill_conditioned(number: float) -> str:
    digits = max(0, math.floor(16 - math.log10(number)))
    return (
        f"the columns are ill-conditioned (condition number {number:.1e} after scaling): all are "
        f"kept, but rounding in the data itself leaves the coefficients about {digits} digits"
    )
