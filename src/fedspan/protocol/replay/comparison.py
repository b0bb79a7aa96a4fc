"""Whether the coordinator's message differs from a site's own by no more than rounding.

Two processors round differently, and a fit may magnify that without bound: in an ill-conditioned
solve, or at a threshold. No fixed tolerance suits both those and an ordinary fit. So the site
measures it, as in stochastic arithmetic (Vignes 1993), from replicas whose totals are shaken in
their last digits. A number may be off by a few times as much as theirs are. Anything else, such
as a count, a name or a shape, must be exactly that of one replica.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedspan.core.storage import plain_json
from fedspan.core.types import Array, Json
from fedspan.protocol.replay.coordinator import STATE, without_states
from fedspan.protocol.transport import Message

#: The relative difference that any number may have. Results hold p-values and the like, in which
#: releases of SciPy differ by more than rounding.
REQUEST_TOLERANCE, RESULT_TOLERANCE = 1e-11, 1e-8
#: How many times the replicas' spread a number may be off.
MARGIN = 8
#: What rounding may leave of a zero that no shaking moves, beside numbers of size 1.
_ZERO = 1e-14
#: The names of bins' edges. They have no tolerance, since tied values would cross one that moved.
EXACT = ("edges", "ends")
_NUMBER = re.compile(r"(?<![\w.])(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)(?!\.?\w)")
#: The keys with which a message and `to_json` wrap values.
_WRAPPING = ("details", "arrays", "request", "record", "fields", "items", "tuple", "array")

Path = tuple[str, ...]


def difference(given: Message, replicas: Sequence[Message]) -> str | None:
    """In words, the first thing in `given` that the replicas' messages do not account for."""
    is_result = given.details.get("kind") == "result"
    comparison = _Comparison(RESULT_TOLERANCE if is_result else REQUEST_TOLERANCE, is_result)
    return comparison.of(content(given), [content(own) for own in replicas], ())


def is_same_step(one: Message, other: Message) -> bool:
    """Whether two requests differ in nothing but their floating-point numbers and their states."""
    first, second = (content(Message(m.details, without_states(m.arrays))) for m in (one, other))
    return _Comparison(None).of(first, [second], ()) is None


def without_values_by_site(message: Message) -> Message:
    """A result less all that rests on values under sites' names, or counts their bytes."""
    if (record := message.details.get("record")) is None:
        return message
    facts = _less(record["facts"], *record["facts"].get("per_site", ()))
    training = _less(record["training"], "rows", "dropped_by_site", "findings", "traffic")
    record = record | {"facts": facts, "training": training}
    return Message(message.details | {"record": record}, message.arrays)


def content(message: Message) -> dict[str, Json]:
    """A message less what only says where it stands, and what the coordinator has saved."""
    details = _less(plain_json(message.details), "after", "attempt")
    details["sites"] = {site: _less(own, "retain") for site, own in details["sites"].items()}
    if "record" in details:
        # Within a branch of a fit, these counts depend on where the coordinator was resumed.
        training, counts = details["record"]["training"], ("exchanges", "bytes_up", "bytes_down")
        training["history"] = [_less(line, *counts) for line in training["history"]]
    return {"details": details, "arrays": message.arrays}


def allowance(replicas: Sequence[Array], tolerance: float, is_state: bool = False) -> Array:
    """How far each number may lie from the first replica's.

    A state is judged by its largest entry, since rounding that shaking cannot reach may be all of
    a tiny one. Elsewhere each entry may be in units of its own.
    """
    first = replicas[0]
    largest = np.abs(first[np.isfinite(first)]).max(initial=0)
    tolerance = max(tolerance, 100 * np.finfo(first.dtype).eps)
    with np.errstate(all="ignore"):
        spread = np.fmax.reduce(np.abs(np.array(replicas, float) - first), axis=0)
        allowed = tolerance * (largest if is_state else np.abs(first)) + MARGIN * spread
    allowed += _ZERO * max(largest, 1) * ((spread == 0) & (len(replicas) > 1))
    return np.where(np.isfinite(allowed), allowed, 0)


class _Comparison:
    """Walks down a value and the replicas' values together.

    Args:
        tolerance: None lets floating-point numbers differ freely.
        has_prose: Whether the numbers in a text are rounded ones, as in why a fit stopped.
    """

    def __init__(self, tolerance: float | None, has_prose: bool = False) -> None:
        self._tolerance, self._has_prose = tolerance, has_prose

    def of(self, given: Any, replicas: list[Any], path: Path) -> str | None:
        if isinstance(given, np.ndarray):
            return self._of_arrays(given, replicas, path)
        if isinstance(given, dict):
            return self._of_tables(given, replicas, path)
        if any(_is_identical(given, own) for own in replicas):
            return None
        if isinstance(given, list):
            return self._of_lists(given, replicas, path)
        numbers = [own for own in replicas if type(own) in (int, float)]
        if type(given) in (int, float) and float in map(type, numbers):
            return self._of_numbers(given, numbers, path)
        if isinstance(given, str) and self._has_prose:
            return self._of_texts(given, replicas, path)
        return _differs(path, given, replicas[0])

    def _of_tables(self, given: dict[str, Any], replicas: list[Any], path: Path) -> str | None:
        tables = [own for own in replicas if isinstance(own, dict)]
        if not tables:
            return _differs(path, given, replicas[0])
        for key in tables[0] | given:
            values = [own[key] for own in tables if key in own]
            if key not in given:
                found = f"{_named((*path, key))} is missing" if len(values) == len(tables) else None
            elif not values:
                found = f"{_named((*path, key))} does not belong"
            else:
                found = self.of(given[key], values, (*path, key))
            if found:
                return found
        return None

    def _of_lists(self, given: list[Any], replicas: list[Any], path: Path) -> str | None:
        lists = [own for own in replicas if isinstance(own, list) and len(own) == len(given)]
        if not lists:
            return _differs(path, given, replicas[0])
        if all(type(item) is float for own in (given, *lists) for item in own):
            return self._of_numbers(given, lists, path)
        found = (self.of(item, own, path) for item, *own in zip(given, *lists, strict=True))
        return next(filter(None, found), None)

    def _of_texts(self, given: str, replicas: list[Any], path: Path) -> str | None:
        words, *texts = (_NUMBER.split(own) for own in (given, *replicas) if isinstance(own, str))
        numbers = [own[1::2] for own in texts if own[::2] == words[::2]]
        if numbers and not self._of_numbers(words[1::2], numbers, path):
            return None
        return _differs(path, given, replicas[0])

    def _of_numbers(self, given: Any, replicas: list[Any], path: Path) -> str | None:
        return self._of_arrays(np.array(given, float), [np.array(r, float) for r in replicas], path)

    def _of_arrays(self, given: Array, replicas: list[Array], path: Path) -> str | None:
        alike = [own for own in replicas if (own.shape, own.dtype) == (given.shape, given.dtype)]
        if not alike:
            forms = (f"{array.dtype} of shape {array.shape}" for array in (given, replicas[0]))
            return _differs(path, *forms)
        is_float = given.dtype.kind == "f"
        if is_float and self._tolerance is None:
            return None
        fits = np.any([(own == given) | ((own != own) & (given != given)) for own in alike], axis=0)
        if self._tolerance and is_float and not fits.all() and not _is_exact(path):
            with np.errstate(all="ignore"):
                fits |= np.abs(given - alike[0]) <= allowance(
                    alike, self._tolerance, _is_state(path)
                )
        if fits.all():
            return None
        place = np.argmin(fits)
        return _differs(path, given.flat[place].item(), alike[0].flat[place].item())


def _less(table: Json, *keys: str) -> Json:
    return {key: value for key, value in table.items() if key not in keys}


def _is_identical(given: Json, own: Json) -> bool:
    return type(given) is type(own) and bool(given == own)


def _is_state(path: Path) -> bool:
    return path[0] == "arrays" and path[-1].startswith(STATE)


def _is_exact(path: Path) -> bool:
    return path[0] == "arrays" and path[-1].rpartition("/")[2] in EXACT


def _differs(path: Path, given: object, own: object) -> str:
    return f"{_named(path)} is {given!r:.80}, where this site finds {own!r:.80}"


def _named(path: Path) -> str:
    if _is_state(path):
        return f"the fit's {path[-1].split('/', 2)[-1]!r:.80}"
    return f"{'.'.join([key for key in path if key not in _WRAPPING][-3:])!r:.120}"
