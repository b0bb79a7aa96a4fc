"""Checks of settings, with errors that quote the bad value."""

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

from fedspan.core.errors import SettingError


def check_integer(name: str, value: Any, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise SettingError(f"{name} must be a whole number of at least {minimum}, not {value!r}")


def check_number(
    name: str,
    value: Any,
    *,
    minimum: float = -math.inf,
    above: float = -math.inf,
    maximum: float = math.inf,
    below: float = math.inf,
) -> None:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if is_number and minimum <= value <= maximum and above < value < below:
        return
    bounds = {"at least": minimum, "above": above, "at most": maximum, "below": below}
    wanted = " and".join(f" {word} {b:g}" for word, b in bounds.items() if math.isfinite(b))
    raise SettingError(f"{name} must be a finite number{wanted}, not {value!r}")


def check_choice(name: str, value: Any, choices: Iterable[str]) -> None:
    choices = list(choices)
    if not isinstance(value, str) or value not in choices:
        raise SettingError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
