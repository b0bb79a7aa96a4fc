"""Checks of settings, with errors that quote the bad value."""

import difflib
import math
import operator
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

from fedspan.core.errors import SettingError


def as_whole(value: Any) -> Any:
    """5.0 as 5, also within a list, since R writes whole numbers so. All else stays as it is."""
    if isinstance(value, list):
        converted = list(map(as_whole, value))
        # scikit-learn's clone needs the very list back, if there was nothing to convert.
        return value if all(map(operator.is_, converted, value)) else converted
    return int(value) if isinstance(value, float) and value.is_integer() else value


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
        hint = nearest(str(value), choices)
        raise SettingError(f"{name} must be one of {', '.join(choices)}, not {value!r}{hint}")


def check_keys(what: str, given: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for key in given:
        if not known:
            raise SettingError(f"{key!r} is not {what}: there are none")
        check_choice(what, key, known)


def nearest(given: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """The end of a message that offers the closest spelling, or nothing if none is close."""
    folded = {choice.casefold(): choice for choice in choices}
    close = difflib.get_close_matches(given.casefold(), folded, n=1, cutoff=cutoff)
    close = close or [key for key in folded if len(given) > 2 and given.casefold() in key]
    return f"; did you mean {folded[close[0]]!r}?" if close else ""
