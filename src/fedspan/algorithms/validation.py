"""How well predictions hold: the Brier score, the AUC and calibration, or the RMSE, from sums."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit, xlogy

from fedspan.core.ragged import Ragged
from fedspan.core.release import NO_FLOORS, Counts, Floors, Release, Sum
from fedspan.core.types import Array, Arrays, Json

SENDS: dict[str, Release] = {"errors": Sum(), "risks": Counts()}
#: The edges of the bins of predicted log-odds. None lies at 0.
EDGES = np.arange(-1200.5, 1201) / 100
CURVE_GROUPS = 10


@dataclass(frozen=True)
class Predictions:
    """Predictions and outcomes, for rows laid site after site. A row of weight 0 is not scored."""

    sites: Ragged
    #: (rows, outputs): numbers, or probabilities and class indicators. Two classes have one column.
    expected: Array
    targets: Array
    weights: Array
    classes: bool

    def measure(self, floors: Floors = NO_FLOORS) -> tuple[Arrays, list[Json]]:
        """The sums for `summarise`, and each site's own measures, or None if it has too few rows.

        Under a floor, rows are binned in runs of that many, at the mean of their log-odds.
        """
        sites, weights, floor = self.sites, self.weights, floors.level_count
        errors = sites.totals(weights[:, None] * self._row_errors())
        errors[:, 0] = counts = sites.totals((weights > 0).astype(int))
        errors[counts < floor] = 0
        sums, own = {"errors": errors.sum(axis=0)}, _error_measures(errors, self.classes)
        if self.classes and self.expected.shape[1] == 1:
            scores = logit(np.clip(self.expected[:, 0], 1e-12, 1 - 1e-12))
            owners = sites.site_numbers
            order = np.lexsort((scores, weights == 0, owners))
            weights = (weights * sites.spread(counts >= floor))[order]
            scores, events = scores[order], weights * self.targets[order, 0]
            own |= _risk_measures(sites, scores, weights, events)
            place = sites.row_numbers // floor
            last = sites.spread(np.maximum(counts // floor, 1) - 1)
            runs = sites.spread(sites.offsets[:-1]) + np.minimum(place, last)
            means = np.bincount(runs, weights * scores) / (np.bincount(runs, weights) + 1e-300)
            bins = np.searchsorted(EDGES, means[runs])
            parts = weights, events, weights * scores
            sums["risks"] = np.array([np.bincount(bins, each, len(EDGES) + 1) for each in parts])
        return sums, _by_site(own)

    def _row_errors(self) -> Array:
        """Each row's terms: room for the count, 1, the squared error and, for classes, log-loss."""
        expected, targets = self.expected, self.targets
        ones, squares = np.ones(len(targets)), ((targets - expected) ** 2).sum(axis=1)
        if not self.classes:
            return np.column_stack([ones, ones, squares])
        losses = -xlogy(targets, np.maximum(expected, 1e-15)).sum(axis=1)
        if targets.shape[1] == 1:
            losses -= xlogy(1 - targets, np.maximum(1 - expected, 1e-15))[:, 0]
            # A share of successes stands for that many rows of 0 and of 1.
            squares += (targets * (1 - targets))[:, 0]
        return np.column_stack([ones, ones, squares, losses])


def summarise(sums: Arrays) -> Json:
    """The measures over all sites, with the calibration curve; None if no row was scored."""
    if "errors" not in sums or not sums["errors"][0]:
        return None
    measures = _error_measures(sums["errors"][None], classes=len(sums["errors"]) > 3)
    if "risks" not in sums:
        return _by_site(measures)[0]
    weights, events, totals = sums["risks"][:, sums["risks"][0] > 0]
    scores = totals / weights
    measures |= _risk_measures(Ragged(np.array([len(scores)])), scores, weights, events)
    groups = (CURVE_GROUPS * (np.cumsum(weights) - weights / 2) / weights.sum() + 1e-9).astype(int)
    parts = weights, weights * expit(scores), events
    curve = [
        {"rows": rows, "predicted": predicted / rows, "observed": observed / rows}
        for rows, predicted, observed in zip(
            *(np.bincount(groups, p).tolist() for p in parts), strict=True
        )
        if rows
    ]
    return _by_site(measures)[0] | {"curve": curve}


def _error_measures(errors: Array, classes: bool) -> Arrays:
    means = errors[:, 2:].T / np.maximum(errors[:, 1], 1e-300)
    if classes:
        return {"rows": errors[:, 0].astype(int), "brier": means[0], "log_loss": means[1]}
    return {"rows": errors[:, 0].astype(int), "rmse": np.sqrt(means[0])}


def _risk_measures(sites: Ragged, scores: Array, weights: Array, events: Array) -> Arrays:
    """Each site's AUC, calibration slope and rates, from rows in ascending order of log-odds."""
    totals, positives = sites.totals(weights), sites.totals(events)
    with np.errstate(all="ignore"):
        # Mann and Whitney's count, in which a tie is half a pair.
        starts = (sites.row_numbers == 0) | (np.abs(np.diff(scores, prepend=0)) > 1e-10)
        ties, others = np.cumsum(starts) - 1, weights - events
        tied = np.bincount(ties, others)
        below = (np.cumsum(tied) - tied / 2)[ties] - sites.spread(
            np.cumsum(totals - positives) - (totals - positives)
        )
        pairs = positives * (totals - positives)
        auc = np.where(pairs > 0, sites.totals(events * below) / pairs, np.nan)
        # Where the outcomes are separated, the slope is infinite.
        slope = np.where(
            np.abs(auc - 0.5) < 0.5 - 1e-9, _slopes(sites, scores, weights, events), np.nan
        )
        rates = {
            "observed": positives / totals,
            "predicted": sites.totals(weights * expit(scores)) / totals,
        }
    return {"auc": auc, "calibration_slope": slope, **rates}


def _slopes(sites: Ragged, scores: Array, weights: Array, events: Array) -> Array:
    """Each site's logistic regression of the outcome on the log-odds, by Newton's method."""
    level, slope = logit(sites.totals(events) / sites.totals(weights)), np.zeros(len(sites))
    for _ in range(30):
        risks = expit(sites.spread(level) + sites.spread(slope) * scores)
        curvature, residuals = weights * risks * (1 - risks), events - weights * risks
        mass = sites.totals(curvature)
        middle = sites.totals(curvature * scores) / mass
        centred = scores - sites.spread(middle)
        information = sites.totals(curvature * centred**2)
        step = sites.totals(residuals * centred) / information
        # No step moves the log-odds by much more than 2.
        damping = 1 / np.maximum(1, np.abs(step) * np.sqrt(information / mass) / 2)
        level += damping * (np.clip(sites.totals(residuals) / mass, -2, 2) - step * middle)
        slope += damping * step
        if not (np.abs(step) > 1e-10).any():
            break
    return np.where((np.abs(step) < 1e-6) & (information > 1e-12 * mass), slope, np.nan)


def _by_site(measures: Arrays) -> list[Json]:
    columns = ([v if v == v else None for v in values.tolist()] for values in measures.values())
    rows = (dict(zip(measures, row, strict=True)) for row in zip(*columns, strict=True))
    return [row if row["rows"] else None for row in rows]
