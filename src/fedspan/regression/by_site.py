"""Whether the sites' own estimates of an effect differ, from sums.

Each site fits the whole model alone. With its estimate bⱼ and weight wⱼ = 1/variance, over k sites:

    mean = Σwb / Σw,    Cochran's Q = Σw(b − mean)²,    I² = 1 − (k − 1)/Q

The random-effects mean has the weights 1 / (variance + τ²), with DerSimonian and Laird's

    τ² = (Q − k + 1) / (Σw − Σw² / Σw)
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fedspan.algorithms.all_sites import ask_all
from fedspan.core.cohort import Cohort
from fedspan.core.host import Workload
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import PerSite, summed
from fedspan.core.types import Array, Arrays
from fedspan.disclosure.singling import ROWS_A_COLUMN
from fedspan.regression.alone import fit_alone, invert
from fedspan.regression.heterogeneity import Heterogeneity, find_coefficients
from fedspan.regression.inference import cluster_factor
from fedspan.regression.model import Model, Terms
from fedspan.regression.newton import Solution
from fedspan.regression.reader import RowReader
from fedspan.regression.rows import Rows, cluster_totals
from fedspan.regression.small_cells import marks_of, own_small_cells

#: A variance from fewer degrees of freedom is often so small that its site would outweigh all.
MIN_FREEDOM = 10


def compare_sites(
    solution: Solution, asked: tuple[str, ...], fits: "type[SiteFits] | None" = None
) -> dict[str, Any]:
    """The fields of a `Fit` on each site's own estimates of these coefficients.

    It takes one exchange, and another if they differ by more than chance, unless sums are plain.
    """
    problem, theta = solution.problem, solution.theta
    _, names, contrasts = _coefficients(problem.reader, asked)
    if directions := solution.directions:
        # Far along a flat direction, a site could not tell what its own rows determine.
        determined = directions.vectors[:, ~directions.flat]
        theta = determined @ directions.coordinates[~directions.flat] @ theta
    step = (fits or SiteFits)(problem.model, problem.errors, asked).estimate
    ask = partial(ask_all, problem.federation, step, theta=theta)
    answer, pooled = ask(between=np.zeros(len(names))), contrasts @ theta
    total, between = answer.total, _between_sites(answer.total)
    known = [[own.get(name, [np.nan] * 2) for name in names] for own in answer.facts.values()]
    estimates, errors = np.reshape(known, (-1, len(names), 2)).transpose(2, 0, 1)
    random = _weighted_sums(estimates - pooled, errors**2 + between)
    # Sites that check the coordinator see no other's estimates, so no request may depend on them.
    if problem.federation.secure or (random["sites"] < total["sites"]).any():
        random = ask(between=between).total if between.any() else total
    means = zip(_means(total, pooled), _means(random, pooled), strict=True)
    found = [
        Heterogeneity(
            sites=sites,
            mean=fixed[0],
            std_err=fixed[1],
            q=q,
            tau_squared=tau_squared,
            random_mean=mixed[0],
            random_std_err=mixed[1],
        )
        for (fixed, mixed), sites, q, tau_squared in zip(
            means, total["sites"].tolist(), _cochran(total).tolist(), between.tolist(), strict=True
        )
    ]
    return {"by_site": answer.facts, "heterogeneity": dict(zip(names, found, strict=True))}


@dataclass(frozen=True)
class SiteFits(Workload):
    """Fits the model at each site alone, from the pooled solution, for the coefficients `asked`."""

    model: Model
    errors: str
    #: As the plan names them, so that the coordinator chooses none.
    asked: tuple[str, ...]

    threaded = True

    def site_bytes(self, width: int) -> int:
        return 64 * (width * len(self.model.predictors)) ** 2

    @site_step(
        "regression.by_site",
        sends=summed("sites", "weights", "deviations", "squares", "squared weights")
        | {"by_site": PerSite("its own estimate and standard error", group="effects")},
    )
    def estimate(self, cohort: Cohort, theta: Array, between: Array) -> Reply:
        """The chosen coefficients, with their variances, from a fit to this site's rows alone."""
        reader = cohort.preparer
        assert isinstance(reader, RowReader)
        places, names, contrasts = _coefficients(reader, self.asked)
        estimates, variances = self.fit(cohort, theta, contrasts)
        usable = np.isfinite(estimates) & np.isfinite(variances) & (variances > 0)
        named = usable
        if cohort.floors.level_count > 1 and len(cohort):
            by_columns, by_outcome = np.transpose([_is_thin(cohort, reader, p) for p in places])
            usable, named = usable & ~by_columns, usable & ~by_columns & ~by_outcome
        # Deviations from the pooled estimate cost Q no digits.
        deviations = np.where(usable, estimates - contrasts @ theta, np.nan)
        sums = _weighted_sums(deviations, variances + between)
        pairs = np.stack([estimates, np.sqrt(variances)], axis=2).tolist()
        facts = {
            site: {names[k]: pairs[j][k] for k in np.flatnonzero(named[j]).tolist()}
            for j, site in enumerate(cohort.names)
        }
        return Reply(send=sums, facts=facts)

    def fit(self, cohort: Cohort, theta: Array, contrasts: Array) -> tuple[Array, Array]:
        """(sites, contrasts): the estimates, and their variances or NaN where a site has none."""
        rows = Rows(cohort, by_site=True)
        own = fit_alone(self.model, rows, theta)
        terms = own.terms.expected()
        inverse, null_axes = invert(terms.information(), own.least)
        lost = np.linalg.norm(contrasts @ null_axes, axis=2) / np.linalg.norm(contrasts, axis=1)
        rank = len(theta) - np.count_nonzero(null_axes.any(axis=1), axis=1)
        variances = self._variances(rows, terms, inverse @ contrasts.T, contrasts, rank)
        known = (lost < 1e-5) & self.model.can_fit_alone(rows)[:, None]
        return own.theta @ contrasts.T, np.where(known, variances, np.nan)

    def _variances(
        self, rows: Rows, terms: Terms, influence: Array, contrasts: Array, rank: Array
    ) -> Array:
        """Each site's variances, of the pooled fit's kind; robust for clustered by site."""
        model, n_rows = self.model, rows.total((rows.weight > 0).astype(int))
        freedom = n_rows - rank - model.site_parameters
        freedom = np.where(freedom >= MIN_FREEDOM, freedom, np.nan)
        if self.errors == "classical":
            variances: Array = np.vecdot(influence.mT, contrasts)
            if not model.has_dispersion:
                return variances
            factor = terms.statistics()["pearson"] / freedom
        else:
            effects = shared = rows.times(terms.scores(), influence)
            factor = np.where(np.isnan(freedom), np.nan, 1)
            if "cluster" in rows:
                cluster, counts = rows.clusters(), rows.count_clusters()
                shared = cluster_totals(cluster, effects)[cluster]
                counts = np.where(counts > MIN_FREEDOM, counts, np.nan)
                factor = cluster_factor(counts, n_rows, freedom)
            variances = rows.total(shared * effects)
            if not model.small_sample:
                return variances
        # A site that is fitted exactly has only rounding for residuals.
        exact = np.abs(terms.log_likelihood()) <= 1e-20 * rows.total(rows.weight * rows.y**2)
        return np.asarray(variances * np.where(exact, np.nan, factor)[:, None])


def _coefficients(reader: RowReader, asked: Sequence[str]) -> tuple[list[int], list[str], Array]:
    """The positions and names of the coefficients, and the matrix that takes θ to them."""
    layout = reader.layout
    places = find_coefficients(asked, layout.names, layout.terms)
    contrasts = reader.in_own_units(np.eye(len(reader.start)))[places]
    return places, [layout.names[place] for place in places], contrasts


def _is_thin(cohort: Cohort, reader: RowReader, place: int) -> tuple[bool, bool]:
    """Whether a real site's own coefficient rests on too few people: in a cell of its term's
    columns or for the size of the model, and among those with one class of the outcome."""
    term = next(term for term, places in reader.layout.terms.items() if place in places)
    crossed = [set(own.split(":")) for own in reader.encoder.terms]
    factors = set().union(*(own for own in crossed if own >= set(term.split(":"))))
    marks = marks_of(
        reader.marked, [t for t in reader.encoder.terms if set(t.split(":")) <= factors]
    )
    rows = Rows(cohort)
    counted = rows.weight > 0

    def is_few(members: Array) -> bool:
        return 0 < len(np.unique(cohort.people[members & counted])) < cohort.floors.level_count

    is_saturated = len(np.unique(cohort.people[counted])) < ROWS_A_COLUMN * len(reader.start)
    classes = np.unique(rows.y) if reader.model.outcome.classes else ()
    return (
        is_saturated or bool(own_small_cells(cohort)[np.ix_(marks, marks)].any()),
        any(is_few(mark & (rows.y == y)) for mark in rows["marks"].T[marks] for y in classes),
    )


def _weighted_sums(deviations: Array, variances: Array) -> Arrays:
    """Sums over the sites, along the first axis, whose deviation is not NaN."""
    usable = ~np.isnan(deviations)
    weights, deviations = np.where(usable, 1 / variances, 0), np.where(usable, deviations, 0)
    return {
        "sites": usable.sum(axis=0),
        "weights": weights.sum(axis=0),
        "deviations": (weights * deviations).sum(axis=0),
        "squares": (weights * deviations**2).sum(axis=0),
        "squared weights": (weights**2).sum(axis=0),
    }


def _cochran(total: Arrays) -> Array:
    with np.errstate(all="ignore"):
        q = total["squares"] - total["deviations"] ** 2 / total["weights"]
    return np.where(total["sites"] > 1, q.clip(0), 0)


def _between_sites(total: Arrays) -> Array:
    """τ²."""
    excess = _cochran(total) - (total["sites"] - 1)
    with np.errstate(all="ignore"):
        spread = excess / (total["weights"] - total["squared weights"] / total["weights"])
    return np.where((total["sites"] > 1) & (spread > 0) & np.isfinite(spread), spread, 0)


def _means(total: Arrays, pooled: Array) -> list[tuple[float | None, float | None]]:
    """Each coefficient's weighted mean, and its standard error."""
    sums = pooled.tolist(), total["deviations"].tolist(), total["weights"].tolist()
    return [
        (centre + deviation / weight, weight**-0.5) if weight else (None, None)
        for centre, deviation, weight in zip(*sums, strict=True)
    ]
