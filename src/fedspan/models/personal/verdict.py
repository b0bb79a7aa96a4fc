"""Whether personalising helped, in words."""

from fedspan.core.types import Json

BASELINE_PHRASES = {"alone": "training alone", "global": "one global model"}
_ADVICE = {"alone": "Joining does not help here", "global": "Personalising does not help here"}

#: A gain counts for nothing below this share of the error.
NEGLIGIBLE = 0.005


def verdict(comparison: Json) -> str:
    metric = metric_name(comparison)
    if not (rivals := unbeaten(comparison)):
        return (
            f"Personalising beat both baselines: {metric} is {_share(comparison, 'alone'):.1%} "
            f"lower than training alone, and {_share(comparison, 'global'):.1%} lower than one "
            "global model."
        )
    best = min(rivals, key=comparison["error"].__getitem__)
    advice, rival, share = _ADVICE[best], BASELINE_PHRASES[best], _share(comparison, best)
    lead = 1 - comparison["error"][best] / max(comparison["error"]["personalized"], 1e-300)
    if share > NEGLIGIBLE and rivals == ["alone"]:
        return (
            f"Personalising beat one global model, by {_share(comparison, 'global'):.1%} in "
            f"{metric}. Its gain of {share:.1%} over training alone is small enough to be chance."
        )
    if share > NEGLIGIBLE:
        return (
            f"{advice} beyond chance: {metric} is {share:.1%} lower than with {rival}, which "
            "these rows cannot tell from no gain."
        )
    if _could_be_chance(comparison, best) or lead < 0.0005:
        return f"{advice}: {rival} does about as well."
    return f"{advice}: {metric} is {lead:.1%} lower with {rival}."


def unbeaten(comparison: Json) -> list[str]:
    """The baselines that personalising did not improve on beyond chance."""
    return [
        name
        for name in BASELINE_PHRASES
        if _could_be_chance(comparison, name) or _share(comparison, name) <= NEGLIGIBLE
    ]


def metric_name(comparison: Json) -> str:
    return "RMSE" if comparison["metric"] == "rmse" else "log-loss"


def _share(comparison: Json, baseline: str) -> float:
    gain: float = comparison["gain_over"][baseline]["gain"]
    return gain / max(float(comparison["error"][baseline]), 1e-300)


def _could_be_chance(comparison: Json, baseline: str) -> bool:
    interval = comparison["gain_over"][baseline]["interval"]
    return interval is None or bool(interval[0] <= 0 <= interval[1])
