"""How well predictions hold: the Brier score, the AUC and calibration, or the RMSE, from sums."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit, xlogy

from fedspan.algorithms.summaries.blurring import DEVIATIONS, Blur, unblurred
from fedspan.algorithms.validation_errors import intervals
from fedspan.core.ragged import Ragged
from fedspan.core.release import Counts, Release, Sum
from fedspan.core.types import Array, Arrays, Json

SENDS: dict[str, Release] = {
    "errors": Sum(),
    "risks": Counts("only without floors: the rows and events by predicted risk"),
    "blurred_risks": Counts("the predicted risks of each outcome, in blurred histograms"),
    "risk_moments": Sum("for each outcome, the sums of the predicted log-odds and their squares"),
    "squared_weights": Sum("for each outcome, the rows' weights times what one person weighs"),
}
#: The edges of the bins of predicted log-odds. None lies at 0.
EDGES = np.arange(-1200.5, 1201) / 100
#: Under floors the bins are wider, and a row counts as being at the middle of its bin.
MIDDLES = np.arange(-480, 481) / 40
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
    #: For intervals, which need independent rows: the weight of one person in each row.
    units: Array | None = None

    def measure(self, blur: Blur | None = None) -> tuple[Arrays, list[Json]]:
        """The sums for `summarise`, and each site's own measures, or None if it has too few rows.

        A site with floors, whose rows these are, gives its `blur`.
        """
        sites, weights = self.sites, self.weights
        errors = sites.totals(weights[:, None] * self._row_errors())
        errors[:, 0] = sites.totals((weights > 0).astype(int))
        sums, own = {"errors": errors.sum(axis=0)}, _error_measures(errors, self.classes)
        parts = [weights]
        if self.classes and self.expected.shape[1] == 1:
            scores = logit(np.clip(self.expected[:, 0], 1e-12, 1 - 1e-12))
            events = weights * self.targets[:, 0]
            order = np.lexsort((scores, weights == 0, sites.site_numbers))
            own |= _risk_measures(sites, scores[order], weights[order], events[order])
            parts = [weights - events, events]
            if self.units is not None:
                sums["squared_weights"] = np.array(parts) @ self.units
            if blur is None:
                bins, terms = np.searchsorted(EDGES, scores), (weights, events, weights * scores)
                sums["risks"] = np.array([np.bincount(bins, t, len(EDGES) + 1) for t in terms])
            else:
                sums |= _blurred_risks(blur, scores, parts)
        if blur and any(0 < len(set(blur.cohort.people[part > 0])) < blur.floor for part in parts):
            own["rows"][:] = 0
            if not blur.cohort.secure:
                sums = {name: np.zeros_like(array) for name, array in sums.items()}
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
    if not sums.keys() & {"risks", "blurred_risks"}:
        return _by_site(measures)[0]
    scores, weights, events = risk_bins(sums)
    measures |= _risk_measures(Ragged(np.array([len(scores)])), scores, weights, events)
    groups = (CURVE_GROUPS * (np.cumsum(weights) - weights / 2) / weights.sum() + 1e-9).astype(int)
    if "blurred_risks" in sums:
        least = DEVIATIONS * np.sqrt(sums["blurred_risks"][:, -1])
        groups = _joined(groups, np.array([weights - events, events]), least)
    parts = weights, weights * expit(scores), events
    curve = [
        {"rows": rows, "predicted": predicted / rows, "observed": observed / rows}
        for rows, predicted, observed in zip(
            *(np.bincount(groups, p).tolist() for p in parts), strict=True
        )
        if rows
    ]
    found = _by_site(measures)[0] | {"curve": curve}
    if "squared_weights" not in sums or found["auc"] is None:
        return found
    outcomes, slope = np.array([weights - events, events]), measures["calibration_slope"][0]
    units = sums["squared_weights"] / outcomes.sum(axis=1)
    return found | intervals(scores, outcomes, units, found["auc"], slope)


def risk_bins(sums: Arrays) -> tuple[Array, Array, Array]:
    """The bins of risk that hold rows, in ascending order: their log-odds, weights and events.

    Blurred ones are estimates. Each outcome keeps its exact weight, mean and variance.
    """
    if "risks" in sums:
        weights, events, totals = sums["risks"][:, sums["risks"][0] > 0]
        return totals / weights, weights, events
    others, events = map(_unblurred_risks, sums["blurred_risks"], sums["risk_moments"])
    held = others + events > 1e-9 * (others + events).sum()
    return MIDDLES[held], (others + events)[held], events[held]


def _blurred_risks(blur: Blur, scores: Array, outcomes: list[Array]) -> Arrays:
    """From each row's log-odds, and its weight as a row without the event and as one with it."""
    edges = (MIDDLES[1:] + MIDDLES[:-1]) / 2
    histograms = [
        blur.histogram(f"risks {outcome} {scores.sum():.6g}", edges, scores, weights)
        if weights.any()
        else blur.histogram(f"risks {outcome}", edges, scores * np.nan, np.ones(len(scores)))
        for outcome, weights in enumerate(outcomes)
    ]
    powers = MIDDLES[np.searchsorted(edges, scores, "right"), None] ** np.arange(3)
    return {"blurred_risks": np.array(histograms), "risk_moments": np.array(outcomes) @ powers}


def _unblurred_risks(total: Array, moments: Array) -> Array:
    """One outcome's weight in each bin, from its blurred histogram and its exact moments."""
    if not moments[0]:
        return np.zeros(len(MIDDLES))
    mean, square = moments[1:] / moments[0]
    z = (MIDDLES - mean) / np.sqrt(max(square - mean**2, 1e-12))
    guess = (1 + z**2 / 8) ** -6
    shares = unblurred(total, guess) / moments[0] + 1e-3 * guess / guess.sum()
    # Tilt the shares to have the moments, by Newton's method.
    terms = np.column_stack([z**0, z, z**2 - 1]).clip(-100, 100)
    for _ in range(50):
        excess = shares @ terms - [1, 0, 0]
        change = terms @ np.linalg.lstsq((terms.T * shares) @ terms, excess)[0]
        shares = shares * np.exp(-change.clip(-1, None))
    return np.asarray(moments[0] * shares / shares.sum())


def _joined(groups: Array, outcomes: Array, least: Array) -> Array:
    """The groups of bins, joined until each has the `least` weight of both outcomes."""
    joined, start = np.zeros_like(groups), 0
    for end in (np.flatnonzero(np.diff(groups)) + 1).tolist():
        if all((part.sum(axis=1) >= least).all() for part in np.hsplit(outcomes, [start, end])[1:]):
            joined[end:] += 1
            start = end
    return joined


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
