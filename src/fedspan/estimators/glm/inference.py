"""From the sites' last sums to the covariance, and from that to the coefficient table."""

import numpy as np
import pandas as pd

from fedspan.algorithms.convex.quadratic import solve_definite
from fedspan.core.checks import check_number
from fedspan.core.runfolder import RunRecord
from fedspan.core.types import Array, Arrays

COV_TYPES = ("classical", "robust", "cluster")


def covariance(
    sums: Arrays, cov_type: str, scale: float, rows: int, parameters: int, sites: int
) -> tuple[Array, Array]:
    """The covariance of x, and the inverse of the information that it was built from."""
    information = sums.get("information", sums["hessian"])
    bread = solve_definite(information, np.eye(len(information)))
    if cov_type == "classical":
        return scale * bread, bread
    sandwich = bread @ sums["scores"] @ bread
    if cov_type == "cluster":
        sandwich *= sites / (sites - 1) * (rows - 1) / (rows - parameters)
    return sandwich, bread


def coefficient_table(record: RunRecord, level: float = 0.95) -> pd.DataFrame:
    facts, shared = record.facts, record.shared
    estimates = np.where(shared["estimated"], shared["coefficients"], np.nan)
    errors = np.full(len(estimates), np.nan)
    if "covariance" in shared:
        errors = np.sqrt(np.maximum(shared["covariance"].diagonal(), 0))
    return _table(record, pd.Index(facts["terms"], name="term"), estimates, errors, level)


def site_table(record: RunRecord, level: float = 0.95) -> pd.DataFrame:
    """The intercepts of those sites whose private state the record holds."""
    private = record.private
    effects = centred_effects(record) - record.shared["centers"] @ record.shared["coefficients"]
    errors = np.full(len(effects), np.nan)
    if "variance" in private.values:
        errors = np.sqrt(np.where(np.isfinite(effects), private.values["variance"].clip(0), np.nan))
    return _table(record, pd.Index(private.names, name="site"), effects, errors, level)


def centred_effects(record: RunRecord) -> Array:
    """Each site's predictor at the pooled mean row: infinite if it has one outcome only."""
    values = record.private.values
    if "effect" not in values:
        return np.full(len(record.private.names), np.nan)
    effects = np.where(values["weighed"], values["effect"] + record.facts["shift"], np.nan)
    return np.where(values["escape"] != 0, np.copysign(np.inf, values["escape"]), effects)


def _table(
    record: RunRecord, index: pd.Index, estimates: Array, errors: Array, level: float
) -> pd.DataFrame:
    from scipy import stats

    check_number("level", level, above=0, below=1)
    freedom = record.facts["degrees_of_freedom"]
    distribution = stats.norm() if freedom is None else stats.t(freedom)
    with np.errstate(all="ignore"):
        statistics = estimates / errors
        reach = distribution.isf((1 - level) / 2) * errors
        table = {
            "coef": estimates,
            "std_err": errors,
            "statistic": statistics,
            "p_value": 2 * distribution.sf(np.abs(statistics)),
            "ci_low": estimates - reach,
            "ci_high": estimates + reach,
        }
        if record.facts["ratio"]:
            sources = {"ratio": "coef", "ratio_low": "ci_low", "ratio_high": "ci_high"}
            table |= {name: np.exp(table[source]) for name, source in sources.items()}
    return pd.DataFrame(table, index=index)
