"""Whether joining beat training alone, and beat one model for all."""

from collections.abc import Mapping

import numpy as np
from scipy.special import stdtrit

from fedspan.algorithms import validation
from fedspan.core.types import Array, Arrays, Json
from fedspan.data.schema import Column
from fedspan.models.personal.scoring import BASELINES, GLOBAL_MODELS, add_sites

#: The names under which users see the models.
PUBLIC_NAMES = {"personal": "personalized", "alone": "alone", "pooled": "global"}


def scored_facts(
    sums: Arrays, by_site: Mapping[str, Json], target: Column, rows_from: str
) -> dict[str, Json]:
    """The comparison and the validation, overall and by site, from what `Scoring` sends."""
    if not sums:
        # Older checkpoints hold just each site's sums, against one global model.
        by_site = {
            site: {"totals": [totals], "validation": None} for site, totals in by_site.items()
        }
        sums = add_sites(np.array([own["totals"] for own in by_site.values()]))
    comparison, measures = compare(sums, target, rows_from), validation.summarise(sums)
    return {
        "comparison": comparison,
        "validation": measures and measures | {"rows_from": rows_from},
        **site_facts(by_site, comparison, target),
    }


def compare(sums: Arrays, target: Column, rows_from: str) -> Json:
    """The comparison with the better global model, or None if no row was tested.

    A gain is the baseline's error less the personalised model's. Its 95% interval is a paired
    t interval over the test rows: it speaks of new rows at these sites.
    """
    better = int(sums["totals"][-1, 3] < (1 - 1e-9) * sums["totals"][0, 3])
    sums = {name: sums[name][better] for name in ("totals", "sites")}
    rows, losses, squared_gains, hits = np.split(sums["totals"], [1, 4, 6])
    if not (count := int(rows[0])):
        return None
    classes, scale, overall = target.levels, target.scale or 1.0, losses / count
    errors = _errors(overall, target)
    gains = {}
    for position, baseline in enumerate(BASELINES, start=1):
        mean = overall[position] - overall[0]
        variance = max(0.0, squared_gains[position - 1] / count - mean**2)
        # Rounded, since releases of SciPy differ in its last digits, and sites check the interval.
        quantile = round(stdtrit(count - 1, 0.975), 7)
        margin = quantile * np.sqrt(variance / (count - 1)) if count > 1 else None
        # A difference of mean squares is the difference of their roots times the roots' sum.
        unit = 1.0 if classes else scale**2 / max(errors[0] + errors[position], 1e-300)
        gains[PUBLIC_NAMES[baseline]] = {
            "gain": mean * unit,
            "interval": None
            if margin is None
            else [(mean - margin) * unit, (mean + margin) * unit],
            "sites_gained": int(sums["sites"][position]),
        }
    return {
        "metric": "log_loss" if classes else "rmse",
        "rows_from": rows_from,
        "test_rows": count,
        "test_sites": int(sums["sites"][0]),
        "error": _by_model(errors),
        "accuracy": _by_model(hits / count) if classes else None,
        "gain_over": gains,
        "global_model": GLOBAL_MODELS[better],
    }


def site_facts(by_site: Mapping[str, Json], comparison: Json, target: Column) -> dict[str, Json]:
    """Each tested site's errors and validation."""
    scores, measures = {}, {}
    for site, own in by_site.items() if comparison else ():
        rows, *sums = own["totals"][GLOBAL_MODELS.index(comparison["global_model"])]
        if rows:
            errors = _errors(np.array(sums[:3]) / rows, target)
            scores[site] = {"test_rows": int(rows), **_by_model(errors)}
        if own["validation"]:
            measures[site] = own["validation"]
    return {"site_scores": scores, "site_validation": measures}


def _errors(mean_losses: Array, target: Column) -> Array:
    return mean_losses if target.levels else (target.scale or 1.0) * np.sqrt(mean_losses)


def _by_model(values: Array) -> dict[str, float]:
    return dict(zip(PUBLIC_NAMES.values(), values.tolist(), strict=True))
