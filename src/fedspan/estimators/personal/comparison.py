"""Whether joining beat training alone, and beat one model for all."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import stdtrit

from fedspan.algorithms.personal.holdout import BASELINES, MODELS
from fedspan.core.types import Json

#: The names under which users see the models.
PUBLIC_NAMES = {"personal": "personalized", "alone": "alone", "pooled": "global"}
NO_COMPARISON: dict[str, Json] = {"comparison": None, "site_scores": {}}


def summarise(
    totals: Mapping[str, Sequence[float]], classes: int, scale: float, rows_from: str
) -> dict[str, Json]:
    """The facts "comparison" and "site_scores", from each site's sums of `Scoring.row_terms`.

    A gain is the baseline's error less the personalised model's. Its 95% interval is a paired
    t interval over the test rows: it speaks of new rows at these sites.
    """
    tested = {site: sums for site, sums in totals.items() if sums[0]}
    if not tested:
        return NO_COMPARISON
    table = np.array(list(tested.values()))
    rows, losses, squared_gains, hits = np.split(table, [1, 4, 6], axis=1)
    count = int(rows.sum())
    by_site, overall = losses / rows, losses.sum(axis=0) / count
    site_errors = by_site if classes else scale * np.sqrt(by_site)
    errors = overall if classes else scale * np.sqrt(overall)
    names = [PUBLIC_NAMES[model] for model in MODELS]

    gains = {}
    for position, baseline in enumerate(BASELINES, start=1):
        mean = overall[position] - overall[0]
        variance = max(0.0, squared_gains[:, position - 1].sum() / count - mean**2)
        margin = stdtrit(count - 1, 0.975) * np.sqrt(variance / (count - 1)) if count > 1 else None
        # A difference of mean squares is the difference of their roots times the roots' sum.
        unit = 1.0 if classes else scale**2 / max(errors[0] + errors[position], 1e-300)
        gains[PUBLIC_NAMES[baseline]] = {
            "gain": mean * unit,
            "interval": None
            if margin is None
            else [(mean - margin) * unit, (mean + margin) * unit],
            "sites_gained": int((by_site[:, position] > by_site[:, 0]).sum()),
        }
    comparison = {
        "metric": "log_loss" if classes else "rmse",
        "rows_from": rows_from,
        "test_rows": count,
        "test_sites": len(tested),
        "error": dict(zip(names, errors.tolist(), strict=True)),
        "accuracy": dict(zip(names, hits.sum(axis=0) / count, strict=True)) if classes else None,
        "gain_over": gains,
    }
    site_scores = {
        site: {"test_rows": int(sums[0]), **dict(zip(names, own, strict=True))}
        for (site, sums), own in zip(tested.items(), site_errors.tolist(), strict=True)
    }
    return {"comparison": comparison, "site_scores": site_scores}
