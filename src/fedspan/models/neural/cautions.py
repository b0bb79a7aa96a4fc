"""Signs that a network's scores are not the best that it could reach."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedspan.core.types import Arrays
from fedspan.neural.algorithm import VARYING_PREDICTIONS, VARYING_TARGETS

#: The loss is still falling if the last quarter of training gains this share of all its fall.
FALLING = 0.06


def cautions(
    history: Sequence[Mapping[str, float]], rates: Sequence[float], finished: Arrays
) -> list[str]:
    """`rates` are the rounds' factors on the rate, and `finished` the last step's sums."""
    found = []
    if finished.get(VARYING_TARGETS) and not finished[VARYING_PREDICTIONS]:
        found.append(
            "the predictions are constant at each site, though the targets vary: train longer, "
            "or check the rate and the inputs"
        )
    if _is_falling(history, rates):
        found.append("the training loss was still falling: train for more rounds")
    return found


def _is_falling(history: Sequence[Mapping[str, float]], rates: Sequence[float]) -> bool:
    lines = [line for line in history if "train_loss" in line]
    losses = np.array([line["train_loss"] for line in lines])
    # Any curve flattens as its rate decays, so progress is measured by the sum of the rates.
    done = np.cumsum([rates[int(line["round"]) - 1] if rates else 1 for line in lines])
    quarter = np.ceil(4 * done / done[-1:])
    third, last = losses[quarter == 3], losses[quarter == 4]
    if not len(third):
        return len(losses) > 1 and losses[-1] < losses[-2]
    noise = np.diff([*third, *last]).std() / np.sqrt(len(third))
    gain = third.mean() - last.mean()
    return bool(gain > max(FALLING * abs(losses[0] - last.mean()), 2 * noise))
