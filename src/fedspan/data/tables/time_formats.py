"""Dates and durations in Stata, SPSS and SAS, which only a display format tells from numbers."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedspan.core.types import Array
from fedspan.data.tables.typed import Unreadable

#: In milliseconds.
SECOND, DAY = 1_000, 86_400_000
_FIRST, _LAST = (np.datetime64(day, "ms").astype(float) for day in ("0001-01-01", "10000-01-01"))


@dataclass(frozen=True)
class Clock:
    """What a column's numbers count."""

    #: The milliseconds in one unit.
    unit: float
    #: The day of the number 0. None for a duration or a time of day.
    origin: str | None = None

    def read(self, values: Array) -> pd.Series:
        """The numbers as dates, or as durations in days."""
        if self.origin is None:
            return pd.Series(values * self.unit / DAY)
        with np.errstate(over="ignore", invalid="ignore"):
            elapsed = self._milliseconds(values)
            moments = np.round(elapsed + np.datetime64(self.origin, "ms").astype(float))
        valid = (moments >= _FIRST) & (moments < _LAST)
        if (outside := ~valid & ~np.isnan(values)).any():
            raise Unreadable(
                f"has a date outside the years 1 to 9999 in row {outside.argmax() + 1}: correct or "
                "empty it",
                values[outside.argmax()],
            )
        dates = np.where(valid, moments, 0).astype(np.int64).astype("datetime64[ms]")
        return pd.Series(dates).where(valid)

    def _milliseconds(self, values: Array) -> Array:
        return values * self.unit


@dataclass(frozen=True)
class _Periods(Clock):
    """Stata's weeks, months, quarters and half-years, each read as its first day."""

    per_year: int = 12

    def _milliseconds(self, values: Array) -> Array:
        counts = np.floor(np.clip(np.nan_to_num(values), -1e7, 1e7)).astype(np.int64)
        years, periods = np.divmod(counts, self.per_year)
        # A year has 52 weeks, of which the last is longer.
        months, days = (
            (0, 7 * periods) if self.per_year == 52 else (periods * 12 // self.per_year, 0)
        )
        start = np.datetime64(self.origin, "M")
        starts = (start + 12 * years + months).astype("datetime64[D]") + days
        return np.where(np.isnan(values), np.nan, (starts - start).astype(float) * DAY)


_1960 = "1960-01-01"
#: By the letter that follows %t. Years (%ty) are no count from 1960, and stay numbers.
_STATA = {
    "d": Clock(DAY, _1960),
    "c": Clock(1, _1960),
    "C": Clock(1, _1960),
    "w": _Periods(DAY, _1960, 52),
    "m": _Periods(DAY, _1960, 12),
    "q": _Periods(DAY, _1960, 4),
    "h": _Periods(DAY, _1960, 2),
}
_SPSS = {
    "[AEJS]?DATE|QYR|MOYR|WKYR|DATETIME|YMDHMS": Clock(SECOND, "1582-10-14"),
    "[DM]?TIME": Clock(SECOND),
}
#: Whole names, since users' own formats have names like DAYS, YEARGRP and DTHCAUS.
_SAS = {
    "DATETIME|DATEAMPM|MDYAMPM|DT(DATE|MONYY|WKDATX|WEEKV|YEAR|YYQC)|(B|E|IS)8601(D[NTXZ]|LX)"
    "|NLDATM[A-Z]*|[A-Z]{3}DFDT|JDATETM?": Clock(SECOND, _1960),
    "DATE|DAY|DOWNAME|JULDAY|JULIAN|PDJUL[GI]|MONNAME|MONTH|MONYY|YYMON|QTRR?|YEAR|WEEKDAY"
    "|(WEEK|WORD)DAT[EX]|(YY)?WEEK[UVW]|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|YYQZ"
    "|(B|E|IS)8601DA|NLDATE[A-Z]*|[A-Z]{3}DF(D[DEN]|DWN|MN|MY|WDX|WKX)"
    "|HDATE|HEBDATE|MINGUO|J?NENGO[A-Z]*|JDATE[A-Z]+": Clock(DAY, _1960),
    "TIME|TIMEAMPM|TOD|HHMM|HOUR|MMSS|(B|E|IS)8601(T[MXZ]|LZ)|NLTIME|NLTIMAP"
    "|JTIME(H|HM|HMS|HW|MW|SW)": Clock(SECOND),
}


def stata_clock(display: str, values: Array) -> Clock | None:
    """The clock of a format such as %tdnn/dd/YY, or None for a plain number."""
    found = re.match("%-?(?:t(.)|d)", display)
    return _STATA.get(found[1] or "d") if found else None


def spss_clock(display: str, values: Array) -> Clock | None:
    """The clock of a format such as EDATE10, or None for a plain number."""
    return _by_name(_SPSS, display)


def sas_clock(display: str, values: Array) -> Clock | None:
    """The clock of a format such as YYMMDD10., or None for a plain number."""
    # These show a time of day, also that of a date with a time.
    if (
        re.match(r"(TOD|TIMEAMPM)(?![A-Z_])", display.upper())
        and (abs(values) > 366 * 86_400).any()
    ):
        return Clock(SECOND, _1960)
    return _by_name(_SAS, display)


def _by_name(clocks: dict[str, Clock], display: str) -> Clock | None:
    name = display.upper().rstrip("0123456789.")
    return next((clock for names, clock in clocks.items() if re.fullmatch(names, name)), None)
