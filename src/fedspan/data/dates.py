"""Dates as people write them, as days from 1970."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

import numpy as np
import pandas as pd

from fedspan.core.errors import SettingError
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


@dataclass(frozen=True)
class DateFormat:
    """An order of day and month and, if a user gave one, a pattern for `strptime`."""

    day_first: bool | None = None
    pattern: str | None = None

    @classmethod
    def of(cls, text: str) -> Self:
        """From "dmy", "mdy", or a pattern like "%d/%m/%Y" or "DD/MM/YYYY"."""
        if text.lower() in ("dmy", "mdy"):
            return cls(text.lower() == "dmy")
        pattern = text
        if "%" not in text:
            for letters, code in {"YYYY": "%Y", "YY": "%y", "MM?": "%m", "DD?": "%d"}.items():
                pattern = re.sub(letters, code, pattern, count=1, flags=re.IGNORECASE)
        with suppress(ValueError, re.error):
            sample = datetime(2001, 2, 1)
            if datetime.strptime(sample.strftime(pattern), pattern) == sample:
                order = re.match(r"%([dm]).%[dm]", pattern)
                return cls(order[1] == "d" if order else None, pattern)
        raise SettingError(
            f"the date format must be dmy, mdy or a pattern such as %d/%m/%Y, not {text!r}"
        )

    def parse(self, text: str) -> float | None:
        """Days from 1970, or None."""
        with suppress(ValueError):
            moment = datetime.strptime(text, self.pattern or "")
            # `strptime` would take the number 202411 for 1 January 2024.
            if self.pattern and not (text.isdigit() and moment.strftime(self.pattern) != text):
                if "%y" in self.pattern:
                    moment = moment.replace(year=_full_year(moment.year % 100))
                return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / 86_400
        return parse(text, self.day_first)


def days(column: pd.Series) -> Array:
    """A column of timestamps as days. Those without a time zone count as UTC."""
    stamps = pd.DatetimeIndex(column)
    span = stamps.tz_convert(None) if stamps.tz else stamps
    return np.asarray((span.to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "D"))


def parse(text: str, day_first: bool | None = None) -> float | None:
    """A date as days from 1970, or None. Those like 01/02/2024 need `day_first`."""
    if day_first is not None and (match := _EITHER_ORDER.fullmatch(text)):
        day, month = ("first", "second") if day_first else ("second", "first")
        return _days(match, match[month], match[day])
    for pattern in _UNAMBIGUOUS:
        if match := pattern.fullmatch(text):
            return _days(match, match["month"], match["day"])
    return None


def is_ambiguous(text: str) -> bool:
    """Whether the text is a date like 01/02/2024, which takes an order of day and month."""
    return any(parse(text, day_first) is not None for day_first in (True, False))


def is_date(text: str) -> bool:
    return parse(text) is not None or is_ambiguous(text)


def find_order(texts: Iterable[str]) -> bool | None:
    """Whether the day comes first, if some of these dates show it and none contradict it."""
    shown = set()
    for text in texts:
        possible = [order for order in (True, False) if parse(text, order) is not None]
        if len(possible) == 1:
            shown.add(possible[0])
    return shown.pop() if len(shown) == 1 else None


def _full_year(two_digits: int) -> int:
    """The year that two digits stand for, by the rule of spreadsheets."""
    return two_digits + (2000 if two_digits < 30 else 1900)


def _days(match: re.Match[str], month: str, day: str) -> float | None:
    year, hour = int(match["year"]), int(match["hour"] or 0)
    if len(match["year"]) == 2:
        year = _full_year(year)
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
