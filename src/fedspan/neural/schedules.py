"""How the learning rate changes from round to round."""

import math
from collections.abc import Callable, Sequence, Sized

from fedspan.core.checks import check_choice, check_integer, check_number
from fedspan.core.errors import SettingError

#: The factor on the rate, by the share of the rounds after the warm-up that is done.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


def rate_factors(schedule: str | Sequence[float], warmup: int, rounds: int) -> list[float]:
    """Each round's factor on `lr`. It rises in equal steps to 1 over the first `warmup` rounds."""
    check_integer("warmup", warmup, minimum=0)
    if isinstance(schedule, str) or not isinstance(schedule, Sized):
        check_choice("schedule", schedule, SCHEDULES)
        rising = [(done + 1) / warmup for done in range(min(warmup, rounds))]
        after = rounds - warmup
        return rising + [SCHEDULES[str(schedule)](done / after) for done in range(after)]
    if len(schedule) != rounds or warmup:
        raise SettingError(f"a listed schedule has a factor for each of {rounds} rounds, no warmup")
    for factor in schedule:
        check_number("a factor of the schedule", factor, above=0)
    return list(map(float, schedule))
