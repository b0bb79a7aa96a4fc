"""Tests that a column is alike in all groups, from the cells of a descriptive table."""

from collections.abc import Sequence

import numpy as np
import scipy

from fedspan.core.types import Array, Json

#: Below this expected count in a cell, the χ² distribution is a poor guide.
FEW_EXPECTED = 5


def group_test(cells: Sequence[Json]) -> Json:
    """The "test" and its "p_value", or None if it has none, from the groups' exact cells."""
    if "counts" in cells[0]:
        name, p = _of_counts(np.array([cell["counts"] for cell in cells]))
    else:
        figures = [[cell[key] for cell in cells] for key in ("rows", "missing", "mean", "sd")]
        rows, missing, means, deviations = np.array(figures, float)
        name, p = "Welch", _welch(rows - missing, means, deviations)
    return {"test": name, "p_value": None if np.isnan(p) else p}


def as_shown(test: Json, cells: Sequence[Json], rounded: bool = False) -> Json:
    """The test beside these cells. It is withheld if they hide a count or a mean that it uses."""
    used = np.array([cell.get("counts", [cell.get("mean")]) for cell in cells], float)
    if test["p_value"] is None or np.isnan(used).any():
        return test | {"p_value": None}
    # All its digits could give a number of missing values that is hidden.
    rounded |= bool(np.isnan(np.array([cell["missing"] for cell in cells], float)).any())
    return test | {"p_value": round(test["p_value"], 3)} if rounded else test


def _of_counts(counts: Array) -> tuple[str, float]:
    """Pearson's test, or Fisher's exact one for two groups by two levels with few expected."""
    counts = counts[counts.any(axis=1)][:, counts.any(axis=0)]
    if min(counts.shape) < 2:
        return "χ²", np.nan
    found = scipy.stats.chi2_contingency(counts, correction=False)
    if counts.shape == (2, 2) and found.expected_freq.min() < FEW_EXPECTED:
        return "Fisher", float(scipy.stats.fisher_exact(counts.astype(int)).pvalue)
    return "χ²", float(found.pvalue)


def _welch(sizes: Array, means: Array, deviations: Array) -> float:
    """The analysis of variance of Welch (1951), which for two groups is his t test."""
    groups = len(sizes)
    with np.errstate(all="ignore"):
        weights = sizes / deviations**2
        shares = weights / weights.sum()
        spread = ((1 - shares) ** 2 / (sizes - 1)).sum() / (groups**2 - 1)
        between = weights @ (means - shares @ means) ** 2 / (groups - 1)
        statistic = between / (1 + 2 * (groups - 2) * spread)
        return float(scipy.stats.f.sf(statistic, groups - 1, 1 / (3 * spread)))
