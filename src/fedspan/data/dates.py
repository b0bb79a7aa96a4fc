"""Dates as people write them, as days from 1970."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime

import numpy as np
import pandas as pd

from fedspan.core.types import Array

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    name[:length]: number
    for number, name in enumerate(_MONTHS.split(), 1)
    for length in (3, 4, None)
}
_TIME = (
    r"(?:(?:T|,? +)(?P<hour>\d\d?):(?P<rest>\d\d(?::\d\d(?:\.\d+)?)?) ?(?P<half>[AP]M)?"
    r" ?(?P<zone>Z|UTC|[+-]\d\d(?::?\d\d)?)?)?"
)
_YEAR = r"(?P<year>\d{4}|\d\d)"
_UNAMBIGUOUS = [
    re.compile(pattern + _TIME, re.IGNORECASE | re.ASCII)
    for pattern in (
        r"(?P<year>\d{4})(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark)(?P<day>\d\d?)",
        r"(?P<day>\d\d?)\. ?(?P<month>\d\d?)\. ?(?P<year>\d{4})",
        r"(?P<day>\d\d?)[-/ ]?(?P<month>[a-z]{3,9})\.?[-/ ]?" + _YEAR,
        r"(?P<month>[a-z]{3,9})\.? (?P<day>\d\d?),? (?P<year>\d{4})",
    )
]
_EITHER_ORDER = re.compile(
    r"(?P<first>\d\d?)(?P<mark>[-/]|\.(?=\d\d\.))(?P<second>\d\d?)(?P=mark)" + _YEAR + _TIME,
    re.IGNORECASE | re.ASCII,
)


def days(column: pd.Series) -> Array:
    """A column of timestamps as days. Those without a time zone count as UTC."""
    stamps = pd.DatetimeIndex(column)
    span = stamps.tz_convert(None) if stamps.tz else stamps
    return np.asarray((span.to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "D"))


def parse(text: str, day_first: bool | None = None) -> float | None:
    """None unless the text is a date. Those like 01/02/2024 need `day_first`."""
    if day_first is not None and (match := _EITHER_ORDER.fullmatch(text)):
        day, month = ("first", "second") if day_first else ("second", "first")
        return _days(match, match[month], match[day])
    for pattern in _UNAMBIGUOUS:
        if match := pattern.fullmatch(text):
            return _days(match, match["month"], match["day"])
    return None


def needs_order(text: str) -> bool:
    return any(parse(text, day_first) is not None for day_first in (True, False))


def find_order(texts: Iterable[str]) -> bool | None:
    """Whether the day comes first, if some of these dates show it and none contradict it."""
    shown = set()
    for text in texts:
        possible = [order for order in (True, False) if parse(text, order) is not None]
        if len(possible) == 1:
            shown.add(possible[0])
    return shown.pop() if len(shown) == 1 else None


def _days(match: re.Match[str], month: str, day: str) -> float | None:
    year, hour = int(match["year"]), int(match["hour"] or 0)
    if len(match["year"]) == 2:
        # The rule of spreadsheets.
        year += 2000 if year < 30 else 1900
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"].upper() == "PM")
    number = int(month) if month.isdigit() else _MONTH_NUMBERS.get(month.lower(), 0)
    zone = match["zone"] if match["zone"] and match["zone"][0] in "+-" else "Z"
    try:
        moment = datetime.fromisoformat(
            f"{year:04}-{number:02}-{int(day):02}T{hour:02}:{match['rest'] or '00'}{zone}"
        )
    except ValueError:
        return None
    return (moment - datetime(1970, 1, 1, tzinfo=UTC)).total_seconds() / 86_400
