"""Whether personalising helped, in words."""

from fedspan.core.types import Json

BASELINE_PHRASES = {"alone": "training alone", "global": "one global model"}
_ADVICE = {"alone": "Joining does not help here", "global": "Personalising does not help here"}

#: A gain that could be chance counts for nothing below this share of the error.
NEGLIGIBLE = 0.005


def verdict(comparison: Json) -> str:
    metric = metric_name(comparison)
    if rivals := unbeaten(comparison):
        best = min(rivals, key=comparison["error"].__getitem__)
        lead = 1 - comparison["error"][best] / max(comparison["error"]["personalized"], 1e-300)
        if _could_be_chance(comparison, best) or lead < 0.0005:
            return f"{_ADVICE[best]}: {BASELINE_PHRASES[best]} does about as well."
        return f"{_ADVICE[best]}: {metric} is {lead:.1%} lower with {BASELINE_PHRASES[best]}."
    text = (
        f"Personalising beat both baselines: {metric} is {_share(comparison, 'alone'):.1%} lower "
        f"than training alone, and {_share(comparison, 'global'):.1%} lower than one global model."
    )
    unsure = [
        words for name, words in BASELINE_PHRASES.items() if _could_be_chance(comparison, name)
    ]
    if unsure:
        text += f" The gain over {' or '.join(unsure)} is small enough to be chance."
    return text


def unbeaten(comparison: Json) -> list[str]:
    """The baselines that personalising did not improve on."""
    return [
        name
        for name in BASELINE_PHRASES
        if _share(comparison, name)
        <= (NEGLIGIBLE if _could_be_chance(comparison, name) else 0.0005)
    ]


def metric_name(comparison: Json) -> str:
    return "RMSE" if comparison["metric"] == "rmse" else "log-loss"


def _share(comparison: Json, baseline: str) -> float:
    gain: float = comparison["gain_over"][baseline]["gain"]
    return gain / max(float(comparison["error"][baseline]), 1e-300)


def _could_be_chance(comparison: Json, baseline: str) -> bool:
    interval = comparison["gain_over"][baseline]["interval"]
    return interval is None or bool(interval[0] <= 0 <= interval[1])
