"""Whether personalising helped, in words."""

from fedspan.core.types import Json

BASELINE_PHRASES = {"alone": "training alone", "global": "one global model"}
_ADVICE = {"alone": "Joining does not help here", "global": "Personalising does not help here"}


def standing(gain: Json) -> str:
    """ "better" or "worse" if the interval leaves out zero; else "ahead" or "behind"."""
    low, high = gain["interval"] or (0, 0)
    if gain["gain"] > 0:
        return "better" if low > 0 else "ahead"
    return "worse" if high < 0 else "behind"


def verdict(comparison: Json) -> str:
    gains, errors = comparison["gain_over"], comparison["error"]
    metric = metric_name(comparison)

    def margin(baseline: str) -> str:
        share = abs(gains[baseline]["gain"]) / max(errors[baseline], 1e-300)
        return f"{share:.1%}" if share >= 0.0005 else "under 0.1%"

    lost = [name for name, gain in gains.items() if standing(gain) in ("behind", "worse")]
    unsure = [BASELINE_PHRASES[name] for name, gain in gains.items() if standing(gain) == "ahead"]
    if lost:
        best = min(lost, key=errors.__getitem__)
        if standing(gains[best]) == "worse":
            return f"{_ADVICE[best]}: {BASELINE_PHRASES[best]} has a {margin(best)} lower {metric}."
        return f"{_ADVICE[best]}: {BASELINE_PHRASES[best]} does as well, within chance."
    margins = (
        f"{metric} is {margin('alone')} lower than training alone, and {margin('global')} lower "
        "than one global model."
    )
    if not unsure:
        return f"Personalising beat both baselines: {margins}"
    return (
        f"Personalising is ahead of both baselines, but no clear help over {' or '.join(unsure)}, "
        f"where the gain could be chance: {margins}"
    )


def metric_name(comparison: Json) -> str:
    return "RMSE" if comparison["metric"] == "rmse" else "log-loss"
