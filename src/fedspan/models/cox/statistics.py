"""What a Cox model reports beside its coefficients: concordance, and tests of its assumption."""

from typing import Any

import numpy as np

from fedspan.algorithms.convex.quadratic import solve_definite
from fedspan.core.types import Array, Arrays
from fedspan.regression.collinear import independent
from fedspan.regression.inference import inverse_root
from fedspan.regression.newton import Solution

#: The row of the test of proportional hazards that is for all terms together.
ALL_TERMS = "all terms"


def cox_statistics(solution: Solution, fields: dict[str, Any]) -> dict[str, Any]:
    """The fields that only a `CoxFit` has, given those of `inference`."""
    first, sums, layout = solution.problem.first, solution.sums, solution.problem.reader.layout
    right, wrong, tied = sums["pairs"]
    # The collinear columns are no longer among the parameters.
    kept = np.flatnonzero(fields["estimated"])
    names, root = np.array(layout.names, object)[kept], inverse_root(solution)
    trends = []
    for term, places in [*layout.terms.items(), (ALL_TERMS, kept.tolist())]:
        if "trend_score" in sums and len(columns := np.flatnonzero(np.isin(kept, places))):
            is_finite = not np.isin(names[columns], fields.get("unbounded", [])).any()
            statistic = _trend_statistic(sums, root @ root.T, columns) if is_finite else None
            trends.append((term, statistic, len(columns)))
    null_scores = first["score"] / np.sqrt(first["information"].diagonal())
    return {
        "n_events": int(first["events"]),
        "null_log_likelihood": float(first["log_likelihood"]),
        "null_scores": dict(zip(names, null_scores.tolist(), strict=True)),
        "concordance": (right + tied / 2) / pairs if (pairs := right + wrong + tied) > 0 else None,
        "trends": trends,
    }


def _trend_statistic(sums: Arrays, inverse: Array, columns: Array) -> float | None:
    """The score test of these coefficients changing with g(t), if the events can tell.

    `inverse` is the inverse of the information.
    """
    cross = sums["trend_cross"][:, columns]
    raw = sums["trend_information"][np.ix_(columns, columns)]
    variance = raw - cross.T @ inverse @ cross
    if not independent(variance, float(raw.diagonal().max())).all():
        return None
    score = sums["trend_score"][columns] - sums["score"] @ inverse @ cross
    return float(score @ solve_definite(variance, score))
