"""What propensity weights achieve, from one exchange: balance, overlap and the effective size.

    standardised difference = (mean₁ − mean₀) / √((s₁² + s₀²) / 2),    effective size = (Σw)² / Σw²

The deviations s are those before weighting, so that only the means can improve the balance.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from fedspan.algorithms.all_sites import ask_all
from fedspan.core.cohort import Cohort
from fedspan.core.errors import DataError
from fedspan.core.federation import Federation
from fedspan.core.host import Workload
from fedspan.core.messages import Reply, site_step
from fedspan.core.release import Counts, Floors, Sum
from fedspan.core.rows import Prepared
from fedspan.core.types import Array, Json
from fedspan.data.formula import FormulaEncoder
from fedspan.regression.reader import weights_and_clusters
from fedspan.regression.weighting.propensity import Weights

BINS = 20
#: A weight is extreme beyond this many times its arm's mean.
EXTREME = 10


@dataclass(frozen=True, eq=False)
class Balance(Workload):
    """Prepares the treatment's rows, and sums them by arm."""

    weights: Weights

    def prepare(self, cohort: Cohort) -> dict[str, Prepared]:
        design, treated = self.weights.read(cohort)
        return {"weight": weights_and_clusters(cohort)["weight"], "X": design, "y": treated}

    @site_step(
        "weighting.balance",
        sends={
            "people": Counts("the people in each arm"),
            "moments": Sum("by arm, each column's sum, sum of squares and weighted sum"),
            "squares": Sum("by arm, the sum of the squared weights"),
            "overlap": Counts("by arm, the propensities in bins, averaged in runs of the floor"),
            "extreme": Counts("by arm, the people in runs whose mean weight is extreme"),
        },
    )
    def sums(self, cohort: Cohort, limits: Array) -> Reply:
        """By arm, the columns' sums before and after weighting, and the spread of the weights."""
        X, treated, given = (cohort.rows[name] for name in ("X", "y", "weight"))
        log_odds, arm, used = X @ self.weights.coefficients, treated.astype(int), given > 0
        untrimmed = self.weights.untrimmed(log_odds, treated)[0]
        weight, arms = given * self.weights.trimmed(untrimmed), np.eye(2)[arm].T
        moments = (arms * given) @ X, (arms * given) @ X**2, (arms * weight) @ X
        rows, runs = _runs(cohort, np.where(used, arm, -1), log_odds)

        def blurred(values: Array) -> Array:
            return np.asarray(np.bincount(runs, values[rows])[runs] / np.bincount(runs)[runs])

        bins = (BINS * blurred(scipy.special.expit(log_odds))).astype(int).clip(max=BINS - 1)
        is_extreme = blurred(untrimmed) > limits[arm[rows]]
        return Reply(
            send={
                "people": np.bincount(arm[used], minlength=2),
                "moments": np.array(moments),
                "squares": arms @ weight**2,
                "overlap": np.bincount(BINS * arm[rows] + bins, minlength=2 * BINS).reshape(2, -1),
                "extreme": np.bincount(arm[rows][is_extreme], minlength=2),
            }
        )


def _runs(cohort: Cohort, arm: Array, values: Array) -> tuple[Array, Array]:
    """Rows, and the number of each one's run: the floor's people of one site and arm, by value.

    An arm of −1, or of too few people for one run, is left out.
    """
    floor, group = cohort.floors.level_count, 2 * cohort.site_numbers + arm
    rows = np.flatnonzero(arm >= 0)
    rows = rows[np.lexsort((values[rows], group[rows]))]
    # A person counts once, at the first of their rows.
    first = np.unique((2 * cohort.people + arm)[rows], return_index=True)[1]
    is_first, group = np.isin(np.arange(len(rows)), first), group[rows]
    sizes = np.bincount(group[is_first], minlength=2 * len(cohort))
    before = (np.cumsum(sizes) - sizes)[group]
    run = np.minimum((np.cumsum(is_first) - 1 - before) // floor, sizes[group] // floor - 1)
    return rows[run >= 0], (before + run)[run >= 0]


def assess(federation: Federation, weights: Weights) -> Json:
    """One exchange: what a run stores of its weights."""
    share = weights.treatment.share(weights.encoder.schema)
    means = {"ATE": [1 / (1 - share), 1 / share], "ATT": [share / (1 - share), 1]}
    limits = EXTREME * np.array(means.get(weights.estimand, [1.0, 1.0]))
    limits = limits if weights.trim is None else np.full(2, float(weights.trim))
    federation.prepare(balance := Balance(weights))
    total = ask_all(federation, balance.sums, limits=limits).total
    # The first column is the intercept, whose sums are those of the weights.
    sizes, arms = total["moments"][:, :, :1], weights.treatment.arms
    before, squares, after = (total["moments"] / sizes)[:, :, 1:]
    effective = sizes[2, :, 0] ** 2 / total["squares"]
    if effective.min() < (floor := federation.floors.level_count):
        raise DataError(
            f"a few large weights leave the arm {arms[effective.argmin()]!r} worth fewer than "
            f"{floor} people: cap them with trim, or set estimand to overlap"
        )
    encoder, people = weights.encoder, total["people"][:, None]
    shares = encoder.centers[1:] + encoder.scales[1:] * before
    variances = (squares - before**2).clip(0)
    is_binary = (np.abs(variances * encoder.scales[1:] ** 2 - shares * (1 - shares)) < 1e-9).all(0)
    variances *= np.where(is_binary, 1, people / np.maximum(people - 1, 1))
    with np.errstate(all="ignore"):
        differences = np.diff([before, after], axis=1)[:, 0] / np.sqrt(variances.mean(axis=0))
    varies = variances.max(axis=0) > 1e-14
    names = np.array(encoder.feature_names[1:])
    return {
        "treatment": weights.treatment.name,
        "arms": list(arms),
        "terms": list(encoder.terms),
        "estimand": weights.estimand,
        "trim": weights.trim,
        "people": total["people"].tolist(),
        "effective": effective.tolist(),
        "balance": dict(zip(names[varies].tolist(), differences.T[varies].tolist(), strict=True)),
        "counts": _level_counts(encoder, np.where(is_binary, shares, np.nan) * people, people),
        "overlap": [_merged(own, max(floor, Floors.level_count)) for own in total["overlap"]],
        "limits": limits.tolist(),
        "extreme": total["extreme"].tolist(),
    }


def _level_counts(encoder: FormulaEncoder, ones: Array, people: Array) -> Json:
    """For each term of zeros and ones: by its columns, and "" for none, the people in each arm."""
    found = {}
    for term, places in encoder.terms.items():
        own = ones[:, np.subtract(places, 1)]
        if not np.isnan(own).any():
            own = np.hstack([own, people - own.sum(axis=1, keepdims=True)]).round().astype(int)
            names = [*(encoder.feature_names[place] for place in places), ""]
            found[term] = dict(zip(names, own.T.tolist(), strict=True))
    return found


def _merged(counts: Array, floor: int) -> Json:
    """A histogram's edges and densities, with neighbouring bins joined until each has `floor`."""
    filled = np.flatnonzero(counts)
    if counts.sum() < floor:
        return None
    edges = [filled[0]]
    for end in filled + 1:
        if counts[edges[-1] : end].sum() >= floor and not 0 < counts[end:].sum() < floor:
            edges.append(end)
    shares = np.add.reduceat(counts, edges[:-1]) / counts.sum()
    bounds = np.array(edges) / BINS
    return {"edges": bounds.tolist(), "densities": (shares / np.diff(bounds)).tolist()}
