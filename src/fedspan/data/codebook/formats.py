"""Numbers, dates, times and durations, written as a codebook or a site's mapping declares."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property

import numpy as np

from fedspan.core.errors import SettingError
from fedspan.data import dates

_SECONDS_A_DAY = 86_400
#: The shorthands of C's `strptime`, which Python's lacks.
_SHORTHANDS = {"%F": "%Y-%m-%d", "%T": "%H:%M:%S", "%R": "%H:%M", "%D": "%m/%d/%y", "%e": "%d"}
_CLOCK_PATTERNS = ("%H:%M:%S", "%H:%M", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p", "%H:%M:%S%z")
_AMOUNT = r"(?:(\d+(?:\.\d+)?){})?"
_DURATION = re.compile(
    "(-)?P(?=.)" + "".join(map(_AMOUNT.format, "YMWD")) + "(?:T(?=.)"
    + "".join(map(_AMOUNT.format, "HMS")) + ")?"
)  # fmt: skip
#: The days in each part of a duration. A year and a month have their average lengths.
_DURATION_DAYS = (365.25, 365.25 / 12, 7, 1, 1 / 24, 1 / 1440, 1 / _SECONDS_A_DAY)


@dataclass(frozen=True)
class Format:
    """Table Schema's `format`, `decimalChar`, `groupChar` and `bareNumber`; None if not given."""

    pattern: str | None = None
    decimal: str | None = None
    group: str | None = None
    bare: bool | None = None

    def decides(self, kind: str) -> bool:
        """Whether `read` applies to this kind of field. If not, its file shows the format."""
        if kind == "number":
            return bool(self.group) or self.bare is not None or self.decimal not in (None, ".", ",")
        return kind != "date" or self.pattern is not None

    def read(self, kind: str, text: str) -> float | None:
        """A number, or the days of a date, time or duration. None if the text is no such thing."""
        if kind == "number":
            return self._number(text)
        if kind == "date":
            return self._date_format.parse(text)
        return self._time(text) if kind == "time" else _duration(text)

    def check_pattern(self, kind: str) -> None:
        """Refuse a pattern that cannot read what it writes, or that leaves out a date's year."""
        if self.pattern is None:
            return
        pattern, sample = _spelled_out(self.pattern), datetime(2001, 2, 3, 16, 5, tzinfo=UTC)
        with suppress(ValueError, re.error):
            read = datetime.strptime(sample.strftime(pattern), pattern)
            if read.year == sample.year if kind == "date" else read.hour or read.minute:
                return
        if kind == "time":
            raise SettingError(f"the time format must be a pattern such as %H:%M, not {pattern!r}")
        dates.DateFormat.of(pattern)

    def _number(self, text: str) -> float | None:
        if (match := self._number_pattern.fullmatch(text.replace("−", "-"))) is None:
            return None
        whole = re.sub(r"\D", "", match["whole"] or "")
        number = float(f"{whole or 0}.{match['fraction'] or 0}{match['exponent'] or ''}")
        return -number if "-" in (match["early"], match["sign"]) else number

    @cached_property
    def _number_pattern(self) -> re.Pattern[str]:
        # Where points group the digits, they cannot also be the decimal mark.
        mark = re.escape(self.decimal or ("," if self.group == "." else "."))
        whole = r"\d+"
        if self.group:
            # Groups must be whole, so that a site's 1.5 is refused, and not read as 15.
            group = r"\s" if self.group.isspace() else re.escape(self.group)
            whole = rf"[1-9]\d{{0,2}}(?:{group}\d\d\d?)*{group}\d{{3}}|\d+"
        # A point that follows a letter ends an abbreviation, as in Rs.95.
        before, after = (r"\D{0,40}?", r"\D*") if self.bare is False else ("", "")
        return re.compile(
            rf"(?P<early>-(?!-))?{before}(?P<sign>[+-])?(?=\d|(?<![^\W\d]){mark}\d)"
            rf"(?P<whole>{whole})?(?:{mark}(?P<fraction>\d*))?(?P<exponent>[eE][+-]?\d+)?{after}"
        )

    @cached_property
    def _date_format(self) -> dates.DateFormat:
        if self.pattern is None:
            return dates.DateFormat()
        try:
            return dates.DateFormat.of(_spelled_out(self.pattern))
        except SettingError:
            # It has a time zone, or no day, as %m/%Y has none.
            return dates.DateFormat(pattern=_spelled_out(self.pattern))

    def _time(self, text: str) -> float | None:
        """The time on the clock, in whichever zone that is."""
        own = [] if self.pattern is None else [_spelled_out(self.pattern)]
        for pattern in (*own, *_CLOCK_PATTERNS):
            with suppress(ValueError):
                clock = datetime.strptime(text, pattern)
                midnight = clock.replace(hour=0, minute=0, second=0, microsecond=0)
                return (clock - midnight).total_seconds() / _SECONDS_A_DAY
        return None


def shown_value(kind: str, value: float) -> str:
    """What `Format.read` gave, as a person would write it."""
    if kind in ("date", "time"):
        moment = str(np.datetime64(round(value * _SECONDS_A_DAY), "s"))
        day, _, time = moment.partition("T")
        return time if kind == "time" else f"{day} {time}".removesuffix(" 00:00:00")
    return f"{value:.10g} days" if kind == "duration" else f"{value:.10g}"


def _spelled_out(pattern: str) -> str:
    return re.sub("%.", lambda found: _SHORTHANDS.get(found[0], found[0]), pattern)


def _duration(text: str) -> float | None:
    """The days in an ISO 8601 duration, such as P1DT12H."""
    if (match := _DURATION.fullmatch(text)) is None:
        return None
    negative, *amounts = match.groups()
    total = sum(float(n or 0) * days for n, days in zip(amounts, _DURATION_DAYS, strict=True))
    return -total if negative else total
